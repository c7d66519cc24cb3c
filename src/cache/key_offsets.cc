#include "cache/key_offsets.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace flexattn::cache {
namespace {

using Channels = std::array<float, kMostCenteredDim>;

constexpr Channels kZeros{};

// Some channels stand out if the largest is this many times the median magnitude, which normal keys
// do not reach. Those above half of that make the offset.
constexpr float kStandsOut = 12;
constexpr std::int64_t kFewestChannels = 32;  // The median of fewer says too little.

// The compiler keeps the lanes in vectors.
struct Sizes {
  float largest = 0;
  float squares = 0;

  Sizes(std::span<const float> key, const float* offset) {
    constexpr std::size_t kLanes = 8;
    std::array<float, kLanes> most{};
    std::array<float, kLanes> sums{};
    const auto add = [&](std::size_t d, std::size_t lane) {
      const float x = key[d] - offset[d];
      most[lane] = std::max(most[lane], std::abs(x));
      sums[lane] += x * x;
    };
    std::size_t d = 0;
    for (; d + kLanes <= key.size(); d += kLanes) {
      for (std::size_t lane = 0; lane < kLanes; ++lane) {
        add(d + lane, lane);
      }
    }
    for (; d < key.size(); ++d) {
      add(d, 0);
    }
    for (std::size_t lane = 0; lane < kLanes; ++lane) {
      largest = std::max(largest, most[lane]);
      squares += sums[lane];
    }
  }
};

std::int64_t position_of(const KeyOffsets& offsets, const KeySlot& slot) {
  return offsets.by_page[slot.page].first_position + slot.place;
}

int nearest_offset(std::span<const float> key, const KeyOffsets& offsets, const KeySlot& slot) {
  const int known = offsets.by_page[slot.page].offsets->count_before(
      offsets.index_of(slot.head), position_of(offsets, slot) + 1);
  const Sizes plain(key, kZeros.data());
  int best = 0;
  float least = plain.squares;
  for (int mark = 1; mark <= known; ++mark) {
    const Sizes sizes(key, offsets.offset(slot.page, slot.head, mark));
    if (sizes.squares < least && sizes.largest <= plain.largest) {
      best = mark;
      least = sizes.squares;
    }
  }
  return best;
}

bool stands_out(std::span<const float> key, const float* offset) {
  const Sizes sizes(key, offset);
  std::size_t small = 0;
  for (std::size_t d = 0; d < key.size(); ++d) {
    small += kStandsOut * std::abs(key[d] - offset[d]) < sizes.largest ? 1 : 0;
  }
  return std::isfinite(sizes.squares) && 2 * small > key.size();
}

}  // namespace

SequenceOffsets::SequenceOffsets(std::int64_t heads, std::int64_t dim)
    : dim_(dim),
      heads_(heads),
      values_(std::make_unique_for_overwrite<float[]>(heads * kMostOffsets * dim)) {}

int SequenceOffsets::count_before(std::int64_t head, std::int64_t position) const {
  const auto origins = std::span(heads_[head].origins).first(count(head));
  return static_cast<int>(std::ranges::lower_bound(origins, position) - origins.begin());
}

bool SequenceOffsets::has_any_from(std::int64_t position) const {
  return std::ranges::any_of(heads_, [&](const Head& head) {
    return head.count > 0 && head.origins[head.count - 1] >= position;
  });
}

void SequenceOffsets::clear() { std::ranges::fill(heads_, Head()); }

void SequenceOffsets::copy_from(const SequenceOffsets& other, std::int64_t length,
                                std::span<const std::int64_t> moved) {
  clear();
  const std::int64_t end = length + (moved.empty() ? 0 : moved.back() + 1);
  for (std::int64_t head = 0; head < std::ssize(heads_); ++head) {
    for (int mark = 1; mark <= other.count_before(head, end); ++mark) {
      const std::int64_t origin = other.origin(head, mark);
      std::copy_n(other.at(head, mark), dim_, next(head));
      add(head, std::min(origin, length) +
                    (std::ranges::lower_bound(moved, origin - length) - moved.begin()));
    }
  }
}

void look_for_offset(const Converters& convert, const Line& key, const KeyOffsets& offsets,
                     const KeySlot& slot) {
  SequenceOffsets& own = *offsets.by_page[slot.page].offsets;
  const std::int64_t head = offsets.index_of(slot.head);
  const std::int64_t position = position_of(offsets, slot);
  if (offsets.dim < kFewestChannels || own.count(head) == kMostOffsets ||
      own.count_before(head, position) < own.count(head)) {
    return;
  }
  Channels values;
  convert.convert(key, {values.data()}, offsets.dim);
  const std::span row(values.data(), offsets.dim);
  const int mark = nearest_offset(row, offsets, slot);
  if (!stands_out(row, kZeros.data()) ||
      (mark > 0 && !stands_out(row, offsets.offset(slot.page, slot.head, mark)))) {
    return;
  }
  Channels magnitudes;
  const auto end =
      std::ranges::transform(row, magnitudes.begin(), [](float x) { return std::abs(x); }).out;
  const auto median = magnitudes.begin() + offsets.dim / 2;
  std::nth_element(magnitudes.begin(), median, end);
  std::ranges::transform(row, own.next(head),
                         [&](float x) { return std::abs(x) > kStandsOut / 2 * *median ? x : 0; });
  own.add(head, position);
}

int choose_offset(const Converters& convert, const Line& key, const KeyOffsets& offsets,
                  const KeySlot& slot) {
  if (offsets.count(slot.page, slot.head) == 0) {
    return 0;
  }
  Channels values;
  convert.convert(key, {values.data()}, offsets.dim);
  return nearest_offset(std::span(values.data(), offsets.dim), offsets, slot);
}

}  // namespace flexattn::cache
