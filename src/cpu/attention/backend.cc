#include "cpu/attention/backend.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>

#include "core/fork.h"
#include "core/isa.h"
#include "core/threads.h"
#include "cpu/attention/backward.h"
#include "cpu/attention/explain.h"
#include "cpu/attention/kernels.h"
#include "cpu/attention/observer.h"
#include "cpu/attention/selected_walk.h"
#include "cpu/engines/decoders.h"
#include "plan/box.h"
#include "plan/schedule.h"

namespace flexattn::cpu {
namespace {

using plan::Problem;

constexpr std::int64_t kFewestItemRows = 128;
constexpr std::int64_t kMostItemRows = 512;

// Waking a thread takes about as long as this many multiply-adds.
constexpr double kWorkPerThread = 1 << 17;

// An item's packed queries and sums take half of L2, which leaves room for the staged tile.
std::int64_t item_bytes() {
  constexpr std::int64_t kLeast = std::int64_t{256} << 10;
#ifdef _SC_LEVEL2_CACHE_SIZE
  return std::clamp<std::int64_t>(made_once([] { return sysconf(_SC_LEVEL2_CACHE_SIZE); }) / 2,
                                  kLeast, 2 * kLeast);
#else
  return kLeast;
#endif
}

bool goes_on(Items last, Items items) {
  if (last.size() != items.size()) {
    return false;
  }
  const plan::WorkItem& before = last.front();
  const plan::WorkItem& item = items.front();
  return item.request == before.request && item.heads == before.heads &&
         item.tokens == before.tokens && item.members == before.members &&
         item.slice == before.slice && item.keys.begin >= before.keys.end;
}

class Executor final : public plan::Executor {
 public:
  void prepare(const Problem& problem, const Execution& execution) override {
    problem_ = &problem;
    pool_ = execution.pool;
    choose_kernels(execution);
    team_ = thread_count(execution);

    listing_.build(problem);
    byte_choice_.build(problem, listing_, byte_products_.kernels);
    const ByteProducts* bytes = byte_choice_.any() ? byte_products_.kernels : nullptr;
    const std::int64_t row_bytes = 4 * (problem.qk_dim / score_product_->depth + problem.v_dim + 1);
    const std::int64_t item_rows =
        std::clamp(item_bytes() / row_bytes, kFewestItemRows, kMostItemRows);
    // Which keys are skipped depends on a panel's other rows. That changes the bits of f32's
    // compensated sums, and which tiles are multiplied as bytes.
    const bool cuts_panels =
        score_product_->cuts_panels && operands_.precision() != DType::f32 && bytes == nullptr;
    const std::int64_t decode_rows = most_decode_rows();
    schedule_.build(problem, listing_,
                    {.panel_rows = score_product_->panel_rows,
                     .item_panels = ceil_div(item_rows, score_product_->panel_rows),
                     .vector_rows = score_product_->vector_rows,
                     .cuts_panels = cuts_panels,
                     .decode_rows = decode_rows,
                     .threads = team_,
                     .key_overhead = score_product_->key_overhead});
    const double work = schedule_.cost() * static_cast<double>(problem.qk_dim + problem.v_dim + 16);
    threads_ =
        static_cast<int>(std::max(1.0, std::min({static_cast<double>(team_), work / kWorkPerThread,
                                                 static_cast<double>(schedule_.items().size())})));

    const Items items = schedule_.items();
    usual_decoders_ = items.empty() || !schedule_.decodes(items.front())
                          ? Decoders()
                          : Decoders(operands_, items.front().rows_at_once());

    const bool consecutive = std::ranges::any_of(items, [&](const plan::WorkItem& item) {
      return !schedule_.decodes(item) && has_consecutive_panels(problem, item);
    });
    const bool few = !std::ranges::all_of(problem.requests, plan::has_many_queries);
    mask_mod_.compile(problem.mask_graph(), consecutive, few, mod_loops(operands_.isa));
    score_mod_.compile(problem.score_graph(), consecutive, few, mod_loops(operands_.isa));
    box_ = plan::box_of(problem);
    negligible_.build(problem);

    sizes_ = {.panel_rows = score_product_->panel_rows,
              .movable_rows = cuts_panels ? score_product_->vector_rows : 0,
              .depth = score_product_->depth,
              .compensated = operands_.precision() == DType::f32,
              .rows = schedule_.most_rows(),
              .decode_rows = decode_rows,
              .mod_bytes = std::max({mask_mod_.scratch_bytes(), score_mod_.scratch_bytes(),
                                     negligible_.scratch_bytes()}),
              .room_bytes = room_bytes(),
              .byte_room_bytes = bytes != nullptr ? bytes->room_bytes(operands_) : 0,
              .byte_query_words = bytes != nullptr ? bytes->query_words(operands_) : 0};
    for (const plan::WorkItem& item : schedule_.items()) {
      sizes_.panels = std::max(sizes_.panels, count_panels(problem, item, sizes_.panel_rows));
      make_room_to_walk(problem, item, sizes_);
    }
    if (problem.heads_adjoin) {
      sizes_.joined_items = std::min(problem.kv_heads, plan::kMostJoinedItems);
      sizes_.joined_rows = std::min(sizes_.joined_items * sizes_.rows, plan::kMostJoinedRows);
    }
    Arena one_thread;
    const Scratch counted(one_thread, problem, sizes_);
    thread_bytes_ = static_cast<std::int64_t>(one_thread.used());
  }

