// What goes around prefill's two products in a Format: staging, weighing, and writing the outputs.

#if defined(FLEXATTN_PREFILL_PACKERS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_PREFILL_PACKERS_INL_H
#undef FLEXATTN_PREFILL_PACKERS_INL_H
#else
#define FLEXATTN_PREFILL_PACKERS_INL_H
#endif

#include "cpu/engines/prefill_products.h"
#include "templates/gemm/gemm-inl.h"
#include "templates/simd/pack-inl.h"
#include "templates/simd/softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

// Calls `body` with the rows as RowsOf their stored type.
template <class Body>
HWY_INLINE void with_rows(const RowList& rows, const Body& body) {
  with_stored(rows.dtype, [&]<class T>(T*) FLEXATTN_INLINE { body(RowsOf<T>{rows}); });
}

// Pairs of bf16 hold a quantized key's codes, and its scales multiply the sums: each covers this
// many steps. They lie in the tile's room, as [key][scale].
inline std::int64_t steps_per_scale(const Operands& operands) {
  return ceil_div(has_blocks(operands.keys) ? kBlockValues : operands.qk_dim, 2);
}

inline std::int64_t scales_per_key(const Operands& operands) {
  return has_blocks(operands.keys) ? operands.qk_dim / kBlockValues
                                   : (has_row_scales(operands.keys) ? 1 : 0);
}

inline std::int64_t key_scale_bytes(const Operands& operands) {
  return kTileKeys * scales_per_key(operands) * std::int64_t{sizeof(float)};
}

template <class T>
HWY_INLINE void note_key_scales(const RowsOf<T> rows, float unit, float* to) {
  for (std::int64_t index = 0; index < rows.count; ++index) {
    if constexpr (Blocked<T>) {
      for (std::int64_t block = 0; block < rows.size / kBlockValues; ++block) {
        *to++ = hn::GetLane(scale_of(rows[index].data[block]));
      }
    } else {
      *to++ = rows.scales[index] * unit;
    }
  }
}

// The values' scales go into the weights, and a NaN must not lose its way there.
inline void fold_unit_into_scales(TileRows& values, Span keys, float unit) {
  for (std::int64_t key = keys.begin; key <= keys.end; key += kLanes) {
    const Floats scales = hn::Mul(load(&values.scales[key]), splat(unit));
    store(hn::IfThenElse(hn::IsNaN(scales), splat(kNan), scales), &values.scales[key]);
  }
}

template <Format F, bool kScaled>
HWY_NOINLINE void weigh_columns(const PanelPart& part, const Weighing& weighing) {
  with_exponential(weighing.kind, [&](auto kind) FLEXATTN_INLINE {
    for (int lane = 0; lane < part.vectors * kLanes; lane += kLanes) {
      const Weigher weigher(load(weighing.shifts + lane), weighing.scale);
      Floats fine_sum = hn::Zero(kF32);
      Floats sum = weighing.done > 0 ? load(weighing.sums + lane) : fine_sum;
      for (const Span segment : part.segments) {
        const Span keys = segment.intersect({weighing.done, kTileKeys});
        sum = weigh_column<F, kQueryLanes<F>, kind, kScaled>(
            part.scores + lane, keys, part.tile.value_rows.scales.data(), weigher, sum, &fine_sum);
      }
      store(sum, weighing.sums + lane);
      store(kind == Exponential::both ? fine_sum : sum, weighing.fine_sums + lane);
    }
  });
}

template <Format F>
void weigh_panel(const PanelPart& part, const Weighing& weighing) {
  if (has_row_scales(part.tile.value_rows.dtype)) {
    weigh_columns<F, F::kDepth == 2>(part, weighing);
  } else {
    weigh_columns<F, false>(part, weighing);
  }
}

// A SideJob in registers, for as long as this lives. It leaves the bits that weigh_panel would.
template <Format F>
class SideWeigher {
 public:
  static constexpr int kVectors = kHalfPanel / kLanes;

  HWY_INLINE explicit SideWeigher(SideJob& job)
      : job_(job),
        row_(job.scores + job.keys.begin * kPitch),
        end_(job.scores + job.keys.end * kPitch),
        weighers_{{load(job.shifts), job.scale}, {load(job.shifts + kLanes), job.scale}},
        sums_{load(job.sums), load(job.sums + kLanes)} {}

  SideWeigher(const SideWeigher&) = delete;
  SideWeigher& operator=(const SideWeigher&) = delete;

  HWY_INLINE ~SideWeigher() {
    job_.keys.begin = (row_ - job_.scores) / kPitch;
    unroll<kVectors>([&](auto v) FLEXATTN_INLINE { store(sums_[v], job_.sums + v * kLanes); });
  }

  HWY_INLINE bool has_work() const { return row_ < end_; }

  // Weighs the next pair of keys, and calls `between` after each vector of queries.
  template <class Between>
  HWY_INLINE void weigh_pair(const Between& between) {
    unroll<kVectors>([&](auto v) FLEXATTN_INLINE {
      float* row = row_ + v * kLanes;
      Floats two[] = {load(row), load(row + kPitch)};
      weighers_[v].template weigh<Exponential::coarse, F::kExpForm>(two);
      sums_[v] = hn::Add(sums_[v], hn::Add(two[0], two[1]));
      store(F::pack_weights(two[0], two[1]), row);
      between();
    });
    row_ += 2 * kPitch;
  }

 private:
  static constexpr std::int64_t kPitch = kQueryLanes<F>;

  SideJob& job_;
  float* row_;
  const float* end_;
  const Weigher weighers_[kVectors];
  Floats sums_[kVectors];
};

struct NoSideJob {};

