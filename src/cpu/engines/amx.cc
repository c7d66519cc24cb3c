// The engine on AMX's tiles of bf16.

#include "templates/simd/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/engines/amx.cc"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include "cpu/engines/amx_backward-inl.h"
#include "cpu/engines/linear_kernels.h"
#include "cpu/engines/vector_decode-inl.h"
#include "cpu/engines/vector_prefill-inl.h"
#include "templates/gemm/amx_stream-inl.h"

#if FLEXATTN_HAS_NATIVE_BF16
HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {
namespace {

using Pack = Packers<NativePairs>;
constexpr std::int64_t kPitch = kQueryLanes<AmxPairs>;

// A step of tiles stands for this many multiply-adds of vectors.
auto pause(const PanelPart& part) {
  return [&ahead = part.ahead](std::int64_t steps)
             FLEXATTN_INLINE { ahead.step<CacheLevel::l2>(steps * 256); };
}

void multiply_panel_keys(const PanelPart& part) {
  const StagedTile& tile = part.tile;
  amx_multiply_keys(tile.keys, tile.key_pitch, part.hull(), part.queries, part.vectors * kLanes,
                    tile.operands.qk_dim, tile.scores, kPitch, pause(part));
}

// The tiles take V^T.
void stage_values(StagedTile& tile) {
  Pack::stage_values(tile);
  turn_strips(tile.values, tile.strip_step, tile.operands.v_dim, tile.seen, tile.pairs);
}

// The tiles add to the totals as they are, so those shrink in a pass of their own, which the
// shift's slack makes rare.
void add_panel_values(const PanelPart& part, const float* rescales, std::int64_t /*lost_offset*/) {
  const StagedTile& tile = part.tile;
  const std::int64_t v_dim = tile.operands.v_dim;
  for (int lane = 0; lane < part.vectors * kLanes; lane += kLanes) {
    clear_other_pairs(amx_window(part.hull()), TileMask::pairs_of(part.segments),
                      tile.scores + lane, 2 * kPitch);
    const Floats rescale = load(rescales + lane);
    const bool shrinks = !hn::AllTrue(kF32, hn::Eq(rescale, splat(1)));
    for (std::int64_t d = 0; shrinks && d < v_dim; ++d) {
      float* total = part.totals + d * kPitch + lane;
      store(hn::Mul(load(total), rescale), total);
    }
  }
  amx_add_values(tile.values, tile.strip_step, part.hull(), tile.scores, 2 * kPitch,
                 part.vectors * kLanes, v_dim, part.totals, kPitch, pause(part));
}

const ScoreProduct* score_product(const Operands& operands) {
  static constexpr ScoreProduct kProduct{.panel_rows = kPitch,
                                         .vector_rows = kLanes,
                                         .depth = 2,
                                         .key_overhead = 32,
                                         .registers = &kAmxRegisters,
                                         .pack_queries = Pack::pack_queries,
                                         .stage = Pack::copy_keys,
                                         .start = multiply_panel_keys,
                                         .finish = revisit_scores<AmxPairs>};
  return operands.keys == DType::bf16 ? &kProduct : nullptr;
}

const ValueProduct* value_product(const Operands& operands) {
  static constexpr ValueProduct kProduct{.panel_rows = kPitch,
                                         .depth = 2,
                                         .shift_slack = 3,
                                         .registers = &kAmxRegisters,
                                         .stage = stage_values,
                                         .weigh = weigh_panel<AmxPairs>,
                                         .add = add_panel_values,
                                         .write_rows = Pack::write_rows};
  return operands.values == DType::bf16 ? &kProduct : nullptr;
}

AmxStreamBlock stream_block(const DecodePart& part) {
  return {part.stored.list({0, part.keys.end}),
          part.keys,
          part.mask.pairs(),
          part.rows,
          part.lines,
          kScorePitch,
          part.room};
}

void pack_decode_queries(const RowList& queries, float* to, float* /*units*/) {
  pack_amx_queries({queries}, to);
}

template <class T>
void stream_keys_on_tiles(const DecodePart& part, const float* queries, const float* /*units*/) {
  with_constant<2>(part.rows > kAmxRows ? 2 : 1, [&](auto tiles) FLEXATTN_INLINE {
    amx_stream_keys<T, tiles, kTileKeys>(stream_block(part), queries, part.ahead);
  });
}

template <class T>
void stream_values_on_tiles(const DecodePart& part, float* totals) {
  with_constant<2>(part.rows > kAmxRows ? 2 : 1, [&](auto tiles) FLEXATTN_INLINE {
    amx_stream_values<T, tiles, kTileKeys>(stream_block(part), totals, part.ahead);
  });
}

template <class T>
struct TileDecoders {
  static constexpr DecoderTraits kTraits{kAmxStreamRows, 8 * sizeof(T), kAmxStreamRows,
                                         &kAmxRegisters};
  static constexpr KeyDecoder kKeys{kTraits, pack_decode_queries, stream_keys_on_tiles<T>};
  static constexpr ValueDecoder kValues{kTraits, Quantized<T> ? kPairedUnit<T> : 0, weigh_lines<2>,
                                        stream_values_on_tiles<T>,
                                        restore_order<T, StreamProducts::bf16_pairs>};
};

// Few rows do better on vectors.
std::pair<const KeyDecoder*, const ValueDecoder*> decoders(DType stored, std::int64_t rows) {
  if (stored == DType::bf16 && rows > kRowGroup) {
    return {&TileDecoders<BFloat16>::kKeys, &TileDecoders<BFloat16>::kValues};
  }
  if (stored == DType::i8 && rows > kRowGroup) {
    return {&TileDecoders<std::int8_t>::kKeys, &TileDecoders<std::int8_t>::kValues};
  }
  if (stored == DType::fp8_e4m3 && rows > 2) {
    return {&TileDecoders<Fp8>::kKeys, &TileDecoders<Fp8>::kValues};
  }
  return {};
}

// A strip is a run of AMX's tiles as it lies. One that ends within a step is padded in a copy.
// Fetching the weight early gains nothing here.
void multiply_on_amx(const LinearTile& tile) {
  static_assert(kBandRows == kAmxRows);
  constexpr std::int64_t kTileWords = kAmxRows * kStrip;
  const Blocks& weight = tile.weight;
  const std::int64_t strip_words = weight.strip_bytes / std::int64_t{sizeof(float)};
  const std::int64_t steps = ceil_div(weight.depth, kAmxDepth);
  const std::int64_t last_words = (weight.depth - (steps - 1) * kAmxDepth) / 2 * kStrip;
  alignas(kCacheLine) float products[kMostTileRows * kBlock];
  alignas(kCacheLine) float padded[2 * kTileWords];
  const auto multiply = [&](auto sums, std::int64_t /*row*/, std::int64_t lane) FLEXATTN_INLINE {
    const auto* strips = reinterpret_cast<const float*>(weight.data) + lane / kStrip * strip_words;
    sums.clear();
    for (std::int64_t step = 0; step < steps; ++step, strips += kTileWords) {
      const float* x =
          tile.x + weight.columns[step / 2] * tile.x_block_step + step % 2 * kTileWords;
      AmxOperand lanes{strips, kStrip, strip_words, 0};
      if (step == steps - 1 && last_words < kTileWords) {
        for (const std::int64_t i : {0, 1}) {
          float* to = padded + i * kTileWords;
          std::fill(std::copy_n(strips + i * strip_words, last_words, to), to + kTileWords, 0);
        }
        lanes = {padded, kStrip, kTileWords, 0};
      }
      sums.template multiply<true>({x, kLanes, tile.x_band_step, 0}, lanes, 1);
    }
    sums.store(products + lane, kBlock);
  };
  for_amx_sums({0, tile.rows}, round_up(tile.features, 2 * kStrip), multiply);
  for (std::int64_t at = 0; at < tile.rows * kBlock; at += kLanes) {
    store(hn::Add(load(products + at), load(tile.before + at)), tile.after + at);
  }
}

// A step rounds once for 32 features, so a longer chunk is within the same error bound.
const LinearKernels* linear_kernels(const Operands& operands) {
  static constexpr LinearKernels kKernels{.x_dtype = DType::bf16,
                                          .tile_rows = kMostTileRows,
                                          .row_grain = kAmxRows,
                                          .chunk_blocks = 32,
                                          .registers = &kAmxRegisters,
                                          .banded = {multiply_on_amx, 1}};
  return operands.keys == DType::bf16 ? &kKernels : nullptr;
}

constexpr Engine kEngine{
    .name = "amx",
    .declines = reason_to_decline_bf16,
    .score_product = score_product,
    .value_product = value_product,
    .key_decoder = [](const Operands& operands,
                      std::int64_t rows) { return decoders(operands.keys, rows).first; },
    .value_decoder = [](const Operands& operands,
                        std::int64_t rows) { return decoders(operands.values, rows).second; },
    .backward = [](const Operands& /*operands*/) { return &amx_backward::kLoops; },
    .linear = linear_kernels};

}  // namespace

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace flexattn::cpu {
const Engine* amx_engine(Isa /*isa*/) { return FLEXATTN_FOR_AVX512(kEngine); }
}  // namespace flexattn::cpu
#endif
