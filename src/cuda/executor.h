#pragma once

#include <memory>

#include "cuda/resident.h"
#include "plan/backend.h"

namespace flexattn::cuda {

// Lists a problem's work, compiles its kernel and launches it. cuda/backend.h says how it is
// called.
std::unique_ptr<plan::Executor> make_executor();

// What is the same in every run.
kernel::Launch problem_launch(const plan::Problem& problem, const ResidentLists& lists,
                              const ResidentBlocks* blocks);

}  // namespace flexattn::cuda
