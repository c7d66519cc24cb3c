#pragma once

// The checks at the front of a call that every form of attention shares.

#include <cstdint>
#include <span>
#include <string_view>

#include "core/operands.h"
#include "flexattn/attention.h"
#include "plan/problem.h"

namespace flexattn::plan {

inline constexpr std::int64_t kMaxLength = (std::int64_t{1} << 31) - 1;
inline constexpr std::int64_t kMaxHeads = std::int64_t{1} << 20;
inline constexpr std::int64_t kMaxBatch = std::int64_t{1} << 24;
inline constexpr std::int64_t kMaxHeadSize = std::int64_t{1} << 16;

// The sizes that every run of a plan must have.
struct Sizes {
  Dims q;
  Dims k;
  Dims v;
};

// Throws limit_exceeded if |value| > limit.
void check_limit(std::string_view what, std::int64_t value, std::int64_t limit);

void check_tensor(Named named, DType dtype, const Dims& sizes, Device device);

// The device of a plan, where its runs' tensors must be.
struct Place {
  Device device;
  Device (*normalized)(Device);

  void check(Named named) const;
  void check(Named named, DType dtype, const Dims& sizes) const;
};

// A one-dimensional host tensor of integers, such as lengths.
class Integers {
 public:
  Integers(Named named, std::int64_t count);
  std::int64_t operator[](std::int64_t index) const;

 private:
  const Tensor& tensor_;
};

void set_types(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options,
               Problem& problem);

// Checks that `problem`'s dtype, heads and head sizes make sense together.
void check_heads(const Problem& problem);

// Gives `problem`, whose requests are set, its mods. With `exact` a block mask must have the
// requests' lengths; otherwise it must cover their positions.
void set_mods(const ScoreMod& score_mod, const MaskMod& mask_mod, const BlockMask& block_mask,
              bool exact, Problem& problem);

// Those that a run has bound, or else its own.
const Tensor& values_of(const Captured& captured, std::span<const Binding> bindings);

// Checks a run's tensors against the plan. `tables` has room for the score mod's. `normalized`
// gives a device its definite index.
Arguments bind(const Problem& problem, const Sizes& sizes, const Tensor& q, const KeyValues& kv,
               const Tensor& out, const RunOptions& options, std::span<expr::Table> tables,
               Device (*normalized)(Device));

}  // namespace flexattn::plan
