// Micro-kernels for a few rows against stored rows that are read once, in place.
//
// Lanes run along the stored row, a chunk of two vectors at a time. Rows are contiguous and a whole
// number of chunks long. The other operand is in the order of a chunk's lanes.

#if defined(FLEXATTN_STREAM_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_STREAM_INL_H
#undef FLEXATTN_STREAM_INL_H
#else
#define FLEXATTN_STREAM_INL_H
#endif

#include "core/math.h"
#include "templates/gemm-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

inline constexpr int kChunk = 2 * kLanes;

// The rows that one pass along the head size takes. They stay in L1 for its length, while it
// fetches the next ones there.
inline constexpr std::int64_t kValueBlock = 32;

// bf16 widens fastest into its even and its odd elements; the other types into their two halves.
template <class T>
inline constexpr bool kSplitsByParity = std::is_same_v<T, BFloat16>;

template <class T>
HWY_INLINE void load_chunk(const T* from, Floats& first, Floats& second) {
  if constexpr (kSplitsByParity<T>) {
    const Ints pairs = as_ints(in_order(load(reinterpret_cast<const float*>(from))));
    first = as_floats(hn::ShiftLeft<16>(pairs));
    second = as_floats(hn::And(pairs, splat_int(-0x10000)));
  } else if constexpr (std::is_same_v<T, Fp8>) {
    const hn::ScalableTag<std::int16_t> halves;
    const hn::Half<decltype(halves)> half;
    const auto bits = fp8_as_f16(halves, from);
    first = widen_f16(hn::LowerHalf(half, bits));
    second = widen_f16(hn::UpperHalf(half, bits));
  } else {
    first = widen(from);
    second = widen(from + kLanes);
  }
}

// Lane i of the result is the sum of the lanes of vectors[i].
HWY_INLINE Floats sum_each(const float* vectors) {
  Floats level[kLanes];
  unroll<kLanes>([&](auto i) FLEXATTN_INLINE { level[i] = load(vectors + i * kLanes); });
  unroll<std::countr_zero(unsigned{kLanes})>([&](auto round) FLEXATTN_INLINE {
    unroll<(kLanes / 2 >> round)>([&](auto i) FLEXATTN_INLINE {
      const Floats a = level[2 * i];
      const Floats b = level[2 * i + 1];
#if HWY_TARGET == HWY_AVX2
      // Shuffles that cross AVX2's halves are slow, so only the last round has one.
      if constexpr (round == 0) {
        level[i] = hn::Add(hn::OddEven(b, a), hn::Shuffle2301(hn::OddEven(a, b)));
      } else if constexpr (round == 1) {
        const hn::ScalableTag<double> pairs;
        const auto x = hn::BitCast(pairs, a);
        const auto y = hn::BitCast(pairs, b);
        level[i] = hn::Add(as_floats(hn::InterleaveLower(pairs, x, y)),
                           as_floats(hn::InterleaveUpper(pairs, x, y)));
      } else {
        level[i] = hn::Add(hn::ConcatUpperLower(kF32, b, a), hn::ConcatLowerUpper(kF32, b, a));
      }
#else
      level[i] = hn::Add(hn::ConcatEven(kF32, b, a), hn::ConcatOdd(kF32, b, a));
#endif
    });
  });
  return level[0];
}

// How queries multiply stored rows.
enum class Products : std::uint8_t {
  floats,      // The queries are f32.
  bf16_pairs,  // They are bf16 as stored, for the native dot product.
  integers,    // They are i16 in fixed point, against i8 rows: twice the products per operation.
};

// Fixed point keeps 15 bits of a row's largest element, so its error is below that of i8 storage.
// Returns the unit, which is NaN if an element is not finite. Sums fit 32 bits up to this size.
inline constexpr std::int64_t kMostFixedPointSize = 1024;

template <class Q>
float to_fixed_point(const Row<const Q>& row, std::int64_t padded, std::int16_t* to) {
  Floats largest = splat(0x1p-100F);
  Floats poison = hn::Zero(kF32);
  for (std::int64_t at = 0; at < padded; at += kLanes) {
    largest = hn::Max(largest, hn::Abs(row.floats(at)));
    poison = hn::MulAdd(row.floats(at), hn::Zero(kF32), poison);
  }
  const float most = hn::GetLane(hn::MaxOfLanes(kF32, largest));
  const hn::Rebind<std::int16_t, hn::ScalableTag<float>> halves;
  for (std::int64_t at = 0; at < padded; at += kLanes) {
    const Floats scaled = hn::Mul(row.floats(at), splat(32767 / most));
    hn::StoreU(hn::DemoteTo(halves, hn::NearestInt(scaled)), halves, to + at);
  }
  return most / 32767 + hn::GetLane(hn::SumOfLanes(kF32, poison));
}

