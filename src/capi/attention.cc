// Attention, its gradients, plans and merging.

#include "flexattn/attention.h"

#include <algorithm>
#include <array>
#include <memory_resource>

#include "capi/convert.h"
#include "expr/term.h"
#include "flexattn/gradients.h"
#include "flexattn/merge.h"
#include "io/printable.h"

using namespace flexattn;
using namespace flexattn::capi;

template <class Value>
struct PlanHandle {
  Value value;
  // A failed call may not have reached `value`, which keeps its memory for the next.
  bool ready = false;
  std::shared_ptr<ThreadPool> pool = {};
  std::shared_ptr<const std::vector<Captured>> captures = {};
  // The same without their names, since copying a long name would allocate.
  std::vector<Captured> nameless = {};
};
struct flexattn_plan : PlanHandle<Plan> {};
struct flexattn_backward_plan : PlanHandle<BackwardPlan> {};

namespace {

// A vector that allocates only for more than `kOnStack` elements.
template <class T, std::size_t kOnStack>
struct StackVector {
  explicit StackVector(std::size_t capacity) { items.reserve(capacity); }

  alignas(T) std::array<std::byte, kOnStack * sizeof(T)> memory;
  std::pmr::monotonic_buffer_resource resource{memory.data(), memory.size()};
  std::pmr::vector<T> items{&resource};
};

AttentionOptions to_options(const flexattn_attention_options& given) {
  check_flags(given.given,
              FLEXATTN_GIVEN_SCALE | FLEXATTN_GIVEN_Q_OFFSET | FLEXATTN_GIVEN_KV_OFFSET |
                  FLEXATTN_GIVEN_HEAD_OFFSET | FLEXATTN_GIVEN_DROPOUT_SEED,
              "given");
  require(given.products <= FLEXATTN_PRODUCTS_INT8, "products is ", given.products,
          ", but must be 0, 1 or 2");
  const auto has = [&](std::uint64_t bit) { return (given.given & bit) != 0; };
  return {.score_mod = value_or_none(given.score_mod, "score_mod"),
          .mask_mod = value_or_none(given.mask_mod, "mask_mod"),
          .block_mask = value_or_none(given.block_mask, "block_mask"),
          .scale = unless_zero(given.scale, has(FLEXATTN_GIVEN_SCALE)),
          .sinks = to_tensor(given.sinks, "sinks"),
          .lse = to_tensor(given.lse, "lse"),
          .max_scores = to_tensor(given.max_scores, "max_scores"),
          .q_offset = unless_zero(given.q_offset, has(FLEXATTN_GIVEN_Q_OFFSET)),
          .q_offsets = to_tensor(given.q_offsets, "q_offsets"),
          .kv_offset = unless_zero(given.kv_offset, has(FLEXATTN_GIVEN_KV_OFFSET)),
          .head_offset = unless_zero(given.head_offset, has(FLEXATTN_GIVEN_HEAD_OFFSET)),
          .kv_lens = to_tensor(given.kv_lens, "kv_lens"),
          .status = to_tensor(given.status, "status"),
          .execution = to_execution(given.execution),
          .products = static_cast<Products>(given.products),
          .k_scales = to_tensor(given.k_scales, "k_scales"),
          .v_scales = to_tensor(given.v_scales, "v_scales"),
          .selected = to_tensor(given.selected, "selected"),
          .selected_block = given.selected_block != 0 ? given.selected_block : 1,
          .dropout = given.dropout,
          .dropout_seed = given.dropout_seed};
}

const Captured& find_learned(const flexattn_score_mod* mod, std::string_view name) {
  if (mod != nullptr) {
    const std::vector<Captured>& captures = *deref(mod, "score_mod").captures;
    if (const auto found = std::ranges::find(captures, name, &Captured::name);
        found != captures.end()) {
      return *found;
    }
  }
  fail(ErrorCode::invalid_argument, "there is no gradient of ", io::quote(name),
       ": the score mod does not capture it");
}

// `find` gives the capture of a name.
template <class Find>
Gradients gradients_by(const flexattn_gradients* gradients, const Find& find) {
  const flexattn_gradients given = read(gradients, "gradients");
  Gradients result{.out = required(&given.out, "gradients.out"),
                   .lse = to_tensor(given.lse, "gradients.lse"),
                   .q = to_tensor(given.q, "gradients.q"),
                   .k = to_tensor(given.k, "gradients.k"),
                   .v = to_tensor(given.v, "gradients.v"),
                   .sinks = to_tensor(given.sinks, "gradients.sinks")};
  for (const flexattn_capture& capture :
       array(given.captures, given.capture_count, "gradients.captures")) {
    const Captured& captured = find(string(capture.name, "a capture's name"));
    result.captures.push_back({captured, required(&capture.values, capture.name)});
  }
  return result;
}

Gradients to_gradients(const flexattn_gradients* gradients, const flexattn_score_mod* mod) {
  return gradients_by(
      gradients, [&](std::string_view name) -> const Captured& { return find_learned(mod, name); });
}

template <class Handle, class Replan>
flexattn_status prepare(Handle* handle, const flexattn_attention_options* options,
                        flexattn_error* error, const Replan& replan) {
  return call(error, [&] {
    Handle& plan = deref(handle, "plan");
    plan.ready = false;
    const flexattn_attention_options given = read_optional(options, "options");
    replan(plan.value, to_options(given));
    plan.pool = value_or_none(read_optional(given.execution, "execution").pool, "pool");
    if (given.score_mod == nullptr || plan.captures != given.score_mod->captures) {
      plan.captures = nullptr;
      plan.nameless.clear();
      if (given.score_mod != nullptr) {
        for (const Captured& captured : *given.score_mod->captures) {
          plan.nameless.push_back(expr::renamed(captured, {}));
        }
        plan.captures = given.score_mod->captures;
      }
    }
    plan.ready = true;
  });
}

template <class Handle>
const auto& planned(const Handle* plan) {
  require(deref(plan, "plan").ready, "the plan is empty");
  return plan->value;
}

template <class Value>
const Captured& find_capture(const PlanHandle<Value>& plan, std::string_view name) {
  for (std::size_t i = 0; i < plan.nameless.size(); ++i) {
    if ((*plan.captures)[i].name() == name) {
      return plan.nameless[i];
    }
  }
  fail(ErrorCode::invalid_argument, "cannot bind ", io::quote(name),
       ": the score mod does not capture it");
}

Gradients to_gradients(const flexattn_gradients* gradients, const flexattn_backward_plan& plan) {
  return gradients_by(gradients, [&](std::string_view name) -> const Captured& {
    return find_capture(plan, name);
  });
}

template <class Handle>
flexattn_status get_info(const Handle* plan, flexattn_plan_info* info, flexattn_error* error) {
  return call(error, [&] {
    write(info, "info",
          {.struct_size = 0,
           .workspace_bytes = planned(plan).workspace_bytes(),
           .backend = static_cast<std::uint64_t>(planned(plan).backend())});
  });
}

template <class Handle, class Run>
flexattn_status run(const Handle* handle, const flexattn_run_options* options,
                    flexattn_error* error, const Run& body) {
  return call(error, [&] {
    const auto& plan = planned(handle);
    const flexattn_run_options given = read_optional(options, "options");
    check_flags(given.given,
                FLEXATTN_GIVEN_SCALE | FLEXATTN_GIVEN_STREAM | FLEXATTN_GIVEN_DROPOUT_SEED,
                "given");
    const auto captures = array(given.captures, given.capture_count, "captures");
    StackVector<Binding, 32> bindings(std::min(captures.size(), handle->nameless.size()));
    for (const flexattn_capture& capture : captures) {
      const Captured& captured = find_capture(*handle, string(capture.name, "a capture's name"));
      require(std::ranges::count(bindings.items, captured, &Binding::captured) == 0, "'",
              capture.name, "' is bound twice");
      bindings.items.push_back({captured, required(&capture.values, capture.name)});
    }
    body(plan,
         RunOptions{.scale = unless_zero(given.scale, (given.given & FLEXATTN_GIVEN_SCALE) != 0),
                    .sinks = to_tensor(given.sinks, "sinks"),
                    .lse = to_tensor(given.lse, "lse"),
                    .max_scores = to_tensor(given.max_scores, "max_scores"),
                    .captures = bindings.items,
                    .workspace = buffer(given.workspace, given.workspace_bytes, "workspace"),
                    .status = to_tensor(given.status, "status"),
                    .stream = unless_zero(given.stream, (given.given & FLEXATTN_GIVEN_STREAM) != 0),
                    .k_scales = to_tensor(given.k_scales, "k_scales"),
                    .v_scales = to_tensor(given.v_scales, "v_scales"),
                    .selected = to_tensor(given.selected, "selected"),
                    .dropout_seed = unless_zero(given.dropout_seed,
                                                (given.given & FLEXATTN_GIVEN_DROPOUT_SEED) != 0)});
  });
}

}  // namespace

