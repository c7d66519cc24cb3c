#pragma once

// What every kind of workload gives the timing loop.

#include <cstdint>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "flexattn/tensor.h"

namespace flexattn::bench {

// What one run cannot avoid. A case with neither operations nor bytes has no ceiling.
struct Work {
  double flops = 0;
  std::int64_t bytes = 0;    // Distinct bytes read.
  DType dtype = DType::f32;  // Of the multiplied operands.
  bool warm = false;         // Its inputs are meant to stay in cache, so it never rotates.
};

struct Accuracy {
  double error = 0;
  double limit = 0;

  // False for NaN.
  bool passed() const { return error <= limit; }
};

// Named values that become members of a JSON object.
using Fields = std::vector<std::pair<std::string, std::variant<std::int64_t, double, std::string>>>;
using NamedTensors = std::vector<std::pair<std::string, Tensor>>;

class Case {
 public:
  virtual ~Case() = default;

  // Enough for another program to pose the same problem, given tensors().
  virtual Fields description() const = 0;
  virtual Work work() const = 0;

  // Makes `copies` sets of inputs that give equal results. Called once, before the functions below.
  virtual void set_up(std::int64_t copies) = 0;
  // The timed call, on one set of inputs.
  virtual void run(std::int64_t copy) = 0;
  // Compares what the last run left with an independent computation.
  virtual Accuracy check() const = 0;

  // Measures whatever this kind of case reports beside its time.
  virtual Fields extra_figures() const = 0;
  // The inputs, and the expected values that check() uses.
  virtual NamedTensors tensors() const = 0;
};

}  // namespace flexattn::bench
