#include "cpu/mods/runner.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>

#include "expr/operations.h"
#include "expr/scalar_ops.h"

namespace flexattn::cpu {
namespace {

using expr::Op;
using expr::Type;

template <class T>
void fill_steps(T* to, Span lanes, std::int64_t first, int by) {
  auto value = static_cast<T>(first);
  for (std::int64_t lane = lanes.begin; lane < lanes.end; ++lane, value += by) {
    to[lane] = value;
  }
}

Span diagonal_positions(Layout layout, const plan::Problem& problem, const Panel& panel) {
  const plan::Request& request = problem.requests[panel.queries[0].request];
  return layout == Layout::few ? Span{0, request.q_len}.shifted(request.q_position)
                               : Span{0, panel.rows}.shifted(panel.queries[0].position);
}

}  // namespace

ModRunner::ModRunner(const ModProgram& program, const ModInputs& inputs, const ModTile& tile,
                     std::byte* scratch)
    : steps_(program.steps()),
      inputs_(inputs),
      tile_(tile),
      scratch_(scratch),
      keys_(static_cast<int>(tile.keys.size())),
      positions_(diagonal_positions(program.layout(), *inputs.problem, tile.panel)),
      lane_phase_(tile.keys_are_lanes ? Phase::key : Phase::query),
      row_phase_(tile.keys_are_lanes ? Phase::query : Phase::key),
      rows_(tile.keys_are_lanes ? tile.panel.rows : keys_),
      lanes_(tile.keys_are_lanes ? keys_ : tile.panel.rows),
      pitch_(static_cast<int>(round_up(lanes_, kMostLanes))) {}

// The steps that do not run for each pair.
void ModRunner::run_strips() {
  LoopArgs args;
  for (const Step& step : steps_) {
    if (step.phase != Phase::element) {
      run(step, args);
    }
  }
}

template <class Body>
void ModRunner::for_each_chunk(const Body& body) {
  run_strips();
  LoopArgs args;
  // Temporaries of a word for each key, and the tile itself, need no chunks.
  const bool roomy = std::ranges::all_of(steps_, [&](const Step& step) {
    return step.phase != Phase::element || step.kind == Step::Kind::raw_score || step.into_tile ||
           (step.as_bits && !tile_.keys_are_lanes && stays_in_bits(step));
  });
  const std::int64_t chunk_rows = roomy ? rows_ : round_down(kChunkValues / pitch_, kMostLanes);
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

Strided ModRunner::bias() {
  run_strips();
  return operand(steps_[steps_.back().in[2]], Phase::element).values;
}

void ModRunner::to_bits(std::uint64_t* bits) {
  if (tile_.keys_are_lanes) {
    std::fill_n(bits, keys_, 0);
  }
  for_each_chunk([&] {
    if (!tile_.keys_are_lanes) {
      copy_bits(steps_.back(), bits + chunk_.begin);
      return;
    }
    const Strided result = operand(steps_.back(), Phase::element).values;
    for (int row = 0; row < chunk_.size(); ++row) {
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
  const std::array<int, kPhases> lanes = {1, tile_.panel.rows, keys_,
                                          static_cast<int>(positions_.size()) + keys_ - 1, lanes_};
  return lanes[static_cast<int>(phase)];
}

bool ModRunner::is_double(const Step& step) const {
  return inputs_.graph->nodes[step.node].type == Type::float64;
}

bool ModRunner::is_wide(const Step& step) const {
  const Type type = inputs_.graph->nodes[step.node].type;
  return type == Type::row || (type == Type::int64 && !inputs_.ranges[step.node].fits_int32());
}

ModRunner::Operand ModRunner::operand(const Step& step, Phase user) const {
  Operand result{{}, inputs_.graph->nodes[step.node].type, is_wide(step)};
  locate(step, user, result.values);
  return result;
}

// It sets the fields in place: copying them at once would wait for the stores to drain.
void ModRunner::locate(const Step& step, Phase user, Strided& values) const {
  const bool wide = is_wide(step) || is_double(step);
  const auto set = [&](const void* data, std::int64_t skip, int row_step, int lane_step) {
    values.data = static_cast<std::byte*>(const_cast<void*>(data)) + skip * (wide ? 8 : 4);
    values.row_step = row_step;
    values.lane_step = lane_step;
  };
  const std::byte* own = scratch_ + step.offset;
  if (step.kind == Step::Kind::constant) {
    set(wide ? static_cast<const void*>(&step.wide) : &step.narrow, 0, 0, 0);
  } else if (step.kind == Step::Kind::scale) {
    set(&inputs_.scale, 0, 0, 0);
  } else if (step.kind == Step::Kind::raw_score || step.into_tile) {
    const Strided& scores = tile_.scores;
    set(scores.data, chunk_.begin * scores.row_step, scores.row_step, scores.lane_step);
  } else if (step.phase == Phase::uniform) {
    set(own, 0, 0, 0);
  } else if (step.phase == Phase::element) {
    set(own, 0, pitch_, 1);
  } else if (user == Phase::element && step.phase == row_phase_) {
    set(own, chunk_.begin, 1, 0);
  } else if (user == Phase::element && step.phase == Phase::diagonal) {
    set(own, keys_ - 1 - chunk_.begin, -1, 1);
  } else {
    set(own, 0, 0, 1);
  }
}

void ModRunner::run(const Step& step, LoopArgs& args) {
  if (step.kind > Step::Kind::spread) {
    return;
  }
  args.rows = step.phase == Phase::element ? static_cast<int>(chunk_.size()) : 1;
  args.lanes = lanes_in(step.phase);
  locate(step, step.phase, args.out);
  if (step.kind == Step::Kind::spread) {
    is_wide(step) || is_double(step) ? spread<std::int64_t>(step, args)
                                     : spread<std::int32_t>(step, args);
    return;
  }
  bool narrow = !is_wide(step);
  for (int i = 0; i < step.inputs; ++i) {
    locate(steps_[step.in[i]], step.phase, args.in[i]);
    narrow = narrow && !is_wide(steps_[step.in[i]]);
  }
  if (step.as_bits && !tile_.keys_are_lanes) {
    run_on_bits(step, args, narrow);
  } else {
    run_on_lanes(step, args, narrow);
  }
}

// Comparisons of floats and of 64-bit integers fill lanes first.
bool ModRunner::stays_in_bits(const Step& step) const {
  const expr::Node& node = inputs_.graph->nodes[step.node];
  return is_logic(node.op) || (inputs_.graph->nodes[node.args[0]].type == Type::int64 &&
                               !is_wide(steps_[step.in[0]]) && !is_wide(steps_[step.in[1]]));
}

// The chunk's words of a boolean.
void ModRunner::copy_bits(const Step& step, std::uint64_t* bits) const {
  const auto rows = static_cast<int>(chunk_.size());
  Strided values;
  locate(step, Phase::element, values);
  if (step.as_bits) {
    std::copy_n(static_cast<const std::uint64_t*>(values.data), rows, bits);
    return;
  }
  inputs_.loops->to_bits(values, step.phase == Phase::element ? rows : 1, lanes_, bits);
  const auto first_lane = [&](int row) {
    return std::uint64_t{values.at<std::uint32_t>(row, 0) & 1};
  };
  std::uint64_t word = bits[0];
  if (step.phase == Phase::diagonal) {
    for (int row = 1; row < rows; ++row) {
      bits[row] = word = 2 * word + first_lane(row);
    }
  } else if (step.phase == Phase::key) {
    for (int row = 1; row < rows; ++row) {
      bits[row] = -first_lane(row);
    }
  } else if (step.phase != Phase::element) {
    std::fill_n(bits, rows, word);
  }
}

void ModRunner::run_on_bits(const Step& step, const LoopArgs& args, bool narrow) const {
  const expr::Node& node = inputs_.graph->nodes[step.node];
  auto* bits = static_cast<std::uint64_t*>(args.out.data);
  std::array<std::uint64_t, kTileKeys> other;
  const auto combine = [&](const auto& function) {
    std::transform(bits, bits + args.rows, other.begin(), bits, function);
  };
  if (is_logic(node.op)) {
    copy_bits(steps_[step.in[0]], bits);
    copy_bits(steps_[step.in[step.inputs - 1]], other.data());
    if (node.op == Op::bit_and) {
      combine(std::bit_and());
    } else if (node.op == Op::bit_or) {
      combine(std::bit_or());
    } else if (node.op == Op::bit_xor) {
      combine(std::bit_xor());
    } else {
      std::transform(bits, bits + args.rows, bits, std::bit_not());
    }
  } else if (stays_in_bits(step)) {
    inputs_.loops->compare_to_bits(node.op, args);
  } else {
    run_on_lanes(step, args, narrow);
    inputs_.loops->to_bits(args.out, args.rows, args.lanes, other.data());
    std::copy_n(other.begin(), args.rows, bits);
  }
}

void ModRunner::run_on_lanes(const Step& step, const LoopArgs& args, bool narrow) const {
  const expr::Node& node = inputs_.graph->nodes[step.node];
  if (narrow && step.loop != nullptr) {
    step.loop(args);
    if (step.leeway.relative != 0) {
      inputs_.loops->settle(node.op, node.type, step.leeway, args);
    }
  } else if (node.op == Op::row) {
    find_rows(step, args);
  } else if (node.op == Op::b || node.op == Op::h || node.op == Op::q || node.op == Op::kv) {
    fill_leaf(step, args);
  } else if (node.op == Op::read) {
    if (!read_transposed(step, args) && !read_table(step, args)) {
      run_scalar(step, args);
    }
  } else if (!(node.op == Op::dot ? dot_as_gemm(step, args) : run_on_longs(step, args))) {
    run_scalar(step, args);
  }
}

bool ModRunner::run_on_longs(const Step& step, const LoopArgs& args) const {
  const expr::Graph& graph = *inputs_.graph;
  const expr::Node& node = graph.nodes[step.node];
  const Type from = graph.nodes[node.args[node.arg_count - 1]].type;
  if (step.phase != Phase::uniform && node.op == Op::cast && expr::is_floating(from) &&
      is_wide(step)) {
    inputs_.loops->to_longs(from, args);
    return true;
  }
  if (step.phase == Phase::uniform || from != Type::int64) {
    return false;
  }
  LongStep longs{node.op, node.type, step.inputs, {}, is_wide(step)};
  for (int i = 0; i < step.inputs; ++i) {
    longs.wide[i] = is_wide(steps_[step.in[i]]);
  }
  return inputs_.loops->on_longs(longs, args);
}

template <class T>
void ModRunner::spread(const Step& step, const LoopArgs& args) const {
  // The diagonal starts at the first query and the last key.
  const T* const diagonal = reinterpret_cast<const T*>(scratch_ + steps_[step.in[0]].offset);
  const Query* const queries = tile_.panel.queries;
  const auto at = [&](std::int64_t query, std::int64_t key) {
    return diagonal + (queries[query].position - positions_.begin + keys_ - 1 - key);
  };
  if (tile_.keys_are_lanes) {
    for (int row = 0; row < args.rows; ++row) {
      const T* const last = at(chunk_.begin + row, keys_ - 1);
      std::reverse_copy(last, last + keys_, &args.out.at<T>(row, 0));
    }
    return;
  }
  for (int first = 0, end = 0; first < args.lanes; first = end) {
    while (++end < args.lanes && queries[end].position == queries[end - 1].position + 1) {
    }
    const T* const from = at(first, chunk_.begin);
    for (int row = 0; row < args.rows; ++row) {
      T* const to = &args.out.at<T>(row, first);
      // Pieces of a fixed size need no call. The last may repeat part of the one before.
      constexpr int kPiece = 4;
      const int count = end - first;
      for (int i = 0; i < count && count < kPiece; ++i) {
        to[i] = from[i - row];
      }
      for (int i = 0; i < count && count >= kPiece; i += kPiece) {
        const int start = std::min(i, count - kPiece);
        std::memcpy(to + start, from + start - row, kPiece * sizeof(T));
      }
    }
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
  const std::int64_t first_q = positions_.begin;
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
  } else if (const KeyMap& keys = tile_.panel.keys;
             keys.defined() || (request.placed && tile_.keys.end > request.first_new_key())) {
    fill([&](int i) { return problem.key_position(request, keys.real(tile_.keys.begin + i)); });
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

// Serves the rare operations that have no vector loop.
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
  if (expr::is_floating(type)) {
    return {.f =
                type == Type::float64 ? values.at<double>(row, lane) : values.at<float>(row, lane)};
  }
  const std::int32_t word = values.at<std::int32_t>(row, lane);
  return {.i = type == Type::boolean ? word & 1 : word};
}

void ModRunner::Operand::set(int row, int lane, expr::Value value) const {
  if (wide) {
    values.at<std::int64_t>(row, lane) = value.i;
  } else if (type == Type::float64) {
    values.at<double>(row, lane) = value.f;
  } else if (type == Type::float32) {
    values.at<float>(row, lane) = static_cast<float>(value.f);
  } else {
    values.at<std::int32_t>(row, lane) =
        static_cast<std::int32_t>(type == Type::boolean ? -value.i : value.i);
  }
}

}  // namespace flexattn::cpu
