#pragma once

// Where an item's keys and values lie, be they dense, packed or paged, and fetching them early.

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/memory.h"
#include "cpu/panels.h"

namespace flexattn::cpu {

inline void fill_addresses(const std::byte* first, std::int64_t step,
                           std::span<const std::byte*> addresses) {
  std::int64_t offset = 0;
  for (const std::byte*& address : addresses) {
    address = first + offset;
    offset += step;
  }
}

// Requests queued memory a few cache lines at a time, between pieces of arithmetic: all at once
// would stall the core until most of it had arrived. It walks four parts of the queue side by side,
// since one core reads several streams about a third faster than one.
class Prefetcher {
 public:
  // Memory is queued in pieces of 1 << `piece_shift` cache lines.
  explicit Prefetcher(int piece_shift) : piece_shift_(piece_shift) {}

  // What does not fit is left to the hardware.
  void add(const std::byte* begin, std::int64_t bytes) {
    const std::int64_t piece = std::int64_t{kCacheLine} << piece_shift_;
    const std::int64_t count =
        std::min((bytes + piece - 1) >> (6 + piece_shift_), kCapacity - count_);
    fill_addresses(begin, piece, {pieces_.data() + count_, static_cast<std::size_t>(count)});
    count_ += count;
  }

  // Call once, after the last `add`, with the work that the steps will add up to.
  void spread_over(std::int64_t work) {
    for (; count_ % kStreams != 0; ++count_) {
      pieces_[count_] = pieces_[count_ - 1];
    }
    count_ /= kStreams;
    turns_ = count_ << piece_shift_;
    rate_ = ceil_div(turns_ << kFractionBits, std::max<std::int64_t>(work, 1));
  }

  [[gnu::always_inline]] void step(std::int64_t work) {
    due_ += work * rate_;
    const std::int64_t end = std::min(due_ >> kFractionBits, turns_);
    for (; turn_ < end; ++turn_) {
      const std::int64_t piece = turn_ >> piece_shift_;
      const std::int64_t offset = (turn_ - (piece << piece_shift_)) * std::int64_t{kCacheLine};
      for (int stream = 0; stream < kStreams; ++stream) {
        __builtin_prefetch(pieces_[stream * count_ + piece] + offset);
      }
    }
  }

 private:
  static constexpr int kStreams = 4;
  static constexpr int kFractionBits = 16;
  static constexpr std::int64_t kCapacity = 2048;

  int piece_shift_;
  std::int64_t count_ = 0;  // Pieces queued, and then pieces in each stream.
  std::int64_t turns_ = 0;  // A turn requests one line of each stream.
  std::int64_t turn_ = 0;
  std::int64_t rate_ = 0;
  std::int64_t due_ = 0;
  std::array<const std::byte*, kCapacity> pieces_;
};

enum class Side : std::uint8_t { keys, values };

// One side of a tile, indexed from the tile's start.
struct KeyRows {
  // This many entries after the last seen key repeat it.
  static constexpr std::int64_t kPadding = 32;

  std::array<const std::byte*, kTileKeys + kPadding> starts;
  std::array<float, kTileKeys + kPadding> scales;  // Set for quantized storage.
};

class KeyStream {
 public:
  KeyStream(const Context& context, const plan::WorkItem& item);

  // Sets the rows of the tile's seen keys. Those before the request's first key are hidden and may
  // be gone, so they repeat the first key.
  void locate(Side side, const KeyTile& tile, KeyRows& rows) const;

  // Fetches the tile after `tile` in the course of `work`: after the last, the first of `next`.
  Prefetcher prefetch(const KeyTile& tile, const plan::WorkItem* next, std::int64_t work) const;

 private:
  Prefetcher prefetch(Span keys, std::int64_t work) const;
  void queue(const plan::Rows& rows, std::int64_t bytes, Span keys, Prefetcher& prefetcher) const;

  // Calls body(key, row, count) for each stretch of `keys` whose rows are evenly spaced.
  template <class Body>
  void for_each_stretch(const plan::Rows& rows, Span keys, const Body& body) const;

  const Context& context_;
  const plan::Problem& problem_;
  const plan::Arguments& arguments_;
  std::int64_t request_;
  std::int64_t kv_head_;
};

}  // namespace flexattn::cpu
