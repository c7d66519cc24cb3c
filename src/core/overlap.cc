#include "core/overlap.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "core/blocks.h"

namespace flexattn {
namespace {

// Decides whether some sum of `step * n`, with 0 <= n <= most for each term, falls in a span.
class StrideSum {
 public:
  void add(std::int64_t step, std::int64_t most) {
    if (step == 0 || most == 0) {
      return;
    }
    int at = 0;
    while (at < count_ && terms_[at].step > step) {
      ++at;
    }
    if (at == count_ || terms_[at].step != step) {
      std::copy_backward(&terms_[at], terms_.data() + count_, terms_.data() + count_ + 1);
      terms_[at] = {step, 0};
      ++count_;
    }
    terms_[at].most += most;
    total_ += step * most;
  }

  bool reaches(Span target) { return search(0, total_, target); }

 private:
  struct Term {
    std::int64_t step;
    std::int64_t most;
  };

  // `reach` is the largest sum of the terms from `first` on, which are in descending order.
  bool search(int first, std::int64_t reach, Span target) {
    if (target.end <= 0 || target.begin > reach) {
      return false;
    }
    if (first == count_ || --budget_ < 0) {
      return true;
    }
    const auto [step, most] = terms_[first];
    const std::int64_t rest = reach - step * most;
    const std::int64_t last = std::min(most, (target.end - 1) / step);
    for (std::int64_t n = ceil_div(std::max<std::int64_t>(target.begin - rest, 0), step); n <= last;
         ++n) {
      if (search(first + 1, rest, target.shifted(-n * step))) {
        return true;
      }
    }
    return false;
  }

  std::array<Term, std::size_t{2} * kMaxRank> terms_{};
  int count_ = 0;
  std::int64_t total_ = 0;
  int budget_ = 1 << 20;
};

std::int64_t element_bytes(const Tensor& tensor) {
  return static_cast<std::int64_t>(size_of(tensor.dtype()));
}

}  // namespace

Span address_range(const Tensor& tensor) {
  if (tensor.numel() == 0) {
    return {};
  }
  if (has_blocks(tensor.dtype())) {
    return address_range(as_bytes(tensor));
  }
  const auto base = reinterpret_cast<std::intptr_t>(tensor.data());
  const std::int64_t bytes = element_bytes(tensor);
  Span range{base, base + bytes};
  for (int dim = 0; dim < tensor.rank(); ++dim) {
    const std::int64_t extent = (tensor.sizes()[dim] - 1) * tensor.strides()[dim] * bytes;
    (extent < 0 ? range.begin : range.end) += extent;
  }
  return range;
}

bool overlaps(const Tensor& a, const Tensor& b) {
  if (!a.defined() || !b.defined()) {
    return false;
  }
  const Span range_a = address_range(a);
  const Span range_b = address_range(b);
  if (range_a.intersect(range_b).empty() || a.device().type != b.device().type) {
    return false;
  }
  if (has_blocks(a.dtype()) || has_blocks(b.dtype())) {
    return has_blocks(a.dtype()) ? overlaps(as_bytes(a), b) : overlaps(a, as_bytes(b));
  }
  // Count a's elements up from its first byte, and b's down from its last.
  StrideSum sum;
  for (const Tensor* tensor : {&a, &b}) {
    for (int dim = 0; dim < tensor->rank(); ++dim) {
      sum.add(std::abs(tensor->strides()[dim]) * element_bytes(*tensor), tensor->sizes()[dim] - 1);
    }
  }
  const std::int64_t distance = range_b.end - range_a.begin;
  return sum.reaches({distance - element_bytes(a) - element_bytes(b) + 1, distance});
}

bool overlaps_itself(const Tensor& tensor) {
  if (tensor.numel() == 0) {
    return false;
  }
  // Two indices collide if their differences, times the strides, sum to zero. Take `lead` as the
  // first dimension in which they differ: by at least 1 there, and by anything in later ones.
  for (int lead = 0; lead < tensor.rank(); ++lead) {
    if (tensor.sizes()[lead] == 1) {
      continue;
    }
    StrideSum sum;
    sum.add(std::abs(tensor.strides()[lead]), tensor.sizes()[lead] - 2);
    std::int64_t target = -std::abs(tensor.strides()[lead]);
    for (int dim = lead + 1; dim < tensor.rank(); ++dim) {
      sum.add(std::abs(tensor.strides()[dim]), 2 * (tensor.sizes()[dim] - 1));
      target += std::abs(tensor.strides()[dim]) * (tensor.sizes()[dim] - 1);
    }
    if (sum.reaches({target, target + 1})) {
      return true;
    }
  }
  return false;
}

}  // namespace flexattn
