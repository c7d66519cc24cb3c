// Micro-kernels for a few rows against i8, q8_0 or q4_0 rows that are read once, in place, and are
// multiplied as integers. The other operand, a query or a block of weights, is in 16-bit fixed
// point.
//
// A Dot is one integer instruction. Each of its 32-bit lanes adds up the products of several codes:
//   kSums                  the sums that one result takes; `total` makes it of them
//   multiply_add(a, b, s)  s plus the products in each lane
//   arrange(numbers)       16-bit numbers as words: two words for every four
//   in_query_order(values) every four of a query, in the order in which `arrange` takes them
//   operand<...>(quads)    lanes of four bytes, as the codes that one of those two words multiplies
//   kKeys                  the keys that one step of V takes, with kSums words of weights
//   columns<...>(...)      two vectors of their codes, with a column to a lane
//   restore_order(totals)  undoes the order of those columns, for 8-bit codes

#if defined(FLEXATTN_INTEGER_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_INTEGER_INL_H
#undef FLEXATTN_INTEGER_INL_H
#else
#define FLEXATTN_INTEGER_INL_H
#endif

#include "templates/gemm/stream-inl.h"
#include "templates/simd/quantize-inl.h"

#if HWY_TARGET != HWY_EMU128
HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

using Halves = hn::Vec<hn::Rebind<std::int16_t, hn::ScalableTag<float>>>;

// The largest fixed-point number, which also splits into two signed bytes.
inline constexpr float kFixedPointMost = 127 * 256;
// Keys are read in pieces of this many bytes.
inline constexpr int kPieceBytes = 16;
// A sum of this many products with i8 fits 32 bits.
inline constexpr std::int64_t kMostSummed = 512;
// The most keys whose weights share a unit.
inline constexpr int kWeighedKeys = 32;

template <class T>
inline constexpr int kCodeBits = std::is_same_v<T, Q4Block> ? 4 : 8;

// Where the codes from element `at` on begin. In a block type, a block begins there.
template <class T>
constexpr std::int64_t codes_offset(std::int64_t at) {
  return Blocked<T> ? at / kBlockValues * std::int64_t{sizeof(T)} + std::int64_t{sizeof(Float16)}
                    : at;
}

template <class Dot>
HWY_INLINE void store_fixed_point(Halves numbers, std::int16_t* to) {
  hn::StoreU(Dot::arrange(numbers), hn::DFromV<Halves>(), to);
}

HWY_INLINE Halves round_to_halves(Floats values) {
  return hn::DemoteTo(hn::DFromV<Halves>(), hn::NearestInt(values));
}

// A packed query is a word for every two elements of its padded row, and then for q4_0 a word for
// each block: what its products are short of, since the codes are read as 8 too high. Returns the
// unit, which is not finite if an element is not.
template <class Dot, class T, class Q>
float pack_integer_query(const Row<const Q>& row, float* to) {
  const std::int64_t padded = round_up(row.size, kBlockValues);
  Ints largest = as_ints(splat(0x1p-100F));
  for (std::int64_t at = 0; at < row.size; at += kLanes) {
    largest = hn::Max(largest, magnitude_bits(row.floats(at)));
  }
  const float most = hn::GetLane(as_floats(hn::MaxOfLanes(kI32, largest)));
  const Floats factor = splat(kFixedPointMost / most);
  for (std::int64_t block = 0; block < padded / kBlockValues; ++block) {
    Ints sum = hn::Zero(kI32);
    for (std::int64_t at = block * kBlockValues; at < (block + 1) * kBlockValues; at += kLanes) {
      const Halves numbers = round_to_halves(Dot::in_query_order(hn::Mul(row.floats(at), factor)));
      store_fixed_point<Dot>(numbers, reinterpret_cast<std::int16_t*>(to) + at);
      sum = hn::Add(sum, hn::PromoteTo(kI32, numbers));
    }
    if constexpr (kCodeBits<T> == 4) {
      to[padded / 2 + block] = std::bit_cast<float>(-8 * hn::GetLane(hn::SumOfLanes(kI32, sum)));
    }
  }
  return most / kFixedPointMost;
}

