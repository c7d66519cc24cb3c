// The steps of a ModRunner that read tables in vector loops. Those that may fail return false if
// they do.

#include <algorithm>
#include <array>
#include <cstdlib>
#include <limits>

#include "core/scalar.h"
#include "cpu/mods/runner.h"
#include "expr/scalar_ops.h"

namespace flexattn::cpu {
namespace {

using RowStarts = std::array<const std::byte*, kTileKeys>;

const std::byte* element_at(const expr::Table& table, std::int64_t offset) {
  return static_cast<const std::byte*>(table.data) +
         offset * static_cast<std::int64_t>(size_of(table.dtype));
}

template <class T>
void transpose_longs(const RowStarts& starts, const LoopArgs& args) {
  const std::int64_t pitch = args.out.row_step;
  for (int lane = 0, rows = args.rows; lane < args.lanes; ++lane) {
    const std::byte* from = starts[lane];
    T* to = &args.out.at<T>(0, lane);
    for (int row = 0; row < rows; ++row) {
      to[row * pitch] = static_cast<T>(load_as<std::int64_t>(from, row));
    }
  }
}

}  // namespace

// Uniform indices go into the base address, so only the others must fit 32-bit offsets.
bool ModRunner::read_table(const Step& step, LoopArgs args) const {
  const expr::Table& table = inputs_.tables[inputs_.graph->nodes[step.node].table];
  if ((is_wide(step) && table.dtype != DType::i64) || !table.has_elements()) {
    return false;
  }
  TableDims dims{.dtype = is_wide(step) ? DType::f64 : table.dtype};
  std::int64_t base = 0;
  std::int64_t reach = 0;
  for (int dim = 0; dim < step.inputs; ++dim) {
    const Step& index = steps_[step.in[dim]];
    const Operand values = operand(index, step.phase);
    if (index.phase == Phase::uniform) {
      base += expr::clamp_index(values.get(0, 0).i, table.sizes[dim]) * table.strides[dim];
      continue;
    }
    reach += table.sizes[dim] * std::max<std::int64_t>(std::abs(table.strides[dim]), 1);
    if (reach > std::numeric_limits<std::int32_t>::max() / 2) {
      return false;
    }
    args.in[dims.count] = values.values;
    dims.wide[dims.count] = values.wide;
    dims.sizes[dims.count] = static_cast<std::int32_t>(table.sizes[dim]);
    dims.strides[dims.count++] = static_cast<std::int32_t>(table.strides[dim]);
  }
  dims.data = element_at(table, base);
  dims.dense = 1;
  for (int dim = dims.count - 1; dim >= 0 && dims.strides[dim] == dims.dense; --dim) {
    dims.dense *= dims.sizes[dim];
  }
  inputs_.loops->read(args, dims);
  return true;
}

// A dense bias or mask is contiguous along the keys, which are rows here. So each lane's values
// are loaded as they lie, and transposed.
bool ModRunner::read_transposed(const Step& step, const LoopArgs& args) const {
  const expr::Table& table = inputs_.tables[inputs_.graph->nodes[step.node].table];
  const bool has_words = table.dtype == DType::i32 || size_of(table.dtype) == 8;
  if (step.phase != Phase::element || tile_.keys_are_lanes || !table.has_elements() ||
      !(is_compute_dtype(table.dtype) || table.dtype == DType::boolean || has_words)) {
    return false;
  }
  std::array<std::int64_t, kTileKeys> row_offsets{};
  std::array<std::int64_t, kMostPanelRows> lane_offsets{};
  for (int dim = 0; dim < step.inputs; ++dim) {
    const Step& index = steps_[step.in[dim]];
    if (index.phase == Phase::element || index.phase == Phase::diagonal) {
      return false;
    }
    const Operand values = operand(index, Phase::element);
    const auto offset = [&](int row, int lane) {
      return expr::clamp_index(values.get(row, lane).i, table.sizes[dim]) * table.strides[dim];
    };
    for (int row = 0; row < args.rows && index.phase == row_phase_; ++row) {
      row_offsets[row] += offset(row, 0);
    }
    for (int lane = 0; lane < args.lanes && index.phase != row_phase_; ++lane) {
      lane_offsets[lane] += offset(0, lane);
    }
  }
  for (int row = 1; row < args.rows; ++row) {
    if (row_offsets[row] != row_offsets[0] + row) {
      return false;
    }
  }
  RowStarts starts;
  for (int lane = 0; lane < args.lanes; ++lane) {
    starts[lane] = element_at(table, lane_offsets[lane] + row_offsets[0]);
  }
  if (size_of(table.dtype) < 8) {
    const DType moved = has_words ? DType::f32 : table.dtype;
    inputs_.loops->transpose({starts.data(), args.lanes, args.rows, 1, moved}, args.out);
  } else if (is_wide(step) || is_double(step)) {
    transpose_longs<std::int64_t>(starts, args);
  } else {
    transpose_longs<std::int32_t>(starts, args);
  }
  return true;
}

// A row's value is its offset in the table.
void ModRunner::find_rows(const Step& step, const LoopArgs& args) const {
  const expr::Table& table = inputs_.tables[inputs_.graph->nodes[step.node].table];
  for (int row = 0; row < args.rows; ++row) {
    std::int64_t* offsets = &args.out.at<std::int64_t>(row, 0);
    std::fill_n(offsets, args.lanes, 0);
    for (int dim = 0; dim < step.inputs && table.has_elements(); ++dim) {
      const Strided& index = args.in[dim];
      const bool wide = is_wide(steps_[step.in[dim]]);
      const std::int64_t size = table.sizes[dim];
      const std::int64_t stride = table.strides[dim];
      for (int lane = 0; lane < args.lanes; ++lane) {
        offsets[lane] += stride * expr::clamp_index(wide ? index.at<std::int64_t>(row, lane)
                                                         : index.at<std::int32_t>(row, lane),
                                                    size);
      }
    }
  }
}

bool ModRunner::dot_as_gemm(const Step& step, const LoopArgs& args) const {
  if (step.phase != Phase::element) {
    return false;
  }
  const bool in_doubles = is_double(step) || inputs_.graph->nodes[step.node].exact;
  std::array<RowStarts, 2> starts;
  std::array<RowList, 2> sides;  // Per row, then per lane.
  for (int i = 0; i < 2; ++i) {
    const Step& row = steps_[step.in[i]];
    const expr::Table& table = inputs_.tables[inputs_.graph->nodes[row.node].table];
    const bool per_lane = row.phase == lane_phase_;
    if ((!per_lane && row.phase != row_phase_) || !table.has_elements() ||
        !(in_doubles || is_compute_dtype(table.dtype))) {
      return false;
    }
    const int last = table.sizes.size() - 1;
    const auto* offsets =
        static_cast<const std::int64_t*>(operand(row, Phase::element).values.data);
    const auto bytes = static_cast<std::int64_t>(size_of(table.dtype));
    sides[per_lane] = {starts[i].data(), per_lane ? args.lanes : args.rows, table.sizes[last],
                       table.strides[last], table.dtype};
    for (int j = 0; j < sides[per_lane].count; ++j) {
      starts[i][j] = static_cast<const std::byte*>(table.data) + offsets[j] * bytes;
    }
  }
  (in_doubles ? inputs_.loops->double_dot : inputs_.loops->dot)(sides[0], sides[1], args.out);
  if (in_doubles && !is_double(step)) {
    // Each row is rounded into memory that no later one still needs.
    const LoopArgs rounding{args.rows, args.lanes, args.out, {args.out}};
    inputs_.loops->find(expr::Op::cast, expr::Type::float64, expr::Type::float32)(rounding);
  }
  return true;
}

}  // namespace flexattn::cpu