flexattn_status flexattn_attention(const flexattn_tensor* q, const flexattn_tensor* k,
                                   const flexattn_tensor* v, const flexattn_tensor* out,
                                   const flexattn_attention_options* options,
                                   flexattn_error* error) {
  return call(error, [&] {
    attention(required(q, "q"), required(k, "k"), required(v, "v"), required(out, "out"),
              to_options(read_optional(options, "options")));
  });
}

flexattn_status flexattn_attention_ragged(const flexattn_tensor* q, const flexattn_key_values* kv,
                                          const flexattn_tensor* out,
                                          const flexattn_ragged_batch* batch,
                                          const flexattn_attention_options* options,
                                          flexattn_error* error) {
  return call(error, [&] {
    attention(required(q, "q"), to_key_values(kv, "kv"), required(out, "out"), to_batch(batch),
              to_options(read_optional(options, "options")));
  });
}

flexattn_status flexattn_attention_backward(const flexattn_tensor* q, const flexattn_tensor* k,
                                            const flexattn_tensor* v, const flexattn_tensor* out,
                                            const flexattn_gradients* gradients,
                                            const flexattn_attention_options* options,
                                            flexattn_error* error) {
  return call(error, [&] {
    const flexattn_attention_options given = read(options, "options");
    attention_backward(required(q, "q"), required(k, "k"), required(v, "v"), required(out, "out"),
                       to_gradients(gradients, given.score_mod), to_options(given));
  });
}

