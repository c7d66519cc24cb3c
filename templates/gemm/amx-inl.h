// The GEMM micro-kernel on AMX: sums[row][lane] += A[row][k] * B[k][lane], in bf16 pairs, with the
// operands of gemm-inl.h. Highway has no tiles, so this is inline assembly, which callers run only
// for Isa::amx, while they hold the tiles' registers.
//
// A tile is 16 rows of 16 words. A step multiplies whole tiles, so it takes 32 values of k, and
// adds their sum to the total with one rounding. Subnormal inputs and sums count as zero.

#if defined(FLEXATTN_AMX_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_AMX_INL_H
#undef FLEXATTN_AMX_INL_H
#else
#define FLEXATTN_AMX_INL_H
#endif

#include "core/math.h"
#include "templates/gemm/gemm-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

#if FLEXATTN_HAS_NATIVE_BF16

struct AmxPairs : NativePairs {
  static constexpr ExpForm kExpForm = ExpForm::by_scaling;

  // Converting takes these cores twice as long. A tie rounds up, and a NaN may be lost, but the sum
  // of the weights keeps it.
  static HWY_INLINE Floats pack_weights(Floats first, Floats second) {
    constexpr __mmask64 kLowerHalves = 0x3333333333333333;
    const __m512i uppers = _mm512_set4_epi32(0x0F0E, 0x0B0A, 0x0706, 0x0302);
    const Ints half = splat_int(0x8000);
    return as_floats(Ints{_mm512_mask_shuffle_epi8(hn::Add(as_ints(second), half).raw, kLowerHalves,
                                                   hn::Add(as_ints(first), half).raw, uppers)});
  }
};

inline constexpr std::int64_t kAmxRows = 16;
inline constexpr std::int64_t kAmxDepth = 32;

// One or two tiles side by side, which move along k. Distances are in words.
struct AmxOperand {
  const float* data;
  std::int64_t pitch;   // From row to row of a tile.
  std::int64_t second;  // From the first tile to the second.
  std::int64_t step;    // From one step along k to the next.
};

// A product calls a pause with the steps of single tiles that it has just started. Vector work that
// is done there runs beside them.
struct NoPause {
  void operator()(std::int64_t /*steps*/) const {}
};

// kRows x kColumns tiles of sums, which are in the first four registers, so only one exists at a
// time.
template <int kRows, int kColumns>
struct AmxSums {
  static_assert(kRows <= 2 && kColumns <= 2);
  static constexpr int kTiles = kRows * kColumns;

  static HWY_INLINE void clear() {
    each([](auto tile, std::int64_t, std::int64_t) FLEXATTN_INLINE { clear_tile<tile>(); });
  }

  static HWY_INLINE void load(const float* from, std::int64_t pitch) {
    each([&](auto tile, std::int64_t row, std::int64_t lane)
             FLEXATTN_INLINE { load_tile<tile>(from + row * pitch + lane, pitch); });
  }

  static HWY_INLINE void store(float* to, std::int64_t pitch) {
    each([&](auto tile, std::int64_t row, std::int64_t lane)
             FLEXATTN_INLINE { store_tile<tile>(to + row * pitch + lane, pitch); });
  }

  // Registers are not renamed, so each load comes just before its first use. Operands that come
  // from L2 load faster with kPassing, which tells L1 not to keep them.
  template <bool kPassing = false, class Pause = NoPause>
  static HWY_INLINE void multiply(AmxOperand a, AmxOperand b, std::int64_t steps,
                                  const Pause& pause = {}) {
    for (; steps > 0; --steps, a.data += a.step, b.data += b.step) {
      unroll<kRows>([&](auto row) FLEXATTN_INLINE {
        load_tile<kFirstA + row, kPassing>(a.data + row * a.second, a.pitch);
        unroll<kColumns>([&](auto column) FLEXATTN_INLINE {
          if constexpr (row == 0) {
            load_tile<kFirstB + column, kPassing>(b.data + column * b.second, b.pitch);
          }
          multiply_tiles<2 * row + column, kFirstA + row, kFirstB + column>();
        });
      });
      pause(kTiles);
    }
  }

 private:
  static constexpr int kFirstA = 4;
  static constexpr int kFirstB = 6;

  template <int kTile, bool kPassing = false>
  static HWY_INLINE void load_tile(const float* from, std::int64_t pitch) {
    if constexpr (kPassing) {
      asm volatile("tileloaddt1 (%1,%2,4), %%tmm%c0"
                   :
                   : "i"(kTile), "r"(from), "r"(pitch)
                   : "memory");
    } else {
      asm volatile("tileloadd (%1,%2,4), %%tmm%c0"
                   :
                   : "i"(kTile), "r"(from), "r"(pitch)
                   : "memory");
    }
  }

  template <int kTile>
  static HWY_INLINE void store_tile(float* to, std::int64_t pitch) {
    asm volatile("tilestored %%tmm%c0, (%1,%2,4)" : : "i"(kTile), "r"(to), "r"(pitch) : "memory");
  }

  template <int kTile>
  static HWY_INLINE void clear_tile() {
    asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
  }

  template <int kSums, int kA, int kB>
  static HWY_INLINE void multiply_tiles() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kA), "i"(kB));
  }

  // Calls body(register, first row, first lane).
  template <class Body>
  static HWY_INLINE void each(const Body& body) {
    unroll<kRows>([&](auto row) FLEXATTN_INLINE {
      unroll<kColumns>([&](auto column) FLEXATTN_INLINE {
        body(std::integral_constant<int, 2 * row + column>(), row * kAmxRows, column * kLanes);
      });
    });
  }
};

// Covers `rows` by `lanes` with AmxSums, and calls body(sums, first row, first lane) for each.
template <class Body>
HWY_INLINE void for_amx_sums(Span rows, std::int64_t lanes, const Body& body) {
  for (std::int64_t row = rows.begin; row < rows.end; row += 2 * kAmxRows) {
    with_constant<2>(rows.end - row > kAmxRows ? 2 : 1, [&](auto tall) FLEXATTN_INLINE {
      for (std::int64_t lane = 0; lane < lanes; lane += std::int64_t{2} * kLanes) {
        with_constant<2>(lanes - lane > kLanes ? 2 : 1, [&](auto wide) FLEXATTN_INLINE {
          body(AmxSums<tall, wide>(), row, lane);
        });
      }
    });
  }
}

// The whole steps that hold these values of k.
inline Span amx_window(Span values) {
  return {round_down(values.begin, kAmxDepth), round_up(values.end, kAmxDepth)};
}

#endif

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
