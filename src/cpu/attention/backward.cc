// Plans a backward call, and hands its items to the threads.

#include "cpu/attention/backward.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "core/check.h"
#include "core/isa.h"
#include "core/scalar.h"
#include "core/threads.h"
#include "cpu/attention/backward_item.h"
#include "cpu/attention/context.h"
#include "plan/box.h"

namespace flexattn::cpu {
namespace {

// Waking a thread takes about as long as this many pairs times their two head sizes.
constexpr double kWorkPerThread = 1 << 16;

// Where tables learn, items run in waves, whose notes are summed before the next. A wave has this
// many, or two items for each thread while those are fewer than the most.
constexpr std::int64_t kWaveNotes = std::int64_t{4} << 20;
constexpr std::int64_t kMostWaveNotes = std::int64_t{32} << 20;
constexpr std::int64_t kMostSegments = std::tuple_size_v<decltype(TileMask::segment_list)>;

// One row's share in its sink's gradient. Where the sink has all of the weight, the output is
// zero whatever the inputs are, so its gradient plays no part, even if it is NaN.
double sink_term(const BackwardContext& context, const Query& query, float delta) {
  const double weight = context.softmaxes.sink_weight(query);
  const plan::Backward& call = context.call;
  const auto element = [&](const plan::Rows& rows, std::int64_t d) {
    return load_double(context.problem.query_row(rows, query.request, query.head, query.token),
                       rows.dtype, d * rows.dim_stride);
  };
  bool empty = weight == 1;
  for (std::int64_t d = 0; empty && d < context.problem.v_dim; ++d) {
    empty = element(call.forward.out, d) == 0;
  }
  if (empty) {
    return call.d_lse.data != nullptr ? element(call.d_lse, 0) : 0;
  }
  return weight != 0 ? -weight * delta : 0;
}

// A sink is a key whose value is zero.
void write_sink(const BackwardContext& context, std::int64_t head) {
  double sum = 0;
  std::array<float, kMostPanelRows> deltas{};
  std::array<Query, kMostPanelRows> queries{};
  for (std::int64_t b = 0; b < std::ssize(context.problem.requests); ++b) {
    const std::int64_t q_len = context.problem.requests[b].q_len;
    for (std::int64_t first = 0; first < q_len; first += kMostPanelRows) {
      const auto rows = static_cast<int>(std::min<std::int64_t>(q_len - first, kMostPanelRows));
      for (int row = 0; row < rows; ++row) {
        queries[row] = {static_cast<std::int32_t>(b), -1, static_cast<std::int32_t>(head),
                        static_cast<std::int32_t>(first + row), 0};
      }
      compute_deltas(context, {queries.data(), rows, false}, deltas.data());
      for (int row = 0; row < rows; ++row) {
        sum += sink_term(context, queries[row], deltas[row]);
      }
    }
  }
  const plan::Rows& out = context.call.d_sinks;
  store_double(out.row(0, head, 0), out.dtype, 0, sum);
}

class Executor final : public plan::BackwardExecutor {
 public:
  void prepare(const plan::Problem& problem, const plan::BackwardGoal& goal,
               const expr::Derivative& derivative, const Execution& execution) override {
    problem_ = &problem;
    pool_ = execution.pool;
    team_ = thread_count(execution);
    Operands operands = operands_of(problem, execution);
    isa_ = operands.isa;
    const ModLoops& loops = mod_loops(isa_);
    mask_mod_.compile(problem.mask_graph(), true, false, loops);
    score_mod_.compile(problem.score_graph(), true, false, loops);
    derivative_.reset();
    if (problem.score_graph() != nullptr) {
      derivative_.emplace(derivative, goal.learned, loops);
    }
    learns_ = !derivative.terms.empty();
    listing_.build(problem);
    box_ = plan::box_of(problem);
    negligible_.build(problem);
    prepare_variant(own_dtype_, goal, operands);
    operands.queries = DType::f32;  // dO is multiplied as the queries are.
    wide_is_own_ = choose(&Engine::backward, operands).kernels == own_dtype_.loops;
    if (!wide_is_own_) {
      prepare_variant(wide_, goal, operands);
    }
  }

