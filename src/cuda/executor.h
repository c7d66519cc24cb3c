#pragma once

#include <memory>

#include "plan/backend.h"

namespace flexattn::cuda {

// Lists a problem's work, compiles its kernel and launches it. cuda/backend.h says how it is
// called.
std::unique_ptr<plan::Executor> make_executor();

}  // namespace flexattn::cuda
