// The vector loops that read a mod's captured tables.

#if defined(FLEXATTN_TABLE_LOOPS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_TABLE_LOOPS_INL_H
#undef FLEXATTN_TABLE_LOOPS_INL_H
#else
#define FLEXATTN_TABLE_LOOPS_INL_H
#endif

#include "cpu/mods/double_loops-inl.h"
#include "cpu/mods/loops.h"
#include "templates/gemm/gemm-inl.h"
#include "templates/simd/pack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

HWY_INLINE Ints clamp_index(Ints index, std::int32_t size) {
  const Ints from_start = hn::Add(index, hn::And(hn::BroadcastSignBit(index), splat_int(size)));
  return hn::Min(hn::Max(from_start, hn::Zero(kI32)), splat_int(size - 1));
}

inline Floats read_each_lane(const TableDims& table, Ints offsets) {
  std::int32_t words[kLanes];
  hn::StoreU(offsets, kI32, words);
  for (std::int32_t& word : words) {
    if (is_float(table.dtype)) {
      word = std::bit_cast<std::int32_t>(
          static_cast<float>(load_double(table.data, table.dtype, word)));
    } else {
      const auto value = static_cast<std::int32_t>(load_int(table.data, table.dtype, word));
      word = table.dtype == DType::boolean ? -value : value;
    }
  }
  return as_floats(hn::LoadU(kI32, words));
}

// Offsets that count up or down along the lanes are a load, not a gather.
template <class T>
HWY_INLINE Floats read_lanes(const TableDims& table, const T* data, Ints offsets) {
  const std::int32_t first = hn::GetLane(offsets);
  const Ints steps = hn::Sub(offsets, splat_int(first));
  if (hn::AllTrue(kI32, hn::Eq(steps, hn::Iota(kI32, 0)))) {
    return widen(data + first);
  }
  if (hn::AllTrue(kI32, hn::Eq(steps, hn::Neg(hn::Iota(kI32, 0))))) {
    return hn::Reverse(kF32, widen(data + first - (kLanes - 1)));
  }
#if HWY_TARGET == HWY_AVX3
  // So are those that lie near each other, with a permutation.
  if (table.dense >= 2 * kLanes) {
    const std::int32_t start = std::clamp(first - kLanes, 0, table.dense - 2 * kLanes);
    const Ints within = hn::Sub(offsets, splat_int(start));
    if (hn::AllTrue(kU32, hn::Lt(hn::BitCast(kU32, within), hn::Set(kU32, 2 * kLanes)))) {
      return Floats{_mm512_permutex2var_ps(widen(data + start).raw, within.raw,
                                           widen(data + start + kLanes).raw)};
    }
  }
#endif
  if constexpr (std::is_same_v<T, float>) {
    return hn::GatherIndex(kF32, data, offsets);
  } else {
    return read_each_lane(table, offsets);
  }
}

// Any index that this changes is out of range.
HWY_INLINE Ints saturated(const std::int64_t* indices, int lane_step) {
  const auto narrowed = [](std::int64_t index) FLEXATTN_INLINE {
    return static_cast<std::int32_t>(std::clamp<std::int64_t>(index, -(1 << 30), 1 << 30));
  };
  if (lane_step == 0) {
    return splat_int(narrowed(*indices));
  }
  std::int32_t words[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) {
    words[lane] = narrowed(indices[lane]);
  }
  return hn::LoadU(kI32, words);
}

// As visit_offsets, for kCount indices of 32 bits, whose sizes and strides stay in registers.
template <int kCount, class Visit>
HWY_INLINE void visit_few_offsets(const LoopArgs& args, const TableDims& table,
                                  const Visit& visit) {
  const auto sizes = table.sizes;
  const auto strides = table.strides;
  for (int lane = 0, lanes = args.lanes, rows = args.rows; lane < lanes; lane += kLanes) {
    Strided in[kCount];
    unroll<kCount>([&](auto dim) FLEXATTN_INLINE { in[dim] = args.in[dim]; });
    for (int row = 0; row < rows; ++row) {
      Ints offsets = hn::Zero(kI32);
      unroll<kCount>([&](auto dim) FLEXATTN_INLINE {
        const std::int32_t* from = &in[dim].template at<std::int32_t>(row, lane);
        const Ints index = clamp_index(
            in[dim].lane_step == 0 ? splat_int(*from) : hn::LoadU(kI32, from), sizes[dim]);
        offsets = hn::Add(offsets, hn::Mul(index, splat_int(strides[dim])));
      });
      visit(row, lane, offsets);
    }
  }
}