  std::size_t workspace_bytes() const override {
    Arena arena;
    shared_scratch(arena);
    return arena.used();
  }

  void run(const plan::Arguments& arguments, std::byte* workspace) const override {
    if (prepared_ != nullptr) {
      prepared_->check_run(threads_);
    }
    Arena arena(workspace);
    SharedScratch shared = shared_scratch(arena);
    shared.selected.read(arguments.selected, pool_, team_);
    if (schedule_.items().empty()) {
      return;
    }
    shared.negligible.start(listing_, arguments, operands_.isa);
    const Context context = bind(arguments, shared);
    const plan::MergeTrees& trees = schedule_.trees();
    for (std::size_t index = 0; index < trees.nodes().size(); ++index) {
      std::construct_at(&shared.pending[index].rows,
                        plan::MergeTrees::rows_awaited(trees.nodes()[index]));
    }
    RunObserver* const observer = RunObserver::current();
    const auto arrive = [&](std::int64_t node, std::int64_t rows) {
      if (shared.pending[node].rows.fetch_sub(rows) != rows) {
        return false;
      }
      merge_(context, trees.nodes()[node]);
      if (observer != nullptr) {
        observer->node_done(node);
      }
      return true;
    };
    if (observer != nullptr) {
      observer->start(schedule_, threads_);
    }
    const auto run_turn = [&](std::int64_t index, int worker) {
      Arena own(shared.threads + worker * thread_bytes_);
      const Scratch scratch(own, *problem_, sizes_);
      Items rest = schedule_.turn(index);
      Items last;
      for (Items items = schedule_.first_joined(rest), next; !items.empty(); items = next) {
        rest = rest.subspan(items.size());
        next = schedule_.first_joined(rest);
        const RunItems kernel = schedule_.decodes(items.front()) ? decode_ : prefill_;
        const plan::WorkItem& first = items.front();
        if (first.walk == plan::Walk::by_block) {
          walk_by_block(context, first, kernel, scratch);
          last = {};
        } else if (first.walk == plan::Walk::by_token && first.tokens.size() > 1) {
          walk_by_token(context, first, kernel, scratch);
          last = {};
        } else {
          const Task task{items, next, goes_on(last, items)};
          last = run_task(context, kernel, task, scratch) ? items : Items();
        }
        for (const plan::WorkItem& item : items) {
          if (observer != nullptr) {
            observer->item_done(&item - schedule_.items().data());
          }
          trees.climb(item, arrive);
        }
      }
    };
    parallel_for(pool_, team_, schedule_.node_ends(), run_turn, threads_);
  }

  std::string explain() const override {
    return cpu::explain({*problem_, operands_, schedule_, score_product_, value_product_,
                         byte_products_, byte_choice_, prepared_.get(), mask_mod_, score_mod_,
                         negligible_.any(), threads_});
  }

 private:
  // For a node of a merge: those not yet written.
  struct alignas(kCacheLine) Pending {
    std::atomic<std::int64_t> rows;
  };

  struct SharedScratch {
    std::span<expr::Range> mask_ranges;
    std::span<expr::Range> score_ranges;
    Negligible negligible;
    SelectedBlocks selected;
    Pending* pending;
    float* partials;
    std::byte* threads;
  };

  void choose_kernels(const Execution& execution) {
    operands_ = operands_of(*problem_, execution);
    score_product_ = choose(&Engine::score_product, operands_);
    value_product_ = choose(&Engine::value_product, operands_);
    byte_products_ = choose(&Engine::byte_products, operands_, score_product_->panel_rows);
    if (score_product_->prepare != nullptr) {
      score_product_->prepare(operands_, prepared_);
    } else {
      prepared_ = nullptr;
    }
    prefill_ = prefill_kernel(operands_.isa);
    decode_ = decode_kernel(operands_.isa);
    merge_ = merge_kernel(operands_.isa);
  }

