// The backward pass's loops on the vector micro-kernel, for any Format.

#if defined(FLEXATTN_VECTOR_BACKWARD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_VECTOR_BACKWARD_INL_H
#undef FLEXATTN_VECTOR_BACKWARD_INL_H
#else
#define FLEXATTN_VECTOR_BACKWARD_INL_H
#endif

#include "cpu/engines/backward_loops.h"
#include "templates/gemm/gemm-inl.h"
#include "templates/simd/math-inl.h"
#include "templates/simd/pack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

namespace backward {

// Calls `body` with the rows as RowsOf their element type.
template <class Body>
HWY_INLINE void with_rows(const RowList& rows, const Body& body) {
  with_element(rows.dtype, [&]<class T>(T*) FLEXATTN_INLINE { body(RowsOf<T>{rows}); });
}

template <int kDepth>
void pack_panel(const RowList& rows, float* to) {
  with_rows(rows,
            [&](auto list) FLEXATTN_INLINE { pack_transposed<kDepth>(list, to, kPanelLanes); });
}

template <int kDepth>
void pack_keys(const RowList& rows, Matrix to) {
  with_rows(rows, [&](auto list) FLEXATTN_INLINE { pack_rows<kDepth>(list, to.data, to.pitch); });
}

template <int kDepth>
void pack_summed_keys(const RowList& rows, std::int64_t first, std::uint64_t /*pairs*/, Matrix to) {
  with_rows(rows, [&](auto list) FLEXATTN_INLINE {
    pack_strips<kDepth>(list, to.data + first / kDepth * kStripWords, to.pitch);
  });
}

template <int kDepth>
void pack_summed_rows(const RowList& rows, Matrix to) {
  if constexpr (kDepth == 1) {
    pack_keys<1>(rows, to);
  } else {
    // The strips of two rows, side by side, are one row of pairs.
    with_rows(rows, [&](auto list)
                        FLEXATTN_INLINE { pack_strips<2>(list, to.data, kStripWords, to.pitch); });
  }
}

inline void dot_rows(const RowList& a, const RowList& b, float* out) {
  with_rows(a, [&](auto left) FLEXATTN_INLINE {
    const decltype(left) right{b};
    const std::int64_t whole = std::min(a.in_place(kLanes), b.in_place(kLanes));
    for (int row = 0; row < a.count; ++row) {
      Floats sum = hn::Zero(kF32);
      std::int64_t at = 0;
      for (; at < whole; at += kLanes) {
        sum = hn::MulAdd(widen(left[row].data + at), widen(right[row].data + at), sum);
      }
      for (; at < a.size; at += kLanes) {
        sum = hn::MulAdd(left[row].floats(at), right[row].floats(at), sum);
      }
      out[row] = hn::GetLane(hn::SumOfLanes(kF32, sum));
    }
  });
}

inline bool all_finite(const RowList& rows) {
  Floats spoilt = hn::Zero(kF32);
  with_rows(rows, [&](auto list) FLEXATTN_INLINE {
    const auto note = [&](Floats values) FLEXATTN_INLINE {
      spoilt = hn::Or(spoilt, hn::Mul(values, hn::Zero(kF32)));
    };
    const std::int64_t whole = list.in_place(4 * kLanes);
    for (std::int64_t index = 0; index < list.count; ++index) {
      const auto row = list[index];
      std::int64_t at = 0;
      for (; at < whole; at += std::int64_t{4} * kLanes) {
        unroll<4>([&](auto i) FLEXATTN_INLINE { note(widen(row.data + at + i * kLanes)); });
      }
      for (; at < row.size; at += kLanes) {
        note(row.floats(at));
      }
    }
  });
  return hn::AllTrue(kF32, hn::Eq(spoilt, hn::Zero(kF32)));
}

template <class Body>
HWY_INLINE void with_width(std::int64_t lanes, const Body& body) {
  with_constant<kPanelVectors>(static_cast<int>(ceil_div(lanes, kLanes)), body);
}

template <int kRows, int kVectors>
HWY_INLINE void store_sums(Sums<kRows, kVectors>& sums, Matrix to, bool add) {
  const auto at = [&](int row, int v) FLEXATTN_INLINE {
    return to.data + row * to.pitch + std::int64_t{v} * kLanes;
  };
  if (add) {
    sums.each([&](int row, int v, Floats& sum)
                  FLEXATTN_INLINE { sum = hn::Add(sum, load(at(row, v))); });
  }
  sums.each([&](int row, int v, Floats sum) FLEXATTN_INLINE { store(sum, at(row, v)); });
}

template <Format F>
void multiply_keys(const TileMask& mask, int queries, Matrix keys, const float* panel,
                   std::int64_t dim, float* tile) {
  // A float32 sum's error grows with its length.
  constexpr std::int64_t kChain = 128;
  const std::int64_t steps = ceil_div(dim, F::kDepth);
  const auto* lanes = reinterpret_cast<const typename F::Stored*>(panel);
  with_width(queries, [&](auto width) FLEXATTN_INLINE {
    constexpr int kRows = kernel_rows(width);
    for (std::int64_t at = 0; at == 0 || at < steps; at += kChain) {
      for (const Span segment : mask.segments()) {
        for (std::int64_t key = segment.begin; key < segment.end; key += kRows) {
          Sums<kRows, width> sums;
          sums.clear();
          multiply<F>(sums, {keys.data + key * keys.pitch + at, keys.pitch, 1},
                      {lanes + at * kPanelLanes, kPanelLanes}, std::min(kChain, steps - at));
          store_sums(sums, {tile + key * kPanelLanes, kPanelLanes}, at > 0);
        }
      }
    }
  });
}

// `scores` in the lanes from `lane` on that have a bit in `visible`, and -inf in the others.
HWY_INLINE Floats where_visible(std::uint64_t visible, int lane, Floats scores) {
  const auto bit = hn::Shl(hn::Set(kU32, 1), hn::Iota(kU32, 0));
  const auto shown = hn::TestBit(hn::Set(kU32, static_cast<std::uint32_t>(visible >> lane)), bit);
  return hn::IfThenElse(hn::RebindMask(kF32, shown), scores, splat(-kInfinity));
}

inline void sum_weights(const TileMask& mask, int queries, float scale, float* scores,
                        float* largest, float* sums) {
  const Floats sign = splat(scale < 0 ? -1 : 1);
  // A scale of 0 would turn -inf into NaN.
  const Floats size = splat(std::max(std::abs(scale), std::numeric_limits<float>::min()));
  for (int lane = 0; lane < queries; lane += kLanes) {
    Floats most = splat(-kInfinity);
    for (const Span keys : mask.segments()) {
      for (std::int64_t key = keys.begin; key < keys.end; ++key) {
        float* at = scores + key * kPanelLanes + lane;
        const Floats score = where_visible(mask.hides() ? mask.visible[key] : ~std::uint64_t{0},
                                           lane, hn::Mul(load(at), sign));
        store(score, at);
        most = hn::Max(most, score);
      }
    }
    const Floats shift = hn::IfThenZeroElse(hn::Eq(most, splat(-kInfinity)), most);
    Floats sum = hn::Zero(kF32);
    for (const Span keys : mask.segments()) {
      for (std::int64_t key = keys.begin; key < keys.end; ++key) {
        Floats weight[] = {hn::Mul(hn::Sub(load(scores + key * kPanelLanes + lane), shift), size)};
        ScaledExp(1).apply<false>(weight);
        sum = hn::Add(sum, weight[0]);
      }
    }
    store(most, largest + lane);
    store(sum, sums + lane);
  }
}

// One column of vectors, four keys at a time.
template <bool kCoarse, bool kHides>
HWY_INLINE void weigh_lanes(const TileMask& mask, Span keys, int lane, const PanelSoftmax& softmax,
                            float* scores, float* gradients) {
  const Floats scale = splat(softmax.scale);
  const Floats lse = load(softmax.lse + lane);
  const Floats delta = load(softmax.delta + lane);
  for (std::int64_t key = keys.begin; key < keys.end; key += 4) {
    const std::int64_t at = key * kPanelLanes + lane;
    Floats weights[4];
    unroll<4>([&](auto i) FLEXATTN_INLINE {
      // A huge score may round to more than the lse.
      const Floats below = hn::NegMulAdd(load(scores + at + i * kPanelLanes), scale, lse);
      weights[i] = hn::Neg(at_least(0, below));
      if constexpr (kHides) {
        weights[i] = where_visible(mask.visible[key + i], lane, weights[i]);
      }
    });
    ScaledExp(1).apply<kCoarse>(weights);
    unroll<4>([&](auto i) FLEXATTN_INLINE {
      float* gradient = gradients + at + i * kPanelLanes;
      store(weights[i], scores + at + i * kPanelLanes);
      store(hn::IfThenZeroElse(hn::Eq(weights[i], hn::Zero(kF32)),
                               hn::Mul(weights[i], hn::Sub(load(gradient), delta))),
            gradient);
    });
  }
}

// The coarse exponential will do for weights that become bf16.
template <bool kCoarse>
void weigh(const TileMask& mask, int queries, const PanelSoftmax& softmax, float* scores,
           float* gradients) {
  for (const Span keys : mask.segments()) {
    for (int lane = 0; lane < queries; lane += kLanes) {
      if (mask.hides()) {
        weigh_lanes<kCoarse, true>(mask, keys, lane, softmax, scores, gradients);
      } else {
        weigh_lanes<kCoarse, false>(mask, keys, lane, softmax, scores, gradients);
      }
    }
  }
  const std::int64_t end = mask.hull().end;
  for (float* tile : {scores, gradients}) {
    std::fill(tile + end * kPanelLanes, tile + round_up(end, kKeyGroup) * kPanelLanes, 0);
  }
}

template <Format F>
void add_to_queries(const TileMask& mask, int queries, Matrix keys, const float* tile,
                    std::int64_t dim, float* total) {
  const auto* lanes = reinterpret_cast<const typename F::Stored*>(tile);
  with_width(queries, [&](auto width) FLEXATTN_INLINE {
    constexpr int kRows = kernel_rows(width);
    for (std::int64_t d = 0; d < dim; d += kRows) {
      const float* strip = keys.data + d / kStripWords * keys.pitch + d % kStripWords;
      Sums<kRows, width> sums;
      sums.clear();
      for (const Span segment : mask.segments()) {
        const std::int64_t first = segment.begin / F::kDepth;
        multiply<F>(sums, {strip + first * kStripWords, 1, kStripWords},
                    {lanes + first * kPanelLanes, kPanelLanes},
                    ceil_div(segment.size(), F::kDepth));
      }
      store_sums(sums, {total + d * kPanelLanes, kPanelLanes}, true);
    }
  });
}

inline std::uint64_t pairs_of(std::span<const PanelTerm> terms) {
  std::uint64_t pairs = 0;
  for (const PanelTerm& term : terms) {
    pairs |= term.key_pairs;
  }
  return pairs;
}

// Here the head size is the lanes, and the weights are broadcast.
template <Format F>
void add_to_keys(std::span<const PanelTerm> terms, std::int64_t row_pitch, std::int64_t dim,
                 Matrix total) {
  const std::uint64_t pairs = pairs_of(terms);
  for (std::int64_t column = 0; column < dim;) {
    // Two kernels of middling width beat a full one and one of a single vector.
    const std::int64_t left = ceil_div(dim - column, kLanes);
    const std::int64_t vectors =
        left == kPanelVectors + 1 ? ceil_div(left, 2) : std::min<std::int64_t>(left, kPanelVectors);
    with_width(vectors * kLanes, [&](auto width) FLEXATTN_INLINE {
      constexpr int kRows = kernel_rows(width);
      for (std::int64_t key = 0; key < kTileKeys; key += kRows) {
        const std::uint64_t pair = std::uint64_t{1} << (key / 2);
        if ((pairs & pair) == 0) {
          continue;
        }
        Sums<kRows, width> sums;
        sums.clear();
        for (const PanelTerm& term : terms) {
          if ((term.key_pairs & pair) != 0) {
            multiply<F>(
                sums, {term.weights + key * kPanelLanes, kPanelLanes, 1},
                {reinterpret_cast<const typename F::Stored*>(term.rows) + column, row_pitch},
                (term.queries + F::kDepth - 1) / F::kDepth);
          }
        }
        store_sums(sums, {total.data + key * total.pitch + column, total.pitch}, true);
      }
    });
    column += vectors * kLanes;
  }
}

inline void add_rows(Matrix from, Span rows, Matrix to) {
  for (std::int64_t at = rows.begin * to.pitch; at < rows.end * to.pitch; at += kLanes) {
    store(hn::Add(load(to.data + at), load(from.data + at)), to.data + at);
  }
}

inline void unpack_queries(const float* sums, std::int64_t dim, Matrix to) {
  unpack_transposed(sums, kPanelLanes, dim, to.data, to.pitch);
}

template <int kDepth>
void write_row(const float* sums, float scale, std::int64_t dim, DType dtype, std::int64_t stride,
               std::byte* to) {
  with_element(dtype, [&]<class T>(T*) FLEXATTN_INLINE {
    const Row<T> row{reinterpret_cast<T*>(to), stride, dim};
    const auto scaled = [&](std::int64_t at)
                            FLEXATTN_INLINE { return hn::Mul(load(sums + at), splat(scale)); };
    std::int64_t at = 0;
#if FLEXATTN_HAS_NATIVE_BF16
    if constexpr (kDepth == 2 && std::is_same_v<T, BFloat16>) {
      for (; stride == 1 && at + kRowPadding <= dim; at += kRowPadding) {
        store(concat_as_bf16(scaled(at), scaled(at + kLanes)),
              reinterpret_cast<float*>(row.data + at));
      }
    }
#endif
    for (; at < dim; at += kLanes) {
      row.write(at, scaled(at));
    }
  });
}

#if FLEXATTN_HAS_NATIVE_BF16
inline void pair_tile(const TileMask& mask, int /*queries*/, float* tile, float* key_pairs) {
  for (const Span keys : mask.segments()) {
    for (std::int64_t key = keys.begin; key < keys.end; key += 2) {  // Zeros need no pairing.
      float* rows = tile + key * kPanelLanes;
      Floats values[2][kPanelVectors];
      unroll<kPanelVectors>([&](auto v) FLEXATTN_INLINE {
        values[0][v] = load(rows + v * kLanes);
        values[1][v] = load(rows + kPanelLanes + v * kLanes);
        if (key_pairs != nullptr) {
          store(make_pairs(values[0][v], values[1][v]),
                key_pairs + key / 2 * kPanelLanes + v * kLanes);
        }
      });
      unroll<kPanelVectors>([&](auto i) FLEXATTN_INLINE {
        constexpr int kRow = i / (kPanelVectors / 2);
        constexpr int kPair = i % (kPanelVectors / 2);
        store(concat_as_bf16(values[kRow][2 * kPair], values[kRow][2 * kPair + 1]),
              rows + std::int64_t{kRow} * kPanelLanes + std::int64_t{kPair} * kLanes);
      });
    }
  }
}
#endif

template <Format F>
constexpr BackwardLoops loops_of(decltype(BackwardLoops::make_pairs) pair) {
  return {kLanes,
          kPanelLanes,
          F::kDepth,
          nullptr,
          pack_panel<F::kDepth>,
          pack_summed_rows<F::kDepth>,
          pack_keys<F::kDepth>,
          pack_summed_keys<F::kDepth>,
          dot_rows,
          all_finite,
          multiply_keys<F>,
          weigh<(F::kDepth == 2)>,
          sum_weights,
          pair,
          add_to_queries<F>,
          add_to_keys<F>,
          add_rows,
          unpack_queries,
          write_row<F::kDepth>};
}

}  // namespace backward

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
