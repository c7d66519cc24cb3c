#include "core/copy.h"

#include <algorithm>

#include "core/blocks.h"
#include "core/convert.h"
#include "core/math.h"
#include "core/threads.h"

namespace flexattn {
namespace {

// Enough work to be worth waking a thread for.
constexpr std::int64_t kTaskElements = std::int64_t{1} << 16;

// Two views as lines of equal length, which are as long as both allow.
class LinePairs {
 public:
  LinePairs(const Tensor& from, const Tensor& to) : from_(from), to_(to), outer_(to.rank()) {
    for (; outer_ > 0; --outer_) {
      const int dim = outer_ - 1;
      if (length_ == 1) {
        from_stride_ = from.stride(dim);
        to_stride_ = to.stride(dim);
      } else if (to.size(dim) > 1 && (from.stride(dim) != length_ * from_stride_ ||
                                      to.stride(dim) != length_ * to_stride_)) {
        break;
      }
      length_ *= to.size(dim);
    }
  }

  // `elements` count in row-major order.
  void copy(const Converters& convert, Span elements) const {
    while (!elements.empty()) {
      const std::int64_t at = elements.begin % length_;
      std::int64_t from = at * from_stride_;
      std::int64_t to = at * to_stride_;
      std::int64_t line = elements.begin / length_;
      for (int dim = outer_ - 1; dim >= 0; line /= to_.sizes()[dim--]) {
        from += line % to_.sizes()[dim] * from_.strides()[dim];
        to += line % to_.sizes()[dim] * to_.strides()[dim];
      }
      const std::int64_t count = std::min(elements.size(), length_ - at);
      convert.convert(line_at(from_, from, from_stride_), line_at(to_, to, to_stride_), count);
      elements.begin += count;
    }
  }

 private:
  static Line line_at(const Tensor& tensor, std::int64_t offset, std::int64_t stride) {
    auto* data = static_cast<std::byte*>(const_cast<void*>(tensor.data()));
    return {data + bytes_of(tensor.dtype(), offset), tensor.dtype(), stride};
  }

  const Tensor& from_;
  const Tensor& to_;
  int outer_;  // The dimensions that count the lines.
  std::int64_t length_ = 1;
  std::int64_t from_stride_ = 1;
  std::int64_t to_stride_ = 1;
};

}  // namespace

void copy_elements(const Tensor& from, const Tensor& to) {
  const LinePairs lines(from, to);
  const Converters& convert = converters();
  const Span all{0, to.numel()};
  if (all.end < 2 * kTaskElements) {
    return lines.copy(convert, all);
  }
  // Long tasks keep the threads from waiting for each other's new pages.
  const int threads = thread_count({});
  const std::int64_t each = round_up(ceil_div(all.end, 4 * threads), kTaskElements);
  parallel_for(nullptr, threads, ceil_div(all.end, each), [&](std::int64_t task, int) {
    lines.copy(convert, all.intersect(Span{0, each}.shifted(task * each)));
  });
}

}  // namespace flexattn
