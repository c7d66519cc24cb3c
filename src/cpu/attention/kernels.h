#pragma once

// The two kernels that run work items. Which one takes an item depends on its request alone.

#include <cstdint>

#include "cpu/attention/context.h"
#include "cpu/attention/panels.h"

namespace flexattn::cpu {

class ValueFilter;

// `next` is what the thread will run after these, if that is known. Only the decode kernel is given
// several items, which are joined. False asks for each item again, alone and with a `filter`.
using RunItems = bool (*)(const Context& context, Items items, Items next, const Scratch& scratch,
                          ValueFilter* filter);

// For many rows: it stages each tile of keys once, and runs GEMMs whose lanes are queries.
struct PrefillKernel {
  std::int64_t panel_rows;
  std::int64_t vector_rows;
  // The values of the summed dimension in one 32-bit word of a packed operand.
  int depth;
  // How far scaled scores may rise before it moves the softmax's shift, if that is dear.
  float shift_slack;
  double key_overhead;  // As in plan::Tiling.
  RunItems run;
};

// For too few rows to fill the lanes: it streams the keys in place, with the head size as lanes.
struct DecodeKernel {
  std::int64_t most_rows;  // No more than a panel's.
  RunItems run;
};

// `native_bf16` needs multiplies_bf16(isa), and bf16 queries, keys and values.
const PrefillKernel& prefill_kernel(Isa isa, bool native_bf16);
// Here the keys and values may also be `stored` in 8 bits.
const DecodeKernel& decode_kernel(Isa isa, bool native_bf16, DType stored);

// Adds up the children of a node, which are all written.
using RunNode = void (*)(const Context& context, const plan::MergeNode& node);
RunNode merge_kernel(Isa isa);

}  // namespace flexattn::cpu
