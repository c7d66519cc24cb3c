#pragma once

// Runs an item whose queries select their keys, as pieces that the kernels take.

#include "cpu/attention/kernels.h"

namespace flexattn::cpu {

// Each token in turn, against its own keys.
void walk_by_token(const Context& context, const plan::WorkItem& item, RunItems kernel,
                   const Scratch& scratch);

// Each block in turn, against the rows that chose it. Each row adds up its blocks in their order,
// so its result does not depend on the others' choices.
void walk_by_block(const Context& context, const plan::WorkItem& item, RunItems kernel,
                   const Scratch& scratch);

// Makes `sizes` large enough for the item.
void make_room_to_walk(const plan::Problem& problem, const plan::WorkItem& item,
                       ScratchSizes& sizes);

}  // namespace flexattn::cpu
