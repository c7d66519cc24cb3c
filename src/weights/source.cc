#include "weights/source.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/check.h"
#include "core/isa.h"
#include "core/scalar.h"
#include "core/threads.h"
#include "plan/checks.h"

namespace flexattn::weights {
namespace {

constexpr std::int64_t kMaxFeatures = std::int64_t{1} << 30;
constexpr std::int64_t kMaxElements = std::int64_t{1} << 36;

void check_part(Named named, const Tensor& first, const FreezeOptions& options) {
  const Tensor& part = named.tensor;
  check_rank(named, 2, "[out_features, in_features]");
  check_on_host(named);
  require(is_float(part.dtype()) || part.dtype() == DType::i8, named.name,
          " must hold floats or i8, not ", part.dtype());
  require(part.size(1) == first.size(1), named.name, " has sizes ", part.sizes(),
          ", but the first has ", first.size(1), " input features");
  if (part.dtype() != first.dtype()) {
    const bool floats = is_float(part.dtype()) && is_float(first.dtype());
    require(floats && options.dtype, named.name, " is ", part.dtype(), ", but the first is ",
            first.dtype(), floats ? ": give the dtype to store them in" : "");
  }
}

}  // namespace

Source::Source(std::span<const Tensor> parts, const FreezeOptions& options)
    : parts_(parts),
      isa_(cpu::best_isa(options.execution.max_isa)),
      pool_(options.execution.pool),
      threads_(thread_count(options.execution)) {
  require(!parts.empty(), "a frozen weight needs at least one part");
  for (const Tensor& part : parts) {
    const std::string name =
        parts.size() == 1 ? "the weight" : concat("part ", ends_.size(), " of the weight");
    check_part({name, part}, parts[0], options);
    ends_.push_back((ends_.empty() ? 0 : ends_.back()) + part.size(0));
    plan::check_limit("the number of output features", ends_.back(), kMaxFeatures);
  }
  in_features_ = parts[0].size(1);
  plan::check_limit("the number of input features", in_features_, kMaxFeatures);
  plan::check_limit("the weight's number of elements", out_features() * in_features_, kMaxElements);
  dtype_ = options.dtype.value_or(parts[0].dtype());
  require(is_compute_dtype(dtype_) || dtype_ == DType::i8,
          "a frozen weight's dtype must be f32, bf16, f16 or i8, not ", dtype_);

  if (parts[0].dtype() == DType::i8) {
    require(options.scales.defined(), "a weight that is i8 needs its scales");
    take_scales(options.scales);
  } else {
    require(!options.scales.defined(), "scales go with a weight that is i8, not ",
            parts[0].dtype());
    if (dtype_ == DType::i8) {
      find_scales();
    }
  }
  check_range();
  find_zero_blocks();
}

std::span<const float> Source::scales() const {
  return dtype_ == DType::i8 ? scales_ : std::span<const float>();
}

bool Source::has_zero_blocks() const { return std::ranges::count(zero_, 1) > 0; }

void Source::read(std::int64_t row, Span columns, void* to) const {
  if (columns.empty()) {
    return;
  }
  const Line from = line(row, columns.begin);
  if ((from.dtype == DType::i8) == (dtype_ == DType::i8)) {
    converters(isa_).convert(from, {to, dtype_}, columns.size());
  } else if (dtype_ == DType::i8) {
    converters(isa_).quantize(from, {to, DType::i8}, columns.size(), scales_[row]);
  } else {
    for (std::int64_t i = 0; i < columns.size(); ++i) {
      store_double(to, dtype_, i,
                   load_double(from.data, DType::i8, i * from.stride) * scales_[row]);
    }
  }
}

Line Source::line(std::int64_t row, std::int64_t column) const {
  const auto index = std::ranges::upper_bound(ends_, row) - ends_.begin();
  const Tensor& part = parts_[index];
  const std::int64_t offset =
      (row - ends_[index] + part.sizes()[0]) * part.strides()[0] + column * part.strides()[1];
  return {static_cast<std::byte*>(const_cast<void*>(part.data())) +
              offset * static_cast<std::int64_t>(size_of(part.dtype())),
          part.dtype(), part.strides()[1]};
}

void Source::take_scales(const Tensor& scales) {
  check_floats({"scales", scales}, {out_features()});
  scales_.resize(out_features());
  for (std::int64_t row = 0; row < out_features(); ++row) {
    const double scale = scales.get({row});
    require(std::abs(scale) <= std::numeric_limits<float>::max(),
            "scales must be finite in float32, but that of output feature ", row, " is ", scale);
    scales_[row] = static_cast<float>(scale);
  }
}

void Source::find_scales() {
  scales_.assign(out_features(), 1);
  if (in_features_ == 0) {
    return;
  }
  parallel_for(pool_, threads_, ceil_div(out_features(), kBlock), [&](std::int64_t block, int) {
    const Span rows = block_span(block, out_features());
    for (std::int64_t row = rows.begin; row < rows.end; ++row) {
      const float largest = converters(isa_).largest_magnitude(line(row, 0), in_features_);
      // A subnormal scale would be too coarse to bring the largest within 127. NaN stays.
      scales_[row] = std::max(largest / 127, std::numeric_limits<float>::min());
    }
  });
  const auto bad = std::ranges::find_if(scales_, [](float scale) { return std::isnan(scale); });
  require(bad == scales_.end(), "cannot store the weight as i8: output feature ",
          bad - scales_.begin(), " has a value that is not finite in float32");
}

// Refuses a finite value that would be stored as infinity. bf16 has the exponents of f32.
void Source::check_range() const {
  const auto narrows = [&](const Tensor& part) {
    return dtype_ == DType::f16 ? part.dtype() != dtype_ : part.dtype() == DType::f64;
  };
  if (dtype_ == DType::i8 || in_features_ == 0 || std::ranges::none_of(parts_, narrows)) {
    return;
  }
  const auto overflows = [&](double value) {
    double stored = 0;  // Room for any dtype.
    store_double(&stored, dtype_, 0, value);
    return std::isfinite(value) && std::isinf(load_double(&stored, dtype_, 0));
  };
  std::vector<double> too_large(out_features());
  parallel_for(pool_, threads_, ceil_div(out_features(), kBlock), [&](std::int64_t block, int) {
    const Span rows = block_span(block, out_features());
    for (std::int64_t row = rows.begin; row < rows.end; ++row) {
      const Line from = line(row, 0);
      const double scale = scales_.empty() ? 1 : scales_[row];
      const double largest = converters(isa_).largest_magnitude(from, in_features_) * scale;
      const bool suspect = std::isnan(largest) || overflows(largest);
      for (std::int64_t i = 0; suspect && i < in_features_; ++i) {
        const double value = load_double(from.data, from.dtype, i * from.stride) * scale;
        too_large[row] = overflows(value) ? value : too_large[row];
      }
    }
  });
  const auto bad = std::ranges::find_if(too_large, [](double value) { return value != 0; });
  if (bad != too_large.end()) {
    fail(ErrorCode::invalid_argument, "cannot store the weight as ", dtype_, ": output feature ",
         bad - too_large.begin(), " has the value ", *bad, ", which would become infinity");
  }
}

void Source::find_zero_blocks() {
  const std::int64_t across = ceil_div(in_features_, kBlock);
  const std::int64_t down = across > 0 ? ceil_div(out_features(), kBlock) : 0;
  zero_.resize(down * across);
  parallel_for(pool_, threads_, down, [&](std::int64_t block_row, int) {
    const Span rows = block_span(block_row, out_features());
    for (std::int64_t block = 0; block < across; ++block) {
      const Span columns = block_span(block, in_features_);
      bool zero = true;
      for (std::int64_t row = rows.begin; zero && row < rows.end; ++row) {
        zero = converters(isa_).largest_magnitude(line(row, columns.begin), columns.size()) == 0;
      }
      zero_[block_row * across + block] = zero ? 1 : 0;
    }
  });
}

}  // namespace flexattn::weights
