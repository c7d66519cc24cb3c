// The engine on AMX's tiles of bf16.

#include "templates/simd/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/engines/amx.cc"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include "cpu/engines/amx_backward-inl.h"
#include "cpu/engines/amx_linear-inl.h"
#include "cpu/engines/vector_decode-inl.h"
#include "cpu/engines/vector_prefill-inl.h"
#include "templates/gemm/amx_stream-inl.h"

#if FLEXATTN_HAS_NATIVE_BF16
HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {
namespace {

using Pack = Packers<NativePairs>;
constexpr std::int64_t kPitch = kQueryLanes<AmxPairs>;

// Calls `body` with the pause for a product of the part. A step of one tile stands for 256
// multiply-adds of vectors, and lasts about as long as the weighing of a pair of keys.
template <class Body>
HWY_INLINE void with_pause(const PanelPart& part, const Body& body) {
  with_side_job<AmxPairs>(part, [&]<class Side>(Side& side) FLEXATTN_INLINE {
    body([&](std::int64_t steps) FLEXATTN_INLINE {
      part.ahead.step<CacheLevel::l2>(steps * 256);
      if constexpr (!std::is_same_v<Side, NoSideJob>) {
        for (; steps > 0 && side.has_work(); --steps) {
          side.weigh_pair([]() FLEXATTN_INLINE {});
        }
      }
    });
  });
}

// The tiles sum a whole row at once, so a block's scale cannot wait for its sums. Its values are
// split in two bf16 instead: their leading bits, and in the tile's room the rest, which leaves out
// at most 2^-16 of a q8_0 value, and nothing of a q4_0 one.
template <Blocked T>
void split_blocks(const RowsOf<T> rows, float* leading, float* rest, std::int64_t pitch) {
  for (std::int64_t index = 0; index < rows.count; ++index, leading += pitch, rest += pitch) {
    const T* block = rows[index].data;
    for (std::int64_t word = 0; word < rows.size / 2; word += kLanes, ++block) {
      Floats high[2];
      Floats low[2];
      unroll<2>([&](auto i) FLEXATTN_INLINE {
        const Floats values = hn::Mul(widen_codes<i>(*block), scale_of(*block));
        high[i] = hn::And(values, as_floats(splat_int(-0x10000)));
        low[i] = hn::Sub(values, high[i]);
      });
      store(concat_as_bf16(high[0], high[1]), leading + word);
      store(concat_as_bf16(low[0], low[1]), rest + word);
    }
  }
}

std::int64_t room_bytes(const Operands& operands) {
  return has_blocks(operands.keys)
             ? kTileKeys * (operands.qk_dim / 2 + kMostLanes) * std::int64_t{sizeof(float)}
             : key_scale_bytes(operands);
}

void stage_panel_keys(StagedTile& tile) {
  const RowList rows = tile.key_rows.list(tile.seen);
  const std::int64_t first = tile.seen.begin * tile.key_pitch;
  auto* rest = reinterpret_cast<float*>(tile.room);
  if (rows.dtype == DType::q8_0) {
    split_blocks<Q8Block>({rows}, tile.keys + first, rest + first, tile.key_pitch);
  } else if (rows.dtype == DType::q4_0) {
    split_blocks<Q4Block>({rows}, tile.keys + first, rest + first, tile.key_pitch);
  } else {
    Pack::copy_keys(tile);
  }
}

void multiply_panel_keys(const PanelPart& part) {
  const StagedTile& tile = part.tile;
  const auto* room = reinterpret_cast<const float*>(tile.room);
  with_pause(part, [&](const auto& pause) FLEXATTN_INLINE {
    amx_multiply_keys(tile.keys, has_blocks(tile.operands.keys) ? room : nullptr, tile.key_pitch,
                      part.hull(), part.queries, part.vectors * kLanes, tile.operands.qk_dim,
                      part.scores, kPitch, pause);
  });
}

void finish_panel_scores(const PanelPart& part, Span keys, const Epilogue& epilogue) {
  if (has_row_scales(part.tile.operands.keys)) {
    revisit_scores<AmxPairs, true>(part, keys, epilogue);
  } else {
    revisit_scores<AmxPairs>(part, keys, epilogue);
  }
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
                      part.scores + lane, 2 * kPitch);
    const Floats rescale = load(rescales + lane);
    const bool shrinks = !hn::AllTrue(kF32, hn::Eq(rescale, splat(1)));
    for (std::int64_t d = 0; shrinks && d < v_dim; ++d) {
      float* total = part.totals + d * kPitch + lane;
      store(hn::Mul(load(total), rescale), total);
    }
  }
  with_pause(part, [&](const auto& pause) FLEXATTN_INLINE {
    amx_add_values(tile.values, tile.strip_step, part.hull(), part.scores, 2 * kPitch,
                   part.vectors * kLanes, v_dim, part.totals, kPitch, pause);
  });
}

const ScoreProduct* score_product(const Operands& /*operands*/) {
  static constexpr ScoreProduct kProduct{.panel_rows = kPitch,
                                         .vector_rows = kLanes,
                                         .depth = 2,
                                         .key_overhead = 32,
                                         .registers = &kAmxRegisters,
                                         .room_bytes = room_bytes,
                                         .pack_queries = Pack::pack_queries,
                                         .stage = stage_panel_keys,
                                         .start = multiply_panel_keys,
                                         .finish = finish_panel_scores};
  return &kProduct;
}

const ValueProduct* value_product(const Operands& /*operands*/) {
  static constexpr ValueProduct kProduct{.panel_rows = kPitch,
                                         .depth = 2,
                                         .shift_slack = 3,
                                         .takes_side_jobs = true,
                                         .registers = &kAmxRegisters,
                                         .stage = stage_values,
                                         .weigh = weigh_panel<AmxPairs>,
                                         .add = add_panel_values,
                                         .write_rows = Pack::write_rows};
  return &kProduct;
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
  with_element(queries.dtype,
               [&]<class T>(T*) FLEXATTN_INLINE { pack_amx_queries<T>({queries}, to); });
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
    .linear = amx_linear::kernels};

}  // namespace

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace flexattn::cpu {
const Engine* amx_engine(Isa /*isa*/) { return FLEXATTN_FOR_AVX512(kEngine); }
}  // namespace flexattn::cpu
#endif
