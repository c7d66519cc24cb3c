// Micro-kernels for a few rows against stored rows that are read once, in place.
//
// Lanes run along the stored row, a chunk of two vectors at a time. Rows are contiguous and a whole
// number of grains long. The other operand is in whole chunks, in the order of their lanes.

#if defined(FLEXATTN_STREAM_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_STREAM_INL_H
#undef FLEXATTN_STREAM_INL_H
#else
#define FLEXATTN_STREAM_INL_H
#endif

#include "core/math.h"
#include "templates/gemm/gemm-inl.h"
#include "templates/simd/pair_rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

inline constexpr int kChunk = 2 * kLanes;

// Head sizes such as 80 end within the widest chunks, so there a row's last chunk may be a half.
inline constexpr int kGrain = std::min(kChunk, 16);

// Zeros stand in for the second half.
template <bool kHalf, class D>
HWY_INLINE hn::Vec<D> load_lanes(D lanes, const void* from) {
  const auto* first = static_cast<const hn::TFromD<D>*>(from);
  if constexpr (kHalf) {
    return hn::ZeroExtendVector(lanes, hn::LoadU(hn::Half<D>(), first));
  } else {
    return hn::LoadU(lanes, first);
  }
}

// bf16 widens fastest into its even and its odd elements; the other types into their two halves.
template <class T>
inline constexpr bool kSplitsByParity = std::is_same_v<T, BFloat16>;

template <bool kHalf, class T>
HWY_INLINE void load_chunk(const T* from, Floats& first, Floats& second) {
  if constexpr (kSplitsByParity<T>) {
    const Ints pairs = as_ints(in_order(load_lanes<kHalf>(kF32, from)));
    first = as_floats(hn::ShiftLeft<16>(pairs));
    second = as_floats(hn::And(pairs, splat_int(-0x10000)));
  } else {
    first = widen(from);
    second = kHalf ? hn::Zero(kF32) : widen(from + kLanes);
  }
}

// Round kRound of summing kLanes vectors into the lanes of one: it halves the lanes that each of
// the vectors behind `a` and `b` is spread over.
template <int kRound>
HWY_INLINE Floats fold(Floats a, Floats b) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  // Shuffles within 128 bits are the cheapest, so the rounds with the most vectors use those.
  if constexpr (kRound == 0 && HWY_TARGET == HWY_AVX2) {
    return hn::Add(hn::OddEven(b, a), hn::Shuffle2301(hn::OddEven(a, b)));
  } else if constexpr (kRound == 0) {
    return hn::Add(hn::InterleaveLower(kF32, a, b), hn::InterleaveUpper(kF32, a, b));
  } else if constexpr (kRound == 1) {
    return hn::Add(lower_pairs(a, b), upper_pairs(a, b));
  } else {
    return hn::Add(even_blocks(a, b), odd_blocks(a, b));
  }
#else
  return hn::Add(hn::ConcatEven(kF32, b, a), hn::ConcatOdd(kF32, b, a));
#endif
}

// Folds kCount vectors, which have been through kRound rounds, into one. After the last round, lane
// i is the sum of the lanes of the i-th vector.
template <int kRound, int kCount>
HWY_INLINE Floats fold_all(const Floats (&vectors)[kCount]) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    Floats folded[kCount / 2];
    unroll<kCount / 2>([&](auto i) FLEXATTN_INLINE {
      folded[i] = fold<kRound>(vectors[2 * i], vectors[2 * i + 1]);
    });
    return fold_all<kRound + 1>(folded);
  }
}

// How queries multiply stored rows.
enum class StreamProducts : std::uint8_t {
  floats,      // The queries are f32.
  bf16_pairs,  // They are bf16, as are the weights, for the native dot product.
};

// The words of one query's chunk. Packed queries are [chunk][row][word].
constexpr int query_words(StreamProducts products) {
  return products == StreamProducts::floats ? kChunk : kLanes;
}

// The keys whose weights share a word.
constexpr int weight_depth(StreamProducts products) {
  return products == StreamProducts::bf16_pairs ? 2 : 1;
}

// What products with rows of T must be multiplied by, beside those rows' scales.
template <class T, StreamProducts kProducts>
inline constexpr float kStoredUnit =
    kProducts == StreamProducts::bf16_pairs ? kPairedUnit<T> : kWidenedUnit<T>;

