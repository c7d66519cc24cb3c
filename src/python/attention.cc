// Attention, its gradients, plans, merging and the KV cache.

#include <functional>

#include "flexattn/gradients.h"
#include "flexattn/merge.h"
#include "python/bindings.h"

namespace flexattn::python {
namespace {

using SharedPlan = Shared<Plan>;
using SharedCache = Shared<Cache>;
using Step = std::vector<std::pair<std::uint64_t, std::int64_t>>;

// The fields that AttentionOptions and RunOptions have in common.
template <class Options>
Fields& read_common(Fields& fields, Options& options) {
  return fields.read("scale", options.scale)
      .read("sinks", options.sinks)
      .read("lse", options.lse)
      .read("max_scores", options.max_scores)
      .read("status", options.status);
}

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
      .read(options.execution)
      .finish();
  return options;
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

template <auto kMove>
void move_slots(const nb::dict& kv, nb::handle slots, nb::handle k, nb::handle v,
                const nb::dict& fields) {
  const KeyValues pages = to_key_values(kv);
  const Tensor places = to_tensor(slots, "slots");
  const Tensor keys = to_tensor(k, "k");
  const Tensor values = to_tensor(v, "v");
  const Execution execution = to_execution(fields);
  const WithoutGil released;
  kMove(pages, places, keys, values, execution);
}

KvCacheOptions to_cache_options(const std::vector<nb::dict>& groups, const nb::dict& fields,
                                Tensor& memory) {
  KvCacheOptions options;
  for (const nb::dict& given : groups) {
    LayerGroup& group = options.groups.emplace_back();
    Fields(given)
        .read("layers", group.layers)
        .read("pages", group.pages)
        .read("window", group.window)
        .finish();
  }
  Fields(fields)
      .read("kv_heads", options.kv_heads)
      .read("qk_dim", options.qk_dim)
      .read("v_dim", options.v_dim)
      .read("latent", options.latent)
      .read("dtype", options.dtype)
      .read("page_size", options.page_size)
      .read("memory", memory)
      .finish();
  require(memory.device().type == DeviceType::cpu, "a cache's memory must be on the host, not ",
          memory.device());
  options.memory = bytes_of(memory, "memory");
  return options;
}

std::vector<Append> to_appends(const Step& step) {
  std::vector<Append> appends;
  appends.reserve(step.size());
  for (const auto& [sequence, tokens] : step) {
    appends.push_back({SequenceId{sequence}, tokens});
  }
  return appends;
}

// The step's tables are reused by the next one, which Python cannot be kept from starting.
Tensor copy_of(const Tensor& tensor) { return tensor.to(tensor.dtype()); }

nb::dict layer_views(const SharedCache& self, int layer) {
  Tensor memory;
  const KeyValues pages = self.read([&](const Cache& held) {
    memory = held.memory;
    return held.cache.layer(layer);
  });
  nb::dict views;
  for (const auto& [name, view] :
       {std::pair("k", pages.k), std::pair("v", pages.v), std::pair("k_scales", pages.k_scales),
        std::pair("v_scales", pages.v_scales)}) {
    if (view.defined()) {
      views[name] = Tensor(
          view.mutable_data(), view.dtype(), view.sizes(),
          {.strides = view.strides(), .owner = memory.defined() ? memory.owner() : view.owner()});
    }
  }
  return views;
}

nb::tuple step_batch(const SharedCache& self, int group) {
  RaggedBatch batch = self.read([&](const Cache& held) {
    const RaggedBatch views = held.cache.batch(group);
    return RaggedBatch{.q_starts = copy_of(views.q_starts),
                       .kv_lens = copy_of(views.kv_lens),
                       .page_table = copy_of(views.page_table),
                       .window = views.window};
  });
  return nb::make_tuple(batch.q_starts, batch.kv_lens, batch.page_table, batch.window);
}

void attend_cached(const SharedCache& self, int layer, nb::handle q, nb::handle out,
                   const nb::dict& more, const nb::dict& fields) {
  const Tensor queries = to_tensor(q, "q");
  const Tensor output = to_tensor(out, "out");
  const RaggedBatch given = to_ragged_batch(more);
  const AttentionOptions options = to_attention_options(fields);
  self.read([&](const Cache& held) {
    RaggedBatch batch = held.cache.batch(held.cache.group_of(layer));
    batch.parents = given.parents;
    batch.positions = given.positions;
    batch.share_prefixes = given.share_prefixes;
    attention(queries, held.cache.layer(layer), output, batch, options);
  });
}

// Python's integers stand for sequence ids.
template <class T>
using Exposed = std::conditional_t<std::is_same_v<T, SequenceId>, std::uint64_t, T>;

// A method of KvCache that takes and returns plain values, under the lock that it needs.
template <class Result, class... Args>
auto locked(Result (KvCache::*method)(Args...) const) {
  return [method](const SharedCache& self, Exposed<Args>... args) {
    return self.read([&](const Cache& held) { return (held.cache.*method)(Args(args)...); });
  };
}

template <class Result, class... Args>
auto locked(Result (KvCache::*method)(Args...)) {
  return [method](SharedCache& self, Exposed<Args>... args) {
    return self.write(
        [&](Cache& held) { return Exposed<Result>((held.cache.*method)(Args(args)...)); });
  };
}

void bind_cache(nb::module_& module) {
  const nb::arg any;
  const auto optional = nb::arg().none();
  module.def("write_slots", move_slots<write_slots>, any, any, any, optional, any);
  module.def("read_slots", move_slots<read_slots>, any, any, optional, optional, any);

  nb::class_<SharedCache>(module, "KvCache")
      .def("__init__",
           [](SharedCache* self, const std::vector<nb::dict>& groups, const nb::dict& fields) {
             Tensor memory;
             const KvCacheOptions options = to_cache_options(groups, fields, memory);
             new (self) SharedCache(Cache{memory, KvCache(options)});
           })
      .def_static("bytes_needed",
                  [](const std::vector<nb::dict>& groups, const nb::dict& fields) {
                    Tensor memory;
                    return KvCache::bytes_needed(to_cache_options(groups, fields, memory));
                  })
      .def("layers", locked(&KvCache::layers))
      .def("group_of", locked(&KvCache::group_of))
      .def("add", locked(&KvCache::add))
      .def("fork", locked(&KvCache::fork))
      .def("release", locked(&KvCache::release))
      .def("truncate", locked(&KvCache::truncate))
      .def("length", locked(&KvCache::length))
      .def("first_held", locked(&KvCache::first_held))
      .def("pages_free", locked(&KvCache::pages_free))
      .def("keep",
           [](SharedCache& self, std::uint64_t sequence, std::int64_t start,
              const std::vector<std::int64_t>& accepted) {
             self.write(
                 [&](Cache& held) { held.cache.keep(SequenceId{sequence}, start, accepted); });
           })
      .def("read",
           [](const SharedCache& self, std::uint64_t sequence, int layer) {
             return self.read([&](const Cache& held) {
               const KvCache& cache = held.cache;
               const SequenceId id{sequence};
               const std::int64_t begin = cache.first_held(id, cache.group_of(layer));
               const auto rows_for = [&](const Tensor& pages) {
                 return Tensor::empty(DType::f32,
                                      {cache.length(id) - begin, pages.size(1), pages.size(3)});
               };
               const std::pair rows(rows_for(cache.layer(layer).k), rows_for(cache.layer(layer).v));
               cache.read(id, layer, begin, rows.first, rows.second);
               return rows;
             });
           })
      .def("pages_needed",
           [](SharedCache& self, const Step& step, int group) {
             return self.write(
                 [&](Cache& held) { return held.cache.pages_needed(to_appends(step), group); });
           })
      .def("reserve",
           [](SharedCache& self, const Step& step) {
             self.write([&](Cache& held) { held.cache.reserve(to_appends(step)); });
           })
      .def(
          "write",
          [](SharedCache& self, int layer, nb::handle k, nb::handle v, const nb::dict& fields) {
            const Tensor keys = to_tensor(k, "k");
            const Tensor values = to_tensor(v, "v");
            const Execution execution = to_execution(fields);
            self.write([&](Cache& held) { held.cache.write(layer, keys, values, execution); });
          },
          any, any, optional, any)
      .def("attention", attend_cached)
      .def("layer", layer_views)
      .def("batch", step_batch)
      .def("slots", [](const SharedCache& self, int group) {
        return self.read([&](const Cache& held) { return copy_of(held.cache.slots(group)); });
      });
}

}  // namespace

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
      .finish();
  return batch;
}

void bind_attention(nb::module_& module) {
  module.def("attention", attend).def("ragged_attention", attend_ragged).def("merge_states", merge);
  module.def("attention_backward", backward).def("ragged_attention_backward", backward_ragged);
  bind_plan(module);
  bind_cache(module);
}

}  // namespace flexattn::python