// One piece of each of a vector of rows, with a row to a lane: quads[i] has bytes 4 i to 4 i + 3.
HWY_INLINE void load_quads(const std::byte* const* starts, std::int64_t offset, Ints (&quads)[4]) {
  Ints rows[4];
  unroll<4>([&](auto i) FLEXATTN_INLINE {
    const auto piece = [&](int part) FLEXATTN_INLINE {
      return hn::LoadU(hn::Full128<std::uint8_t>(),
                       reinterpret_cast<const std::uint8_t*>(starts[4 * part + i] + offset));
    };
#if HWY_TARGET == HWY_AVX3
    __m512i all = _mm512_broadcast_i32x4(piece(0).raw);
    unroll<3>([&](auto part) FLEXATTN_INLINE {
      all = _mm512_mask_broadcast_i32x4(all, 0xF0 << 4 * part, piece(part + 1).raw);
    });
    rows[i] = Ints{all};
#elif HWY_TARGET == HWY_AVX2
    rows[i] = as_ints(hn::Combine(hn::ScalableTag<std::uint8_t>(), piece(1), piece(0)));
#else
    rows[i] = as_ints(piece(0));
#endif
  });
  const hn::ScalableTag<std::int64_t> pairs;
  unroll<2>([&](auto half) FLEXATTN_INLINE {
    const auto zip = [&](int row) FLEXATTN_INLINE {
      return hn::BitCast(pairs, half == 0 ? hn::InterleaveLower(kI32, rows[row], rows[row + 1])
                                          : hn::InterleaveUpper(kI32, rows[row], rows[row + 1]));
    };
    quads[2 * half] = as_ints(hn::InterleaveLower(pairs, zip(0), zip(2)));
    quads[2 * half + 1] = as_ints(hn::InterleaveUpper(pairs, zip(0), zip(2)));
  });
}

// The scale of the block whose codes are at `offset`, in each of kCount rows.
template <int kCount>
HWY_INLINE void gather_scales(const std::byte* const* starts, std::int64_t offset, Float16* to) {
  unroll<kCount>([&](auto i) FLEXATTN_INLINE {
    auto bits = load_as<std::uint16_t>(starts[i] + offset, -1);
    asm("" : "+r"(bits));  // Inserting it in a vector would take a place from the products.
    to[i].bits = bits;
  });
}

template <class Dot, int kRows, int kVectors>
struct IntegerSums {
  Ints at[kRows][kVectors][Dot::kSums];

  // Each row's results begin at `start(row)`.
  template <class Start>
  HWY_INLINE explicit IntegerSums(const Start& start) {
    unroll<kRows * kVectors>([&](auto i) FLEXATTN_INLINE {
      at[i / kVectors][i % kVectors][0] = hn::Zero(kI32);
      at[i / kVectors][i % kVectors][Dot::kSums - 1] = start(i / kVectors);
    });
  }

  // Adds the products of `codes` and of the word that each row has at `words`.
  template <int kWord>
  HWY_INLINE void add(const Ints (&codes)[kVectors], const float* words, std::int64_t pitch) {
    unroll<kRows>([&](auto row) FLEXATTN_INLINE {
      const Ints word = splat_int(load_as<std::int32_t>(words + row * pitch, kWord));
      unroll<kVectors>([&](auto v) FLEXATTN_INLINE {
        Ints& sum = at[row][v][kWord % Dot::kSums];
        sum = Dot::multiply_add(codes[v], word, sum);
      });
    });
  }

  // Calls body(row, vector, result) for each.
  template <class Body>
  HWY_INLINE void each(const Body& body) const {
    unroll<kRows * kVectors>([&](auto i) FLEXATTN_INLINE {
      body(i / kVectors, i % kVectors,
           hn::ConvertTo(kF32, Dot::total(at[i / kVectors][i % kVectors])));
    });
  }
};

// Keys are lanes, so that a block's scales apply to whole vectors and nothing is summed across
// lanes. Two vectors share each broadcast where the registers allow.
inline constexpr int kKeyVectors = HWY_TARGET == HWY_AVX3 ? 2 : 1;
inline constexpr int kIntegerKeys = kKeyVectors * kLanes;

template <class Dot, class T, int kRows>
HWY_INLINE void add_piece(IntegerSums<Dot, kRows, kKeyVectors>& sums,
                          const std::byte* const* starts, std::int64_t offset, const float* words,
                          std::int64_t pitch) {
  Ints quads[kKeyVectors][4];
  unroll<kKeyVectors>([&](auto v)
                          FLEXATTN_INLINE { load_quads(starts + v * kLanes, offset, quads[v]); });
  constexpr int kHalves = 8 / kCodeBits<T>;
  unroll<4 * kHalves>([&](auto i) FLEXATTN_INLINE {
    constexpr int kQuad = i / kHalves;
    constexpr int kHalf = i % kHalves;
    unroll<2>([&](auto word) FLEXATTN_INLINE {
      Ints codes[kKeyVectors];
      unroll<kKeyVectors>([&](auto v) FLEXATTN_INLINE {
        codes[v] = Dot::template operand<kCodeBits<T>, kHalf, word>(quads[v][kQuad]);
      });
      sums.template add<word>(codes, words + 2 * (4 * kHalf + kQuad), pitch);
    });
  });
}