  std::size_t workspace_bytes() const override {
    return std::max(own_dtype_.bytes, wide_is_own_ ? 0 : wide_.bytes);
  }

  void run(const plan::Backward& call, std::byte* workspace) const override {
    const plan::Problem& problem = *problem_;
    const Variant& variant = wide_is_own_ || call.d_out.dtype == problem.dtype ? own_dtype_ : wide_;
    Arena arena(workspace);
    SharedScratch shared = shared_scratch(arena, variant);
    shared.selected.read(call.forward.selected, pool_, team_);
    shared.negligible.start(listing_, call.forward, isa_);
    RowSoftmaxes softmaxes(problem, call.forward, shared.measured);
    BackwardContext context{
        problem,       call,      listing_,          variant.schedule, *variant.loops,
        variant.sizes, softmaxes, shared.negligible, shared.selected,  dropout_loops(isa_)};
    const std::optional<ModBackward> mod_backward = bind_mods(shared, variant, context);
    context.mod_backward = mod_backward ? &*mod_backward : nullptr;
    context.observer = RunObserver::current();

    softmaxes.look_for_huge_rows(pool_, team_);
    const std::span<const QueryBlock> blocks = variant.schedule.blocks();
    in_parallel(variant, softmaxes.any_huge() ? std::ssize(blocks) : 0,
                [&](std::int64_t index, int worker) {
                  BackwardWorker(context, scratch(shared, variant, worker)).measure(blocks[index]);
                });
    const TableGradients tables(call.d_tables, shared.table_sums, pool_, team_);
    run_items(context, shared, variant, tables);
    in_parallel(variant, call.d_sinks.data != nullptr ? problem.heads : 0,
                [&](std::int64_t head, int /*worker*/) { write_sink(context, head); });
    tables.write();
  }

  std::string explain() const override {
    const std::span<const BackwardItem> items = own_dtype_.schedule.items();
    return concat("kernels: ", isa_, ", ", own_dtype_.loops->depth == 2 ? "bf16" : "f32",
                  " products\nschedule: ", items.size(), " items (",
                  std::ranges::count_if(items, &BackwardItem::is_block),
                  " that take turns at their sums), ", own_dtype_.threads, " threads\n");
  }

 private:
  // Only a run tells whether dO is of q's dtype or f32, which may need other kernels.
  struct Variant {
    const BackwardLoops* loops = nullptr;
    BackwardSizes sizes;
    BackwardSchedule schedule;
    int threads = 1;                         // Those that the work is worth.
    std::vector<std::int64_t> slot_offsets;  // And their end.
    std::vector<std::int64_t> wave_ends;
    std::vector<std::int64_t> first_notes;  // For each item, within its wave.
    std::int64_t wave_items = 0;
    std::int64_t wave_notes = 0;
    std::int64_t thread_bytes = 0;
    std::size_t bytes = 0;
  };

  struct SharedScratch {
    std::span<expr::Range> mask_ranges;
    std::span<expr::Range> score_ranges;
    std::span<expr::Range> derivative_ranges;
    Negligible negligible;
    SelectedBlocks selected;
    AddOrder order;
    Notes* notes;
    std::byte* threads;
    std::byte* slots;
    std::span<double> table_sums;
    Notes::Note* note_room;
    RowSoftmaxes::Measured* measured;
  };

