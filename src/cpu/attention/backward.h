#pragma once

#include <memory>

#include "plan/backend.h"

namespace flexattn::cpu {

std::unique_ptr<plan::BackwardExecutor> make_backward_executor();

}  // namespace flexattn::cpu
