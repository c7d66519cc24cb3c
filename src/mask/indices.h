#pragma once

// Conversion between rows of runs and PyTorch's index tensors.

#include "flexattn/block_mask.h"
#include "mask/block_mask_data.h"

namespace flexattn::mask {

// Checks the shapes of `indices` against `mask`, whose lengths and block sizes are set, and takes
// its batch, heads and planes from them.
void import_planes(const BlockIndices& indices, BlockMaskData& mask);

// Checks and converts the lists, after import_planes().
RunRows import_rows(const BlockIndices& indices, const BlockMaskData& mask);

BlockIndices export_indices(const BlockMaskData& mask);

}  // namespace flexattn::mask
