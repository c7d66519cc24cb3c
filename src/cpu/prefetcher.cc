#include "cpu/prefetcher.h"

namespace flexattn::cpu {

FetchQueue::Walk FetchQueue::take() {
  std::int64_t total = 0;
  for (std::int64_t index = 0; index < count_; ++index) {
    total += stretches_[index].bytes();
  }
  const std::int64_t share = round_up(ceil_div(total, kStreams), kCacheLine);
  // Up to three lines that are in the cache make the streams equal.
  const auto spare = reinterpret_cast<std::uintptr_t>(runs_.data()) / kCacheLine * kCacheLine;
  stretches_[count_] = {spare, spare + kStreams * kCacheLine};
  count_ = 0;

  std::array<const Stretch*, kStreams> stretch;
  std::array<std::int64_t, kStreams> done;  // Of that stretch.
  for (int stream = 0; stream < kStreams; ++stream) {
    stretch[stream] = stream > 0 ? stretch[stream - 1] : stretches_.data();
    done[stream] = stream > 0 ? done[stream - 1] + share : 0;
    while (done[stream] >= stretch[stream]->bytes()) {
      done[stream] -= stretch[stream]++->bytes();
    }
  }
  Run* run = runs_.data();
  for (std::int64_t left = share; left > 0; left -= run++->bytes) {
    std::int64_t bytes = left;
    for (int stream = 0; stream < kStreams; ++stream) {
      bytes = std::min(bytes, stretch[stream]->bytes() - done[stream]);
    }
    run->bytes = bytes;
    for (int stream = 0; stream < kStreams; ++stream) {
      done[stream] += bytes;
      run->ends[stream] = stretch[stream]->begin + done[stream];
      if (done[stream] == stretch[stream]->bytes()) {
        ++stretch[stream];
        done[stream] = 0;
      }
    }
  }
  run->ends.fill(spare + kCacheLine);
  run->bytes = 0;
  return {runs_.data(), share};
}

}  // namespace flexattn::cpu
