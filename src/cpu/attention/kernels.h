#pragma once

// The two kernels that run work items. Which one takes an item depends on its request alone.

#include <cstdint>

#include "cpu/attention/context.h"
#include "cpu/attention/panels.h"

namespace flexattn::cpu {

class ValueFilter;

struct Task {
  Items items;      // Only the decode kernel is given several, which are joined.
  Items next = {};  // What the thread will run after them, if that is known.
  // Whether the last task in this scratch had the same rows, and earlier keys.
  bool goes_on = false;
  ValueFilter* filter = nullptr;
};

// False asks for each item again, alone and with a filter.
using RunItems = bool (*)(const Context& context, const Task& task, const Scratch& scratch);

// Runs a task to its end. Returns whether that took one pass, after which a task can go on from it.
bool run_task(const Context& context, RunItems kernel, const Task& task, const Scratch& scratch);

// For many rows: it stages each tile of keys once, and runs GEMMs whose lanes are queries.
RunItems prefill_kernel(Isa isa);
// For too few rows to fill the lanes: it streams the keys in place.
RunItems decode_kernel(Isa isa);

// Adds up the children of a node, which are all written.
using RunNode = void (*)(const Context& context, const plan::MergeNode& node);
RunNode merge_kernel(Isa isa);

// Writes the outputs of an item's rows, from a partial slot for each.
using WriteSlots = void (*)(const Context& context, const plan::WorkItem& item, const float* slots);
WriteSlots slot_writer(Isa isa);

}  // namespace flexattn::cpu