// Calls `body` with the part's SideWeigher, or with NoSideJob.
template <Format F, int kVectors = kHalfPanel / kLanes, class Body>
HWY_INLINE void with_side_job(const PanelPart& part, const Body& body) {
  if constexpr (F::kDepth == 2 && kVectors * kLanes == kHalfPanel) {
    if (part.side_job != nullptr && !part.side_job->keys.empty()) {
      SideWeigher<F> side(*part.side_job);
      return body(side);
    }
  }
  NoSideJob none;
  body(none);
}

// A format of pairs rounds to bf16 first, which leaves half as many words to turn.
template <Format F, class T>
HWY_NOINLINE void write_lanes(const float* totals, Floats sum, Floats factor, OutputRows out) {
  constexpr int kDepth = std::is_same_v<T, BFloat16> ? F::kDepth : 1;
  const auto row = [&](int i) FLEXATTN_INLINE { return reinterpret_cast<T*>(out.starts[i]); };
  for (std::int64_t d = 0; d < out.size; d += std::int64_t{kDepth} * kLanes) {
    Floats square[kLanes];
    unroll<kLanes>([&](auto i) FLEXATTN_INLINE {
      const float* from = totals + (d + i * kDepth) * kQueryLanes<F>;
      square[i] = normalize(from, sum, factor);
      if constexpr (kDepth == 2) {
        square[i] = F::pack(square[i], normalize(from + kQueryLanes<F>, sum, factor));
      }
    });
    transpose(square);
    const auto put = [&](Floats words, T* to) FLEXATTN_INLINE {
      if constexpr (kDepth == 2) {
        store(words, reinterpret_cast<float*>(to));
      } else {
        narrow(words, to);
      }
    };
    if (out.count == kLanes && out.stride == 1 && d + std::int64_t{kDepth} * kLanes <= out.size) {
      unroll<kLanes>([&](auto i) FLEXATTN_INLINE { put(square[i], row(i) + d); });
      continue;
    }
    Floats held[kLanes];
    unroll<kLanes>([&](auto i) FLEXATTN_INLINE { held[i] = square[i]; });
#pragma GCC unroll 1
    for (int i = 0; i < out.count; ++i) {
      T spare[kDepth * kLanes];
      put(held[i], spare);
      Row<T>{row(i), out.stride, out.size}.copy_in(d, spare);
    }
  }
}

// The way into and out of F's layouts. Other engines share these, so they are compiled once: in
// f32_prefill.cc and bf16_prefill.cc.
template <Format F>
struct Packers {
  static void pack_queries(const RowList& queries, float* to);
  // Points the tile's key rows at copies, `key_pitch` apart.
  static void copy_keys(StagedTile& tile);
  static void stage_values(StagedTile& tile);
  static void weigh(const PanelPart& part, const Weighing& weighing);
  static void write_rows(const float* totals, const float* sums, const float* factors,
                         const OutputRows& out);
};

template <Format F>
void Packers<F>::pack_queries(const RowList& queries, float* to) {
  with_element(queries.dtype, [&]<class T>(T*) FLEXATTN_INLINE {
    pack_transposed<F::kDepth>(RowsOf<T>{queries}, to, kQueryLanes<F>);
  });
}

template <Format F>
void Packers<F>::copy_keys(StagedTile& tile) {
  with_rows(tile.key_rows.list(tile.seen), [&]<class T>(RowsOf<T> rows) FLEXATTN_INLINE {
    for_straight_pieces(
        rows, [&](RowsOf<T> piece, std::int64_t key, std::int64_t d) FLEXATTN_INLINE {
          pack_rows<F::kDepth>(piece,
                               tile.keys + (tile.seen.begin + key) * tile.key_pitch + d / F::kDepth,
                               tile.key_pitch);
        });
    if constexpr (F::kDepth == 2 && (Quantized<T> || Blocked<T>)) {
      note_key_scales(
          rows, kPairedUnit<T>,
          reinterpret_cast<float*>(tile.room) + tile.seen.begin * scales_per_key(tile.operands));
    }
  });
  const float* keys = tile.keys;
  const std::int64_t pitch = tile.key_pitch;
  for (std::int64_t key = 0; key < kTileKeys; ++key) {
    tile.key_rows.starts[key] = reinterpret_cast<const std::byte*>(keys + key * pitch);
  }
}

template <Format F>
void Packers<F>::stage_values(StagedTile& tile) {
  with_rows(tile.value_rows.list(tile.seen), [&](auto rows) FLEXATTN_INLINE {
    for_straight_pieces(rows, [&](auto piece, std::int64_t key, std::int64_t d) FLEXATTN_INLINE {
      pack_strips<F::kDepth>(piece,
                             tile.values + d / kStripWords * tile.strip_step +
                                 (tile.seen.begin + key) / F::kDepth * kStripWords,
                             tile.strip_step);
    });
  });
  if (F::kDepth == 2 && has_row_scales(tile.value_rows.dtype)) {
    fold_unit_into_scales(tile.value_rows, tile.seen, paired_unit(tile.value_rows.dtype));
  }
}

template <Format F>
void Packers<F>::weigh(const PanelPart& part, const Weighing& weighing) {
  weigh_panel<F>(part, weighing);
}

template <Format F>
void Packers<F>::write_rows(const float* totals, const float* sums, const float* factors,
                            const OutputRows& out) {
  with_element(out.dtype, [&]<class T>(T*) FLEXATTN_INLINE {
    write_lanes<F, T>(totals, load(sums), load(factors), out);
  });
}

extern template struct Packers<F32>;
#if FLEXATTN_HAS_NATIVE_BF16
extern template struct Packers<NativePairs>;
#endif

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
