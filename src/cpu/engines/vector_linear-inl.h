// Frozen weights' kernels on the vector micro-kernel, for any Format.

#if defined(FLEXATTN_VECTOR_LINEAR_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_VECTOR_LINEAR_INL_H
#undef FLEXATTN_VECTOR_LINEAR_INL_H
#else
#define FLEXATTN_VECTOR_LINEAR_INL_H
#endif

#include "core/math.h"
#include "core/memory.h"
#include "cpu/engines/linear_kernels.h"
#include "templates/gemm/gemm-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

namespace linear {

inline constexpr int kTileRows = kSizes.linear_rows;
inline constexpr int kTileVectors = kSizes.linear_vectors;
inline constexpr int kTileLanes = kTileVectors * kLanes;

inline constexpr int kUnroll = kEmulated ? 1 : kQuad;

// Short tiles run side by side, which keeps enough sums independent and reads several strips at
// once, as memory likes.
constexpr int tiles_abreast(int rows) {
  return kEmulated ? 1 : std::min<int>(rows == 1 ? 4 : rows == 2 ? 2 : 1, kBlock / kTileLanes);
}

// A is f32, and B is pairs of bf16 that are widened as they are loaded.
struct WidenedPairs : F32 {
  using Stored = Bf16Pair;
  static constexpr int kDepth = 2;
  static constexpr int kWords = 2;
  static constexpr std::int32_t kUpper = -0x10000;

  static HWY_INLINE Floats load(const Bf16Pair* b, int word) {
    const auto* words = reinterpret_cast<const float*>(b);
    if (word == 0) {
      return as_floats(hn::ShiftLeft<16>(as_ints(hn::LoadU(kF32, words))));
    }
#if HWY_TARGET == HWY_AVX2
    // The compiler would keep the first word's load and the mask in registers, and the tallest tile
    // has none to spare.
    using Vector = std::int32_t[kLanes];
    alignas(Floats) static constexpr Vector kMasks = {kUpper, kUpper, kUpper, kUpper,
                                                      kUpper, kUpper, kUpper, kUpper};
    Floats upper;
    asm volatile("vmovups %2, %0; vandps %1, %0, %0"
                 : "=&x"(upper.raw)
                 : "m"(kMasks), "m"(*reinterpret_cast<const Vector*>(words)));
    return upper;
#else
    return hn::And(as_floats(splat_int(kUpper)), hn::LoadU(kF32, words));
#endif
  }
};

#if FLEXATTN_HAS_NATIVE_BF16
// A is pairs of bf16, and B is two rows of a strip of i8, which bf16 holds exactly.
struct PairedCodes : NativePairs {
  using Stored = std::array<std::int8_t, 2>;

  static HWY_INLINE Floats load(const Stored* b, int /*word*/) {
    static_assert(kLanes == kStrip);
    const auto* codes = reinterpret_cast<const std::int8_t*>(b);
    return as_floats(Ints{_mm512_permutex2var_epi16(as_ints(widen(codes)).raw, upper_halves(),
                                                    as_ints(widen(codes + kStrip)).raw)});
  }

