#pragma once

#include <algorithm>
#include <cstdint>

namespace flexattn {

// Lengths and positions stay within this, so that sums of a few of them cannot overflow.
inline constexpr std::int64_t kMaxPosition = std::int64_t{1} << 48;

// For a >= 0 and b > 0.
constexpr std::int64_t ceil_div(std::int64_t a, std::int64_t b) {
  return a / b + (a % b != 0 ? 1 : 0);
}
constexpr std::int64_t round_up(std::int64_t a, std::int64_t b) { return ceil_div(a, b) * b; }
constexpr std::int64_t round_down(std::int64_t a, std::int64_t b) { return a / b * b; }

// The integers in [begin, end).
struct Span {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  constexpr std::int64_t size() const { return end - begin; }
  constexpr bool empty() const { return end <= begin; }
  constexpr bool contains(Span other) const { return begin <= other.begin && other.end <= end; }
  constexpr Span shifted(std::int64_t by) const { return {begin + by, end + by}; }
  constexpr Span intersect(Span other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
  bool operator==(const Span&) const = default;
};

// The least span that holds both.
constexpr Span hull(Span a, Span b) { return {std::min(a.begin, b.begin), std::max(a.end, b.end)}; }

}  // namespace flexattn
