// The engine on Arm's matrix multiplication of bf16, for prefill. Quantized keys and values take
// part as on the other bf16 units.

#include "templates/simd/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/engines/bfmmla.cc"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include "cpu/engines/vector_prefill-inl.h"
#include "templates/gemm/bfmmla-inl.h"

#if HWY_TARGET == HWY_NEON
HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {
namespace {

// Totals and scores lie as the f32 engine's do, so that one writes the outputs.
constexpr std::int64_t kPitch = kQueryLanes<F32>;
// A step of packed queries, and of weights, which take the place of their four keys' scores.
constexpr std::int64_t kQueryStep = 2 * kPitch;
constexpr std::int64_t kWeightStep = kQuadDepth * kPitch;
// A step of the kernel stands for this many multiply-adds of pairs.
constexpr std::int64_t kTurnsPerStep = 32;

// Four elements of a row, padded with zeros. They are codes if the row has one scale.
template <class T>
HWY_INLINE Floats read_quad(const Row<const T>& row, std::int64_t at) {
  if constexpr (Blocked<T>) {
    const T& block = row.data[at / kBlockValues];
    Floats codes = hn::Zero(kF32);
    with_constant<kBlockVectors>(static_cast<int>(at % kBlockValues / kLanes) + 1,
                                 [&](auto n)
                                     FLEXATTN_INLINE { codes = widen_codes<n - 1>(block); });
    return hn::Mul(codes, scale_of(block));
  } else {
    return row.floats(at);
  }
}

// Two rows, as one vector for each step. A last row without a second is repeated.
template <class T>
HWY_INLINE void pack_two_rows(const RowsOf<T>& rows, std::int64_t index, float* to,
                              std::int64_t step) {
  const Row<const T> first = rows[std::min(index, rows.count - 1)];
  const Row<const T> second = rows[std::min(index + 1, rows.count - 1)];
  std::int64_t at = 0;
  if constexpr (std::is_same_v<T, BFloat16>) {
    for (; at < rows.in_place(2 * kQuadDepth); at += std::int64_t{2} * kQuadDepth, to += 2 * step) {
      const Floats a = load(reinterpret_cast<const float*>(first.data + at));
      const Floats b = load(reinterpret_cast<const float*>(second.data + at));
      store(join_halves<0>(a, b), to);
      store(join_halves<1>(a, b), to + step);
    }
  }
  if constexpr (Blocked<T>) {
    for (std::int64_t block = 0; block < rows.size / kBlockValues; ++block) {
      unroll<kBlockVectors>([&](auto i) FLEXATTN_INLINE {
        store(
            concat_as_quads(widen_codes<i>(first.data[block]), widen_codes<i>(second.data[block])),
            to);
        to += step;
      });
    }
  } else {
    for (; at < rows.size; at += kQuadDepth, to += step) {
      store(concat_as_quads(first.floats(at), second.floats(at)), to);
    }
  }
}

void pack_queries(const RowList& queries, float* to) {
  with_element(queries.dtype, [&]<class T>(T*) FLEXATTN_INLINE {
    for (std::int64_t row = 0; row < round_up(queries.count, kQuadRows); row += 2) {
      pack_two_rows<T>({queries}, row, to + 2 * row, kQueryStep);
    }
  });
}

// Each group of keys lies step by step, in the room of its rows.
void stage_quad_keys(StagedTile& tile) {
  with_rows(tile.key_rows.list(tile.seen), [&]<class T>(RowsOf<T> rows) FLEXATTN_INLINE {
    for (std::int64_t row = 0; row < round_up(rows.count, kQuadRows); row += 2) {
      float* group = tile.keys + round_down(tile.seen.begin + row, kQuadRows) * tile.key_pitch;
      pack_two_rows(rows, row, group + row % kQuadRows * 2, kQuadStepWords);
    }
    if constexpr (Quantized<T> || Blocked<T>) {
      note_key_scales(
          rows, kWidenedUnit<T>,
          reinterpret_cast<float*>(tile.room) + tile.seen.begin * scales_per_key(tile.operands));
    }
  });
}

// Eight keys against eight queries. Each of the keys' `count` scales, if they have any, covers
// `steps`.
template <bool kScaled>
HWY_INLINE void multiply_group(const float* keys, const float* queries, std::int64_t steps,
                               const float* scales, std::int64_t count, float* scores,
                               Sums<kQuadRows, 2>& rows) {
  for (std::int64_t index = 0; index < (kScaled ? count : 1); ++index) {
    QuadSums sums;
    sums.multiply(keys + index * steps * kQuadStepWords, kQuadStepWords,
                  queries + index * steps * kQueryStep, kQueryStep, steps);
    sums.to_rows(rows);
    if constexpr (kScaled) {
      rows.each([&](int row, int v, Floats& sum) FLEXATTN_INLINE {
        float* score = scores + row * kPitch + v * kLanes;
        sum = hn::MulAdd(sum, splat(scales[row * count + index]),
                         index > 0 ? load(score) : hn::Zero(kF32));
        store(sum, score);
      });
    }
  }
}

template <bool kScaled>
void multiply_quad_keys(const PanelPart& part, Span keys, const Epilogue& epilogue) {
  const StagedTile& tile = part.tile;
  const std::int64_t count = scales_per_key(tile.operands);
  const std::int64_t steps = ceil_div(steps_per_scale(tile.operands), 2);
  for (std::int64_t key = keys.begin; key < keys.end; key += kQuadRows) {
    for (int lane = 0; lane < part.vectors * kLanes; lane += kQuadRows) {
      part.ahead.step(ceil_div(tile.operands.qk_dim, kQuadDepth) * kTurnsPerStep);
      float* scores = part.scores + key * kPitch + lane;
      Sums<kQuadRows, 2> rows;
      rows.clear();
      multiply_group<kScaled>(tile.keys + key * tile.key_pitch, part.queries + 2 * lane, steps,
                              reinterpret_cast<const float*>(tile.room) + key * count, count,
                              scores, rows);
      store_scores<kPitch>(
          rows,
          {epilogue.bias != nullptr ? epilogue.bias + lane : nullptr, epilogue.bias_step,
           epilogue.scale, epilogue.largest != nullptr ? epilogue.largest + lane : nullptr},
          key - keys.begin, scores);
    }
  }
}

// Eight columns lie step by step, in half of a strip.
float* columns_at(const StagedTile& tile, std::int64_t d) {
  return tile.values + d / kQuadRows * (kTileKeys / kQuadDepth * kQuadStepWords);
}

// A zero weight does not hide a NaN, so the keys past the last are zeros.
void stage_quad_values(StagedTile& tile) {
  with_rows(tile.value_rows.list(tile.seen), [&]<class T>(RowsOf<T> rows) FLEXATTN_INLINE {
    for (std::int64_t first = 0; first < rows.count; first += kQuadDepth) {
      const std::int64_t step = (tile.seen.begin + first) / kQuadDepth;
      for (std::int64_t d = 0; d < round_up(rows.size, kQuadRows); d += kLanes) {
        Floats along_k[kQuadDepth];
        unroll<kQuadDepth>([&](auto i) FLEXATTN_INLINE {
          along_k[i] = first + i < rows.count ? read_quad(rows[first + i], d) : hn::Zero(kF32);
        });
        float* to = columns_at(tile, d) + step * kQuadStepWords + d % kQuadRows * 2;
        store_as_quads(along_k, to, to + kLanes);
      }
    }
    if constexpr (Quantized<T>) {
      fold_unit_into_scales(tile.value_rows, tile.seen, kWidenedUnit<T>);
    }
  });
}

// A step's weights fill two of its four rows of scores, so all four are read before any is written.
template <Exponential kExp>
HWY_INLINE void weigh_quads(const PanelPart& part, const Weighing& weighing) {
  constexpr int kVectors = kQueryVectors<F32>;
  const TileRows& values = part.tile.value_rows;
  const bool scaled = has_row_scales(values.dtype);
  Sums<2, kVectors> sums;  // The second row is the fine ones.
  sums.clear();
  for (const Span keys : part.segments) {
    for (std::int64_t key = keys.begin; key < keys.end; key += kQuadDepth) {
      float* rows = part.scores + key * kPitch;
      Floats weights[kVectors][kQuadDepth];
      unroll<kVectors>([&](auto v) FLEXATTN_INLINE {
        unroll<kQuadDepth>([&](auto i) FLEXATTN_INLINE {
          weights[v][i] = key + i < keys.end && v < part.vectors
                              ? load(rows + i * kPitch + v * kLanes)
                              : splat(-kInfinity);
        });
      });
      unroll<kVectors>([&](auto v) FLEXATTN_INLINE {
        if (v < round_up(part.vectors, 2)) {
          Weigher(load(weighing.shifts + v * kLanes), weighing.scale)
              .template weigh<kExp>(weights[v], &sums.at[1][v]);
          unroll<kQuadDepth>([&](auto i) FLEXATTN_INLINE {
            sums.at[0][v] = hn::Add(sums.at[0][v], weights[v][i]);
            if (scaled && key + i < keys.end) {
              weights[v][i] = hn::Mul(weights[v][i], splat(values.scales[key + i]));
            }
          });
          store_as_quads(weights[v], rows + 2 * v * kLanes, rows + (2 * v + 1) * kLanes);
        }
      });
    }
  }
  unroll<kVectors>([&](auto v) FLEXATTN_INLINE {
    store(sums.at[0][v], weighing.sums + v * kLanes);
    store(sums.at[kExp == Exponential::both ? 1 : 0][v], weighing.fine_sums + v * kLanes);
  });
}

void weigh_panel_quads(const PanelPart& part, const Weighing& weighing) {
  if (weighing.kind == Exponential::both) {
    weigh_quads<Exponential::both>(part, weighing);
  } else {
    weigh_quads<Exponential::coarse>(part, weighing);
  }
}

void add_quad_values(const PanelPart& part, const float* rescales, std::int64_t /*lost_offset*/) {
  const StagedTile& tile = part.tile;
  for (std::int64_t d = 0; d < tile.operands.v_dim; d += kQuadRows) {
    for (int lane = 0; lane < part.vectors * kLanes; lane += kQuadRows) {
      QuadSums sums;
      for (const Span keys : part.segments) {
        const std::int64_t first = keys.begin / kQuadDepth;
        const std::int64_t steps = ceil_div(keys.size(), kQuadDepth);
        part.ahead.step(steps * kTurnsPerStep);
        sums.multiply(columns_at(tile, d) + first * kQuadStepWords, kQuadStepWords,
                      part.scores + first * kWeightStep + 2 * lane, kWeightStep, steps);
      }
      Sums<kQuadRows, 2> rows;
      sums.to_rows(rows);
      rows.each([&](int row, int v, Floats sum) FLEXATTN_INLINE {
        if (const int at = lane + v * kLanes; at < part.vectors * kLanes) {
          accumulate(sum, load(rescales + at), part.totals + (d + row) * kPitch + at);
        }
      });
    }
  }
}

template <bool kScaled>
constexpr ScoreProduct kScores{.panel_rows = kPitch,
                               .vector_rows = kLanes,
                               .depth = 2,
                               .room_bytes = key_scale_bytes,
                               .pack_queries = pack_queries,
                               .stage = stage_quad_keys,
                               .finish = multiply_quad_keys<kScaled>};

constexpr ValueProduct kValues{.panel_rows = kPitch,
                               .depth = 2,
                               .stage = stage_quad_values,
                               .weigh = weigh_panel_quads,
                               .add = add_quad_values,
                               .write_rows = Packers<F32>::write_rows};

constexpr Engine kEngine{.name = "bfmmla",
                         .declines = reason_to_decline_bf16,
                         .score_product =
                             [](const Operands& operands) {
                               return scales_per_key(operands) > 0 ? &kScores<true>
                                                                   : &kScores<false>;
                             },
                         .value_product = [](const Operands& /*operands*/) { return &kValues; }};

}  // namespace

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace flexattn::cpu {
const Engine* bfmmla_engine(Isa /*isa*/) { return FLEXATTN_FOR_NEON(kEngine); }
}  // namespace flexattn::cpu
#endif
