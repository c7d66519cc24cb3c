// Frozen weights' kernels on AMX.

#if defined(FLEXATTN_AMX_LINEAR_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_AMX_LINEAR_INL_H
#undef FLEXATTN_AMX_LINEAR_INL_H
#else
#define FLEXATTN_AMX_LINEAR_INL_H
#endif

#include "cpu/engines/engine.h"
#include "cpu/engines/vector_linear-inl.h"
#include "templates/gemm/amx-inl.h"

#if FLEXATTN_HAS_NATIVE_BF16
HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

namespace amx_linear {

inline constexpr std::int64_t kTileWords = kAmxRows * kStrip;

// One step of two strips, as two tiles that are padded with zeros.
template <Format F>
HWY_INLINE void copy_step(const Blocks& weight, std::int64_t lane, std::int64_t step, float* to) {
  const std::int64_t rows = std::min(weight.depth / 2 - step * kAmxRows, kAmxRows);
  for (const std::int64_t first : {lane, lane + kStrip}) {
    const typename F::Stored* from = linear::lane_of<F>(weight, first) + step * kTileWords;
    for (std::int64_t row = 0; row < kAmxRows; ++row, to += kStrip) {
      store(row < rows ? F::load(from + row * kStrip, 0) : hn::Zero(kF32), to);
    }
  }
}

// A strip of bf16 is a run of tiles as it lies, unless it ends within a step. Other steps are
// copied one ahead, since loading a tile that was just written would stall. Fetching the weight
// early gains nothing here.
template <Format F>
void multiply(const LinearTile& tile) {
  static_assert(kBandRows == kAmxRows);
  const Blocks& weight = tile.weight;
  const std::int64_t strip_words = weight.strip_bytes / std::int64_t{sizeof(float)};
  const std::int64_t steps = ceil_div(weight.depth, kAmxDepth);
  const std::int64_t in_place = std::is_same_v<F, NativePairs> ? weight.depth / kAmxDepth : 0;
  alignas(kCacheLine) float products[kMostTileRows * kBlock];
  alignas(kCacheLine) float copies[2][2 * kTileWords];
  const auto add = [&](auto sums, std::int64_t /*row*/, std::int64_t lane) FLEXATTN_INLINE {
    const auto* strips = reinterpret_cast<const float*>(weight.data) + lane / kStrip * strip_words;
    sums.clear();
    for (std::int64_t step = -1; step < steps; ++step) {
      if (step + 1 >= in_place && step + 1 < steps) {
        copy_step<F>(weight, lane, step + 1, copies[(step + 1) % 2]);
      }
      if (step >= 0) {
        const float* x =
            tile.x + weight.columns[step / 2] * tile.x_block_step + step % 2 * kTileWords;
        sums.template multiply<true>(
            {x, kLanes, tile.x_band_step, 0},
            step < in_place ? AmxOperand{strips + step * kTileWords, kStrip, strip_words, 0}
                            : AmxOperand{copies[step % 2], kStrip, kTileWords, 0},
            1);
      }
    }
    sums.store(products + lane, kBlock);
  };
  for_amx_sums({0, tile.rows}, round_up(tile.features, 2 * kStrip), add);
  for (std::int64_t at = 0; at < tile.rows * kBlock; at += kLanes) {
    store(hn::Add(load(products + at), load(tile.before + at)), tile.after + at);
  }
}

inline void multiply_codes(const LinearTile& tile) {
  (tile.widened ? multiply<NativePairs> : multiply<linear::PairedCodes>)(tile);
}

// A step rounds once for 32 features, so a longer chunk is within the same error bound.
inline const LinearKernels* kernels(const Operands& operands) {
  static constexpr LinearKernels kPairs{.x_dtype = DType::bf16,
                                        .tile_rows = kMostTileRows,
                                        .row_grain = kAmxRows,
                                        .chunk_blocks = 32,
                                        .registers = &kAmxRegisters,
                                        .banded = {multiply<NativePairs>, 1}};
  static constexpr LinearKernels kCodes = [] {
    LinearKernels codes = kPairs;
    codes.chunk_blocks = 2 * LinearKernels{}.chunk_blocks;  // As bf16 they fill the same room.
    codes.banded.run = multiply_codes;
    codes.widen = linear::widen_strips<linear::PairedCodes>;
    return codes;
  }();
  return operands.keys == DType::i8 ? &kCodes : &kPairs;
}

}  // namespace amx_linear

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