  std::int64_t room_bytes() const {
    return (prepared_ != nullptr ? prepared_->room_bytes() : 0) +
           (score_product_->room_bytes != nullptr ? score_product_->room_bytes(operands_) : 0);
  }

  // As the kernels for the most rows have it.
  std::int64_t most_decode_rows() const {
    const Decoders widest(operands_, kMostPanelRows);
    const auto most = [&](const DecoderTraits& traits) {
      return score_product_->depth == 1 ? traits.most_rows : traits.most_rows_beside_bf16;
    };
    return std::min(
        {most(widest.keys->traits), most(widest.values->traits), score_product_->panel_rows});
  }

  SharedScratch shared_scratch(Arena& arena) const {
    return {take_ranges(arena, mask_mod_.graph()),
            take_ranges(arena, score_mod_.graph()),
            Negligible(arena, negligible_, *problem_),
            SelectedBlocks(arena, *problem_, threads_),
            arena.take<Pending>(std::ssize(schedule_.trees().nodes())),
            arena.take<float>(schedule_.trees().slots() * partial_floats(*problem_)),
            arena.take<std::byte>(threads_ * thread_bytes_)};
  }

  Context bind(const plan::Arguments& arguments, const SharedScratch& shared) const {
    const Problem& problem = *problem_;
    Context context{problem,
                    listing_,
                    schedule_.trees().merges(),
                    schedule_.trees().part_slots(),
                    arguments,
                    operands_,
                    *score_product_.kernels,
                    *value_product_.kernels,
                    byte_choice_,
                    prepared_.get(),
                    usual_decoders_,
                    shared.negligible,
                    shared.selected};
    const auto scale = static_cast<float>(arguments.scale);
    // Scanning a table is serial, so it may take only a small share of one thread's time.
    const auto scan_limit =
        static_cast<std::int64_t>(std::min(schedule_.cost() / threads_ / 16, 1e12)) + 256;
    const auto bind_mod = [&](const CompiledMod& mod, std::span<const expr::Table> tables,
                              std::span<expr::Range> ranges) {
      const ModInputs inputs{mod.graph(), tables, {}, &mod_loops(operands_.isa), &problem, scale};
      return BoundMod(mod, inputs, box_, scan_limit, ranges);
    };
    if (mask_mod_.graph() != nullptr) {
      context.mask_mod = bind_mod(mask_mod_, problem.mask_tables(), shared.mask_ranges);
    }
    if (score_mod_.graph() != nullptr) {
      context.score_mod = bind_mod(score_mod_, arguments.score_tables, shared.score_ranges);
    }
    context.rewrites_scores = context.score_mod.defined() || scale < 1e-20F || scale > 1e20F;
    context.softmax_scale = context.rewrites_scores ? 1 : scale;
    context.shift_slack = (operands_.precision() == DType::f32 ? 1 : value_product_->shift_slack) /
                          context.softmax_scale;
    context.partials = shared.partials;
    return context;
  }

  const Problem* problem_ = nullptr;
  ThreadPool* pool_ = nullptr;
  int team_ = 1;
  int threads_ = 1;  // Those that the work is worth.
  Operands operands_;
  Chosen<ScoreProduct> score_product_;
  Chosen<ValueProduct> value_product_;
  Chosen<ByteProducts> byte_products_;
  ByteChoice byte_choice_;
  std::unique_ptr<Prepared> prepared_;
  Decoders usual_decoders_;
  RunItems prefill_ = nullptr;
  RunItems decode_ = nullptr;
  RunNode merge_ = nullptr;
  plan::Listing listing_;
  plan::Schedule schedule_;
  CompiledMod mask_mod_;
  CompiledMod score_mod_;
  expr::Box box_;
  NegligiblePlan negligible_;
  ScratchSizes sizes_;
  std::int64_t thread_bytes_ = 0;
};

}  // namespace

const plan::BackendEntry& backend() {
  static constexpr plan::BackendEntry kEntry{
      .backend = Backend::cpu,
      .info = [] { return BackendInfo{Backend::cpu, true, std::string(to_string(best_isa({})))}; },
      .declines = [](const Problem& problem, bool /*asked*/) -> const char* {
        if (problem.device.type != DeviceType::cpu) {
          return "the tensors are not on the host";
        }
        return problem.dtype == DType::f64 ? "its kernels do not take f64" : nullptr;
      },
      .make_executor = []() -> std::unique_ptr<plan::Executor> {
        return std::make_unique<Executor>();
      },
      .make_backward = make_backward_executor};
  return kEntry;
}

}  // namespace flexattn::cpu