// lines = queries * rows^T, written up to a whole vector. The starts are valid for kIntegerKeys
// more, and a row is whole pieces.
template <class Dot, class T, int kRows, std::int64_t kPitch, class Ahead>
HWY_NOINLINE void integer_keys(const StreamBlock& block, const float* queries, const float* units,
                               Ahead& shared) {
  constexpr std::int64_t kStep = Blocked<T> ? kBlockValues : kMostSummed;
  const StreamBlock own = block;
  const std::int64_t pitch = round_up(own.size, kBlockValues);
  Ahead ahead = shared;
  for (std::int64_t first = 0; first < own.count; first += kIntegerKeys) {
    const std::byte* const* starts = own.starts + first;
    HWY_ALIGN float totals[kRows][kIntegerKeys] = {};
    for (std::int64_t at = 0; at < own.size; at += kStep) {
      const std::int64_t offset = codes_offset<T>(at);
      Float16 scales[kIntegerKeys];
      if constexpr (Blocked<T>) {
        gather_scales<kIntegerKeys>(starts, offset, scales);
      }
      IntegerSums<Dot, kRows, kKeyVectors> sums([&](int row) FLEXATTN_INLINE {
        const float* shortfalls = queries + row * pitch + pitch / 2;
        return splat_int(kCodeBits<T> == 4 ? load_as<std::int32_t>(shortfalls, at / kStep) : 0);
      });
      const std::int64_t bytes =
          (Blocked<T> ? kStep : std::min(own.size - at, kStep)) * kCodeBits<T> / 8;
#pragma GCC unroll 1
      for (std::int64_t done = 0; done < bytes; done += kPieceBytes) {
        ahead.template turns_for<kIntegerKeys * kPieceBytes>();
        add_piece<Dot, T>(sums, starts, offset + done, queries + (at + done) / 2, pitch);
      }
      sums.each([&](int row, int v, Floats sum) FLEXATTN_INLINE {
        const Floats scale =
            Blocked<T> ? widen(scales + v * kLanes) : load(own.scales + first + v * kLanes);
        store(hn::MulAdd(hn::Mul(sum, splat(units[row])), scale, load(totals[row] + v * kLanes)),
              totals[row] + v * kLanes);
      });
    }
    for (std::int64_t key = 0; key < kIntegerKeys && first + key < own.count; key += kLanes) {
      unroll<kRows>([&](auto row) FLEXATTN_INLINE {
        store(load(totals[row] + key), own.lines + row * kPitch + first + key);
      });
    }
  }
  shared = ahead;
}

// The weights of up to kWeighedKeys keys in fixed point, for each row.
template <int kRows>
struct FixedWeights {
  HWY_ALIGN std::int16_t numbers[kRows][kWeighedKeys];
  float units[kRows];
};

// A row's unit follows from the exponent of its largest weight times scale, so that each is off by
// at most 2^-15 of that one. A hidden key's product is 0, and so changes nothing. If a product is
// not finite, neither is the unit.
template <class Dot, bool kScaled, int kRows, std::int64_t kPitch>
HWY_INLINE void fix_weights(const StreamBlock& block, const Float16* scales,
                            FixedWeights<kRows>& to) {
  constexpr int kVectors = kWeighedKeys / kLanes;
  constexpr float kFactor = kFixedPointMost / 2;
  constexpr std::int32_t kExponentBits = 0x7F800000;
  unroll<kRows>([&](auto row) FLEXATTN_INLINE {
    Floats products[kVectors];
    Ints largest = as_ints(splat(0x1p-112F));
    unroll<kVectors>([&](auto v) FLEXATTN_INLINE {
      products[v] = load(block.lines + row * kPitch + v * kLanes);
      if constexpr (kScaled) {
        products[v] = hn::Mul(products[v], widen(scales + v * kLanes));
      }
      const auto counts =
          hn::Lt(hn::Iota(kI32, v * kLanes), splat_int(static_cast<int>(block.count)));
      products[v] = hn::IfThenElseZero(hn::RebindMask(kF32, counts), products[v]);
      largest = hn::Max(largest, hn::And(as_ints(products[v]), splat_int(kExponentBits)));
    });
    largest = hn::MaxOfLanes(kI32, largest);
    to.units[row] = hn::GetLane(as_floats(largest)) * (1 / kFactor);
    // kFactor over that power of two.
    const Floats factor =
        as_floats(hn::Sub(hn::Add(as_ints(splat(kFactor)), as_ints(splat(1))), largest));
    unroll<kVectors>([&](auto v) FLEXATTN_INLINE {
      store_fixed_point<Dot>(round_to_halves(hn::Mul(products[v], factor)),
                             to.numbers[row] + v * kLanes);
    });
  });
}

