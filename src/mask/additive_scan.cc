#include "mask/additive_scan.h"

#include <algorithm>
#include <limits>

#include "core/scalar.h"

namespace flexattn::mask {
namespace {

// One query's values, as the bits of a float type in which -inf is kHidden.
template <class Bits, Bits kHidden>
class Line {
 public:
  Line(const Tensor& values, std::int64_t b, std::int64_t head, std::int64_t query)
      : data_(static_cast<const Bits*>(values.data()) + b * values.strides()[0] +
              head * values.strides()[1] + query * values.strides()[2]),
        stride_(values.strides()[3]) {}

  std::uint8_t flags_of(std::int64_t key) const {
    const auto bits = load_as<Bits>(data_, key * stride_);
    return bits == kHidden ? kHides : static_cast<Bits>(bits << 1) == 0 ? kShows : kShows | kAdds;
  }

  // At most a block. Nearly all blocks are all 0 or all -inf, which whole words tell.
  std::uint8_t flags_of(Span keys) const {
    if (stride_ == 1 && keys.size() == kAdditiveKeyBlock) {
      std::uint64_t any = 0;
      std::uint64_t all = ~std::uint64_t{0};
      for (std::int64_t i = 0; i < kBlockWords; ++i) {
        const auto word = load_as<std::uint64_t>(data_ + keys.begin, i);
        any |= word;
        all &= word;
      }
      if (any == 0 || (any == kHiddenWord && all == kHiddenWord)) {
        return any == 0 ? kShows : kHides;
      }
    }
    std::uint8_t flags = 0;
    for (std::int64_t key = keys.begin; key < keys.end; ++key) {
      flags |= flags_of(key);
    }
    return flags;
  }

 private:
  static constexpr std::int64_t kBlockWords = kAdditiveKeyBlock * sizeof(Bits) / 8;
  static constexpr std::uint64_t kHiddenWord =
      ~std::uint64_t{0} / std::numeric_limits<Bits>::max() * kHidden;

  const Bits* data_;
  std::int64_t stride_;
};

// Calls `body` with a null pointer to the dtype's Line.
template <class Body>
void with_line(DType dtype, const Body& body) {
  if (dtype == DType::f32) {
    body(static_cast<Line<std::uint32_t, 0xFF800000>*>(nullptr));
  } else if (dtype == DType::bf16) {
    body(static_cast<Line<std::uint16_t, 0xFF80>*>(nullptr));
  } else {
    body(static_cast<Line<std::uint16_t, 0xFC00>*>(nullptr));
  }
}

}  // namespace

std::int64_t shown_length(const Tensor& values, std::int64_t b) {
  std::int64_t length = 0;
  with_line(values.dtype(), [&]<class Row>(Row*) {
    // The last query tends to see furthest, which leaves little to read of the others.
    for (std::int64_t query = values.size(2) - 1; query >= 0; --query) {
      for (std::int64_t head = 0; head < values.size(1); ++head) {
        const Row line(values, b, head, query);
        std::int64_t end = values.size(3);
        while (end - kAdditiveKeyBlock >= length &&
               line.flags_of(Span{end - kAdditiveKeyBlock, end}) == kHides) {
          end -= kAdditiveKeyBlock;
        }
        while (end > length && line.flags_of(end - 1) == kHides) {
          --end;
        }
        length = end;
      }
    }
  });
  return length;
}

void scan_blocks(const Tensor& values, std::int64_t b, std::int64_t head, Span queries,
                 std::int64_t length, std::span<std::uint8_t> flags) {
  std::ranges::fill(flags, 0);
  with_line(values.dtype(), [&]<class Row>(Row*) {
    for (std::int64_t query = queries.begin; query < queries.end; ++query) {
      const Row line(values, b, head, query);
      std::uint8_t* block = flags.data();
      for (std::int64_t key = 0; key < length; key += kAdditiveKeyBlock) {
        *block++ |= line.flags_of(Span{key, std::min(key + kAdditiveKeyBlock, length)});
      }
    }
  });
}

}  // namespace flexattn::mask