flexattn_status flexattn_attention_backward_ragged(
    const flexattn_tensor* q, const flexattn_key_values* kv, const flexattn_tensor* out,
    const flexattn_ragged_batch* batch, const flexattn_gradients* gradients,
    const flexattn_attention_options* options, flexattn_error* error) {
  return call(error, [&] {
    const flexattn_attention_options given = read(options, "options");
    attention_backward(required(q, "q"), to_key_values(kv, "kv"), required(out, "out"),
                       to_batch(batch), to_gradients(gradients, given.score_mod),
                       to_options(given));
  });
}

flexattn_status flexattn_plan_create(flexattn_plan** plan, flexattn_error* error) {
  return create(plan, error, [] { return PlanHandle<Plan>(); });
}

flexattn_status flexattn_plan_prepare(flexattn_plan* plan, const flexattn_tensor* q,
                                      const flexattn_tensor* k, const flexattn_tensor* v,
                                      const flexattn_attention_options* options,
                                      flexattn_error* error) {
  return prepare(plan, options, error, [&](Plan& value, const AttentionOptions& converted) {
    value.replan(required(q, "q"), required(k, "k"), required(v, "v"), converted);
  });
}

flexattn_status flexattn_plan_prepare_ragged(flexattn_plan* plan, const flexattn_tensor* q,
                                             const flexattn_key_values* kv,
                                             const flexattn_ragged_batch* batch,
                                             const flexattn_attention_options* options,
                                             flexattn_error* error) {
  return prepare(plan, options, error, [&](Plan& value, const AttentionOptions& converted) {
    value.replan(required(q, "q"), to_key_values(kv, "kv"), to_batch(batch), converted);
  });
}

flexattn_status flexattn_plan_run(const flexattn_plan* plan, const flexattn_tensor* q,
                                  const flexattn_tensor* k, const flexattn_tensor* v,
                                  const flexattn_tensor* out, const flexattn_run_options* options,
                                  flexattn_error* error) {
  return run(plan, options, error, [&](const Plan& value, const RunOptions& converted) {
    value.run(required(q, "q"), required(k, "k"), required(v, "v"), required(out, "out"),
              converted);
  });
}

flexattn_status flexattn_plan_run_ragged(const flexattn_plan* plan, const flexattn_tensor* q,
                                         const flexattn_key_values* kv, const flexattn_tensor* out,
                                         const flexattn_run_options* options,
                                         flexattn_error* error) {
  return run(plan, options, error, [&](const Plan& value, const RunOptions& converted) {
    value.run(required(q, "q"), to_key_values(kv, "kv"), required(out, "out"), converted);
  });
}

