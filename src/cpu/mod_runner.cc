#include "cpu/mod_runner.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <limits>

#include "core/scalar.h"
#include "expr/scalar_ops.h"

namespace flexattn::cpu {
namespace {

using expr::Op;
using expr::Type;

using RowStarts = std::array<const std::byte*, kTileKeys>;

const std::byte* element_at(const expr::Table& table, std::int64_t offset) {
  return static_cast<const std::byte*>(table.data) +
         offset * static_cast<std::int64_t>(size_of(table.dtype));
}

template <class T>
void fill_steps(T* to, Span lanes, std::int64_t first, int by) {
  auto value = static_cast<T>(first);
  for (std::int64_t lane = lanes.begin; lane < lanes.end; ++lane, value += by) {
    to[lane] = value;
  }
}

}  // namespace

ModRunner::ModRunner(const ModProgram& program, const ModInputs& inputs, const ModTile& tile,
                     std::byte* scratch)
    : steps_(program.steps()),
      inputs_(inputs),
      tile_(tile),
      scratch_(scratch),
      keys_(static_cast<int>(tile.keys.size())),
      lane_phase_(tile.keys_are_lanes ? Phase::key : Phase::query),
      row_phase_(tile.keys_are_lanes ? Phase::query : Phase::key),
      rows_(tile.keys_are_lanes ? tile.panel.rows : keys_),
      lanes_(tile.keys_are_lanes ? keys_ : tile.panel.rows),
      pitch_(static_cast<int>(round_up(lanes_, kMostLanes))) {}

template <class Body>
void ModRunner::for_each_chunk(const Body& body) {
  LoopArgs args;
  for (const Step& step : steps_) {
    if (step.phase != Phase::element) {
      run(step, args);
    }
  }
  const std::int64_t chunk_rows = round_down(kChunkValues / pitch_, kMostLanes);
  for (std::int64_t row = 0; row < rows_; row += chunk_rows) {
    chunk_ = {row, std::min<std::int64_t>(row + chunk_rows, rows_)};
    for (const Step& step : steps_) {
      if (step.phase == Phase::element) {
        run(step, args);
      }
    }
    body();
  }
}

void ModRunner::rewrite_scores() {
  for_each_chunk([] {});
}

void ModRunner::to_bits(std::uint64_t* bits) {
  if (tile_.keys_are_lanes) {
    std::fill_n(bits, keys_, 0);
  }
  for_each_chunk([&] {
    const Strided result = operand(steps_.back(), Phase::element).values;
    const auto rows = static_cast<int>(chunk_.size());
    if (!tile_.keys_are_lanes) {
      inputs_.loops->to_bits(result, rows, lanes_, bits + chunk_.begin);
      return;
    }
    for (int row = 0; row < rows; ++row) {
      for (int key = 0; key < keys_; ++key) {
        bits[key] |= std::uint64_t{result.at<std::uint32_t>(row, key) & 1} << (chunk_.begin + row);
      }
    }
  });
}

IntegerTile ModRunner::to_integers(std::int64_t* room) {
  const Step& result = steps_.back();
  std::int64_t* next = room;
  const auto collect = [&](std::int64_t rows) {
    const Operand values = operand(result, result.phase);
    for (int row = 0; row < rows; ++row) {
      for (int lane = 0, lanes = lanes_in(result.phase); lane < lanes; ++lane) {
        *next++ = values.get(row, lane).i;
      }
    }
  };
  for_each_chunk([&] { collect(result.phase == Phase::element ? chunk_.size() : 0); });
  collect(result.phase == Phase::element ? 0 : 1);
  const std::span<const std::int64_t> values(room, next);
  const std::array<IntegerTile, kPhases> layouts = {{{values, 0, 0, 0},
                                                     {values, 0, 0, 1},
                                                     {values, 0, 1, 0},
                                                     {values, keys_ - 1, -1, 1},
                                                     {values, 0, lanes_, 1}}};
  return layouts[static_cast<int>(result.phase)];
}

int ModRunner::lanes_in(Phase phase) const {
  const std::array<int, kPhases> lanes = {1, tile_.panel.rows, keys_, tile_.panel.rows + keys_ - 1,
                                          lanes_};
  return lanes[static_cast<int>(phase)];
}

bool ModRunner::is_wide(const Step& step) const {
  const Type type = inputs_.graph->nodes[step.node].type;
  return type == Type::row || (type == Type::int64 && !inputs_.ranges[step.node].fits_int32());
}

ModRunner::Operand ModRunner::operand(const Step& step, Phase user) const {
  Operand result{
      {scratch_ + step.offset, 0, 1}, inputs_.graph->nodes[step.node].type, is_wide(step)};
  Strided& values = result.values;
  std::int64_t skip = 0;
  if (step.kind == Step::Kind::constant) {
    values = {const_cast<void*>(result.wide ? static_cast<const void*>(&step.wide) : &step.narrow)};
  } else if (step.kind == Step::Kind::scale) {
    values = {const_cast<float*>(&inputs_.scale)};
  } else if (step.kind == Step::Kind::raw_score || step.into_tile) {
    values = tile_.scores;
    skip = chunk_.begin * values.row_step;
  } else if (step.phase == Phase::uniform) {
    values.lane_step = 0;
  } else if (step.phase == Phase::element) {
    values.row_step = pitch_;
  } else if (user == Phase::element && step.phase == row_phase_) {
    values = {values.data, 1, 0};
    skip = chunk_.begin;
  } else if (user == Phase::element && step.phase == Phase::diagonal) {
    values.row_step = -1;
    skip = keys_ - 1 - chunk_.begin;
  }
  values.data = static_cast<std::byte*>(values.data) + skip * (result.wide ? 8 : 4);
  return result;
}

void ModRunner::run(const Step& step, LoopArgs& args) {
  if (step.kind != Step::Kind::node && step.kind != Step::Kind::fused) {
    return;
  }
  args.rows = step.phase == Phase::element ? static_cast<int>(chunk_.size()) : 1;
  args.lanes = lanes_in(step.phase);
  args.out = operand(step, step.phase).values;
  bool narrow = !is_wide(step);
  for (int i = 0; i < step.inputs; ++i) {
    const Operand input = operand(steps_[step.in[i]], step.phase);
    args.in[i] = input.values;
    narrow = narrow && !input.wide;
  }

  const expr::Node& node = inputs_.graph->nodes[step.node];
  if (narrow && step.loop != nullptr) {
    step.loop(args);
  } else if (node.op == Op::b || node.op == Op::h || node.op == Op::q || node.op == Op::kv) {
    fill_leaf(step, args);
  } else if (node.op == Op::read) {
    if (!read_transposed(step, args) && !read_table(step, args)) {
      run_scalar(step, args);
    }
  } else if (node.op != Op::dot || !dot_as_gemm(step, args)) {
    run_scalar(step, args);
  }
}

// The diagonal is walked along the tile's edges, so that every position is one of the tile's: up
// the first query's keys from the last to the first, then along the first key's queries.
void ModRunner::fill_leaf(const Step& step, const LoopArgs& args) const {
  const auto fill = [&](const auto& value) {
    const int count = args.lanes;
    if (is_wide(step)) {
      for (int i = 0; i < count; ++i) {
        static_cast<std::int64_t*>(args.out.data)[i] = value(i);
      }
    } else {
      for (int i = 0; i < count; ++i) {
        static_cast<std::int32_t*>(args.out.data)[i] = static_cast<std::int32_t>(value(i));
      }
    }
  };
  const auto count_from = [&](std::int64_t first, int by, Span lanes) {
    if (is_wide(step)) {
      fill_steps(static_cast<std::int64_t*>(args.out.data), lanes, first, by);
    } else {
      fill_steps(static_cast<std::uint32_t*>(args.out.data), lanes, first, by);
    }
  };
  const Query* queries = tile_.panel.queries;
  const std::int64_t first_q = queries[0].position;
  const plan::Problem& problem = *inputs_.problem;
  const plan::Request& request = problem.requests[queries[0].request];
  const std::int64_t first_kv = tile_.keys.begin + problem.kv_offset;
  const int corner = keys_ - 1;
  const Op op = inputs_.graph->nodes[step.node].op;
  if (op == Op::b) {
    fill([&](int i) { return queries[i].request; });
  } else if (op == Op::h) {
    fill([&](int i) { return queries[i].head + problem.head_offset; });
  } else if (step.phase == Phase::query) {
    fill([&](int i) { return queries[i].position; });
  } else if (request.placed && tile_.keys.end > request.first_new_key()) {
    fill([&](int i) { return problem.key_position(request, tile_.keys.begin + i); });
  } else if (step.phase == Phase::key) {
    count_from(first_kv, 1, {0, args.lanes});
  } else if (op == Op::q) {
    count_from(first_q, 0, {0, corner});
    count_from(first_q, 1, {corner, args.lanes});
  } else {
    count_from(first_kv + corner, -1, {0, corner});
    count_from(first_kv, 0, {corner, args.lanes});
  }
}

// Uniform indices go into the base address, so only the others must fit 32-bit offsets.
bool ModRunner::read_table(const Step& step, LoopArgs args) const {
  const expr::Table& table = inputs_.tables[inputs_.graph->nodes[step.node].table];
  if (is_wide(step) || !table.has_elements()) {
    return false;
  }
  TableDims dims{.dtype = table.dtype};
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
    if (values.wide || reach > std::numeric_limits<std::int32_t>::max() / 2) {
      return false;
    }
    args.in[dims.count] = values.values;
    dims.sizes[dims.count] = static_cast<std::int32_t>(table.sizes[dim]);
    dims.strides[dims.count++] = static_cast<std::int32_t>(table.strides[dim]);
  }
  dims.data = element_at(table, base);
  inputs_.loops->read(args, dims);
  return true;
}

