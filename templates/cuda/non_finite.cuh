#pragma once

// Keeps an infinite or NaN value out of the rows that do not see its key.
//
// A hidden key has a weight of zero, and zero times such a value is NaN. So a Work whose sums come
// out other than finite is done a second time, with zeros in place of those values. They are then
// added to the rows that see them. All other sums get the bits that finite values would give.

#include "staging.cuh"
#include "visibility.cuh"

namespace flexattn::cuda::kernel {

// Whether all the sums of the thread's row `r` are.
template <int kCount>
__forceinline__ bool is_finite_row(const float (&sums)[kCount], int r) {
  float zeros[4] = {};
#pragma unroll
  for (int n = 0; n < kCount / 2; ++n) {
    zeros[n % 4] = fmaf(sums[element_of(n, r)], 0, zeros[n % 4]);
  }
  return (zeros[0] + zeros[1]) + (zeros[2] + zeros[3]) == 0;
}

// A score mod can hide a key too, with a score of -inf.
__forceinline__ bool may_hide_keys(Tile tile) { return ScoreMod::kDefined || tile.checks != 0; }

// One key's values, in the columns that the item takes.
class KeyValues {
 public:
  __forceinline__ KeyValues(const Launch& launch, const Item& item, u32 key)
      : launch_(launch),
        line_(key_line(launch, item, key, launch.v, launch.v_scales)),
        first_(item.column) {}

  __forceinline__ float operator[](int column) const {
    return line_.data != nullptr && first_ + column < launch_.v_dim
               ? widen(load<Storage>(line_.data + (first_ + column) * launch_.v.dim_step)) *
                     line_.scale
               : 0;
  }

  // Each lane of a warp looks at other columns.
  __forceinline__ bool lane_finds_non_finite() const {
    const int lane = late_thread() & 31;
    bool found = false;
#pragma unroll 2
    for (int column = 0; column < kVWidth; column += 32) {
      found |= !is_finite_element((*this)[column + lane]);
    }
    return found;
  }

 private:
  const Launch& launch_;
  Line line_;
  int first_;
};

// In this thread's share of the tile of values from `key` on.
template <int kThreads>
__forceinline__ bool finds_non_finite(const Launch& launch, const Item& item, u32 key) {
  bool found = false;
#pragma unroll 1
  for (u32 row = late_thread() / 32; row < kKeys; row += kThreads / 32) {
    found |= KeyValues(launch, item, key + row).lane_finds_non_finite();
  }
  return found;
}

// What the values that were left out add to each of a thread's sums. It stays in local memory.
class NonFiniteSums {
 public:
  // Notes which keys of a tile each row sees, from its scores after the mods.
  __forceinline__ void look(const Scores& scores) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      u32 seen = 0;
#pragma unroll
      for (int n = 0; n < kRowScores; ++n) {
        seen |= scores[element_of(n, r)] != -infinity() ? 1U << n : 0;
      }
      seen_[r] = seen;
    }
  }

  // Adds that tile, which is the one from `key` on. The whole warp calls this.
  __forceinline__ void add(const Launch& launch, const Item& item, u32 key) {
#pragma unroll 1
    for (int i = any_ ? kVWidth / 2 : 0; i < kVWidth / 2; ++i) {
      signs_[i] = 0;
    }
    any_ = true;
#pragma unroll 1
    for (int column = 0; column < kKeys; ++column) {
      const int n = column / 8 * 2 + column % 2;
      const u32 own = (seen_[0] >> n & 1) | (seen_[1] >> n & 1) << 1;
      const u32 rows = __shfl_sync(kAllLanes, own, column % 8 / 2, 4);
      if (__any_sync(kAllLanes, rows != 0)) {
        add_key(KeyValues(launch, item, key + column), rows);
      }
    }
  }

  __forceinline__ bool any() const { return Config::kHidesKeys && any_; }

  // For the thread's i-th sum, if there are any().
  __forceinline__ float operator[](int i) const {
    const int signs = signs_[i];
    return ((signs & kUp) != 0 ? infinity() : 0) - ((signs & kDown) != 0 ? infinity() : 0);
  }

  __forceinline__ void move_into(volatile float* sums) {
#pragma unroll 1
    for (int i = 0; i < kVWidth / 2 && any(); ++i) {
      sums[i] = sums[i] + (*this)[i];
    }
    any_ = false;
  }

 private:
  // NaN counts as both.
  static constexpr int kUp = 1;
  static constexpr int kDown = 2;

  // Bit r of `rows` says that the thread's row r sees the key.
  __forceinline__ void add_key(const KeyValues& values, u32 rows) {
    if (!__any_sync(kAllLanes, values.lane_finds_non_finite())) {
      return;
    }
#pragma unroll 1
    for (int n = 0; n < kVWidth / 4; ++n) {
      const float value = values[column_of(n, late_thread() & 3)];
      const int signs =
          is_finite_element(value) ? 0 : (value < 0 ? 0 : kUp) | (value > 0 ? 0 : kDown);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        signs_[element_of(n, r)] = signs_[element_of(n, r)] | ((rows >> r & 1) != 0 ? signs : 0);
      }
    }
  }

  volatile unsigned char signs_[kVWidth / 2];
  volatile u32 seen_[2];
  volatile bool any_ = false;
};

}  // namespace flexattn::cuda::kernel
