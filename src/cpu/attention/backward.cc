// Sets a backward call up, and hands its items to the threads.

#include "cpu/attention/backward.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "core/isa.h"
#include "core/scalar.h"
#include "core/threads.h"
#include "cpu/attention/backward_item.h"
#include "cpu/attention/context.h"
#include "plan/box.h"

namespace flexattn::cpu {
namespace {

// Units are under way together until their sums take this much, and items until their notes do.
constexpr std::size_t kRoundBytes = std::size_t{256} << 20;
constexpr std::int64_t kWaveNotes = std::int64_t{4} << 20;
constexpr std::int64_t kMostSegments = std::tuple_size_v<decltype(TileMask::segment_list)>;

// One piece of memory for `count` objects that lay themselves out in an Arena.
template <class T>
class Carved {
 public:
  template <class Make>
  Carved(std::int64_t count, const Make& make) {
    Arena counted;
    for (std::int64_t index = 0; index < count; ++index) {
      make(counted, index);
    }
    memory_ = allocate(counted.used());
    Arena arena(memory_.get());
    objects_.reserve(count);
    for (std::int64_t index = 0; index < count; ++index) {
      objects_.push_back(make(arena, index));
    }
  }

  T& operator[](std::int64_t index) { return objects_[index]; }

 private:
  std::shared_ptr<std::byte> memory_;
  std::vector<T> objects_;
};

class Driver {
 public:
  Driver(const BackwardContext& context, const Execution& execution, int team)
      : context_(context),
        units_(context.schedule.units()),
        pool_(execution.pool),
        team_(team),
        threads_(count_threads()),
        workers_(threads_,
                 [&](Arena& arena, std::int64_t) { return BackwardWorker(arena, context); }) {}

  void measure_huge_rows() {
    const std::span<const Strip> strips = context_.schedule.strips();
    const std::int64_t count = std::ssize(strips);
    in_parallel(context_.softmaxes.any_huge() ? count * context_.problem.kv_heads : 0,
                [&](std::int64_t index, int worker) {
                  workers_[worker].measure(strips[index % count], index / count);
                });
  }

  void run_whole_units() {
    const Unit& longest = *std::ranges::max_element(units_, {}, &Unit::keys);
    Carved<UnitSums> sums(threads_, [&](Arena& arena, std::int64_t) {
      return UnitSums(arena, context_.sizes, longest);
    });
    in_parallel(std::ssize(units_), [&](std::int64_t index, int worker) {
      Notes none;
      workers_[worker].run({index, units_[index].strips}, sums[worker], none);
    });
  }

  // All memory is taken before the first gradient is written, so a shortage leaves them alone.
  void run_wavefronts(TableGradients& tables) {
    const BackwardSchedule& schedule = context_.schedule;
    const std::int64_t wave = wave_items();
    std::vector<BackwardItem> items;
    items.reserve(widest_wavefront());
    std::vector<Notes> notes(std::min(wave, widest_wavefront()));
    const std::int64_t most_notes = notes_per_item(kMostSegments);
    for (Notes& own : notes) {
      own.reserve(most_notes);
    }
    std::size_t bytes = 0;
    for (Span round = next_round(0); !round.empty(); round = next_round(round.end)) {
      Arena counted;
      for (const Unit& unit : units_.subspan(round.begin, round.size())) {
        const UnitSums unused(counted, context_.sizes, unit);
      }
      bytes = std::max(bytes, counted.used());
    }
    const std::shared_ptr<std::byte> memory = allocate(bytes);
    std::vector<UnitSums> sums;
    sums.reserve(units_.size());

    for (Span round = next_round(0); !round.empty(); round = next_round(round.end)) {
      Arena arena(memory.get());
      for (const Unit& unit : units_.subspan(round.begin, round.size())) {
        sums.emplace_back(arena, context_.sizes, unit);
      }
      for (std::int64_t step = 0; schedule.wavefront(round, step, items); ++step) {
        for (std::int64_t first = 0; first < std::ssize(items); first += wave) {
          const std::int64_t count = std::min(wave, std::ssize(items) - first);
          in_parallel(count, [&](std::int64_t index, int worker) {
            const BackwardItem& item = items[first + index];
            workers_[worker].run(item, sums[item.unit], notes[index]);
          });
          tables.add(std::span(notes).first(count), pool_, team_);
        }
      }
    }
  }

  // A sink is a key whose value is zero.
  void write_sinks() const {
    const plan::Problem& problem = context_.problem;
    const plan::Rows& out = context_.call.d_sinks;
    in_parallel(out.data != nullptr ? problem.heads : 0, [&](std::int64_t head, int /*worker*/) {
      double sum = 0;
      std::array<float, kMostPanelRows> deltas{};
      for (std::int64_t b = 0; b < std::ssize(problem.requests); ++b) {
        const std::int64_t q_len = problem.requests[b].q_len;
        for (std::int64_t token = 0; token < q_len; ++token) {
          if (token % kMostPanelRows == 0) {
            compute_deltas(context_, b, head, {token, std::min(token + kMostPanelRows, q_len)},
                           deltas.data());
          }
          sum += sink_term({static_cast<std::int32_t>(b), -1, static_cast<std::int32_t>(head),
                            static_cast<std::int32_t>(token), 0},
                           deltas[token % kMostPanelRows]);
        }
      }
      store_double(out.row(0, head, 0), out.dtype, 0, sum);
    });
  }

 private:
  template <class Body>
  void in_parallel(std::int64_t count, const Body& body) const {
    parallel_for(pool_, team_, count, body, threads_);
  }

