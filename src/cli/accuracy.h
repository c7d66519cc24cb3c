#pragma once

// Holds a result against the float64 reference and the documented error bounds.

#include <string>

#include "flexattn/attention.h"

namespace flexattn::cli {

struct Accuracy {
  double relative_l2 = 0;  // Of the output. These three leave out elements that are not finite.
  double max_error = 0;
  double max_lse_error = 0;
  // The largest error of an output or lse element, in units of its bound. Infinite if only one of
  // the result and the reference is NaN or infinite there.
  double share_of_bound = 0;
  std::int64_t not_finite = 0;  // Output elements that are NaN or infinite in the reference.

  bool ok() const { return share_of_bound <= 1; }
};

// `out` and `options.lse` hold the result of attention on the other arguments.
Accuracy measure_accuracy(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
                          const AttentionOptions& options);

std::string to_string(const Accuracy& accuracy);

}  // namespace flexattn::cli
