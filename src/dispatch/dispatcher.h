#pragma once

// Picks a backend for a problem, and can say why.

#include <string>

#include "plan/backend.h"

namespace flexattn::dispatch {

// The first backend that takes the problem, among those that `wanted` allows. Throws unsupported,
// with each one's reason, if none does.
const plan::BackendEntry& choose_backend(const plan::Problem& problem, Backend wanted);

// One line per backend.
std::string explain_choice(const plan::Problem& problem, Backend wanted);

// With the current GPU's index in place of -1, if there is a GPU. The view is read-only.
Device normalized(Device device);
Tensor normalized(const Tensor& tensor);

// Whether FLEXATTN_VERBOSE asks for each plan to be printed.
bool verbose();

}  // namespace flexattn::dispatch
