#pragma once

#include "flexattn/execution.h"
#include "mask/block_mask_data.h"
#include "mask/runs.h"

namespace flexattn::mask {

// The exact classes of the blocks of `mask`, in which all but the rows is set and the mod is
// defined. Throws Error(mod_fault) if the mod faults at any position.
RunRows build_rows(const BlockMaskData& mask, const Execution& execution);

}  // namespace flexattn::mask
