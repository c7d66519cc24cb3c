// The KV cache, and pages that the caller manages.

#include "python/bindings.h"
#include "python/step_arrays.h"

namespace flexattn::python {
namespace {

using SharedCache = Shared<Cache>;
using Step = std::vector<std::pair<std::uint64_t, std::int64_t>>;

template <auto kMove>
void move_slots(const nb::dict& kv, nb::handle slots, nb::handle k, nb::handle v,
                const nb::dict& fields) {
  const KeyValues pages = to_key_values(kv);
  const Tensor places = restamped(to_tensor(slots, "slots"));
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
        .read("first_tokens", group.first_tokens)
        .finish();
  }
  Fields(fields)
      .read("kv_heads", options.kv_heads)
      .read("qk_dim", options.qk_dim)
      .read("v_dim", options.v_dim)
      .read("latent", options.latent)
      .read("dtype", options.dtype)
      .read("v_dtype", options.v_dtype)
      .read("center_keys", options.center_keys)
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

nb::dict step_batch(const SharedCache& self, int group) {
  constexpr std::array kTables = {std::pair("q_starts", &RaggedBatch::q_starts),
                                  std::pair("kv_lens", &RaggedBatch::kv_lens),
                                  std::pair("page_table", &RaggedBatch::page_table),
                                  std::pair("first_positions", &RaggedBatch::first_positions),
                                  std::pair("skipped_pages", &RaggedBatch::skipped_pages)};
  const RaggedBatch batch = self.read([&](const Cache& held) {
    RaggedBatch copy = held.cache.batch(group);
    for (const auto& [name, table] : kTables) {
      copy.*table = (copy.*table).defined() ? copy_for_python(copy.*table) : Tensor();
    }
    return copy;
  });
  nb::dict fields;
  for (const auto& [name, table] : kTables) {
    if ((batch.*table).defined()) {
      fields[name] = batch.*table;
    }
  }
  fields["window"] = batch.window;
  fields["first_tokens"] = batch.first_tokens;
  return fields;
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

}  // namespace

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
      .def("cancel", locked(&KvCache::cancel))
      .def("trim", locked(&KvCache::trim))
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
      .def("save",
           [](SharedCache& self, std::uint64_t sequence) {
             return self.write([&](Cache& held) {
               const SequenceId id{sequence};
               Tensor bytes = Tensor::empty(
                   DType::u8, {static_cast<std::int64_t>(held.cache.saved_bytes(id))});
               held.cache.save(id, bytes_of(bytes, "the saved sequence"));
               return bytes;
             });
           })
      .def("restore",
           [](SharedCache& self, nb::handle saved) {
             const Tensor bytes = to_tensor(saved, "the saved sequence");
             require(bytes.dtype() == DType::u8 && bytes.is_contiguous() &&
                         bytes.device().type == DeviceType::cpu,
                     "a saved sequence must be contiguous u8 on the host");
             const std::span view(static_cast<const std::byte*>(bytes.data()), bytes.numel());
             return self.write(
                 [&](Cache& held) { return static_cast<std::uint64_t>(held.cache.restore(view)); });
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
        return self.read(
            [&](const Cache& held) { return copy_for_python(held.cache.slots(group)); });
      });
}

}  // namespace flexattn::python