  // One row's share in its sink's gradient. Where the sink has all of the weight, the output is
  // zero whatever the inputs are, so its gradient plays no part, even if it is NaN.
  double sink_term(const Query& query, float delta) const {
    const double weight = context_.softmaxes.sink_weight(query);
    const plan::Backward& call = context_.call;
    const auto element = [&](const plan::Rows& rows, std::int64_t d) {
      return load_double(context_.problem.query_row(rows, query.request, query.head, query.token),
                         rows.dtype, d * rows.dim_stride);
    };
    bool empty = weight == 1;
    for (std::int64_t d = 0; empty && d < context_.problem.v_dim; ++d) {
      empty = element(call.forward.out, d) == 0;
    }
    if (empty) {
      return call.d_lse.data != nullptr ? element(call.d_lse, 0) : 0;
    }
    return weight != 0 ? -weight * delta : 0;
  }

  std::int64_t widest_wavefront() const {
    std::int64_t items = 0;
    for (const Unit& unit : units_) {
      items += std::min(unit.chunks, unit.strips.size());
    }
    return items;
  }

  // No more than can be busy at once, since each has its own memory.
  int count_threads() const {
    return static_cast<int>(std::clamp<std::int64_t>(widest_wavefront(), 1, team_));
  }

  Span next_round(std::int64_t first) const {
    Arena arena;
    std::int64_t end = first;
    for (; end < std::ssize(units_) && arena.used() < kRoundBytes; ++end) {
      const UnitSums counted(arena, context_.sizes, units_[end]);
    }
    return {first, end};
  }

  // At most, if a mask cuts no tile into more than `segments`.
  std::int64_t notes_per_item(std::int64_t segments) const {
    if (context_.mod_backward == nullptr) {
      return 0;
    }
    std::int64_t keys = 0;
    for (std::int64_t unit = 0; unit < std::ssize(units_); ++unit) {
      keys = std::max(keys, context_.schedule.keys({unit, {}, 0}).size());
    }
    const bool consecutive =
        std::ranges::none_of(context_.problem.requests, &plan::Request::placed);
    return context_.mod_backward->notes_per_tile(context_.loops.panel_rows, consecutive, segments) *
           context_.sizes.strip_panels * ceil_div(keys, kTileKeys);
  }

  // Notes are summed in the same order however many items make a wave.
  std::int64_t wave_items() const {
    const std::int64_t notes = notes_per_item(1);
    return notes == 0 ? kMaxPosition
                      : std::max<std::int64_t>(kWaveNotes / notes / threads_, 2) * threads_;
  }

  const BackwardContext& context_;
  std::span<const Unit> units_;
  ThreadPool* pool_;
  int team_;
  int threads_;
  Carved<BackwardWorker> workers_;
};

// A mod, compiled and bound for this call.
class CallMod {
 public:
  CallMod(const ModInputs& inputs, const expr::Box& box, std::int64_t scan_limit) {
    compiled_.compile(inputs.graph, true, *inputs.loops);
    if (inputs.graph != nullptr) {
      ranges_.resize(inputs.graph->nodes.size());
      bound_ = BoundMod(compiled_, inputs, box, scan_limit, ranges_);
    }
  }

  const BoundMod& bound() const { return bound_; }
  std::int64_t scratch_bytes() const { return compiled_.scratch_bytes(); }

 private:
  CompiledMod compiled_;
  std::vector<expr::Range> ranges_;
  BoundMod bound_;
};

}  // namespace

void run_backward(const plan::Problem& problem, const plan::Backward& call,
                  const Execution& execution) {
  Operands operands = operands_of(problem, execution);
  if (call.d_out.dtype != problem.dtype) {
    operands.queries = DType::f32;  // It is multiplied as the queries are.
  }
  const Isa isa = operands.isa;
  const BackwardLoops& loops = *choose(&Engine::backward, operands).kernels;
  const int team = thread_count(execution);
  const BackwardSizes sizes(problem, loops);
  const BackwardSchedule schedule(problem, call, sizes.block_panels * loops.panel_rows, team);
  plan::Listing listing;
  listing.build(problem);
  TableGradients tables(call.d_tables);

  // Scanning a table for its range is serial, so it may take a few entries per query at most.
  const std::int64_t scan_limit = std::ssize(schedule.strips()) * problem.kv_heads * 1024;
  const expr::Box box = plan::box_of(problem);
  const ModInputs score{problem.score_graph(), call.tables, {},
                        &mod_loops(isa),       &problem,    static_cast<float>(call.forward.scale)};
  ModInputs mask = score;
  mask.graph = problem.mask_graph();
  mask.tables = mask.graph != nullptr ? problem.mask_tables() : std::span<const expr::Table>();
  const CallMod mask_mod(mask, box, scan_limit);
  const CallMod score_mod(score, box, scan_limit);
  std::optional<ModBackward> mod_backward;
  if (score.graph != nullptr) {
    mod_backward.emplace(call.derivative, score, box, scan_limit, tables);
  }

  RowSoftmaxes softmaxes(problem, call.forward);
  const BackwardContext context{problem,
                                call,
                                listing,
                                schedule,
                                loops,
                                sizes,
                                softmaxes,
                                mask_mod.bound(),
                                score_mod.bound(),
                                mod_backward && mod_backward->active() ? &*mod_backward : nullptr,
                                std::max(mask_mod.scratch_bytes(), score_mod.scratch_bytes())};
  Driver driver(context, execution, team);
  driver.measure_huge_rows();
  if (schedule.whole_units()) {
    driver.run_whole_units();
  } else {
    driver.run_wavefronts(tables);
  }
  driver.write_sinks();
  tables.write(execution.pool, team);
}

}  // namespace flexattn::cpu
