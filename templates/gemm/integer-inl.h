// Micro-kernels for a few rows against i8, q8_0 or q4_0 rows that are read once, in place, and are
// multiplied as integers. The other operand, a query or a block of weights, is in 16-bit fixed
// point.
//
// A Dot is one integer instruction. Each of its 32-bit lanes adds up the products of several codes:
//   kSums                  the sums that one result takes; `total` makes it of them
//   multiply_add(a, b, s)  s plus the products in each lane
//   round(values)          to the nearest integers; anything for a value that is not finite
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
#include "templates/simd/math-inl.h"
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

template <class Dot>
HWY_INLINE void store_fixed_point(Ints numbers, std::int16_t* to) {
  hn::StoreU(Dot::arrange(hn::DemoteTo(hn::DFromV<Halves>(), numbers)), hn::DFromV<Halves>(), to);
}

// Keeps the compiler from loading what a pointer points to ahead of a loop, and then spilling it.
template <class T>
HWY_INLINE T* afresh(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

// A group's queries are packed as [32 elements][row][kQueryWords]. For q4_0 a word follows for each
// block and row: what its products are short of, since the codes are read as 8 too high.
inline constexpr std::int64_t kQueryWords = kBlockValues / 2;

// Packs one of `rows`. Returns its unit, which is NaN if an element is not finite.
template <class Dot, class T, class Q>
float pack_integer_query(const Row<const Q>& query, std::int64_t row, std::int64_t rows,
                         float* to) {
  Ints largest = as_ints(splat(0x1p-100F));
  for (std::int64_t at = 0; at < query.size; at += kLanes) {
    largest = hn::Max(largest, magnitude_bits(query.floats(at)));
  }
  const float most = hn::GetLane(as_floats(hn::MaxOfLanes(kI32, largest)));
  const Floats factor = splat(kFixedPointMost / most);
  const std::int64_t blocks = ceil_div(query.size, kBlockValues);
  for (std::int64_t block = 0; block < blocks; ++block) {
    auto* words = reinterpret_cast<std::int16_t*>(to + (block * rows + row) * kQueryWords);
    Ints sum = hn::Zero(kI32);
    for (int at = 0; at < kBlockValues; at += kLanes) {
      const Floats scaled = hn::Mul(query.floats(block * kBlockValues + at), factor);
      const Ints numbers = hn::NearestInt(Dot::in_query_order(scaled));
      store_fixed_point<Dot>(numbers, words + at);
      sum = hn::Add(sum, numbers);
    }
    if constexpr (kCodeBits<T> == 4) {
      sum = hn::Mul(hn::SumOfLanes(kI32, sum), splat_int(-8));
      to[(blocks * kQueryWords + block) * rows + row] = hn::GetLane(as_floats(sum));
    }
  }
  return std::isfinite(most) ? most / kFixedPointMost : std::numeric_limits<float>::quiet_NaN();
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

// The scales of up to kTogether blocks, for each of some keys.
inline constexpr int kTogether = 4;

template <class T, int kKeys>
class BlockScales {
 public:
  // `count` blocks, from element `at` on.
  HWY_INLINE void gather(const std::byte* const* starts, std::int64_t at, std::int64_t count) {
    const std::int64_t offset = at / kBlockValues * std::int64_t{sizeof(T)};
#if HWY_TARGET == HWY_AVX3
    if constexpr (kCodeBits<T> == 4) {
      return gather_by_permutes(starts, offset, count);
    }
#endif
    const auto copy = [&](std::int64_t first, auto blocks) FLEXATTN_INLINE {
      const std::byte* const* rows = afresh(starts);
      unroll<kKeys>([&](auto key) FLEXATTN_INLINE {
        const std::byte* row = rows[key] + offset + first * sizeof(T);
        unroll<blocks>([&](auto block) FLEXATTN_INLINE {
          // Volatile, or it would go through a vector, and take a place from the products.
          *static_cast<volatile std::uint16_t*>(&halves_[first + block][key].bits) =
              load_as<std::uint16_t>(row + block * sizeof(T), 0);
        });
      });
    };
    if (count == kTogether) {
      return copy(0, std::integral_constant<int, kTogether>());
    }
#pragma GCC unroll 1
    for (std::int64_t block = 0; block < count; ++block) {
      copy(block, std::integral_constant<int, 1>());
    }
  }

  HWY_INLINE Floats of(std::int64_t block, int vector) const {
    return widen(halves_[block] + vector * kLanes);
  }

 private:
#if HWY_TARGET == HWY_AVX3
  // One load has all four scales of a key, and reads nothing else. Each round then joins those of
  // twice as many keys.
  HWY_INLINE void gather_by_permutes(const std::byte* const* starts, std::int64_t offset,
                                     std::int64_t count) {
    static_assert(kKeys == 32 && kTogether == 4);
    constexpr int kApart = sizeof(Q4Block) / 2;
    constexpr std::uint32_t kAll = 1 | 1 << kApart | 1 << 2 * kApart | 1 << 3 * kApart;
    const __mmask32 wanted = kAll & ((2U << (count - 1) * kApart) - 1);
    const auto row = [&](int key) FLEXATTN_INLINE {
      return _mm512_maskz_loadu_epi16(wanted, starts[key] + offset);
    };
    alignas(64) static constexpr auto kPairs = [] {
      std::array<std::int16_t, 32> places{};
      for (int i = 0; i < 32; ++i) {
        places[i] = static_cast<std::int16_t>(i / 8 * kApart + i % 2 * 32);
      }
      return places;
    }();
    // A quarter of the vector for each block, which its keys fill by turns.
    const auto two = [&](int key) FLEXATTN_INLINE {
      return _mm512_permutex2var_epi16(row(key), _mm512_load_si512(kPairs.data()), row(key + 1));
    };
    const auto four = [&](int key)
                          FLEXATTN_INLINE { return _mm512_unpacklo_epi32(two(key), two(key + 2)); };
    Floats eights[4];
    unroll<4>([&](auto i) FLEXATTN_INLINE {
      eights[i] = as_floats(Ints{_mm512_unpacklo_epi64(four(8 * i), four(8 * i + 4))});
    });
    unroll<4>([&](auto block) FLEXATTN_INLINE {
      const auto pick = [&](bool odd, Floats a, Floats b)
                            FLEXATTN_INLINE { return odd ? odd_blocks(a, b) : even_blocks(a, b); };
      store(pick(block / 2, pick(block % 2, eights[0], eights[1]),
                 pick(block % 2, eights[2], eights[3])),
            reinterpret_cast<float*>(halves_[block]));
    });
  }
#endif

  HWY_ALIGN Float16 halves_[kTogether][kKeys];
};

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

  // Adds the products of `codes` and of the word that each row has, kQueryWords apart.
  template <int kWord>
  HWY_INLINE void add(const Ints (&codes)[kVectors], const float* words) {
    unroll<kRows>([&](auto row) FLEXATTN_INLINE {
      const Ints word = splat_int(load_as<std::int32_t>(words + row * kQueryWords, kWord));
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
// lanes.
inline constexpr int kKeyVectors = kSizes.integer_key_vectors;
inline constexpr int kIntegerKeys = kKeyVectors * kLanes;

template <class Dot, class T, int kRows>
HWY_INLINE void add_piece(IntegerSums<Dot, kRows, kKeyVectors>& sums,
                          const std::byte* const* starts, std::int64_t offset, const float* words) {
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
      sums.template add<word>(codes, words + 2 * (4 * kHalf + kQuad));
    });
  });
}

// lines = queries * rows^T, written up to a whole vector. The starts are valid for kIntegerKeys
// more, and a row is whole pieces.
template <class Dot, class T, int kRows, std::int64_t kPitch, class Ahead>
HWY_NOINLINE void integer_keys(const StreamBlock& block, const float* queries, const float* units,
                               Ahead& shared) {
  constexpr std::int64_t kStep = Blocked<T> ? kBlockValues : kMostSummed;
  constexpr std::int64_t kPieceValues = kPieceBytes * 8 / kCodeBits<T>;
  const std::uint64_t size = block.size;
  const float* shortfalls = queries + ceil_div(block.size, kBlockValues) * kRows * kQueryWords;
  Ahead ahead = shared;
  for (std::int64_t first = 0; first < block.count; first += kIntegerKeys) {
    const std::byte* const* starts = block.starts + first;
    Sums<kRows, kKeyVectors> totals;
    totals.clear();
    BlockScales<T, kIntegerKeys> scales;
    for (std::uint64_t at = 0, index = 0; at < size; at += kStep, ++index) {
      if constexpr (Blocked<T>) {
        if (index % kTogether == 0) {
          scales.gather(starts, at, std::min<std::int64_t>((size - at) / kStep, kTogether));
        }
      }
      IntegerSums<Dot, kRows, kKeyVectors> sums([&](int row) FLEXATTN_INLINE {
        return splat_int(kCodeBits<T> == 4 ? load_as<std::int32_t>(shortfalls, index * kRows + row)
                                           : 0);
      });
      std::int64_t offset = Blocked<T> ? index * sizeof(T) + sizeof(Float16) : at;
      const std::uint64_t end = Blocked<T> ? at + kStep : std::min(at + kStep, size);
#pragma GCC unroll 1
      for (std::uint64_t from = at; from < end; from += kPieceValues, offset += kPieceBytes) {
        ahead.template turns_for<kIntegerKeys * kPieceBytes>();
        add_piece<Dot, T>(
            sums, afresh(starts), offset,
            afresh(queries + from / kBlockValues * kRows * kQueryWords + from % kBlockValues / 2));
      }
      sums.each([&](int row, int v, Floats sum) FLEXATTN_INLINE {
        const Floats scale =
            Blocked<T> ? scales.of(index % kTogether, v) : load(block.scales + first + v * kLanes);
        // A row's scale may be so large that the query's unit has to come first.
        totals.at[row][v] = hn::MulAdd(Blocked<T> ? sum : hn::Mul(sum, splat(units[row])), scale,
                                       totals.at[row][v]);
      });
    }
    float* lines = block.lines + first;
    const std::int64_t left = block.count - first;
    totals.each([&](int row, int v, Floats total) FLEXATTN_INLINE {
      if (v == 0 || v * kLanes < left) {
        store(Blocked<T> ? hn::Mul(total, splat(units[row])) : total,
              lines + row * kPitch + v * kLanes);
      }
    });
  }
  shared = ahead;
}

// The weights of up to kWeighedKeys keys, in a unit for each row.
template <class Dot, int kRows, std::int64_t kPitch>
class FixedWeights {
 public:
  static constexpr int kVectors = kWeighedKeys / kLanes;
  static_assert(kWeighedKeys == 2 * kQueryWords);

  // What a row's largest power of two becomes.
  static constexpr float kPower = kFixedPointMost / 2;

  // A row's power is that of its largest weight times `largest_scale(vector)`, so that each is off
  // by at most 2^-15 of that. It is no less than `least`, over which any weight is finite. A hidden
  // key's product is 0, and so changes nothing. If a product is not finite, neither is the power.
  template <class Scale>
  HWY_INLINE FixedWeights(const StreamBlock& block, float least, const Scale& largest_scale) {
    const Ints count = splat_int(static_cast<std::int32_t>(block.count));
    const Ints exponent = as_ints(splat(kInfinity));
    unroll<kRows>([&](auto row) FLEXATTN_INLINE {
      Floats weights[kVectors];
      Ints power = as_ints(splat(least));
      unroll<kVectors>([&](auto v) FLEXATTN_INLINE {
        const auto counts = hn::RebindMask(kF32, hn::Lt(hn::Iota(kI32, v * kLanes), count));
        weights[v] = hn::IfThenElseZero(counts, load(block.lines + row * kPitch + v * kLanes));
        power = hn::Max(power, hn::And(as_ints(hn::Mul(weights[v], largest_scale(v))), exponent));
      });
      power = hn::MaxOfLanes(kI32, power);
      powers_[row] = hn::GetLane(as_floats(power));
      const Floats two_over_power = as_floats(hn::Sub(exponent, power));
      unroll<kVectors>([&](auto v) FLEXATTN_INLINE {
        store(hn::Mul(weights[v], two_over_power), weights_[row] + v * kLanes);
      });
    });
  }

  // total + a sum of a row's products. The unit itself could be subnormal, which is slow.
  HWY_INLINE Floats add(int row, Floats sum, Floats total) const {
    return hn::MulAdd(hn::Mul(sum, splat(1 / kPower)), splat(powers_[row]), total);
  }

  // Writes each times `scale(vector)` as [row][key].
  template <class Scale>
  HWY_INLINE void round(const Scale& scale, std::int16_t* to) const {
    unroll<kVectors>([&](auto v) FLEXATTN_INLINE {
      const Floats own = hn::Mul(scale(v), splat(kPower / 2));
      unroll<kRows>([&](auto row) FLEXATTN_INLINE {
        store_fixed_point<Dot>(Dot::round(hn::Mul(load(weights_[row] + v * kLanes), own)),
                               to + row * kWeighedKeys + v * kLanes);
      });
    });
  }

 private:
  HWY_ALIGN float weights_[kRows][kWeighedKeys];
  float powers_[kRows];
};

// The keys between two of the prefetcher's turns.
inline constexpr int kKeysInTurn = 8;

// totals += weights * two vectors of columns, whose codes are the `chunk`-th after `offset`.
template <class Dot, class T, bool kHalf, int kRows, std::int64_t kPitch, class Ahead>
HWY_INLINE void add_columns(const StreamBlock& block,
                            const FixedWeights<Dot, kRows, kPitch>& weights,
                            const std::int16_t* numbers, std::int64_t offset, int chunk,
                            float* totals, Ahead& ahead) {
  IntegerSums<Dot, kRows, 2> sums([](int) FLEXATTN_INLINE { return hn::Zero(kI32); });
  const std::byte* const* starts = afresh(block.starts);
  const std::byte* const* const end = starts + block.count;
#pragma GCC unroll 1
  do {
    ahead.turn();
    unroll<kKeysInTurn / Dot::kKeys>([&](auto step) FLEXATTN_INLINE {
      Ints codes[2];
      Dot::template columns<kCodeBits<T>, kHalf>(starts + step * Dot::kKeys, offset, chunk, codes);
      unroll<Dot::kSums>([&](auto word) FLEXATTN_INLINE {
        sums.template add<word>(codes, reinterpret_cast<const float*>(numbers + step * Dot::kKeys));
      });
    });
    numbers += kKeysInTurn;
    starts += kKeysInTurn;
  } while (starts < end);
  const std::int64_t pitch = round_up(block.size, kChunk);
  sums.each([&](int row, int v, Floats sum) FLEXATTN_INLINE {
    float* total = totals + row * pitch +
                   (kCodeBits<T> == 4 ? chunk * kLanes + v * 16 : chunk * kChunk + v * kLanes);
    store(weights.add(row, sum, load(total)), total);
  });
}

// totals += lines * rows, for at most kWeighedKeys of them. That many starts and weights can be
// read. The weights have the scales of i8 rows in them. A row of `totals` is a stored one's whole
// chunks, with 8-bit codes in the order of the Dot's columns.
template <class Dot, class T, int kRows, std::int64_t kPitch, class Ahead>
HWY_NOINLINE void integer_values(const StreamBlock& block, float* totals, Ahead& shared) {
  const StreamBlock own = block;
  Ahead ahead = shared;
  using Weights = FixedWeights<Dot, kRows, kPitch>;
  HWY_ALIGN std::int16_t numbers[Blocked<T> ? kTogether : 1][kRows * kWeighedKeys];
  if constexpr (Blocked<T>) {
    for (std::int64_t at = 0; at < own.size; at += kTogether * kBlockValues) {
      const std::int64_t blocks = std::min<std::int64_t>((own.size - at) / kBlockValues, kTogether);
      BlockScales<T, kWeighedKeys> scales;
      scales.gather(own.starts, at, blocks);
      const Weights weights(own, 0x1p-104F, [&](int v) FLEXATTN_INLINE {
        Ints largest = magnitude_bits(scales.of(0, v));
        unroll<kTogether - 1>([&](auto i) FLEXATTN_INLINE {
          largest = hn::Max(largest, magnitude_bits(scales.of(i + 1 < blocks ? i + 1 : 0, v)));
        });
        return as_floats(largest);
      });
#pragma GCC unroll 1
      for (std::int64_t i = 0; i < blocks; ++i) {
        weights.round([&](int v) FLEXATTN_INLINE { return scales.of(i, v); }, numbers[i]);
      }
      std::int64_t offset = at / kBlockValues * sizeof(T) + sizeof(Float16);
#pragma GCC unroll 1
      for (std::int64_t i = 0; i < blocks; ++i, offset += sizeof(T)) {
#pragma GCC unroll 1
        for (int chunk = 0; chunk < kBlockValues / kChunk; ++chunk) {
          add_columns<Dot, T, false>(own, weights, numbers[i], offset, chunk,
                                     totals + at + i * kBlockValues, ahead);
        }
      }
    }
  } else {
    const auto one = [](int /*vector*/) FLEXATTN_INLINE { return splat(1); };
    const Weights weights(own, 0x1p-126F, one);
    weights.round(one, numbers[0]);
    std::int64_t at = 0;
    for (; at + kChunk <= own.size; at += kChunk) {
      add_columns<Dot, T, false>(own, weights, numbers[0], at, 0, totals + at, ahead);
    }
    if constexpr (kGrain < kChunk) {
      if (at < own.size) {
        add_columns<Dot, T, true>(own, weights, numbers[0], at, 0, totals + at, ahead);
      }
    }
  }
  shared = ahead;
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
