#pragma once

#include <memory>

#include "weights/packed.h"
#include "weights/source.h"

namespace flexattn::weights {

// Packs for oneDNN's matmul. It stores and multiplies blocks of zeros like any others.
std::shared_ptr<const Packed> pack_for_onednn(const Source& source);

}  // namespace flexattn::weights
