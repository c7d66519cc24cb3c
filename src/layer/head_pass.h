#pragma once

// One pass over some tensors' heads that normalizes, rotates and converts them. `rms_norm` and
// `rotary` are each a part of it, and the layer runs all of it on Q, K and V at once.

#include <cstddef>
#include <cstdint>
#include <span>

#include "flexattn/layer.h"

namespace flexattn::layer {

// `from` and `to` are [tokens, heads, dim], and either apart or the same view.
struct HeadJob {
  Tensor from = {};
  Tensor to = {};
  const RmsNorm* norm = nullptr;
  Tensor weight = {};  // As for `rms_norm`.
  bool rotate = false;
};

// Bounds on a pass's jobs, which size its scratch memory.
struct HeadPassSizes {
  std::int64_t tokens = 0;
  std::int64_t width = 0;  // heads * dim
  std::int64_t dim = 0;
  std::int64_t jobs = 1;
  int threads = 1;
};

// All of it is checked.
struct HeadPass {
  HeadPassSizes sizes = {};
  std::span<const HeadJob> jobs = {};
  const Rotary* rotary = nullptr;  // With the next two, if any job rotates.
  Tensor positions = {};
  Tensor lengths = {};  // [tokens]: that of each token's sequence.
  ThreadPool* pool = nullptr;
  Isa isa = Isa::portable;
};

std::size_t scratch_bytes(const HeadPassSizes& sizes);
// `scratch` is aligned to a cache line and holds anything. Allocates nothing.
void run_head_pass(const HeadPass& pass, std::byte* scratch);

}  // namespace flexattn::layer