// sums.at[row][key] += the products of one chunk of query `row` and of stored row `key`.
template <StreamProducts kProducts, bool kHalf, class T, int kRows, int kKeys>
HWY_INLINE void dot_chunk(Sums<kRows, kKeys>& sums, const float* queries,
                          const T* const (&stored)[kKeys], std::int64_t at) {
  constexpr int kPitch = query_words(kProducts);
  if constexpr (kProducts == StreamProducts::bf16_pairs) {
#if FLEXATTN_HAS_NATIVE_BF16
    Floats chunk[kKeys];
    unroll<kKeys / 2>([&](auto i) FLEXATTN_INLINE {
      load_rows<kHalf ? kGrain : kChunk>(stored[2 * i] + at, stored[2 * i + 1] + at, chunk[2 * i],
                                         chunk[2 * i + 1]);
    });
    unroll<kRows>([&](auto row) FLEXATTN_INLINE {
      const Floats query = load(queries + row * kPitch);
      unroll<kKeys>([&](auto key) FLEXATTN_INLINE {
        sums.at[row][key] = dot_pairs(query, chunk[key], sums.at[row][key]);
      });
    });
#endif
  } else {
    Floats chunk[kKeys][2];
    unroll<kKeys>([&](auto key) FLEXATTN_INLINE {
      load_chunk<kHalf>(stored[key] + at, chunk[key][0], chunk[key][1]);
    });
    unroll<2>([&](auto half) FLEXATTN_INLINE {
      unroll<kRows>([&](auto row) FLEXATTN_INLINE {
        const Floats query = load(queries + row * kPitch + half * kLanes);
        unroll<kKeys>([&](auto key) FLEXATTN_INLINE {
          sums.at[row][key] = add_product(query, chunk[key][half], sums.at[row][key]);
        });
      });
    });
  }
}

// sums.at[row][key] = the products of query `row` and stored row `key`, still spread over the
// lanes.
template <class T, StreamProducts kProducts, int kRows, int kKeys, class Ahead>
HWY_INLINE void dot_rows(Sums<kRows, kKeys>& sums, const float* queries,
                         const std::byte* const* keys, std::int64_t size, Ahead& ahead) {
  constexpr std::int64_t kBytes = sizeof(T) * kKeys * kChunk;
  constexpr int kChunks = kEmulated ? 1 : std::max<int>(Ahead::kTurnBytes / kBytes, 1);
  const T* stored[kKeys];
  unroll<kKeys>([&](auto key)
                    FLEXATTN_INLINE { stored[key] = reinterpret_cast<const T*>(keys[key]); });
  std::int64_t at = 0;
  const auto add_chunk = [&](auto /*index*/) FLEXATTN_INLINE {
    dot_chunk<kProducts, false>(sums, queries, stored, at);
    queries += kRows * query_words(kProducts);
    at += kChunk;
  };
  sums.clear();
  while (at + kChunks * kChunk <= size) {
    ahead.template turns_for<kChunks * kBytes>();
    unroll<kChunks>(add_chunk);
  }
  if ((kChunks > 1 || kGrain < kChunk) && at < size) {
    ahead.template turns_for<kBytes>();
    while (kChunks > 1 && at + kChunk <= size) {
      add_chunk(0);
    }
    if constexpr (kGrain < kChunk) {
      if (at < size) {
        dot_chunk<kProducts, true>(sums, queries, stored, at);
      }
    }
  }
}

// sums.at[row] += weights[row] * kVectors vectors of a stored row.
template <class T, bool kHalf, int kRows, int kVectors>
HWY_INLINE void add_weighted_row(Sums<kRows, kVectors>& sums, const float* weights,
                                 std::int64_t weight_pitch, const T* stored) {
  unroll<kVectors / 2>([&](auto chunk) FLEXATTN_INLINE {
    Floats lanes[2];
    load_chunk<kHalf>(stored + chunk * kChunk, lanes[0], lanes[1]);
    unroll<kRows>([&](auto row) FLEXATTN_INLINE {
      const Floats weight = splat(weights[row * weight_pitch]);
      unroll<2>([&](auto half) FLEXATTN_INLINE {
        Floats& sum = sums.at[row][2 * chunk + half];
        sum = add_product(weight, lanes[half], sum);
      });
    });
#if HWY_TARGET == HWY_AVX2
    asm volatile("" : "+r"(weights));  // Broadcasting again is cheaper than a spilled sum.
#endif
  });
}

// The same for two stored rows, whose weights are a pair of bf16. The second's chunks are
// `second_step` apart.
#if FLEXATTN_HAS_NATIVE_BF16
template <class T, bool kHalf, int kRows, int kVectors>
HWY_INLINE void add_weighted_pair(Sums<kRows, kVectors>& sums, const float* weights,
                                  std::int64_t weight_pitch, const T* first, const T* second,
                                  std::int64_t second_step) {
  Floats lanes[kVectors];
  unroll<kVectors / 2>([&](auto i) FLEXATTN_INLINE {
    load_columns<kHalf ? kGrain : kChunk>(first + i * kChunk, second + i * second_step,
                                          lanes[2 * i], lanes[2 * i + 1]);
  });
  unroll<kRows>([&](auto row) FLEXATTN_INLINE {
    const Floats weight = splat(weights[row * weight_pitch]);
    unroll<kVectors>([&](auto vector) FLEXATTN_INLINE {
      sums.at[row][vector] = dot_pairs(weight, lanes[vector], sums.at[row][vector]);
    });
  });
}
#endif

// Rows go through the kernels below this many at a time, against keys that are still in L1.
inline constexpr int kRowGroup = kSizes.stream_rows;
// The sums that they keep in registers.
inline constexpr int kSums = kSizes.stream_sums;

// Some stored rows, and the lines of a group of rows: one score or weight for each stored row.
struct StreamBlock {
  const std::byte* const* starts;  // Valid up to a whole vector of rows.
  std::int64_t count;
  std::int64_t size;  // Of a stored row.
  float* lines;
  const float* scales;  // Of quantized rows.
};

