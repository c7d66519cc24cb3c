// Attention, its gradients, plans and merging.

#include <functional>

#include "flexattn/gradients.h"
#include "flexattn/merge.h"
#include "python/bindings.h"
#include "python/step_arrays.h"

namespace flexattn::python {
namespace {

using SharedPlan = Shared<Plan>;

// The fields that AttentionOptions and RunOptions have in common.
template <class Options>
Fields& read_common(Fields& fields, Options& options) {
  return fields.read("scale", options.scale)
      .read("sinks", options.sinks)
      .read("lse", options.lse)
      .read("max_scores", options.max_scores)
      .read("status", options.status)
      .read("k_scales", options.k_scales)
      .read("v_scales", options.v_scales)
      .read("selected", options.selected)
      .read("dropout_seed", options.dropout_seed);
}

// RunOptions, with what its spans point to.
struct Run {
  explicit Run(const nb::dict& given) {
    std::vector<std::pair<Captured, nb::object>> captures;
    Fields fields(given);
    read_common(fields, options)
        .read("captures", captures)
        .read("workspace", workspace)
        .read("stream", options.stream)
        .finish();
    for (const auto& [captured, values] : captures) {
      bindings.push_back({captured, to_tensor(values, "captures")});
    }
    options.captures = bindings;
    options.workspace = bytes_of(workspace, "workspace");
  }

  // A span has no device, so the library cannot check this.
  void check_device(const Tensor& q) const {
    require(!workspace.defined() || workspace.device() == q.device(), "the workspace is on ",
            workspace.device(), ", but q is on ", q.device());
  }