// Calls visit(row, lane, offsets) for each vector of the result.
template <class Visit>
HWY_INLINE void visit_offsets(const LoopArgs& args, const TableDims& table, const Visit& visit) {
  for (int row = 0; row < args.rows; ++row) {
    for (int lane = 0; lane < args.lanes; lane += kLanes) {
      Ints offsets = hn::Zero(kI32);
      for (int dim = 0; dim < table.count; ++dim) {
        const Strided& in = args.in[dim];
        const std::int32_t* from = &in.at<std::int32_t>(row, lane);
        const Ints index = table.wide[dim]
                               ? saturated(&in.at<std::int64_t>(row, lane), in.lane_step)
                           : in.lane_step == 0 ? splat_int(*from)
                                               : hn::LoadU(kI32, from);
        offsets = hn::Add(
            offsets, hn::Mul(clamp_index(index, table.sizes[dim]), splat_int(table.strides[dim])));
      }
      visit(row, lane, offsets);
    }
  }
}

template <class Read>
HWY_INLINE void read_vectors(const LoopArgs& args, const TableDims& table, const Read& read) {
  const auto write = [&, out = args.out](int row, int lane, Ints offsets)
                         FLEXATTN_INLINE { store(read(offsets), &out.at<float>(row, lane)); };
  if (!kEmulated && table.count == 1 && !table.wide[0]) {
    visit_few_offsets<1>(args, table, write);
  } else if (!kEmulated && table.count == 2 && !table.wide[0] && !table.wide[1]) {
    visit_few_offsets<2>(args, table, write);
  } else {
    visit_offsets(args, table, write);
  }
}

inline void read_doubles(const LoopArgs& args, const TableDims& table) {
  const void* const data = table.data;
  visit_offsets(args, table, [&](int row, int lane, Ints offsets) FLEXATTN_INLINE {
    std::int32_t at[kLanes];
    hn::StoreU(offsets, kI32, at);
    double* const to = &args.out.at<double>(row, lane);
    unroll<kLanes>([&](auto i) FLEXATTN_INLINE { to[i] = load_as<double>(data, at[i]); });
  });
}

inline void read_table(const LoopArgs& args, const TableDims& table) {
  const auto read_as = [&]<class T>(T*) FLEXATTN_INLINE {
#if HWY_TARGET == HWY_AVX3
    // A small table lies in two registers.
    if (table.count == 1 && table.strides[0] == 1 && table.sizes[0] <= 2 * kLanes) {
      T entries[2 * kLanes] = {};
      std::copy_n(static_cast<const T*>(table.data), table.sizes[0], entries);
      read_vectors(args, table,
                   [low = widen(entries), high = widen(entries + kLanes)](Ints at) FLEXATTN_INLINE {
                     return Floats{_mm512_permutex2var_ps(low.raw, at.raw, high.raw)};
                   });
      return;
    }
#endif
    read_vectors(args, table,
                 [&table, data = static_cast<const T*>(table.data)](Ints offsets)
                     FLEXATTN_INLINE { return read_lanes(table, data, offsets); });
  };
  if (table.dtype == DType::f64) {
    read_doubles(args, table);
  } else if (table.dtype == DType::i64) {
    // The values fit 32 bits, so their lower halves will do.
    read_vectors(args, table, [&](Ints offsets) FLEXATTN_INLINE {
      return hn::GatherIndex(kF32, static_cast<const float*>(table.data),
                             hn::Add(offsets, offsets));
    });
  } else if (table.dtype == DType::boolean) {
    read_as(static_cast<Boolean*>(nullptr));
  } else if (is_compute_dtype(table.dtype) || size_of(table.dtype) == 4) {
    with_element(table.dtype, read_as);
  } else {
    read_vectors(args, table,
                 [&](Ints offsets) FLEXATTN_INLINE { return read_each_lane(table, offsets); });
  }
}

inline void transpose_table(const RowList& rows, Strided out) {
  const auto pack = [&]<class T>(T*) FLEXATTN_INLINE {
    pack_transposed<1>(RowsOf<T>{rows}, &out.at<float>(0, 0), out.row_step);
  };
  if (rows.dtype == DType::boolean) {
    pack(static_cast<Boolean*>(nullptr));
  } else {
    with_element(rows.dtype, pack);
  }
}