flexattn_status flexattn_plan_check_status(const flexattn_plan* plan, int32_t value,
                                           flexattn_error* error) {
  return call(error, [&] { planned(plan).check_status(value); });
}

flexattn_status flexattn_plan_get_info(const flexattn_plan* plan, flexattn_plan_info* info,
                                       flexattn_error* error) {
  return get_info(plan, info, error);
}

flexattn_status flexattn_plan_explain(const flexattn_plan* plan, char** text,
                                      flexattn_error* error) {
  return give(text, error, [&] { return new_string(planned(plan).explain()); });
}

void flexattn_plan_free(flexattn_plan* plan) { delete plan; }

flexattn_status flexattn_backward_plan_create(flexattn_backward_plan** plan,
                                              flexattn_error* error) {
  return create(plan, error, [] { return PlanHandle<BackwardPlan>(); });
}

flexattn_status flexattn_backward_plan_prepare(flexattn_backward_plan* plan,
                                               const flexattn_tensor* q, const flexattn_tensor* k,
                                               const flexattn_tensor* v,
                                               const flexattn_gradients* gradients,
                                               const flexattn_attention_options* options,
                                               flexattn_error* error) {
  return prepare(plan, options, error, [&](BackwardPlan& value, const AttentionOptions& converted) {
    value.replan(required(q, "q"), required(k, "k"), required(v, "v"),
                 to_gradients(gradients, read_optional(options, "options").score_mod), converted);
  });
}

flexattn_status flexattn_backward_plan_prepare_ragged(
    flexattn_backward_plan* plan, const flexattn_tensor* q, const flexattn_key_values* kv,
    const flexattn_ragged_batch* batch, const flexattn_gradients* gradients,
    const flexattn_attention_options* options, flexattn_error* error) {
  return prepare(plan, options, error, [&](BackwardPlan& value, const AttentionOptions& converted) {
    value.replan(required(q, "q"), to_key_values(kv, "kv"), to_batch(batch),
                 to_gradients(gradients, read_optional(options, "options").score_mod), converted);
  });
}

flexattn_status flexattn_backward_plan_run(const flexattn_backward_plan* plan,
                                           const flexattn_tensor* q, const flexattn_tensor* k,
                                           const flexattn_tensor* v, const flexattn_tensor* out,
                                           const flexattn_gradients* gradients,
                                           const flexattn_run_options* options,
                                           flexattn_error* error) {
  return run(plan, options, error, [&](const BackwardPlan& value, const RunOptions& converted) {
    value.run(required(q, "q"), required(k, "k"), required(v, "v"), required(out, "out"),
              to_gradients(gradients, *plan), converted);
  });
}

flexattn_status flexattn_backward_plan_run_ragged(
    const flexattn_backward_plan* plan, const flexattn_tensor* q, const flexattn_key_values* kv,
    const flexattn_tensor* out, const flexattn_gradients* gradients,
    const flexattn_run_options* options, flexattn_error* error) {
  return run(plan, options, error, [&](const BackwardPlan& value, const RunOptions& converted) {
    value.run(required(q, "q"), to_key_values(kv, "kv"), required(out, "out"),
              to_gradients(gradients, *plan), converted);
  });
}

flexattn_status flexattn_backward_plan_get_info(const flexattn_backward_plan* plan,
                                                flexattn_plan_info* info, flexattn_error* error) {
  return get_info(plan, info, error);
}

void flexattn_backward_plan_free(flexattn_backward_plan* plan) { delete plan; }

flexattn_status flexattn_merge_states(const flexattn_attention_state* parts, int64_t part_count,
                                      const flexattn_tensor* out,
                                      const flexattn_merge_options* options,
                                      flexattn_error* error) {
  return call(error, [&] {
    const auto given_parts = array(parts, part_count, "parts");
    StackVector<AttentionState, 16> states(given_parts.size());
    for (const flexattn_attention_state& part : given_parts) {
      states.items.push_back(
          {to_tensor(part.out, "a part's out"), to_tensor(part.lse, "a part's lse")});
    }
    const flexattn_merge_options given = read_optional(options, "options");
    merge_states(states.items, required(out, "out"),
                 {.sinks = to_tensor(given.sinks, "sinks"),
                  .lse = to_tensor(given.lse, "lse"),
                  .execution = to_execution(given.execution)});
  });
}
