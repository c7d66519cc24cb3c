#pragma once

// Which weights dropout drops, by the hash of src/plan/dropout.h. Like the visible pairs, they are
// one bit per score, and can be found while the scores are being multiplied.
//
// The kept weights stay as they are, within the range of f16. Dropout::factor goes to their sums.

#include "visibility.cuh"

namespace flexattn::cuda::kernel {

// As in plan::Dropout.
inline constexpr u32 kKeyStep = 0x9E3779B9;
inline constexpr u32 kFirstFactor = 0x7FEB352D;
inline constexpr u32 kSecondFactor = 0x846CA68B;

__forceinline__ u64 mix(u64 state, i64 count) {
  state += (static_cast<u64>(count) + 1) * 0x9E3779B97F4A7C15;
  state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9;
  state = (state ^ state >> 27) * 0x94D049BB133111EB;
  return state ^ state >> 31;
}

// A row's key to the hash.
__forceinline__ u64 salt_of(const Launch& launch, const Item& item, const Row& row) {
  return mix(mix(mix(launch.dropout.state, item.b), i64{row.head} + launch.head_offset),
             row.position);
}

// What a key adds to the hash.
__forceinline__ u32 stride_of(const Launch& launch, const Item& item, i64 key) {
  return static_cast<u32>(item.key_position(launch, key)) * kKeyStep;
}

__forceinline__ float dropout_factor(const Launch& launch) {
  return Config::kDrops ? launch.dropout.factor : 1;
}

// A thread's pairs of a tile. The hash fills the integer pipeline, so bits are set by additions and
// weights cleared by multiplications, which another pipeline can take.
class Dropped {
 public:
  // `start` is the low word of the row's salt plus the key's stride.
  __forceinline__ void draw(const Launch& launch, int n, int r, u32 start, u64 salt) {
    const u32 x = (start ^ start >> 16) * kFirstFactor;
    const u32 number = (x ^ x >> 15 ^ static_cast<u32>(salt >> 32)) * kSecondFactor;
    asm("{ .reg .pred drops; setp.lt.u32 drops, %1, %2; @drops add.u32 %0, %0, %3; }"
        : "+r"(words_[word_of(r)])
        : "r"(number), "r"(launch.dropout.threshold), "r"(bit_of(n, r)));
  }

  // Keeps the compiler from putting the draws off until the scores are there.
  __forceinline__ void settle() {
#pragma unroll
    for (u32& word : words_) {
      asm volatile("" : "+r"(word));
    }
  }

  // Zero if the pair is dropped.
  __forceinline__ float unless(int n, int r, float x) const { return has(n, r) ? 0 : x; }

  __forceinline__ void clear(Scores& weights) const {
#pragma unroll
    for (int i = 0; i < 2 * kRowScores && Config::kDrops; ++i) {
      if (has(i % kRowScores, i / kRowScores)) {
        weights[element_of(i % kRowScores, i / kRowScores)] *= 0;
      }
    }
  }

 private:
  static constexpr int kWords = kRowScores > 16 ? 2 : 1;

  static __forceinline__ int word_of(int r) { return r % kWords; }
  static __forceinline__ u32 bit_of(int n, int r) { return 1U << (n + r / kWords * kRowScores); }

  __forceinline__ bool has(int n, int r) const {
    return Config::kDrops && (words_[word_of(r)] & bit_of(n, r)) != 0;
  }

  u32 words_[kWords] = {};
};

// Of the thread's two rows, where the queries are the rows.
struct Salts {
  u64 rows[2];

  static __forceinline__ Salts of(const Launch& launch, const Item& item, const RowPair& rows) {
    return {{salt_of(launch, item, rows[0]), salt_of(launch, item, rows[1])}};
  }

  // For the tile from `key` on.
  __forceinline__ Dropped draw(const Launch& launch, const Item& item, int key) const {
    Dropped dropped;
    if constexpr (Config::kDrops) {
      const u32 first = stride_of(launch, item, i64{key} + column_of(0));
#pragma unroll(Config::kNewTokens ? 1 : kRowScores)
      for (int n = 0; n < kRowScores; ++n) {
        // Only new tokens have positions that do not follow each other.
        const u32 further = Config::kNewTokens
                                ? stride_of(launch, item, i64{key} + column_of(n)) - first
                                : column_of(n, 0) * kKeyStep;
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          dropped.draw(launch, n, r, static_cast<u32>(rows[r]) + first + further, rows[r]);
        }
      }
      dropped.settle();
    }
    return dropped;
  }
};

}  // namespace flexattn::cuda::kernel
