#include "cpu/engines/prefetcher.h"

#include <gtest/gtest.h>

#include <map>
#include <span>
#include <utility>

#include "support/random.h"

namespace flexattn::cpu {
namespace {

constexpr std::int64_t kLine = kCacheLine;

// How often the walk passes each line of `memory`.
std::map<std::int64_t, int> walked_lines(const FetchQueue::Walk& walk,
                                         std::span<const std::byte> memory) {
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
    EXPECT_EQ(walked_lines(queue.take(), {memory.get(), kBytes}), expected) << "seed " << seed;
  }
}

TEST(FetchQueue, MovesItsLastWalk) {
  const std::shared_ptr<std::byte> memory = allocate(32 * kLine);
  FetchQueue queue;
  queue.add(memory.get(), kLine);
  queue.add(memory.get() + 10 * kLine, 3 * kLine);
  const FetchQueue::Walk walk = queue.take();
  queue.move(5 * kLine);
  const std::map<std::int64_t, int> expected = {{5, 1}, {15, 1}, {16, 1}, {17, 1}};
  EXPECT_EQ(walked_lines(walk, {memory.get(), 32 * kLine}), expected);
}

TEST(FetchQueue, KeepsOnlyTwoEqualStretchesWhole) {
  constexpr std::int64_t kApart = 16;
  const std::shared_ptr<std::byte> memory = allocate(3 * kApart * kLine);
  FetchQueue queue(true);
  const auto add = [&](std::initializer_list<std::int64_t> lengths) {
    for (std::int64_t first = 0; const std::int64_t lines : lengths) {
      queue.add(memory.get() + std::exchange(first, first + kApart) * kLine, lines * kLine);
    }
  };
  for (std::int64_t lines = 1; lines < 10; ++lines) {
    std::map<std::int64_t, int> expected;
    for (std::int64_t line = 0; line < round_up(lines, 2); ++line) {
      expected[line] = expected[kApart + line] = 1;
    }
    add({lines, lines});
    EXPECT_EQ(walked_lines(queue.take(), {memory.get(), 3 * kApart * kLine}), expected) << lines;
  }
  const auto stride_of = [&](std::initializer_list<std::int64_t> lengths) {
    add(lengths);
    return queue.take().stride;
  };
  EXPECT_EQ(stride_of({8, 8}), 2 * kLine);
  EXPECT_EQ(stride_of({}), kLine);
  EXPECT_EQ(stride_of({8}), kLine);
  EXPECT_EQ(stride_of({12, 8}), kLine);
  EXPECT_EQ(stride_of({8, 8, 8}), kLine);
}

TEST(FetchQueue, DropsWhatDoesNotFit) {
  constexpr std::int64_t kBytes = 4 * FetchQueue::kCapacity * kLine;
  const std::shared_ptr<std::byte> memory = allocate(kBytes);
  FetchQueue queue;
  for (std::int64_t at = 0; at < kBytes; at += 2 * kLine) {
    queue.add(memory.get() + at, kLine);
  }
  EXPECT_EQ(walked_lines(queue.take(), {memory.get(), kBytes}).size(), FetchQueue::kCapacity);
}

}  // namespace
}  // namespace flexattn::cpu
