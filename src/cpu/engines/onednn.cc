// The two engines in which oneDNN makes prefill's products, from the vector engines' operands. It
// sets up AMX by itself.

#include "cpu/engines/onednn_tiles.h"

#include "templates/simd/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/engines/onednn.cc"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include "cpu/engines/vector_prefill-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {
namespace {

const OnednnTiles& tiles_of(const StagedTile& tile) {
  return static_cast<const OnednnTiles&>(*tile.prepared);
}

template <Format F>
void prepare(const Operands& operands, std::unique_ptr<Prepared>& prepared) {
  if (dynamic_cast<OnednnTiles*>(prepared.get()) == nullptr) {
    prepared = std::make_unique<OnednnTiles>();
  }
  static_cast<OnednnTiles&>(*prepared).prepare(operands, kQueryLanes<F>, F::kDepth);
}

template <Format F>
const char* declines(const Operands& operands) {
  if (operands.provider != GemmProvider::onednn) {
    return "the GEMM provider is builtin";
  }
  if (operands.qk_dim == 0 || operands.v_dim == 0) {
    return "a head size is 0";
  }
  if constexpr (F::kDepth == 2) {
    const auto is_bf16 = [&](DType dtype) {
      return dtype == DType::bf16 || (operands.may_round && is_compute_dtype(dtype));
    };
    static_assert(kQueryLanes<F> == 64, "onednn::Layout::pairs needs it");
    if (operands.precision() != DType::bf16 || !is_bf16(operands.keys) ||
        !is_bf16(operands.values)) {
      return "not every operand is bf16";
    }
    return OnednnTiles().prepare(operands, kQueryLanes<F>, 2) ? nullptr
                                                              : "oneDNN has no bf16 kernel here";
  }
  return nullptr;
}

// oneDNN takes K as rows without gaps,
template <Format F>
void stage_keys_without_gaps(StagedTile& tile) {
  Packers<F>::copy_keys(tile);
  tiles_of(tile).take_keys(tile);
}

// and V^T likewise.
template <Format F>
void stage_transposed_values(StagedTile& tile) {
  Packers<F>::stage_values(tile);
  constexpr std::int64_t kPitch = kTileKeys / F::kDepth;
  const std::int64_t first = round_down(tile.seen.begin / F::kDepth, kLanes);
  float* to = tiles_of(tile).transposed_values(tile) + first;
  for (std::int64_t d = 0; d < round_up(tile.operands.v_dim, kStripWords); d += kLanes) {
    const float* strip = tile.values + d / kStripWords * tile.strip_step + d % kStripWords;
    unpack_transposed(strip + first * kStripWords, kStripWords,
                      ceil_div(tile.seen.end, F::kDepth) - first, to + d * kPitch, kPitch);
  }
}

template <Format F>
void add_onednn_product(const PanelPart& part, const float* rescales, std::int64_t lost_offset) {
  const Operands& operands = part.tile.operands;
  const float* product = tiles_of(part.tile).multiply_values(part);
  const std::int64_t turns = part.hull().size() * part.vectors *
                             ceil_div(operands.qk_dim + operands.v_dim, F::kDepth) / operands.v_dim;
  for (std::int64_t d = 0; d < operands.v_dim; ++d) {
    part.ahead.step<F::kDepth == 2 ? CacheLevel::l1 : CacheLevel::l2>(turns);
    for (int lane = 0; lane < part.vectors * kLanes; lane += kLanes) {
      const std::int64_t at = d * kQueryLanes<F> + lane;
      float* total = part.totals + at;
      if (lost_offset != 0) {
        accumulate(load(product + at), load(rescales + lane), total, total + lost_offset);
      } else {
        accumulate(load(product + at), load(rescales + lane), total);
      }
    }
  }
}

template <Format F>
constexpr ScoreProduct kScores{
    .panel_rows = kQueryLanes<F>,
    .vector_rows = kLanes,
    .depth = F::kDepth,
    .cuts_panels = false,
    .prepare = prepare<F>,
    .pack_queries = Packers<F>::pack_queries,
    .stage = stage_keys_without_gaps<F>,
    .start = [](const PanelPart& part) { tiles_of(part.tile).multiply_keys(part); },
    .finish = revisit_scores<F>};

template <Format F>
constexpr ValueProduct kValues{.panel_rows = kQueryLanes<F>,
                               .depth = F::kDepth,
                               .stage = stage_transposed_values<F>,
                               .weigh = Packers<F>::weigh,
                               .add = add_onednn_product<F>,
                               .write_rows = Packers<F>::write_rows};

template <Format F>
constexpr Engine engine_of(std::string_view name) {
  return {.name = name,
          .declines = declines<F>,
          .score_product = [](const Operands& /*operands*/) { return &kScores<F>; },
          .value_product = [](const Operands& /*operands*/) { return &kValues<F>; }};
}

constexpr Engine kOnFloats = engine_of<F32>("onednn-f32");
#if FLEXATTN_HAS_NATIVE_BF16
constexpr Engine kOnPairs = engine_of<NativePairs>("onednn-bf16");
#endif

}  // namespace

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flexattn::cpu {
const Engine* onednn_f32_engine(Isa isa) { return FLEXATTN_FOR_ISA(isa, kOnFloats); }
const Engine* onednn_bf16_engine(Isa /*isa*/) { return FLEXATTN_FOR_AVX512(kOnPairs); }
}  // namespace flexattn::cpu
#endif
