#pragma once

// The single-threaded loops that define the hardware's limits.

#include <cstdint>
#include <span>
#include <vector>

#include "flexattn/dtype.h"
#include "flexattn/execution.h"

namespace flexattn::bench {

// Runs `rounds` multiply-adds on each of its register accumulators, and returns how many
// operations that was.
using ComputeLoop = double (*)(std::int64_t rounds);

// Reads every byte of `lines` aligned cache lines, and returns the XOR of their 32-bit words.
using ReadLoop = std::uint32_t (*)(const std::uint32_t* words, std::int64_t lines);

// What each instruction set provides.
struct Loops {
  ComputeLoop f32;
  ComputeLoop bf16;  // Null without a bf16 dot product.
  ComputeLoop amx;   // Likewise.
  ReadLoop reads[8];
};

// Every vector instruction of `isa` that multiplies `dtype` values into float32 sums. The f32
// multiply-add is always among them: on some CPUs it beats the bf16 dot product.
std::vector<ComputeLoop> compute_loops(Isa isa, DType dtype);

// The same for AMX's tiles: one loop, or none.
std::vector<ComputeLoop> amx_loops(Isa isa, DType dtype);

// Which number of streams is the fastest, and whether prefetching helps, depends on the CPU.
std::span<const ReadLoop> read_loops(Isa isa);

}  // namespace flexattn::bench
