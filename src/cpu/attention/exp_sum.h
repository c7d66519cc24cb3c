#pragma once

#include <cmath>
#include <limits>

namespace flexattn::cpu {

// A softmax's denominator, `sum * e^shift`. It is in float64, so that its error does not grow with
// the number of tiles. NaN stays NaN.
struct ExpSum {
  double shift = -std::numeric_limits<double>::infinity();
  double sum = 0;

  // Adds `term * e^at`.
  void add(double at, double term) {
    if (term == 0) {
      return;
    }
    if (at == shift) {
      sum += term;
    } else if (at < shift) {
      sum += term * std::exp(at - shift);
    } else {
      sum = sum * std::exp(shift - at) + term;
      shift = at;
    }
  }

  double lse() const { return shift + std::log(sum); }
};

}  // namespace flexattn::cpu