  void prepare_variant(Variant& variant, const plan::BackwardGoal& goal, const Operands& operands) {
    const plan::Problem& problem = *problem_;
    variant.loops = choose(&Engine::backward, operands).kernels;
    // The room for a table's notes is counted by tile, so its queries are not regrouped.
    variant.sizes = BackwardSizes(problem, *variant.loops, problem.selection.given && !learns_);
    const std::int64_t block_rows = std::max(variant.sizes.block_panels * variant.loops->panel_rows,
                                             variant.sizes.regrouped_rows);
    BackwardSchedule& schedule = variant.schedule;
    schedule.build(problem, goal, listing_, block_rows, learns_, team_);
    const double work = schedule.cost() * static_cast<double>(problem.qk_dim + problem.v_dim + 16);
    variant.threads =
        static_cast<int>(std::max(1.0, std::min({static_cast<double>(team_), work / kWorkPerThread,
                                                 static_cast<double>(schedule.items().size())})));
    Arena slots;
    variant.slot_offsets.assign(1, 0);
    for (const std::int64_t keys : schedule.slot_keys()) {
      const KeySums counted(slots, variant.sizes, keys);
      variant.slot_offsets.push_back(static_cast<std::int64_t>(slots.used()));
    }
    cut_waves(variant);
    Arena one_thread;
    scratch(one_thread, variant);
    variant.thread_bytes = static_cast<std::int64_t>(one_thread.used());
    Arena all;
    shared_scratch(all, variant);
    variant.bytes = all.used();
  }

  // Notes are summed in the same order however many items make a wave.
  void cut_waves(Variant& variant) const {
    const BackwardSchedule& schedule = variant.schedule;
    variant.wave_ends.clear();
    variant.first_notes.clear();
    variant.wave_items = variant.wave_notes = 0;
    if (!learns_ || !derivative_) {
      variant.wave_ends.push_back(std::ssize(schedule.items()));
      return;
    }
    const bool consecutive = std::ranges::none_of(problem_->requests, &plan::Request::placed);
    const bool has_gaps = problem_->mask_graph() != nullptr || problem_->blocks() != nullptr ||
                          problem_->window > 0 || problem_->trees || problem_->selection.given;
    const std::int64_t per_tile =
        variant.sizes.block_panels * derivative_->notes_per_tile(variant.loops->panel_rows,
                                                                 consecutive,
                                                                 has_gaps ? kMostSegments : 1);
    std::int64_t items = 0;
    std::int64_t notes = 0;
    for (const BackwardItem& item : schedule.items()) {
      const Span keys = schedule.blocks()[item.block].visits.keys;
      variant.first_notes.push_back(notes);
      notes += per_tile * (ceil_div(keys.end, kTileKeys) - keys.begin / kTileKeys);
      variant.wave_items = std::max(variant.wave_items, ++items);
      variant.wave_notes = std::max(variant.wave_notes, notes);
      if ((notes >= kWaveNotes && items >= 2 * std::int64_t{variant.threads}) ||
          notes >= kMostWaveNotes || &item == &schedule.items().back()) {
        variant.wave_ends.push_back(std::ssize(variant.first_notes));
        items = notes = 0;
      }
    }
  }

  const CompiledBackward* active_derivative() const {
    return derivative_ && derivative_->active() ? &*derivative_ : nullptr;
  }

  SharedScratch shared_scratch(Arena& arena, const Variant& variant) const {
    const CompiledBackward* derivative = active_derivative();
    const std::int64_t entries = derivative_ ? derivative_->entries() : 0;
    return {take_ranges(arena, mask_mod_.graph()),
            take_ranges(arena, score_mod_.graph()),
            take_ranges(arena, derivative != nullptr ? &derivative->graph() : nullptr),
            Negligible(arena, negligible_, *problem_),
            SelectedBlocks(arena, *problem_, variant.threads),
            AddOrder(arena, variant.schedule),
            arena.take<Notes>(variant.wave_items),
            arena.take<std::byte>(variant.threads * variant.thread_bytes),
            arena.take<std::byte>(variant.slot_offsets.back()),
            {arena.take<double>(entries), static_cast<std::size_t>(entries)},
            arena.take<Notes::Note>(variant.wave_notes),
            arena.take<RowSoftmaxes::Measured>(problem_->tokens() * problem_->heads)};
  }

  BackwardScratch scratch(Arena& arena, const Variant& variant) const {
    return {arena,
            variant.sizes,
            *variant.loops,
            std::max({mask_mod_.scratch_bytes(), score_mod_.scratch_bytes(),
                      negligible_.scratch_bytes()}),
            active_derivative(),
            variant.schedule.own_keys()};
  }

  BackwardScratch scratch(const SharedScratch& shared, const Variant& variant, int worker) const {
    Arena own(shared.threads + worker * variant.thread_bytes);
    return scratch(own, variant);
  }

