#pragma once

// What every case's check of its output shares.

#include <cmath>
#include <cstdint>
#include <cstring>

#include "flexattn/tensor.h"

namespace flexattn::bench {

// The error of fewer values than this scatters too much for a fixed limit.
inline constexpr std::int64_t kSteadySample = 1024;

// The largest relative L2 error that `values` outputs of this dtype may have.
inline double error_limit(DType dtype, std::int64_t values = kSteadySample) {
  const double limit = dtype == DType::bf16 ? 3e-3 : dtype == DType::f16 ? 5e-4 : 1e-5;
  return values >= kSteadySample ? limit : limit * (1 + 8 / std::sqrt(static_cast<double>(values)));
}

// A new output. All ones is NaN in every dtype, so what is never written fails the check.
inline Tensor unwritten(DType dtype, const Dims& sizes) {
  Tensor tensor = Tensor::empty(dtype, sizes);
  std::memset(tensor.mutable_data(), 0xff, tensor.numel() * size_of(dtype));
  return tensor;
}

// The relative L2 error of the values that were added. It is not finite if all expected ones are 0.
class RelativeError {
 public:
  void add(double got, double want) {
    error_squares_ += (got - want) * (got - want);
    value_squares_ += want * want;
  }

  double value() const { return std::sqrt(error_squares_ / value_squares_); }
  // For results that may rightly be all zeros: the error is then absolute.
  double value_or_absolute() const {
    return value_squares_ > 0 ? value() : std::sqrt(error_squares_);
  }

 private:
  double error_squares_ = 0;
  double value_squares_ = 0;
};

}  // namespace flexattn::bench
