#pragma once

// How many bits, and how much accuracy, each node of a mod needs on a GPU.

#include <cstdint>
#include <vector>

#include "cuda/codegen.h"

namespace flexattn::cuda {

enum class Accuracy : std::uint8_t {
  exact,    // Node::exact.
  precise,  // It feeds a step, so a quotient that is a whole number must come out as one.
  usual,    // Within a few units in the last place.
  rough,    // A small absolute error will do too. See kMostGain.
};

struct Precision {
  bool wide_positions = false;
  bool may_fault = false;
  // One per node, up to the last that is needed.
  std::vector<bool> needed;  // By the result or a derivative.
  std::vector<bool> wide;    // An integer that is held in 64 bits.
  std::vector<Accuracy> accuracy;
};

// Integers switch to 64 bits in two groups, and not one by one, so that lengths do not change the
// code: those that come from positions and constants, and those that come from tables or floats.
Precision choose_precision(const ModDescription& mod);

}  // namespace flexattn::cuda