  std::vector<Binding> bindings;
  Tensor workspace;
  RunOptions options;
};

void attend(nb::handle q, nb::handle k, nb::handle v, nb::handle out, const nb::dict& fields) {
  const Tensor queries = to_tensor(q, "q");
  const Tensor keys = to_tensor(k, "k");
  const Tensor values = to_tensor(v, "v");
  const Tensor output = to_tensor(out, "out");
  const AttentionOptions options = to_attention_options(fields);
  const WithoutGil released;
  attention(queries, keys, values, output, options);
}

void attend_ragged(nb::handle q, const nb::dict& kv, const nb::dict& requests, nb::handle out,
                   const nb::dict& fields) {
  const Tensor queries = to_tensor(q, "q");
  const KeyValues pages = to_key_values(kv);
  const RaggedBatch batch = to_ragged_batch(requests);
  const Tensor output = to_tensor(out, "out");
  const AttentionOptions options = to_attention_options(fields);
  const WithoutGil released;
  attention(queries, pages, output, batch, options);
}

Gradients to_gradients(const nb::dict& given) {
  Gradients gradients;
  std::vector<std::pair<Captured, nb::object>> captures;
  Fields(given)
      .read("grad_out", gradients.out)
      .read("grad_lse", gradients.lse)
      .read("q", gradients.q)
      .read("k", gradients.k)
      .read("v", gradients.v)
      .read("sinks", gradients.sinks)
      .read("captures", captures)
      .finish();
  for (const auto& [captured, gradient] : captures) {
    gradients.captures.push_back({captured, to_tensor(gradient, "a table's gradient")});
  }
  return gradients;
}

void backward(nb::handle q, nb::handle k, nb::handle v, nb::handle out, const nb::dict& places,
              const nb::dict& fields) {
  const Tensor queries = to_tensor(q, "q");
  const Tensor keys = to_tensor(k, "k");
  const Tensor values = to_tensor(v, "v");
  const Tensor output = to_tensor(out, "out");
  const Gradients gradients = to_gradients(places);
  const AttentionOptions options = to_attention_options(fields);
  const WithoutGil released;
  attention_backward(queries, keys, values, output, gradients, options);
}

void backward_ragged(nb::handle q, const nb::dict& kv, const nb::dict& requests, nb::handle out,
                     const nb::dict& places, const nb::dict& fields) {
  const Tensor queries = to_tensor(q, "q");
  const KeyValues packed = to_key_values(kv);
  const RaggedBatch batch = to_ragged_batch(requests);
  const Tensor output = to_tensor(out, "out");
  const Gradients gradients = to_gradients(places);
  const AttentionOptions options = to_attention_options(fields);
  const WithoutGil released;
  attention_backward(queries, packed, output, batch, gradients, options);
}

void merge(const std::vector<std::pair<nb::object, nb::object>>& parts, nb::handle out,
           const nb::dict& fields) {
  std::vector<AttentionState> states;
  states.reserve(parts.size());
  for (const auto& [part, lse] : parts) {
    states.push_back({to_tensor(part, "a part's out"), to_tensor(lse, "a part's lse")});
  }
  const Tensor output = to_tensor(out, "out");
  MergeOptions options;
  Fields(fields)
      .read("sinks", options.sinks)
      .read("lse", options.lse)
      .read(options.execution)
      .finish();
  const WithoutGil released;
  merge_states(states, output, options);
}

void replan(SharedPlan& self, nb::handle q, nb::handle k, nb::handle v, const nb::dict& fields) {
  const Tensor queries = to_tensor(q, "q");
  const Tensor keys = to_tensor(k, "k");
  const Tensor values = to_tensor(v, "v");
  const AttentionOptions options = to_attention_options(fields);
  self.write([&](Plan& plan) { plan.replan(queries, keys, values, options); });
}

void replan_ragged(SharedPlan& self, nb::handle q, const nb::dict& kv, const nb::dict& requests,
                   const nb::dict& fields) {
  const Tensor queries = to_tensor(q, "q");
  const KeyValues pages = to_key_values(kv);
  const RaggedBatch batch = to_ragged_batch(requests);
  const AttentionOptions options = to_attention_options(fields);
  self.write([&](Plan& plan) { plan.replan(queries, pages, batch, options); });
}

void run(const SharedPlan& self, nb::handle q, nb::handle k, nb::handle v, nb::handle out,
         const nb::dict& fields) {
  const Tensor queries = to_tensor(q, "q");
  const Tensor keys = to_tensor(k, "k");
  const Tensor values = to_tensor(v, "v");
  const Tensor output = to_tensor(out, "out");
  const Run given(fields);
  given.check_device(queries);
  self.read([&](const Plan& plan) { plan.run(queries, keys, values, output, given.options); });
}

void run_ragged(const SharedPlan& self, nb::handle q, const nb::dict& kv, nb::handle out,
                const nb::dict& fields) {
  const Tensor queries = to_tensor(q, "q");
  const KeyValues pages = to_key_values(kv);
  const Tensor output = to_tensor(out, "out");
  const Run given(fields);
  given.check_device(queries);
  self.read([&](const Plan& plan) { plan.run(queries, pages, output, given.options); });
}

void bind_plan(nb::module_& module) {
  nb::class_<SharedPlan>(module, "Plan")
      .def(nb::init<>())
      .def("replan", replan)
      .def("replan_ragged", replan_ragged)
      .def("run", run, nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def("run_ragged", run_ragged)
      .def("check_status",
           [](const SharedPlan& self, std::int32_t status) {
             self.read([&](const Plan& plan) { plan.check_status(status); });
           })
      .def("backend",
           [](const SharedPlan& self) { return to_string(self.read(std::mem_fn(&Plan::backend))); })
      .def("workspace_bytes",
           [](const SharedPlan& self) { return self.read(std::mem_fn(&Plan::workspace_bytes)); })
      .def("explain",
           [](const SharedPlan& self) { return self.read(std::mem_fn(&Plan::explain)); });
}

void bind_backward_plan(nb::module_& module) {
  using Handle = Shared<BackwardPlan>;
  nb::class_<Handle>(module, "BackwardPlan")
      .def(nb::init<>())
      .def("replan",
           [](Handle& self, nb::handle q, nb::handle k, nb::handle v, const nb::dict& places,
              const nb::dict& fields) {
             const Tensor queries = to_tensor(q, "q");
             const Tensor keys = to_tensor(k, "k");
             const Tensor values = to_tensor(v, "v");
             const Gradients gradients = to_gradients(places);
             const AttentionOptions options = to_attention_options(fields);
             self.write([&](BackwardPlan& plan) {
               plan.replan(queries, keys, values, gradients, options);
             });
           })
      .def("replan_ragged",
           [](Handle& self, nb::handle q, const nb::dict& kv, const nb::dict& requests,
              const nb::dict& places, const nb::dict& fields) {
             const Tensor queries = to_tensor(q, "q");
             const KeyValues packed = to_key_values(kv);
             const RaggedBatch batch = to_ragged_batch(requests);
             const Gradients gradients = to_gradients(places);
             const AttentionOptions options = to_attention_options(fields);
             self.write([&](BackwardPlan& plan) {
               plan.replan(queries, packed, batch, gradients, options);
             });
           })
      .def("run",
           [](const Handle& self, bool ragged, nb::handle q, const nb::dict& kv, nb::handle out,
              const nb::dict& places, const nb::dict& fields) {
             const Tensor queries = to_tensor(q, "q");
             const KeyValues keys = to_key_values(kv);
             const Tensor output = to_tensor(out, "out");
             const Gradients gradients = to_gradients(places);
             const Run given(fields);
             given.check_device(queries);
             self.read([&](const BackwardPlan& plan) {
               if (ragged) {
                 plan.run(queries, keys, output, gradients, given.options);
               } else {
                 plan.run(queries, keys.k, keys.v, output, gradients, given.options);
               }
             });
           })
      .def(
          "workspace_bytes",
          [](const Handle& self) { return self.read(std::mem_fn(&BackwardPlan::workspace_bytes)); })
      .def("explain",
           [](const Handle& self) { return self.read(std::mem_fn(&BackwardPlan::explain)); });
}

}  // namespace

AttentionOptions to_attention_options(const nb::dict& given) {
  AttentionOptions options;
  Fields fields(given);
  fields.read("score_mod", options.score_mod)
      .read("mask_mod", options.mask_mod)
      .read("block_mask", options.block_mask);
  read_common(fields, options)
      .read("q_offset", options.q_offset)
      .read("q_offsets", options.q_offsets)
      .read("kv_offset", options.kv_offset)
      .read("head_offset", options.head_offset)
      .read("kv_lens", options.kv_lens)
      .read("selected_block", options.selected_block)
      .read("dropout", options.dropout)
      .read("products", options.products)
      .read(options.execution)
      .finish();
  return options;
}

KeyValues to_key_values(const nb::dict& fields) {
  KeyValues kv;
  Fields(fields)
      .read("k", kv.k)
      .read("v", kv.v)
      .read("k_scales", kv.k_scales)
      .read("v_scales", kv.v_scales)
      .finish();
  return kv;
}

RaggedBatch to_ragged_batch(const nb::dict& fields) {
  RaggedBatch batch;
  Fields(fields)
      .read("q_starts", batch.q_starts)
      .read("kv_starts", batch.kv_starts)
      .read("kv_lens", batch.kv_lens)
      .read("page_table", batch.page_table)
      .read("window", batch.window)
      .read("parents", batch.parents)
      .read("positions", batch.positions)
      .read("share_prefixes", batch.share_prefixes)
      .read("first_tokens", batch.first_tokens)
      .read("first_positions", batch.first_positions)
      .read("skipped_pages", batch.skipped_pages)
      .finish();
  batch.page_table = restamped(batch.page_table);
  return batch;
}

void bind_attention(nb::module_& module) {
  module.def("attention", attend).def("ragged_attention", attend_ragged).def("merge_states", merge);
  module.def("attention_backward", backward).def("ragged_attention_backward", backward_ragged);
  bind_plan(module);
  bind_backward_plan(module);
}

}  // namespace flexattn::python
