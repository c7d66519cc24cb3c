#pragma once

// Fetching memory early, two cache lines at a time between pieces of arithmetic: a burst would
// stall the core until most of it had arrived. Memory is asked for in order and as four streams,
// which is how the hardware's own prefetcher helps most.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <utility>

#include "core/math.h"
#include "core/memory.h"

namespace flexattn::cpu {

// The memory to fetch. What does not fit is left to the hardware.
class FetchQueue {
 public:
  void clear() {
    count_ = 0;
    bytes_ = 0;
  }

  // Two stretches to walk side by side.
  void add(const std::byte* first, std::int64_t first_bytes, const std::byte* second,
           std::int64_t second_bytes) {
    const std::int64_t both = std::min(first_bytes, second_bytes);
    add_run(first, second, both);
    add((first_bytes > both ? first : second) + both, std::max(first_bytes, second_bytes) - both);
  }

  void add(const std::byte* first, std::int64_t bytes) {
    add_run(first, first + bytes / 2, bytes / 2);
  }

 private:
  friend class Prefetcher;
  static constexpr std::int64_t kCapacity = 1024;

  // Four streams: the halves of two stretches. Addresses are numbers, since a walk may end past the
  // memory.
  struct Run {
    std::uintptr_t begin;
    std::uintptr_t half;
    std::uintptr_t to_second;
  };

  void add_run(const std::byte* first, const std::byte* second, std::int64_t bytes) {
    if (bytes > 0 && count_ < kCapacity) {
      const auto address = reinterpret_cast<std::uintptr_t>(first);
      const std::uintptr_t begin = address / kCacheLine * kCacheLine;
      const std::uintptr_t half =
          (address + bytes - begin + 2 * kCacheLine - 1) / (2 * kCacheLine) * kCacheLine;
      runs_[count_++] = {begin, half, reinterpret_cast<std::uintptr_t>(second) - address};
      bytes_ += static_cast<std::int64_t>(2 * half);
    }
  }

  std::int64_t count_ = 0;
  std::int64_t bytes_ = 0;  // Of one stretch of each run.
  std::array<Run, kCapacity + 1> runs_;
};

class Prefetcher {
 public:
  static constexpr std::int64_t kTurnBytes = 2 * kCacheLine;

  // Spreads the queue over `turns` turns.
  Prefetcher(FetchQueue& queue, std::int64_t turns)
      : next_(queue.runs_.data()),
        last_(next_ + queue.count_),
        rate_(ceil_div(queue.bytes_ << kFractionBits, std::max<std::int64_t>(turns, 1))),
        stride_(std::min<std::uintptr_t>(ceil_div(rate_, 1 << kFractionBits), kCacheLine)) {
    // Turns that come after the last run stay on one line.
    queue.runs_[queue.count_] = {reinterpret_cast<std::uintptr_t>(&queue), 0, 0};
    start_run();
  }

  // For an inner loop: asks for two lines. At a low rate it asks for some again.
  [[gnu::always_inline]] void turn() { fetch(stride_); }

  // The turns that a kernel earns by reading kBytes.
  template <std::int64_t kBytes>
  [[gnu::always_inline]] void turns_for() {
    for (std::int64_t at = 0; at < kBytes; at += kTurnBytes) {
      turn();
    }
  }

  // For an outer loop: asks for each line that `turns` more turns make due.
  [[gnu::always_inline]] void step(std::int64_t turns) {
    for (due_ += turns * rate_; due_ > 0 && stride_ != 0; due_ -= kCacheLine << kFractionBits) {
      fetch(kCacheLine);
    }
  }

  // Asks for whatever the turns did not reach.
  void finish() {
    while (stride_ != 0) {
      fetch(kCacheLine);
    }
  }

 private:
  static constexpr int kFractionBits = 8;
  // As __builtin_prefetch names it. On Intel's cores a fetch into L1 holds up the kernel's loads.
  static constexpr int kIntoL2 = 2;

  [[gnu::always_inline]] void start_run() {
    at_ = next_->begin;
    other_ = at_ + next_->half;
    end_ = next_ == last_ ? std::numeric_limits<std::uintptr_t>::max() : other_ + next_->half;
    to_second_ = next_->to_second;
    stride_ = next_++ == last_ ? 0 : stride_;
  }

  // The halves alternate.
  [[gnu::always_inline]] void fetch(std::uintptr_t stride) {
    // NOLINTBEGIN(performance-no-int-to-ptr)
    __builtin_prefetch(reinterpret_cast<const void*>(at_), 0, kIntoL2);
    __builtin_prefetch(reinterpret_cast<const void*>(at_ + to_second_), 0, kIntoL2);
    // NOLINTEND(performance-no-int-to-ptr)
    at_ = std::exchange(other_, at_ + stride);
    if (other_ >= end_) [[unlikely]] {
      start_run();
    }
  }

  const FetchQueue::Run* next_;
  const FetchQueue::Run* last_;
  std::int64_t rate_;  // Bytes of each stretch in a turn, in fixed point.
  std::int64_t due_ = 0;
  std::uintptr_t stride_;  // The same in whole bytes, and at most a line. 0 after the last run.
  std::uintptr_t at_ = 0;
  std::uintptr_t other_ = 0;  // Where the other half has got to.
  std::uintptr_t end_ = 0;
  std::uintptr_t to_second_ = 0;
};

}  // namespace flexattn::cpu