  std::optional<ModBackward> bind_mods(const SharedScratch& shared, const Variant& variant,
                                       BackwardContext& context) const {
    // Scanning a table for its range is serial, so it may take only a small share of one thread's
    // time.
    const auto scan_limit =
        static_cast<std::int64_t>(std::min(variant.schedule.cost() / variant.threads / 8, 1e12)) +
        256;
    const plan::Arguments& forward = context.call.forward;
    const auto inputs = [&](const CompiledMod& mod, std::span<const expr::Table> tables) {
      return ModInputs{mod.graph(),      tables,   {},
                       &mod_loops(isa_), problem_, static_cast<float>(forward.scale)};
    };
    if (mask_mod_.graph() != nullptr) {
      context.mask_mod = {mask_mod_, inputs(mask_mod_, problem_->mask_tables()), box_, scan_limit,
                          shared.mask_ranges};
    }
    const ModInputs score = inputs(score_mod_, forward.score_tables);
    if (score.graph != nullptr) {
      context.score_mod = {score_mod_, score, box_, scan_limit, shared.score_ranges};
    }
    if (const CompiledBackward* derivative = active_derivative()) {
      return ModBackward(*derivative, score, box_, scan_limit, shared.derivative_ranges);
    }
    return {};
  }

  template <class Body>
  void in_parallel(const Variant& variant, std::int64_t count, const Body& body) const {
    parallel_for(pool_, team_, count, body, variant.threads);
  }

  void run_items(const BackwardContext& context, const SharedScratch& shared,
                 const Variant& variant, const TableGradients& tables) const {
    shared.order.reset();
    if (context.observer != nullptr) {
      context.observer->start(variant.schedule, variant.threads);
    }
    Span wave;
    for (const std::int64_t end : variant.wave_ends) {
      wave = {wave.end, end};
      in_parallel(variant, wave.size(), [&](std::int64_t index, int worker) {
        Notes notes(learns_ ? shared.note_room + variant.first_notes[wave.begin + index] : nullptr);
        try {
          run_item(context, shared, variant, wave.begin + index, worker, notes);
        } catch (...) {
          shared.order.give_up();
          throw;
        }
        if (learns_) {
          std::construct_at(shared.notes + index, notes);
        }
      });
      tables.add({shared.notes, learns_ ? static_cast<std::size_t>(wave.size()) : 0});
      if (context.observer != nullptr) {
        context.observer->wave_done();
      }
    }
  }

  void run_item(const BackwardContext& context, const SharedScratch& shared, const Variant& variant,
                std::int64_t index, int thread, Notes& notes) const {
    const BackwardScratch own = scratch(shared, variant, thread);
    BackwardWorker worker(context, own);
    const BackwardItem& item = variant.schedule.items()[index];
    const std::span groups =
        variant.schedule.groups().subspan(item.groups.begin, item.groups.size());
    if (item.is_block()) {
      const std::int32_t slot = groups.front().slot;
      Arena arena(shared.slots + variant.slot_offsets[slot]);
      worker.run_in_order(item, shared.order,
                          {arena, variant.sizes, variant.schedule.slot_keys()[slot]}, notes);
      return;
    }
    for (const SumGroup& group : groups) {
      worker.run_whole(group);
    }
    if (context.observer != nullptr) {
      context.observer->item_done(index);
    }
  }

  const plan::Problem* problem_ = nullptr;
  ThreadPool* pool_ = nullptr;
  int team_ = 1;
  Isa isa_ = Isa::portable;
  plan::Listing listing_;
  CompiledMod mask_mod_;
  CompiledMod score_mod_;
  std::optional<CompiledBackward> derivative_;
  bool learns_ = false;
  expr::Box box_;
  NegligiblePlan negligible_;
  Variant own_dtype_;
  Variant wide_;
  bool wide_is_own_ = true;
};

}  // namespace

std::unique_ptr<plan::BackwardExecutor> make_backward_executor() {
  return std::make_unique<Executor>();
}

}  // namespace flexattn::cpu
