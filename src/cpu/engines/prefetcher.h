#pragma once

// Fetching memory early, four cache lines at a time between pieces of arithmetic: a burst would
// stall the core until most of it had arrived. Memory is asked for in order and as four streams,
// which is how most CPUs' own prefetchers help most.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "core/math.h"
#include "core/memory.h"

namespace flexattn::cpu {

// The memory to fetch. What does not fit is left to the hardware.
class FetchQueue {
 public:
  static constexpr int kStreams = 4;
  static constexpr std::int64_t kCapacity = 1024;

  // As many bytes of each stream. Addresses are numbers, since whole lines pass a tensor's ends.
  struct Run {
    std::array<std::uintptr_t, kStreams> ends;
    std::int64_t bytes;
  };

  // A run of no bytes comes after the last.
  struct Walk {
    const Run* runs;
    std::int64_t stream_bytes;
    std::int64_t stride;  // The longest step with which the streams miss no line.
  };

  // With `keeps_pairs`, a queue of just two equal stretches is not cut up. Two streams share each
  // of them, a line apart, and may pass its end by a line.
  explicit FetchQueue(bool keeps_pairs = false) : keeps_pairs_(keeps_pairs) {}

  void add(const std::byte* first, std::int64_t bytes) {
    const auto address = reinterpret_cast<std::uintptr_t>(first);
    const Stretch lines{address / kCacheLine * kCacheLine,
                        (address + bytes + kCacheLine - 1) / kCacheLine * kCacheLine};
    if (bytes <= 0 || count_ == kCapacity) {
      return;
    }
    if (count_ > 0 && stretches_[count_ - 1].end - lines.begin <= kCacheLine) {
      stretches_[count_ - 1].end = lines.end;
    } else {
      stretches_[count_++] = lines;
    }
  }

  // Cuts what was added into equal streams, and empties the queue. The runs last until the next
  // call.
  Walk take();

  // Moves the runs of the last walk by `bytes`.
  void move(std::int64_t bytes) {
    for (Run* run = runs_.data(); run->bytes > 0; ++run) {
      for (std::uintptr_t& end : run->ends) {
        end += bytes;
      }
    }
  }

 private:
  struct Stretch {
    std::uintptr_t begin;
    std::uintptr_t end;

    std::int64_t bytes() const { return static_cast<std::int64_t>(end - begin); }
  };

  bool keeps_pairs_;
  std::int64_t count_ = 0;
  std::array<Stretch, kCapacity + 1> stretches_;
  std::array<Run, kCapacity + kStreams> runs_;
};

// It is small enough for a kernel to keep a copy in registers.
class Prefetcher {
 public:
  static constexpr std::int64_t kTurnBytes = FetchQueue::kStreams * kCacheLine;

  // Spreads the queue over `turns` turns.
  Prefetcher(FetchQueue& queue, std::int64_t turns) : Prefetcher(queue.take(), turns) {}
  Prefetcher(const FetchQueue::Walk& walk, std::int64_t turns) {
    next_ = walk.runs;
    rate_ = ceil_div(walk.stream_bytes << kFractionBits, std::max<std::int64_t>(turns, 1));
    stride_ = std::min<std::int64_t>(ceil_div(rate_, 1 << kFractionBits), walk.stride);
    start_run();
  }

  // For an inner loop: asks for a line of each stream. At a low rate it asks for some again. On
  // Intel's cores, decode reads memory a sixth faster if this fetches into L1 than into L2.
  [[gnu::always_inline]] void turn() { fetch(stride_); }

  // The turns that a kernel earns by reading kBytes.
  template <std::int64_t kBytes>
  [[gnu::always_inline]] void turns_for() {
    for (std::int64_t at = 0; at < kBytes; at += kTurnBytes) {
      turn();
    }
  }

  // For an outer loop: asks for each line that `turns` more turns make due.
  template <CacheLevel kLevel = CacheLevel::l1>
  [[gnu::always_inline]] void step(std::int64_t turns) {
    std::int64_t due = due_ + turns * rate_;
    if (due > 0 && stride_ != 0) {
      Prefetcher own = *this;
      for (; due > 0 && own.stride_ != 0; due -= kCacheLine << kFractionBits) {
        own.fetch<kLevel>(kCacheLine);
      }
      *this = own;
    }
    due_ = due;
  }

  // The most turns that one step() should take: two lines of each stream.
  std::int64_t turns_in_burst() const {
    return (std::int64_t{2 * kCacheLine} << kFractionBits) / std::max<std::int64_t>(rate_, 1);
  }

  // Asks for whatever the turns did not reach.
  void finish() {
    while (stride_ != 0) {
      fetch(kCacheLine);
    }
  }

 private:
  static constexpr int kFractionBits = 16;

  // Turns that come after the last run stay on one line.
  [[gnu::always_inline]] void start_run() {
    first_ = next_->ends[0];
    second_ = next_->ends[1];
    third_ = next_->ends[2];
    fourth_ = next_->ends[3];
    offset_ = next_->bytes > 0 ? -next_->bytes : -1;
    stride_ = next_++->bytes > 0 ? stride_ : 0;
  }

  template <CacheLevel kLevel>
  [[gnu::always_inline]] void fetch_line(std::uintptr_t& end) const {
    asm("" : "+r"(end));  // Or GCC keeps the four in one vector.
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    prefetch<kLevel>(reinterpret_cast<const void*>(end + offset_));
  }

  template <CacheLevel kLevel = CacheLevel::l1>
  [[gnu::always_inline]] void fetch(std::int64_t stride) {
    fetch_line<kLevel>(first_);
    fetch_line<kLevel>(second_);
    fetch_line<kLevel>(third_);
    fetch_line<kLevel>(fourth_);
    offset_ += stride;
    if (offset_ >= 0) [[unlikely]] {
      start_run();
    }
  }

  const FetchQueue::Run* next_;
  std::int64_t rate_;  // Bytes of each stream in a turn, in fixed point.
  std::int64_t due_ = 0;
  std::int64_t stride_;  // The same in whole bytes, and at most the walk's. 0 after the last run.
  std::int64_t offset_;  // From the run's ends.
  std::uintptr_t first_, second_, third_, fourth_;  // An array would stay in memory.
};

}  // namespace flexattn::cpu