// A dense bias or mask is contiguous along the keys, which are rows here. So each lane's values
// are loaded as they lie, and transposed.
bool ModRunner::read_transposed(const Step& step, const LoopArgs& args) const {
  const expr::Table& table = inputs_.tables[inputs_.graph->nodes[step.node].table];
  if (step.phase != Phase::element || tile_.keys_are_lanes || !table.has_elements() ||
      !(is_compute_dtype(table.dtype) || table.dtype == DType::boolean)) {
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
  inputs_.loops->transpose({starts.data(), args.lanes, args.rows, 1, table.dtype}, args.out);
  return true;
}

bool ModRunner::dot_as_gemm(const Step& step, const LoopArgs& args) const {
  if (step.phase != Phase::element || inputs_.graph->nodes[step.node].exact) {
    return false;
  }
  std::array<RowStarts, 2> starts;
  std::array<TableRows, 2> sides;  // Per row, then per lane.
  for (int i = 0; i < 2; ++i) {
    const Step& row = steps_[step.in[i]];
    const expr::Table& table = inputs_.tables[inputs_.graph->nodes[row.node].table];
    const bool per_lane = row.phase == lane_phase_;
    if ((!per_lane && row.phase != row_phase_) || !table.has_elements() ||
        !is_compute_dtype(table.dtype)) {
      return false;
    }
    const int last = table.sizes.size() - 1;
    const Operand offsets = operand(row, Phase::element);
    sides[per_lane] = {starts[i].data(), per_lane ? args.lanes : args.rows, table.sizes[last],
                       table.strides[last], table.dtype};
    for (int j = 0; j < sides[per_lane].count; ++j) {
      starts[i][j] = element_at(table, (per_lane ? offsets.get(0, j) : offsets.get(j, 0)).i);
    }
  }
  inputs_.loops->dot(sides[0], sides[1], args.out);
  return true;
}

// Serves 64-bit integers, exact floats, and the rare operations that have no vector loop.
void ModRunner::run_scalar(const Step& step, const LoopArgs& args) const {
  std::array<Operand, kMaxRank> operands{};
  for (int i = 0; i < step.inputs; ++i) {
    operands[i] = operand(steps_[step.in[i]], step.phase);
  }
  const Operand out = operand(step, step.phase);
  std::array<expr::Value, kMaxRank> values;
  for (int row = 0; row < args.rows; ++row) {
    for (int lane = 0; lane < args.lanes; ++lane) {
      for (int i = 0; i < step.inputs; ++i) {
        values[i] = operands[i].get(row, lane);
      }
      out.set(row, lane,
              expr::apply(*inputs_.graph, step.node, {values.data(), step.inputs}, inputs_.tables));
    }
  }
}

expr::Value ModRunner::Operand::get(int row, int lane) const {
  if (wide) {
    return {.i = values.at<std::int64_t>(row, lane)};
  }
  if (type == Type::float32) {
    return {.f = values.at<float>(row, lane)};
  }
  const std::int32_t word = values.at<std::int32_t>(row, lane);
  return {.i = type == Type::boolean ? word & 1 : word};
}

void ModRunner::Operand::set(int row, int lane, expr::Value value) const {
  if (wide) {
    values.at<std::int64_t>(row, lane) = value.i;
  } else if (type == Type::float32) {
    values.at<float>(row, lane) = static_cast<float>(value.f);
  } else {
    values.at<std::int32_t>(row, lane) =
        static_cast<std::int32_t>(type == Type::boolean ? -value.i : value.i);
  }
}

}  // namespace flexattn::cpu
