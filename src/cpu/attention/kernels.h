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
RunItems prefill_kernel(Isa isa);
// For too few rows to fill the lanes: it streams the keys in place.
RunItems decode_kernel(Isa isa);

// Adds up the children of a node, which are all written.
using RunNode = void (*)(const Context& context, const plan::MergeNode& node);
RunNode merge_kernel(Isa isa);

}  // namespace flexattn::cpu
