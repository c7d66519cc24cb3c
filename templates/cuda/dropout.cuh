#pragma once

// Which weights dropout drops, by the hash of src/plan/dropout.h.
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

__forceinline__ u64 salt_of(const Launch& launch, const Item& item, const Row& row) {
  const u64 of_head =
      mix(mix(launch.dropout.query_state, item.b), i64{row.head} + launch.head_offset);
  return mix(of_head, row.position) | 1;
}

__forceinline__ u32 key_word(const Launch& launch, const Item& item, i64 key) {
  const u64 state = launch.dropout.key_state;
  u32 x = static_cast<u32>(state) + static_cast<u32>(item.key_position(launch, key)) * kKeyStep;
  x = (x ^ x >> 16) * kFirstFactor;
  x = (x ^ x >> 15 ^ static_cast<u32>(state >> 32)) * kSecondFactor;
  return x ^ x >> 16;
}

__forceinline__ u32 number_of(u64 salt, u32 word) {
  return static_cast<u32>(salt) * word + static_cast<u32>(salt >> 32);
}

__forceinline__ float dropout_factor(const Launch& launch) {
  return Config::kDrops ? launch.dropout.factor : 1;
}

// The words of a tile's keys, where those are the columns. Eight lanes have the same columns, and
// each hashes an eighth of them. The whole warp calls both functions.
class KeyWords {
 public:
  __forceinline__ KeyWords(const Launch& launch, const Item& item, int first_key) {
#pragma unroll
    for (int i = 0; i < kCount && Config::kDrops; ++i) {
      words_[i] = key_word(launch, item, i64{first_key} + 32 * i + column_of(threadIdx.x % 32 / 4));
    }
  }

  __forceinline__ u32 of_column(int n) const {
    return __shfl_sync(kAllLanes, words_[n / 8], n % 8 * 4 + quad_lane());
  }

 private:
  static constexpr int kCount = (kRowScores + 7) / 8;

  u32 words_[kCount] = {};
};

// Of the thread's two rows, where those are the queries.
struct Salts {
  u64 rows[2];

  static __forceinline__ Salts of(const Launch& launch, const Item& item, const RowPair& rows) {
    return {{salt_of(launch, item, rows[0]), salt_of(launch, item, rows[1])}};
  }

  // A multiplication clears a weight, since comparing takes the pipeline that would select.
  __forceinline__ void drop(const Launch& launch, const KeyWords& words, Scores& weights) const {
#pragma unroll
    for (int n = 0; n < kRowScores && Config::kDrops; ++n) {
      const u32 word = words.of_column(n);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        asm("{ .reg .pred drops; setp.lt.u32 drops, %1, %2; @drops mul.f32 %0, %0, 0f00000000; }"
            : "+f"(weights[element_of(n, r)])
            : "r"(number_of(rows[r], word)), "r"(launch.dropout.threshold));
      }
    }
  }
};

// A thread's dropped pairs of a square of the backward pass, one bit each. They are found while
// the weights' gradients are being multiplied. The bits are in the order of their use, which lets
// one instruction test several.
class Dropped {
 public:
  __forceinline__ void draw(const Launch& launch, int n, int r, u64 salt, u32 word) {
    asm("{ .reg .pred drops; setp.lt.u32 drops, %1, %2; @drops add.u32 %0, %0, %3; }"
        : "+r"(bits_)
        : "r"(number_of(salt, word)), "r"(launch.dropout.threshold), "r"(bit_of(n, r)));
  }

  // Zero if the pair is dropped.
  __forceinline__ float unless(int n, int r, float x) const { return has(n, r) ? 0 : x; }

  // A row that is NaN goes to the careful kernel, so only that need keep a NaN.
  template <bool kKeepsNan>
  __forceinline__ void clear(Scores& weights) const {
#pragma unroll
    for (int i = 0; i < 2 * kRowScores && Config::kDrops; ++i) {
      float& weight = weights[element_of(i / 2, i % 2)];
      weight = has(i / 2, i % 2) ? (kKeepsNan ? weight * 0 : 0) : weight;
    }
  }

 private:
  static __forceinline__ u32 bit_of(int n, int r) { return 1U << (2 * n + r); }

  __forceinline__ bool has(int n, int r) const {
    return Config::kDrops && (bits_ & bit_of(n, r)) != 0;
  }

  u32 bits_ = 0;
};

}  // namespace flexattn::cuda::kernel