// A small GEMM, in pieces whose packed operands fit on the stack.
inline void dot_tables(const RowList& per_row, const RowList& per_lane, Strided out) {
  constexpr int kDepth = 64;
  constexpr int kRows = 32;
  HWY_ALIGN float a[kRows * kDepth] = {};
  HWY_ALIGN float b[kDepth * kPanelLanes] = {};
  const std::byte* starts[std::max(kRows, kPanelLanes)];
  const auto cut = [&](const RowList& rows, int first, int most, std::int64_t at) FLEXATTN_INLINE {
    RowList part{starts, std::min<std::int64_t>(most, rows.count - first),
                 std::min<std::int64_t>(kDepth, rows.size - at), rows.stride, rows.dtype};
    const std::int64_t skip = at * rows.stride * static_cast<std::int64_t>(size_of(rows.dtype));
    for (int i = 0; i < part.count; ++i) {
      starts[i] = rows.starts[first + i] + skip;
    }
    return part;
  };
  for (int lane = 0; lane < per_lane.count; lane += kPanelLanes) {
    for (std::int64_t at = 0; at < per_lane.size; at += kDepth) {
      transpose_table(cut(per_lane, lane, kPanelLanes, at), {b, kPanelLanes, 1});
      for (int row = 0; row < per_row.count; row += kRows) {
        const RowList part = cut(per_row, row, kRows, at);
        with_element(part.dtype, [&]<class T>(T*)
                                     FLEXATTN_INLINE { pack_rows<1>(RowsOf<T>{part}, a, kDepth); });
        for (int first = 0; first < part.count; first += 4) {
          Sums<4, kPanelVectors> sums;
          sums.clear();
          multiply<F32>(sums, {a + std::ptrdiff_t{first} * kDepth, kDepth, 1}, {b, kPanelLanes},
                        part.size);
          sums.each([&](int r, int vector, Floats sum) FLEXATTN_INLINE {
            if (lane + vector * kLanes < per_lane.count) {
              float* to = &out.at<float>(row + first + r, lane + vector * kLanes);
              store(at == 0 ? sum : hn::Add(load(to), sum), to);
            }
          });
        }
      }
    }
  }
}

inline void dot_doubles(const RowList& per_row, const RowList& per_lane, Strided out) {
  const std::int64_t lanes = round_up(per_lane.count, kDoubleLanes);
  // Zeros stand for the elements past the end, and change no sum.
  constexpr int kDepth = 8;
  double columns[kDepth][std::max<int>(kTileKeys, kMostPanelRows)] = {};
  const auto read = [](const RowList& rows, int row, std::int64_t first,
                       double(&to)[kDepth]) FLEXATTN_INLINE {
    if (rows.dtype == DType::f32 && rows.stride == 1 && first + kDepth <= rows.size) {
      const float* from = reinterpret_cast<const float*>(rows.starts[row]) + first;
      unroll<kDepth / kDoubleLanes>([&](auto i) FLEXATTN_INLINE {
        store_doubles(load_doubles(from + i * kDoubleLanes, false), to + i * kDoubleLanes);
      });
      return;
    }
    for (std::int64_t i = 0; i < kDepth; ++i) {
      to[i] = first + i < rows.size
                  ? load_double(rows.starts[row], rows.dtype, (first + i) * rows.stride)
                  : 0;
    }
  };
  for (std::int64_t first = 0; first < per_lane.size; first += kDepth) {
    for (int lane = 0; lane < per_lane.count; ++lane) {
      double y[kDepth];
      read(per_lane, lane, first, y);
      unroll<kDepth>([&](auto i) FLEXATTN_INLINE { columns[i][lane] = y[i]; });
    }
    for (int row = 0; row < per_row.count; ++row) {
      double x[kDepth];
      read(per_row, row, first, x);
      for (int lane = 0; lane < lanes; lane += kDoubleLanes) {
        double* const to = &out.at<double>(row, lane);
        Doubles sum = first == 0 ? hn::Zero(kF64) : hn::LoadU(kF64, to);
        unroll<kDepth>([&](auto i) FLEXATTN_INLINE {
          sum = hn::Add(sum, hn::Mul(splat_double(x[i]), hn::LoadU(kF64, columns[i] + lane)));
        });
        hn::StoreU(sum, kF64, to);
      }
    }
  }
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
