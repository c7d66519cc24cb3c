#pragma once

// One pass over some tensors' heads that normalizes, rotates and converts them. `rms_norm` and
// `rotary` are each a part of it, and the layer runs all of it on Q, K and V at once.

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>

#include "flexattn/layer.h"
#include "weights/checks.h"

namespace flexattn::weights {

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
  const Rotary* rotary = nullptr;  // With `positions`, if any job rotates.
  Tensor positions = {};
  ThreadPool* pool = nullptr;
  Isa isa = Isa::portable;
};

std::size_t scratch_bytes(const HeadPassSizes& sizes);
// `scratch` is aligned to a cache line and holds anything. Allocates nothing.
void run_head_pass(const HeadPass& pass, std::byte* scratch);

// The checks that the steps share with the layer.
// One-dimensional floats on the host, as many as one of `sizes`.
void check_vector(plan::Named named, std::initializer_list<std::int64_t> sizes);
// `input` is the very view that `out` is, or apart from it.
void check_in_place(const Tensor& out, plan::Named input);
void check_norm(const RmsNorm& norm);
void check_rotary(const Rotary& rotary, std::int64_t dim);
plan::Integers checked_positions(plan::Named named, std::int64_t tokens);

}  // namespace flexattn::weights
