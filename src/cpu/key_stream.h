#pragma once

// Where an item's keys and values lie, be they dense, packed or paged, and fetching them early.

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/memory.h"
#include "cpu/panels.h"

namespace flexattn::cpu {

// Requests queued memory a few cache lines at a time, between pieces of arithmetic. All at once
// would stall the core until most of it had arrived.
class Prefetcher {
 public:
  // Has room for a tile's keys and values, row by row.
  void add(const std::byte* begin, std::int64_t bytes) {
    const auto first = reinterpret_cast<std::uintptr_t>(begin);
    if (count_ > 0 && queue_[count_ - 1].end == first) {
      queue_[count_ - 1].end += bytes;
    } else {
      queue_[count_++] = {first & ~(kCacheLine - 1), first + bytes};
    }
    bytes_ += bytes;
  }

  // Call once, after the last `add`.
  void spread_over(std::int64_t steps) {
    bytes_ = round_up(ceil_div(bytes_, std::max<std::int64_t>(steps, 1)), kCacheLine);
  }

  [[gnu::always_inline]] void step() {
    for (auto left = static_cast<std::uintptr_t>(bytes_); left > 0 && at_ < count_;) {
      Range& range = queue_[at_];
      std::uintptr_t line = range.begin;
      for (const std::uintptr_t end = std::min(range.end, line + left); line < end;
           line += kCacheLine) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie outside any object.
        __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
      }
      left -= line - range.begin;
      range.begin = line;
      at_ += line >= range.end ? 1 : 0;
    }
  }

 private:
  struct Range {
    std::uintptr_t begin;
    std::uintptr_t end;
  };

  std::array<Range, 2 * kTileKeys> queue_;
  std::int64_t count_ = 0;
  std::int64_t at_ = 0;
  std::int64_t bytes_ = 0;  // Queued, and then per step.
};

enum class Side : std::uint8_t { keys, values };

// One side of a tile, indexed from the tile's start.
struct KeyRows {
  // The entries after the last seen key repeat it, up to a whole group of kMostLanes.
  std::array<const std::byte*, kTileKeys + kMostLanes> starts;
  std::array<float, kTileKeys + kMostLanes> scales;  // Set for quantized storage.
};

class KeyStream {
 public:
  KeyStream(const Context& context, const plan::WorkItem& item);

  // Sets the rows of the tile's seen keys. Those before the request's first key are hidden and may
  // be gone, so they repeat the first key.
  void locate(Side side, const KeyTile& tile, KeyRows& rows) const;

  // Queues at most a tile of keys. Values that lie within their keys are left out.
  void queue(Side side, Span keys, Prefetcher& prefetcher) const;

 private:
  // Calls body(key, row, count) for each stretch of `keys` whose rows are evenly spaced.
  template <class Body>
  void for_each_stretch(const plan::Rows& rows, Span keys, const Body& body) const;

  const plan::Problem& problem_;
  const plan::Arguments& arguments_;
  std::int64_t request_;
  std::int64_t kv_head_;
};

}  // namespace flexattn::cpu
