#include "cpu/attention/explain.h"

#include "core/check.h"
#include "cpu/engines/decoders.h"
#include "plan/box.h"

namespace flexattn::cpu {
namespace {

bool multiplies_bytes(const Choices& plan, const plan::WorkItem& item) {
  return !plan.schedule.decodes(item) && plan.byte_choice.of(item) != nullptr;
}

std::string explain_int8(const Choices& plan) {
  if (plan.problem.products != Products::int8) {
    return "";
  }
  if (plan.problem.dropout > 0) {
    return "int8 products: not used with dropout\n";
  }
  const auto count = std::ranges::count_if(plan.schedule.items(), [&](const plan::WorkItem& item) {
    return multiplies_bytes(plan, item);
  });
  if (count > 0) {
    return concat("int8 products: in ", count, " items, on the tiles that no mask cuts\n");
  }
  return concat("int8 products: not used, as the usual products are as fast ",
                plan.byte_products.kernels == nullptr
                    ? "for this CPU, GEMM provider and head size\n"
                    : "for so few queries, or so few tiles that no mask cuts\n");
}

std::string explain_selection(const Choices& plan) {
  const auto count = [&](plan::Walk walk) {
    return std::ranges::count(plan.schedule.items(), walk, &plan::WorkItem::walk);
  };
  return plan.problem.selection.given
             ? concat("selection: ", count(plan::Walk::by_token), " items by token, ",
                      count(plan::Walk::by_block), " by block, ", count(plan::Walk::plain),
                      " as a mask\n")
             : "";
}

// A line for each engine: its jobs in this plan, or why it has none.
std::string explain_engines(const Choices& plan) {
  std::string text;
  for (const Engine* engine : engines(plan.operands.isa)) {
    std::string jobs;
    const auto note = [&](const char* job, const auto& does) {
      const bool any = std::ranges::any_of(plan.schedule.items(), does);
      jobs += any ? concat(jobs.empty() ? "" : ", ", job) : "";
    };
    const auto prefills = [&](const Engine* chosen) {
      return [&, chosen](const plan::WorkItem& item) {
        return !plan.schedule.decodes(item) && chosen == engine;
      };
    };
    const auto decodes = [&](auto job) {
      return [&, job](const plan::WorkItem& item) {
        return plan.schedule.decodes(item) &&
               choose(job, plan.operands, item.rows_at_once()).engine == engine;
      };
    };
    note("prefill scores", prefills(plan.score_product.engine));
    note("prefill values", prefills(plan.value_product.engine));
    note("prefill on whole tiles", [&](const plan::WorkItem& item) {
      return plan.byte_products.engine == engine && multiplies_bytes(plan, item);
    });
    note("decode scores", decodes(&Engine::key_decoder));
    note("decode values", decodes(&Engine::value_decoder));
    const char* reason = reason_to_decline(*engine, plan.operands);
    text += concat("engine ", engine->name, ": ",
                   reason != nullptr ? concat("declined, as ", reason)
                   : jobs.empty()    ? "not needed"
                                     : jobs,
                   "\n");
  }
  return text;
}

std::string explain_mods(const Choices& plan) {
  const expr::Box box = plan::box_of(plan.problem);
  std::string text;
  if (plan.mask_mod.graph() != nullptr) {
    text +=
        concat("mask mod: ", plan.mask_mod.element_steps(), " loops per pair in partial blocks\n",
               plan.mask_mod.explain_slow_steps("mask mod", box));
  }
  if (plan.score_mod.graph() != nullptr) {
    text +=
        concat("score mod: ", plan.score_mod.element_steps(), " loops per pair",
               plan.skips_negligible ? ", and tiles that it makes negligible are skipped\n" : "\n",
               plan.score_mod.explain_slow_steps("score mod", box));
  }
  return text;
}

std::string explain_schedule(const Choices& plan) {
  const plan::Schedule& schedule = plan.schedule;
  const NodeSet& nodes = plan.problem.placement.nodes;
  const auto decoded = std::ranges::count_if(
      schedule.items(), [&](const plan::WorkItem& item) { return schedule.decodes(item); });
  return concat("schedule: ", schedule.items().size(), " items (", decoded,
                " on the decode kernel), ", schedule.trees().merges().size(),
                " merges of split keys, ", plan.threads, " threads",
                nodes.spreads() ? concat(" on ", nodes.size(), " NUMA nodes\n") : "\n");
}

}  // namespace

std::string explain(const Choices& plan) {
  return concat("kernels: ", plan.operands.isa, ", ",
                plan.score_product->depth == 2 ? "bf16" : "f32", " products, tiles of ",
                plan.score_product->panel_rows, " queries x ", kTileKeys, " keys\n",
                explain_engines(plan), explain_int8(plan), explain_selection(plan),
                "gemm: ", plan.prepared != nullptr ? plan.prepared->describe() : "builtin", "\n",
                explain_mods(plan), explain_schedule(plan));
}

}  // namespace flexattn::cpu
