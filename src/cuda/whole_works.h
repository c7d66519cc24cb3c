#pragma once

// Lets the decode kernel's blocks take whole requests. It needs no GPU.

#include "cuda/work_lists.h"

namespace flexattn::cuda {

// Replaces the works of all parts with those of the first, which then take them all, if that would
// keep the GPU's memory busy. It spares the partial results and their merge, and changes no bit.
void join_parts(const Tiling& tiling, WorkLists& lists);

}  // namespace flexattn::cuda