// lines = queries * rows^T, written up to a whole vector.
template <class Stored, class T, StreamProducts kProducts, int kRows, std::int64_t kPitch,
          class Ahead>
HWY_NOINLINE void stream_keys(const StreamBlock& block, const float* queries, Ahead& shared) {
  constexpr int kKeys = kSums == 16 || kRows == 1 ? 4 : 2;
  const StreamBlock own = block;  // Copies stay in registers.
  Ahead ahead = shared;
  Floats parts[kRows][kLanes / kKeys];
  for (std::int64_t first = 0; first < own.count; first += kLanes) {
#pragma GCC unroll 1
    for (int part = 0; part < kLanes / kKeys; ++part) {
      Sums<kRows, kKeys> sums;
      dot_rows<T, kProducts>(sums, queries, own.starts + first + part * kKeys, own.size, ahead);
      unroll<kRows>([&](auto row)
                        FLEXATTN_INLINE { parts[row][part] = fold_all<0>(sums.at[row]); });
    }
    for (int row = 0; row < kRows; ++row) {
      Floats sum = fold_all<std::countr_zero(unsigned{kKeys})>(parts[row]);
      if constexpr (Quantized<Stored>) {
        sum =
            hn::Mul(sum, hn::Mul(load(own.scales + first), splat(kStoredUnit<Stored, kProducts>)));
      }
      store(sum, own.lines + row * kPitch + first);
    }
  }
  shared = ahead;
}

// One pass of stream_values, for kVectors vectors from `at` on.
template <class T, int kDepth, int kRows, int kVectors, std::int64_t kPitch, bool kHalf = false,
          class Ahead>
HWY_INLINE void stream_value_pass(const StreamBlock& block, std::int64_t at, float* totals,
                                  Ahead& ahead) {
  constexpr std::int64_t kBytes = sizeof(T) * kVectors * kLanes;
  constexpr int kKeys = kEmulated ? kDepth : std::clamp<int>(Ahead::kTurnBytes / kBytes, 2, 4);
  const std::int64_t pitch = round_up(block.size, kChunk);
  const auto total = [&](int row, int vector)
                         FLEXATTN_INLINE { return totals + row * pitch + at + vector * kLanes; };
  Sums<kRows, kVectors> sums;
  sums.each([&](int row, int vector, Floats& sum)
                FLEXATTN_INLINE { sum = kDepth == 2 ? load(total(row, vector)) : hn::Zero(kF32); });
  const float* weights = block.lines;
  const std::byte* const* starts = block.starts;
  const auto next = [&]() FLEXATTN_INLINE { return reinterpret_cast<const T*>(*starts++) + at; };
  const auto add = [&](auto /*index*/) FLEXATTN_INLINE {
    const T* first = next();
    if constexpr (kDepth == 1) {
      add_weighted_row<T, kHalf>(sums, weights++, kPitch, first);
    } else {
      add_weighted_pair<T, kHalf>(sums, weights++, kPitch, first, next(), kChunk);
    }
  };
  std::int64_t left = block.count;
  for (; left >= kKeys; left -= kKeys) {
    ahead.template turns_for<kKeys * kBytes>();
    unroll<kKeys / kDepth>(add);
  }
  for (; left >= kDepth; left -= kDepth) {
    add(0);
  }
  if constexpr (kDepth == 2) {
    // Repeating the last row would turn an infinite value into NaN.
    static constexpr T kZeros[kChunk] = {};
    if (left > 0) {
      add_weighted_pair<T, kHalf>(sums, weights, kPitch, next(), kZeros, 0);
    }
  }
  sums.each([&](int row, int vector, Floats sum) FLEXATTN_INLINE {
    store(kDepth == 2 ? sum : hn::Add(load(total(row, vector)), sum), total(row, vector));
  });
}

// totals += lines * rows, in `columns`, which start at a whole chunk. A row of `totals` is a stored
// one's whole chunks. Precise weights are summed from zero, which keeps the rounding error small.
// Pairs of bf16 are not, so their bits do not depend on where blocks end.
template <class T, int kDepth, int kRows, std::int64_t kPitch, class Ahead>
HWY_NOINLINE void stream_values(const StreamBlock& block, Span columns, float* totals,
                                Ahead& shared) {
  Ahead ahead = shared;
  std::int64_t at = columns.begin;
  if constexpr (4 * kRows <= kSums) {
    for (; at + 2 * kChunk <= columns.end; at += 2 * kChunk) {
      stream_value_pass<T, kDepth, kRows, 4, kPitch>(block, at, totals, ahead);
    }
  }
  for (; at + kChunk <= columns.end; at += kChunk) {
    stream_value_pass<T, kDepth, kRows, 2, kPitch>(block, at, totals, ahead);
  }
  if constexpr (kGrain < kChunk) {
    if (at < columns.end) {
      stream_value_pass<T, kDepth, kRows, 2, kPitch, true>(block, at, totals, ahead);
    }
  }
  shared = ahead;
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