// The keys between two of the prefetcher's turns.
inline constexpr int kKeysInTurn = 8;

// totals += weights * two vectors of columns, whose codes are the `chunk`-th after `offset`.
template <class Dot, class T, bool kHalf, int kRows, class Ahead>
HWY_INLINE void add_columns(const StreamBlock& block, const FixedWeights<kRows>& weights,
                            std::int64_t offset, int chunk, float* totals, Ahead& ahead) {
  constexpr bool kNibbles = kCodeBits<T> == 4;
  IntegerSums<Dot, kRows, 2> sums([](int) FLEXATTN_INLINE { return hn::Zero(kI32); });
  for (std::int64_t first = 0; first < block.count; first += kKeysInTurn) {
    ahead.turn();
    unroll<kKeysInTurn / Dot::kKeys>([&](auto step) FLEXATTN_INLINE {
      const std::int64_t key = first + step * Dot::kKeys;
      Ints codes[2];
      Dot::template columns<kCodeBits<T>, kHalf>(block.starts + key, offset, chunk, codes);
      unroll<Dot::kSums>([&](auto word) FLEXATTN_INLINE {
        sums.template add<word>(codes, reinterpret_cast<const float*>(weights.numbers[0] + key),
                                kWeighedKeys / 2);
      });
    });
  }
  const std::int64_t pitch = round_up(block.size, kChunk);
  sums.each([&](int row, int v, Floats sum) FLEXATTN_INLINE {
    float* total =
        totals + row * pitch + (kNibbles ? chunk * kLanes + v * 16 : chunk * kChunk + v * kLanes);
    store(hn::MulAdd(sum, splat(weights.units[row]), load(total)), total);
  });
}

// totals += lines * rows, for at most kWeighedKeys of them. That many starts and weights can be
// read. The weights have the scales of i8 rows in them. A row of `totals` is a stored one's whole
// chunks, with 8-bit codes in the order of the Dot's columns.
template <class Dot, class T, int kRows, std::int64_t kPitch, class Ahead>
HWY_NOINLINE void integer_values(const StreamBlock& block, float* totals, Ahead& shared) {
  const StreamBlock own = block;
  Ahead ahead = shared;
  if constexpr (Blocked<T>) {
    // The weights of several blocks are made together, since each is a long chain of operations.
    constexpr std::int64_t kTogether = 4;
    for (std::int64_t at = 0; at < own.size; at += kTogether * kBlockValues) {
      const std::int64_t blocks = std::min((own.size - at) / kBlockValues, kTogether);
      const auto offset = [&](std::int64_t i) { return codes_offset<T>(at + i * kBlockValues); };
      Float16 scales[kTogether][kWeighedKeys];
      FixedWeights<kRows> weights[kTogether];
#pragma GCC unroll 1
      for (std::int64_t i = 0; i < blocks; ++i) {
        gather_scales<kWeighedKeys>(own.starts, offset(i), scales[i]);
      }
#pragma GCC unroll 1
      for (std::int64_t i = 0; i < blocks; ++i) {
        fix_weights<Dot, true, kRows, kPitch>(own, scales[i], weights[i]);
      }
#pragma GCC unroll 1
      for (std::int64_t i = 0; i < blocks; ++i) {
#pragma GCC unroll 1
        for (int chunk = 0; chunk < kBlockValues / kChunk; ++chunk) {
          add_columns<Dot, T, false>(own, weights[i], offset(i), chunk,
                                     totals + at + i * kBlockValues, ahead);
        }
      }
    }
  } else {
    FixedWeights<kRows> weights;
    fix_weights<Dot, false, kRows, kPitch>(own, nullptr, weights);
    std::int64_t at = 0;
    for (; at + kChunk <= own.size; at += kChunk) {
      add_columns<Dot, T, false>(own, weights, at, 0, totals + at, ahead);
    }
    if constexpr (kGrain < kChunk) {
      if (at < own.size) {
        add_columns<Dot, T, true>(own, weights, at, 0, totals + at, ahead);
      }
    }
  }
  shared = ahead;
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
