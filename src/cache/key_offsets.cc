#include "cache/key_offsets.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace flexattn::cache {
namespace {

using Channels = std::array<float, kMostCenteredDim>;

// With fewer keys than this, their spread says too little.
constexpr std::size_t kLeastForSpread = 4;

// How large a channel's mean must be to stand out. Unit normal keys never get there.
float threshold_of(std::span<const float> means, double variance, std::size_t keys) {
  if (keys >= kLeastForSpread) {
    return static_cast<float>((keys >= 2 * kLeastForSpread ? 3 : 5) * std::sqrt(variance));
  }
  Channels magnitudes;
  const auto end =
      std::ranges::transform(means, magnitudes.begin(), [](float x) { return std::abs(x); }).out;
  const auto middle = magnitudes.begin() + std::ssize(means) / 2;
  std::nth_element(magnitudes.begin(), middle, end);
  return 16 * *middle;
}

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

}  // namespace

SequenceOffsets::SequenceOffsets(std::int64_t heads, std::int64_t dim)
    : dim_(dim),
      counts_(heads),
      values_(std::make_unique_for_overwrite<float[]>(heads * kMostOffsets * dim)) {}

void SequenceOffsets::clear() { std::ranges::fill(counts_, 0); }

void SequenceOffsets::copy_from(const SequenceOffsets& other) {
  clear();
  for (std::int64_t head = 0; head < std::ssize(counts_); ++head) {
    std::copy_n(other.at(head, 1), other.count(head) * dim_, next(head));
    counts_[head] = other.counts_[head];
  }
}

void look_for_offset(const Converters& convert, std::span<const Line> keys,
                     const KeyOffsets& offsets, std::int64_t page, std::int64_t head) {
  const std::int64_t dim = offsets.dim;
  const int known = offsets.count(page, head);
  // The median of a few channels says too little, too.
  if (known == kMostOffsets || (keys.size() < kLeastForSpread && dim < 32)) {
    return;
  }
  // Differences from one key lose nothing to a large offset.
  Channels means;
  Channels key;
  Channels sums;
  Channels squares;
  convert.convert(keys.front(), {means.data()}, dim);
  std::fill_n(sums.begin(), dim, 0);
  std::fill_n(squares.begin(), dim, 0);
  for (const Line& line : keys.subspan(1)) {
    convert.convert(line, {key.data()}, dim);
    for (std::int64_t d = 0; d < dim; ++d) {
      const float difference = key[d] - means[d];
      sums[d] += difference;
      squares[d] += difference * difference;
    }
  }
  const auto count = static_cast<float>(keys.size());
  double variance = 0;
  for (std::int64_t d = 0; d < dim; ++d) {
    variance += squares[d] - sums[d] * sums[d] / count;
    means[d] += sums[d] / count;
  }
  variance = std::max(variance, 0.0) / static_cast<double>(dim) / std::max(count - 1, 1.0F);
  const std::span found(means.data(), dim);
  if (!std::isfinite(variance) ||
      !std::ranges::all_of(found, [](float x) { return std::isfinite(x); })) {
    return;
  }
  const float threshold = threshold_of(found, variance, keys.size());
  static constexpr Channels kZeros{};
  for (int mark = 0; mark <= known; ++mark) {
    const float* offset = mark > 0 ? offsets.offset(page, head, mark) : kZeros.data();
    if (!(threshold > 0 && Sizes(found, offset).largest > threshold)) {
      return;
    }
  }
  SequenceOffsets& own = *offsets.by_page[page];
  // With enough keys, every channel's mean is worth taking out.
  const float least = keys.size() >= kLeastForSpread ? 0 : threshold / 2;
  std::ranges::transform(found, own.next(offsets.index_of(head)),
                         [&](float mean) { return std::abs(mean) > least ? mean : 0; });
  own.add(offsets.index_of(head));
}

int choose_offset(const Converters& convert, const Line& key, const KeyOffsets& offsets,
                  std::int64_t page, std::int64_t head) {
  const int known = offsets.count(page, head);
  if (known == 0) {
    return 0;
  }
  static constexpr Channels kZeros{};
  Channels values;
  convert.convert(key, {values.data()}, offsets.dim);
  const std::span row(values.data(), offsets.dim);
  const Sizes plain(row, kZeros.data());
  int best = 0;
  float least = plain.squares;
  for (int mark = 1; mark <= known; ++mark) {
    const Sizes sizes(row, offsets.offset(page, head, mark));
    if (sizes.squares < least && sizes.largest <= plain.largest) {
      best = mark;
      least = sizes.squares;
    }
  }
  return best;
}

}  // namespace flexattn::cache