 private:
  static HWY_INLINE __m512i upper_halves() {
    return hn::Add(hn::Mul(hn::Iota(kI32, 0), splat_int(0x20002)), splat_int(0x210001)).raw;
  }
};
#endif

// Where a lane's first step lies.
template <Format F>
HWY_INLINE const typename F::Stored* lane_of(const Blocks& blocks, std::int64_t lane) {
  return reinterpret_cast<const typename F::Stored*>(blocks.data +
                                                     lane / kStrip * blocks.strip_bytes) +
         lane % kStrip;
}

// The lanes from `first` on of a tile.
template <Format F, int kRows, int kFetches, bool kFetchesRows>
HWY_INLINE void multiply_lanes(const LinearTile& tile, std::int64_t first) {
  using Stored = typename F::Stored;
  constexpr int kAbreast = tiles_abreast(kRows);
  constexpr int kWidth = kAbreast * kTileLanes;
  constexpr std::int64_t kRowWords = kBlock * F::kWords / F::kDepth;
  // The passes over the lanes share the fetching of the next tile's rows between them.
  constexpr std::int64_t kShare = kTileRows * kRowWords * kWidth / kBlock;
  constexpr std::int64_t kQuadShare = kShare * kQuad / kBlock;
  constexpr std::int64_t kLineWords = kCacheLine / sizeof(float);

  Sums<kRows, kTileVectors> sums[kAbreast];
  LaneOperand<Stored> lanes[kAbreast];
  const std::int64_t vector_step =
      kLanes == kStrip ? tile.weight.strip_bytes / std::int64_t{sizeof(Stored)} : kLanes;
  unroll<kAbreast>([&](auto i) FLEXATTN_INLINE {
    sums[i].clear();
    lanes[i] = {lane_of<F>(tile.weight, first + i * kTileLanes), kStrip, vector_step};
  });
  const std::int64_t ahead_strip = tile.ahead_strip_bytes;
  const std::int64_t ahead_step = tile.ahead_step;
  const std::byte* ahead = tile.ahead + first / kStrip * ahead_strip;

  const float* const before = tile.before + first;
  if constexpr (kFetchesRows) {
    unroll<kRows>([&](auto row) FLEXATTN_INLINE {
      unroll<ceil_div(kWidth, kLineWords)>(
          [&](auto line) FLEXATTN_INLINE { prefetch(before + row * kBlock + line * kLineWords); });
    });
  }

  std::int64_t depth = tile.weight.depth;
  for (const std::int32_t column : tile.weight.columns) {
    const float* x = tile.x + column * tile.x_block_step;
    const float* next = x + (kFetchesRows ? kRows * kRowWords + first / kWidth * kShare : 0);
    const float* const end = x + std::min(depth, kBlock) * F::kWords / F::kDepth;
    depth -= kBlock;
    do {
      if constexpr (kFetchesRows) {
        unroll<ceil_div(kQuadShare, kLineWords)>(
            [&](auto line) FLEXATTN_INLINE { prefetch(next + line * kLineWords); });
        next += kQuadShare;
      }
      unroll<kFetches>([&](auto) FLEXATTN_INLINE {
        unroll<ceil_div(kWidth, kStrip)>([&](auto strip) FLEXATTN_INLINE {
          // L1 has no room for a chunk that is not yet needed.
          prefetch<CacheLevel::l2>(ahead + strip * ahead_strip);
        });
        ahead += ahead_step;
      });
#pragma GCC unroll kUnroll
      for (int step = 0; step < kQuad / F::kDepth; ++step) {
        unroll<kAbreast>([&](auto i) FLEXATTN_INLINE {
          BroadcastOperand rows{x, kRowWords, 1};
          multiply_step<F>(sums[i], rows, lanes[i]);
        });
        x += F::kWords;
      }
    } while (x != end);
  }

  float* const after = tile.after + first;
  unroll<kAbreast>([&](auto i) FLEXATTN_INLINE {
    sums[i].each([&](int row, int vector, Floats& sum) FLEXATTN_INLINE {
      const std::int64_t at = row * kBlock + i * kTileLanes + vector * kLanes;
      store(hn::Add(sum, load(before + at)), after + at);
    });
  });
}

template <Format F, int kRows, int kFetches, bool kFetchesRows>
void multiply_tile(const LinearTile& tile) {
  for (std::int64_t first = 0; first < tile.features; first += tiles_abreast(kRows) * kTileLanes) {
    multiply_lanes<F, kRows, kFetches, kFetchesRows>(tile, first);
  }
}

template <Format F>
void widen_strips(const Blocks& blocks, std::int64_t features, float* to) {
  const std::int64_t steps = blocks.depth / F::kDepth;
  for (std::int64_t lane = 0; lane < round_up(features, kTileLanes); lane += kStrip) {
    const typename F::Stored* from = lane_of<F>(blocks, lane);
    for (std::int64_t step = 0; step < steps; ++step, from += kStrip) {
      unroll<F::kWords>([&](auto word) FLEXATTN_INLINE {
        unroll<kStrip / kLanes>([&](auto i) FLEXATTN_INLINE {
          store(F::load(from + i * kLanes, word), to + i * kLanes);
        });
        to += kStrip;
      });
    }
  }
}

// `Reused` is how the kernels for many rows read the weight: as F, or once it is widened.
template <Format F, Format Reused, int... kIndex>
constexpr LinearKernels make_kernels(std::integer_sequence<int, kIndex...> /*rows*/) {
  constexpr int kLines = kQuad / F::kDepth * kStrip * sizeof(typename F::Stored) / kCacheLine;
  LinearKernels kernels{
      .x_dtype = F::kWords == F::kDepth ? DType::f32 : DType::bf16,
      .tile_rows = kTileRows,
      .streaming = {LinearKernel{multiply_tile<F, kIndex + 1, kLines, false>, kLines}...}};
  kernels.reusing[kTileRows - 2] = {multiply_tile<Reused, kTileRows - 1, 1, true>, 1};
  kernels.reusing[kTileRows - 1] = {multiply_tile<Reused, kTileRows, 1, true>, 1};
  if constexpr (!std::is_same_v<F, Reused>) {
    kernels.widen = widen_strips<F>;
  }
  return kernels;
}

template <Format F, Format Reused = F32>
inline constexpr LinearKernels kKernels =
    make_kernels<F, Reused>(std::make_integer_sequence<int, kTileRows>());

}  // namespace linear

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
