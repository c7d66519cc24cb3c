#pragma once

// The vector loops of the norm and the rotary embedding. They work on rows of floats in scratch
// memory, and may read and write up to kRowPadding floats past the end of each.

#include <cstddef>
#include <cstdint>

#include "flexattn/dtype.h"
#include "flexattn/execution.h"

namespace flexattn::layer {

inline constexpr std::int64_t kRowPadding = 16;

// A row of a caller's tensor: f32, bf16 or f16, and never touched past its end.
struct StoredRow {
  std::byte* data = nullptr;
  DType dtype = DType::f32;
  std::int64_t stride = 1;  // In elements.
  std::int64_t size = 0;
};

// One position's rotation. For half-split pairs the tables have an entry per pair. For interleaved
// ones they have one per element, and the sine of a pair's first element is negated.
struct Turns {
  const float* cos = nullptr;
  const float* sin = nullptr;
  std::int64_t pairs = 0;
  bool interleaved = false;
};

struct HeadLoops {
  void (*load)(const StoredRow& from, float* to);
  void (*store)(const float* from, const StoredRow& to);
  float (*sum_squares)(const float* x, std::int64_t size);
  // to = x * factor * weight
  void (*scale)(const float* x, float factor, const float* weight, std::int64_t size, float* to);
  // `to` is not `x`.
  void (*rotate)(const float* x, const Turns& turns, std::int64_t size, float* to);
};

const HeadLoops& head_loops(Isa isa);

}  // namespace flexattn::layer
