#include "cpu/engines/prefetcher.h"

namespace flexattn::cpu {

FetchQueue::Walk FetchQueue::take() {
  std::int64_t total = 0;
  for (std::int64_t index = 0; index < count_; ++index) {
    total += stretches_[index].bytes();
  }
  const bool is_pair = count_ == 2 && stretches_[0].bytes() == stretches_[1].bytes();
  const int abreast = keeps_pairs_ && is_pair ? 2 : 1;
  const int parts = kStreams / abreast;
  const std::int64_t share = round_up(ceil_div(total, parts), kCacheLine);
  // Up to three lines that are in the cache make the parts equal.
  const auto spare = reinterpret_cast<std::uintptr_t>(runs_.data()) / kCacheLine * kCacheLine;
  stretches_[count_] = {spare, spare + kStreams * kCacheLine};
  count_ = 0;

  std::array<const Stretch*, kStreams> stretch;
  std::array<std::int64_t, kStreams> done;  // Of that stretch.
  for (int part = 0; part < parts; ++part) {
    stretch[part] = part > 0 ? stretch[part - 1] : stretches_.data();
    done[part] = part > 0 ? done[part - 1] + share : 0;
    while (done[part] >= stretch[part]->bytes()) {
      done[part] -= stretch[part]++->bytes();
    }
  }
  Run* run = runs_.data();
  for (std::int64_t left = share; left > 0; left -= run++->bytes) {
    std::int64_t bytes = left;
    for (int part = 0; part < parts; ++part) {
      bytes = std::min(bytes, stretch[part]->bytes() - done[part]);
    }
    run->bytes = bytes;
    for (int part = 0; part < parts; ++part) {
      done[part] += bytes;
      for (int line = 0; line < abreast; ++line) {
        run->ends[part * abreast + line] = stretch[part]->begin + done[part] + line * kCacheLine;
      }
      if (done[part] == stretch[part]->bytes()) {
        ++stretch[part];
        done[part] = 0;
      }
    }
  }
  run->ends.fill(spare + kCacheLine);
  run->bytes = 0;
  return {runs_.data(), share, abreast * std::int64_t{kCacheLine}};
}

}  // namespace flexattn::cpu
