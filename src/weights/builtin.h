#pragma once

// The provider that multiplies with the library's own kernels.

#include <memory>

#include "weights/packed.h"
#include "weights/source.h"

namespace flexattn::weights {

std::shared_ptr<const Packed> pack_builtin(const Source& source);

}  // namespace flexattn::weights
