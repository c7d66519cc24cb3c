#include "cpu/prefetcher.h"

#include <gtest/gtest.h>

#include <map>
#include <span>

#include "support/random.h"

namespace flexattn::cpu {
namespace {

constexpr std::int64_t kLine = kCacheLine;

// How often the walk passes each line of `memory`.
std::map<std::int64_t, int> walked_lines(FetchQueue& queue, std::span<const std::byte> memory) {
  const FetchQueue::Walk walk = queue.take();
  const auto base = reinterpret_cast<std::uintptr_t>(memory.data());
  std::map<std::int64_t, int> lines;
  std::int64_t bytes = 0;
  for (const FetchQueue::Run* run = walk.runs; run->bytes > 0; bytes += run++->bytes) {
    for (const std::uintptr_t end : run->ends) {
      for (std::uintptr_t at = end - run->bytes; at < end; at += walk.stride) {
        if (at - base < memory.size()) {
          ++lines[static_cast<std::int64_t>(at - base) / kLine];
        }
      }
    }
  }
  EXPECT_EQ(bytes, walk.stream_bytes);
  return lines;
}

TEST(FetchQueue, WalksEachLineOnce) {
  constexpr std::int64_t kBytes = 1 << 18;
  const std::shared_ptr<std::byte> memory = allocate(kBytes);
  FetchQueue queue;
  for (std::uint64_t seed = 0; seed < 200; ++seed) {
    test::Random random(seed);
    std::map<std::int64_t, int> expected;
    std::int64_t at = 0;
    for (std::int64_t left = random.between(0, 40); left > 0; --left) {
      at += random.pick({0, 0, 5, 64, 1000});
      const std::int64_t bytes = random.pick({0, 1, 64, 160, 4096});
      queue.add(memory.get() + at, bytes);
      for (const std::int64_t end = at + bytes; at < end; ++at) {
        expected[at / kLine] = 1;
      }
    }
    EXPECT_EQ(walked_lines(queue, {memory.get(), kBytes}), expected) << "seed " << seed;
  }
}

TEST(FetchQueue, KeepsAPairOfStretchesWhole) {
  constexpr std::int64_t kLines = 64;
  const std::shared_ptr<std::byte> memory = allocate(kLines * kLine);
  FetchQueue queue(true);
  const auto add = [&](Span lines) {
    queue.add(memory.get() + lines.begin * kLine, lines.size() * kLine);
  };
  for (std::int64_t keys = 1; keys < 10; ++keys) {
    for (std::int64_t values = 1; values < 10; ++values) {
      add({0, keys});
      add({32, 32 + values});
      std::map<std::int64_t, int> walked = walked_lines(queue, {memory.get(), kLines * kLine});
      for (std::int64_t line = 0; line < kLines; ++line) {
        const std::int64_t past = line < 32 ? line - keys : line - 32 - values;
        EXPECT_TRUE(past == 0 || (walked[line] > 0) == (past < 0))
            << "line " << line << " of " << keys << " and " << values;
      }
    }
  }
  add({0, 8});
  add({32, 40});
  EXPECT_EQ(queue.take().stream_bytes, 8 * kLine);
}

TEST(FetchQueue, DropsWhatDoesNotFit) {
  constexpr std::int64_t kBytes = 4 * FetchQueue::kCapacity * kLine;
  const std::shared_ptr<std::byte> memory = allocate(kBytes);
  FetchQueue queue;
  for (std::int64_t at = 0; at < kBytes; at += 2 * kLine) {
    queue.add(memory.get() + at, kLine);
  }
  EXPECT_EQ(walked_lines(queue, {memory.get(), kBytes}).size(), FetchQueue::kCapacity);
}

}  // namespace
}  // namespace flexattn::cpu