// sums.at[row][key] = the products of query `row` and stored row `key`, still spread over the
// lanes.
template <class T, Products kProducts, int kRows, int kKeys>
HWY_INLINE void dot_rows(Sums<kRows, kKeys>& sums, const float* queries, std::int64_t query_pitch,
                         const std::byte* const* keys, std::int64_t size) {
  const T* stored[kKeys];
  unroll<kKeys>([&](auto key)
                    FLEXATTN_INLINE { stored[key] = reinterpret_cast<const T*>(keys[key]); });
  sums.clear();
  for (std::int64_t at = 0; at < size; at += kChunk) {
    if constexpr (kProducts == Products::integers) {
      const hn::ScalableTag<std::int16_t> halves;
      const hn::Rebind<std::int8_t, decltype(halves)> bytes;
      hn::Vec<decltype(halves)> chunk[kKeys];
      unroll<kKeys>([&](auto key) FLEXATTN_INLINE {
        chunk[key] = hn::PromoteTo(halves, hn::LoadU(bytes, stored[key] + at));
      });
      unroll<kRows>([&](auto row) FLEXATTN_INLINE {
        const auto query = hn::BitCast(halves, in_order(load(queries + row * query_pitch)));
        unroll<kKeys>([&](auto key) FLEXATTN_INLINE {
          Ints odd = hn::Zero(kI32);
          const Ints even = hn::ReorderWidenMulAccumulate(kI32, query, chunk[key],
                                                          as_ints(sums.at[row][key]), odd);
          sums.at[row][key] = in_order(as_floats(hn::Add(even, odd)));
        });
      });
      queries += kLanes;
    } else if constexpr (kProducts == Products::bf16_pairs) {
#if FLEXATTN_HAS_NATIVE_BF16
      sums.each([&](int row, int key, Floats& sum) FLEXATTN_INLINE {
        sum = dot_pairs(load(queries + row * query_pitch),
                        load(reinterpret_cast<const float*>(stored[key] + at)), sum);
      });
      queries += kLanes;
#endif
    } else {
      Floats chunk[kKeys][2];
      unroll<kKeys>([&](auto key) FLEXATTN_INLINE {
        load_chunk(stored[key] + at, chunk[key][0], chunk[key][1]);
      });
      unroll<2>([&](auto half) FLEXATTN_INLINE {
        unroll<kRows>([&](auto row) FLEXATTN_INLINE {
          const Floats query = load(queries + row * query_pitch + half * kLanes);
          unroll<kKeys>([&](auto key) FLEXATTN_INLINE {
            sums.at[row][key] = add_product(query, chunk[key][half], sums.at[row][key]);
          });
        });
      });
      queries += kChunk;
    }
  }
  if constexpr (kProducts == Products::integers) {
    sums.each([](int, int, Floats& sum)
                  FLEXATTN_INLINE { sum = hn::ConvertTo(kF32, as_ints(sum)); });
  }
}

// sums.at[row] += weights[row] * kVectors vectors of a stored row, from half kHalf of a chunk on.
template <class T, int kHalf, int kRows, int kVectors>
HWY_INLINE void add_weighted_row(Sums<kRows, kVectors>& sums, const float* weights,
                                 std::int64_t weight_pitch, const T* stored) {
  constexpr int kChunks = (kHalf + kVectors + 1) / 2;
  Floats lanes[2 * kChunks];
  unroll<kChunks>([&](auto i) FLEXATTN_INLINE {
    load_chunk(stored + i * kChunk, lanes[2 * i], lanes[2 * i + 1]);
  });
  unroll<kRows>([&](auto row) FLEXATTN_INLINE {
    const Floats weight = splat(weights[row * weight_pitch]);
    unroll<kVectors>([&](auto vector) FLEXATTN_INLINE {
      sums.at[row][vector] = add_product(weight, lanes[kHalf + vector], sums.at[row][vector]);
    });
  });
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
