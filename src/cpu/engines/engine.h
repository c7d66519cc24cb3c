#pragma once

// An engine is one way to multiply: an instruction set and operand types, with its packers and
// block sizes. The algorithms ask the registry for the kernels of each job, and name no engine.

#include <cstdint>
#include <span>
#include <string_view>
#include <type_traits>

#include "flexattn/dtype.h"
#include "flexattn/execution.h"

namespace flexattn::cpu {

struct ScoreProduct;
struct ValueProduct;
struct ByteProducts;
struct KeyDecoder;
struct ValueDecoder;
struct BackwardLoops;
struct LinearKernels;

// What a call multiplies, and where. In a linear layer x is the queries, and the weight the rest.
struct Operands {
  Isa isa = Isa::portable;
  GemmProvider provider = GemmProvider::builtin;
  DType queries = DType::f32;
  DType keys = DType::f32;
  DType values = DType::f32;
  std::int64_t qk_dim = 0;
  std::int64_t v_dim = 0;
  bool may_round = false;      // Whether any operand may be rounded to bf16.
  bool may_use_bytes = false;  // And to 8-bit integers.

  // The dtype whose error bound the result must keep.
  DType precision() const { return may_round ? DType::bf16 : queries; }
};

// Each job's function is null, or returns null, if the engine has no kernels for it. It is called
// only for operands that the engine does not decline.
struct Engine {
  std::string_view name;
  // Why it takes no part in the call, or null.
  const char* (*declines)(const Operands& operands) = nullptr;

  // Prefill. The two may come from different engines, whose panels are equally wide.
  const ScoreProduct* (*score_product)(const Operands& operands) = nullptr;
  const ValueProduct* (*value_product)(const Operands& operands) = nullptr;
  // For some of its tiles, beside the two above, whose panels have so many rows.
  const ByteProducts* (*byte_products)(const Operands& operands, std::int64_t panel_rows) = nullptr;
  // Decode, for so many rows of queries. Any two go together.
  const KeyDecoder* (*key_decoder)(const Operands& operands, std::int64_t rows) = nullptr;
  const ValueDecoder* (*value_decoder)(const Operands& operands, std::int64_t rows) = nullptr;
  const BackwardLoops* (*backward)(const Operands& operands) = nullptr;
  const LinearKernels* (*linear)(const Operands& operands) = nullptr;
};

// Those that run on `isa`, best first. The last declines nothing, and has kernels for every job.
std::span<const Engine* const> engines(Isa isa);

inline const char* reason_to_decline(const Engine& engine, const Operands& operands) {
  return engine.declines != nullptr ? engine.declines(operands) : nullptr;
}

// For the engines whose queries and weights have 16 bits.
inline const char* reason_to_decline_16_bits(const Operands& operands) {
  return operands.precision() != DType::bf16 ? "the queries need more than bf16's precision"
                                             : nullptr;
}

// For those whose keys are bf16 too. Rounding a value stays within bf16's bound, but a key's
// rounding would be magnified by the exponential.
inline const char* reason_to_decline_bf16(const Operands& operands) {
  if (const char* reason = reason_to_decline_16_bits(operands)) {
    return reason;
  }
  const bool finer = operands.keys == DType::f32 || operands.keys == DType::f16;
  return finer && !operands.may_round ? "bf16 does not hold the keys" : nullptr;
}

template <class Kernels>
struct Chosen {
  const Engine* engine = nullptr;
  const Kernels* kernels = nullptr;

  const Kernels* operator->() const { return kernels; }
};

// The best engine's kernels for a job, such as `&Engine::backward`.
template <class Kernels, class... Rest>
Chosen<Kernels> choose(const Kernels* (*Engine::*job)(const Operands&, Rest...),
                       const Operands& operands, std::type_identity_t<Rest>... rest) {
  Chosen<Kernels> chosen;
  for (const Engine* engine : engines(operands.isa)) {
    if (engine->*job != nullptr && reason_to_decline(*engine, operands) == nullptr) {
      chosen = {engine, (engine->*job)(operands, rest...)};
    }
    if (chosen.kernels != nullptr) {
      break;
    }
  }
  return chosen;
}

// What each engine's file defines: the engine, as compiled for an instruction set that it runs on.
using EngineOf = const Engine*(Isa isa);
EngineOf onednn_bf16_engine, onednn_f32_engine, bytes_engine, amx_engine, vnni_engine,
    integer_engine, bf16_engine, bfmmla_engine, sdot_engine, f32_engine;

}  // namespace flexattn::cpu
