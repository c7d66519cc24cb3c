#include "bench/workloads.h"

#include <algorithm>
#include <cmath>

#include "bench/attention_case.h"
#include "bench/backward_case.h"
#include "bench/freeze_case.h"
#include "bench/inputs.h"
#include "bench/layer_case.h"
#include "bench/linear_case.h"
#include "bench/mask_case.h"
#include "bench/neighbours.h"
#include "bench/paged_case.h"
#include "core/check.h"

namespace flexattn::bench {
namespace {

using Tables = std::vector<Captured>;

constexpr const char* kCausal = "q >= kv";
constexpr const char* kDocument = "(q >= kv) & (doc[q] == doc[kv])";

// `doc`: for each of `length` tokens, the number of its document.
template <class LengthOf>
Tables document_ids(std::int64_t length, const LengthOf& length_of) {
  std::vector<std::int32_t> ids;
  for (std::int32_t document = 0; std::ssize(ids) < length; ++document) {
    ids.insert(ids.end(), length_of(document), document);
  }
  ids.resize(length);
  return {Captured(std::move(ids), "doc")};
}

Tables short_documents(std::int64_t length) {
  static constexpr std::int64_t kLengths[] = {700, 90, 1311, 256, 33, 1024, 682};
  return document_ids(length, [](std::int32_t i) { return kLengths[i % std::ssize(kLengths)]; });
}

Tables long_documents(std::int64_t length) {
  return document_ids(length, [](std::int32_t i) { return 1000 + random_below(7, i, 49001); });
}

constexpr const char* kWindowedDocument = "(q >= kv) & (q - kv < 4096) & (doc[q] == doc[kv])";

Tables shuffled_documents(std::int64_t length) {
  const Tensor sorted = long_documents(length).front().values();
  const std::span ids(sorted.data_as<const std::int32_t>(), length);
  std::vector<std::int32_t> order(ids.back() + 1);
  for (std::int32_t i = 0; i < std::ssize(order); ++i) {
    order[i] = i;
    std::swap(order[i], order[random_below(8, i, i + 1)]);
  }
  std::vector<std::int32_t> labels(length);
  std::ranges::transform(ids, labels.begin(), [&](std::int32_t id) { return order[id]; });
  return {Captured(std::move(labels), "doc")};
}

Tables alibi_slopes(std::int64_t heads) {
  std::vector<float> slopes(heads);
  for (std::size_t h = 0; h < slopes.size(); ++h) {
    slopes[h] = std::exp2(-static_cast<float>(h + 1) / 2);
  }
  return {Captured(std::move(slopes), "slopes")};
}

Tables key_gates(std::int64_t keys) {
  std::vector<float> gates(keys);
  for (std::size_t kv = 0; kv < gates.size(); ++kv) {
    gates[kv] = static_cast<float>(0.5 + random_uniform(9, kv));
  }
  return {Captured(std::move(gates), "gate")};
}

constexpr std::int64_t kParents[] = {-1, 0, 0, 1, 1, 2, 3, 3};

// `tree[i, j]`: whether draft token j is i or one of its ancestors.
Tables draft_tree() {
  constexpr std::int64_t kTokens = std::ssize(kParents);
  const Tensor tree = Tensor::zeros(DType::boolean, {kTokens, kTokens});
  for (std::int64_t token = 0; token < kTokens; ++token) {
    for (std::int64_t seen = token; seen >= 0; seen = kParents[seen]) {
      tree.set({token, seen}, 1);
    }
  }
  return {Captured(tree, "tree")};
}

// For a problem whose mods and tables fit any shape.
Pose any_shape(const AttentionProblem& problem) {
  return [problem](const Shape& shape) {
    AttentionProblem posed = problem;
    posed.shape = shape;
    return posed;
  };
}

AttentionProblem documents(const Shape& shape) {
  return {shape, kDocument, "", [shape] { return short_documents(shape.kv_len); }};
}

AttentionProblem alibi(const Shape& shape) {
  return {shape, kCausal, "score + slopes[h] * (kv - q)",
          [shape] { return alibi_slopes(shape.heads); }};
}

AttentionProblem relative_bias(const Shape& shape) {
  const Dims sizes = {shape.heads, shape.q_len + shape.kv_len - 1};
  return {shape, "", concat("score + table[h, kv - q + ", shape.q_len - 1, "]"),
          [sizes] { return Tables{Captured(normal(DType::f32, sizes, 8), "table")}; }};
}

AttentionProblem user_mod(const Shape& shape) {
  return {shape, "(abs(q // 50 - kv // 50) <= 6) | (kv < 40)",
          "score * gate[kv] - 0.1 * log(1 + abs(q - kv))",
          [shape] { return key_gates(shape.kv_len); }};
}

AttentionProblem verify(const Shape& shape) {
  const std::int64_t cached = shape.kv_len - shape.q_len;
  return {shape, concat("(kv < ", cached, ") | tree[q, max(kv - ", cached, ", 0)]"), "",
          draft_tree};
}

// A 64 x 64 image. Each pixel sees the 13 x 13 around it, moved inwards at the edges.
AttentionProblem neighbourhoods() {
  return {{1, 8, 8, 4096, 4096, 64},
          "(abs(min(max(q // 64, 6), 57) - kv // 64) <= 6) & (abs(min(max(q % 64, 6), 57) - kv % "
          "64) <= 6)",
          "score + bias[h, kv // 64 - q // 64 + 12, kv % 64 - q % 64 + 12]",
          [] { return Tables{Captured(normal(DType::f32, {8, 25, 25}, 8), "bias")}; }};
}

template <class Kind, class Problem>
Workload sparse(const char* name, double target, const Problem& problem) {
  Workload workload = make_workload<Kind>(name, "sparse", Targets{target}, problem);
  workload.paged = std::is_same_v<Kind, PagedCase>;
  return workload;
}

template <class Kind, class Problem>
Workload add_neighbours(Workload listed, const std::vector<Neighbour<Problem>>& all) {
  for (const auto& [name, problem] : all) {
    Workload neighbour =
        make_workload<Kind>(concat(listed.name, ".", name), listed.group, std::nullopt, problem);
    neighbour.paged = listed.paged;
    neighbour.neighbour_of = listed.name;
    listed.neighbours.push_back(std::move(neighbour));
  }
  return listed;
}

Workload dense(const char* name, const char* group, std::optional<Targets> targets,
               const Shape& shape, const Pose& pose) {
  return add_neighbours<AttentionCase>(
      make_workload<AttentionCase>(name, group, targets, pose(shape)), neighbours(shape, pose));
}

Workload prefill(const char* name, Targets targets, const Shape& shape,
                 const Pose& pose = any_shape({})) {
  return dense(name, "prefill", targets, shape, pose);
}

Workload backward(const char* name, Targets targets, const Shape& shape, const Pose& pose) {
  return add_neighbours<BackwardCase>(
      make_workload<BackwardCase>(name, "backward", targets, pose(shape)), neighbours(shape, pose));
}

Workload serving(const char* name, std::optional<Targets> targets, const Shape& shape,
                 const Pose& pose = any_shape({})) {
  return dense(name, "serving", targets, shape, pose);
}

// One request, which must fill a machine by itself.
Workload alone(const char* name, const Shape& shape) {
  return dense(name, "cores", std::nullopt, shape, any_shape({}));
}

// `problem` has whatever the shape does not say.
PagedProblem uniform(const Shape& shape, PagedProblem problem = {}) {
  problem.requests.assign(shape.batch, {shape.q_len, shape.kv_len});
  problem.heads = shape.heads;
  problem.kv_heads = shape.kv_heads;
  problem.dim = shape.dim;
  return problem;
}

PagedProblem decodes_and_a_chunk() {
  PagedProblem problem{.heads = 32, .kv_heads = 8, .dim = 128, .causal = true};
  for (std::int64_t keys = 400; keys <= 6000; keys += 400) {
    problem.requests.push_back({1, keys});
  }
  problem.requests.push_back({512, 1536 + 512});
  return problem;
}

Workload paged(const char* name, std::optional<Targets> targets, const PagedProblem& problem,
               const char* group = "serving") {
  Workload workload = make_workload<PagedCase>(name, group, targets, problem);
  workload.paged = true;
  return add_neighbours<PagedCase>(std::move(workload), neighbours(problem));
}

Workload quantized(const char* name, double target, const PagedProblem& problem) {
  return paged(name, Targets{target}, problem, "quantized");
}

// 512 new tokens at the end of 4096.
Workload chunk(const char* name, double target, DType storage) {
  return quantized(name, target,
                   uniform({1, 32, 8, 512, 4096, 128}, {.storage = storage, .causal = true}));
}

Workload frozen(const char* name, Targets targets, const LinearProblem& problem) {
  return make_workload<LinearCase>(name, "weights", targets, problem);
}

Workload layer(const char* name, Targets targets, const LayerProblem& problem) {
  Workload workload = make_workload<LayerCase>(name, "weights", targets, problem);
  workload.paged = true;
  return workload;
}

Workload block_mask(const char* name, const MaskProblem& problem) {
  return make_workload<MaskCase>(name, "masks", std::nullopt, problem);
}

Workload gpu(const char* name, const AttentionProblem& problem) {
  return make_workload<AttentionCase>(name, "gpu", std::nullopt, problem);
}

// Published figures refer to these: add workloads freely, and change none.
std::vector<Workload> registry() {
  const Pose causal = any_shape({.mask = kCausal});
  const Pose softcap = any_shape({.mask = kCausal, .score = "50 * tanh(score / 50)"});
  // A shape is batch, heads, KV heads, queries, keys, head size.
  const Shape llama{1, 32, 8, 2048, 2048, 128};
  const Shape bert{8, 12, 12, 384, 384, 64};
  const Shape biased{2, 12, 12, 1000, 1000, 64};
  return {
      prefill("single-head", {0.70, 0.88}, {1, 1, 1, 2048, 2048, 128}),
      prefill("llama", {0.70, 0.86}, llama, causal),
      prefill("bert", {0.62, 0.82}, bert),
      prefill("vit", {0.52, 0.72}, {8, 12, 12, 197, 197, 64}),
      prefill("window", {0.60, 0.78}, {1, 8, 8, 4096, 4096, 128},
              any_shape({.mask = "(q >= kv) & (q - kv < 512)"})),
      prefill("document", {0.52, 0.72}, {1, 8, 8, 4096, 4096, 64}, documents),
      prefill("alibi", {0.55, 0.90}, {1, 16, 16, 2048, 2048, 64}, alibi),
      prefill("softcap", {0.60, 0.78}, {1, 8, 4, 2048, 2048, 256}, softcap),
      prefill("relative-bias", {0.52, 0.72}, biased, relative_bias),
      prefill("user-mod", {0.42, 0.65}, {1, 8, 4, 2000, 2000, 128}, user_mod),
      prefill("long", {0.65, 0.85}, {1, 4, 1, 32768, 32768, 128}, causal),
      prefill("causal-f32", {0.68, 0.86}, {1, 8, 8, 2048, 2048, 64},
              any_shape({.mask = kCausal, .dtype = DType::f32})),
      prefill("causal-f16", {0.65, 0.85}, {1, 8, 8, 2048, 2048, 64},
              any_shape({.mask = kCausal, .dtype = DType::f16})),

      dense("alibi-long", "beyond", Targets{2.0}, {1, 16, 16, 16384, 16384, 64}, alibi),
      dense("llama-int8", "beyond", Targets{1.20}, llama,
            any_shape({.mask = kCausal, .products = Products::int8})),
      dense("bert-int8", "beyond", Targets{0.95}, bert, any_shape({.products = Products::int8})),

      sparse<AttentionCase>(
          "select-prefill", 0.42,
          AttentionProblem{
              .shape = {1, 8, 8, 8192, 8192, 128}, .mask = kCausal, .selecting = {8, 8, 64}}),
      sparse<AttentionCase>(
          "select-grouped", 0.55,
          AttentionProblem{
              .shape = {1, 16, 1, 8192, 8192, 128}, .mask = kCausal, .selecting = {1, 16, 64}}),
      sparse<PagedCase>("select-decode", 0.70,
                        uniform({8, 32, 8, 1, 32768, 128}, {.selecting = {8, 128, 32}})),
      sparse<PagedCase>(
          "select-mla", 0.68,
          uniform({4, 128, 1, 1, 32768, 576}, {.latent_dim = 512, .selecting = {1, 2048, 1}})),
      sparse<AttentionCase>("natten", 0.12, neighbourhoods()),

      backward("llama-backward", {0.60, 0.72}, llama, causal),
      backward("bert-backward", {0.50, 0.72}, bert, any_shape({})),
      backward("relative-bias-backward", {0.35}, biased, relative_bias),

      serving("decode-mha", Targets{0.78, 0.90}, {1, 32, 32, 1, 8192, 128}),
      serving("decode-gqa", Targets{0.75, 0.88}, {8, 32, 8, 1, 8192, 128}),
      serving("decode-mqa", Targets{0.65, 0.82}, {1, 8, 1, 1, 131072, 128}),
      serving("verify", Targets{0.50, 0.75}, {4, 32, 8, 8, 4096, 128}, verify),
      serving("decode-short", std::nullopt, {1, 32, 8, 1, 128, 128}, any_shape({.warm = true})),

      paged("decode-mha-paged", Targets{0.78, 0.90}, uniform({1, 32, 32, 1, 8192, 128})),
      paged("decode-gqa-paged", Targets{0.75, 0.88}, uniform({8, 32, 8, 1, 8192, 128})),
      paged("decode-mqa-paged", Targets{0.65, 0.82}, uniform({1, 8, 1, 1, 131072, 128})),
      paged("verify-paged", Targets{0.50, 0.75},
            uniform({4, 32, 8, 8, 4096, 128},
                    {.parents = {std::begin(kParents), std::end(kParents)}})),
      paged("decode-short-paged", std::nullopt, uniform({1, 32, 8, 1, 128, 128}, {.warm = true})),
      paged("decode-int8", Targets{0.60, 0.80},
            uniform({8, 32, 8, 1, 8192, 128}, {.storage = DType::i8})),
      paged("decode-fp8", Targets{0.50, 0.72},
            uniform({8, 32, 8, 1, 8192, 128}, {.storage = DType::fp8_e4m3})),
      paged("decode-mla", Targets{0.50, 0.78},
            uniform({4, 16, 1, 1, 8192, 576}, {.latent_dim = 512})),
      paged("decode-mla-128", Targets{0.55, 0.88},
            uniform({4, 128, 1, 1, 8192, 576}, {.latent_dim = 512})),
      paged("mixed", Targets{0.55, 0.76}, decodes_and_a_chunk()),
      paged("shared-prefix", Targets{0.45, 0.80},
            uniform({16, 32, 8, 1, 8192 + 64, 128}, {.shared_keys = 8192})),

      alone("decode-one", {1, 32, 8, 1, 2048, 128}),
      alone("decode-one-qwen", {1, 28, 4, 1, 2048, 128}),
      paged("decode-one-mla", std::nullopt, uniform({1, 128, 1, 1, 8192, 576}, {.latent_dim = 512}),
            "cores"),
      alone("chunk-64", {1, 32, 8, 64, 2048, 128}),

      chunk("chunk-bf16", 0.78, DType::bf16),
      chunk("chunk-int8", 0.73, DType::i8),
      chunk("chunk-fp8", 0.72, DType::fp8_e4m3),
      chunk("chunk-q8_0", 0.72, DType::q8_0),
      chunk("chunk-q4_0", 0.70, DType::q4_0),
      quantized("decode-q8_0", 0.65, uniform({8, 32, 8, 1, 8192, 128}, {.storage = DType::q8_0})),
      quantized("decode-q4_0", 0.48, uniform({8, 32, 8, 1, 8192, 128}, {.storage = DType::q4_0})),

      frozen("linear-1", {0.80, 0.90}, {.rows = 1}),
      frozen("linear-int8", {0.65, 0.92}, {.rows = 1, .storage = DType::i8}),
      frozen("linear-16", {0.65, 0.88}, {.rows = 16}),
      frozen("linear-512", {0.80, 0.90}, {.rows = 512}),
      frozen("linear-int8-512", {0.82}, {.rows = 512, .storage = DType::i8}),
      frozen("linear-pruned", {0.60, 0.86}, {.rows = 512, .zero_percent = 75}),
      layer("layer-decode", {0.72, 0.85},
            {.width = 4096, .heads = 32, .dim = 128, .cached_keys = 2048}),

      block_mask("mask-document", {4096, kDocument, short_documents}),
      block_mask("mask-million", {1 << 20, kWindowedDocument, long_documents, 1 << 18}),
      block_mask("mask-shuffled", {1 << 20, kWindowedDocument, shuffled_documents, 1 << 18}),

      make_workload<FreezeCase>("freeze", "memory", {},
                                FreezeProblem{{{2048, 2048},
                                               {512, 2048},
                                               {512, 2048},
                                               {2048, 2048},
                                               {8192, 2048},
                                               {5632, 2048},
                                               {2048, 5632},
                                               {2999, 1111}},
                                              10}),

      gpu("gpu-single-head", {{1, 1, 1, 2048, 2048, 128}}),
      gpu("gpu-full", {{4, 16, 16, 4096, 4096, 128}}),
      gpu("gpu-causal", causal({4, 32, 8, 4096, 4096, 128})),
      gpu("gpu-window", {{4, 16, 16, 8192, 8192, 128}, "(q >= kv) & (q - kv < 1024)"}),
      gpu("gpu-document", documents({4, 16, 16, 8192, 8192, 64})),
      gpu("gpu-softcap", softcap({4, 16, 16, 4096, 4096, 128})),
      gpu("gpu-decode", {{32, 32, 8, 1, 8192, 128}}),
  };
}

std::string list_choices(const std::vector<Workload>& workloads) {
  std::string text = "all";
  std::string group;
  for (const Workload& workload : workloads) {
    text += workload.group == group ? ", " : concat("; ", workload.group, ": ");
    text += workload.name;
    group = workload.group;
  }
  return text;
}

const Workload& find_neighbour(const Workload& listed, const std::string& name) {
  const auto found = std::ranges::find(listed.neighbours, name, &Workload::name);
  if (found == listed.neighbours.end()) {
    std::string choices;
    for (const Workload& neighbour : listed.neighbours) {
      choices += concat(choices.empty() ? "" : ", ", neighbour.name);
    }
    fail(ErrorCode::invalid_argument, "no neighbour is named '", name, "'; ", listed.name, " has ",
         choices.empty() ? "none" : choices);
  }
  return *found;
}

// A neighbour's speed is reported against the listed workload's, which therefore goes before it.
void add_once(std::vector<Workload>& selected, const Workload& workload) {
  if (std::ranges::count(selected, workload.name, &Workload::name) == 0) {
    selected.insert(std::ranges::find(selected, workload.name, &Workload::neighbour_of), workload);
  }
}

}  // namespace

std::vector<Workload> select_workloads(std::span<const std::string> names) {
  const std::vector<std::string> quick = {"single-head",   "llama",    "bert",      "vit",
                                          "window",        "document", "alibi",     "softcap",
                                          "relative-bias", "user-mod", "decode-gqa"};
  const std::vector<Workload> known = registry();
  std::vector<Workload> selected;
  for (const std::string& name : names.empty() ? std::span(quick) : names) {
    bool found = false;
    for (const Workload& workload : known) {
      if (name == workload.name || name == workload.group ||
          (name == "all" && workload.group != "gpu")) {
        found = true;
        add_once(selected, workload);
      } else if (name.starts_with(workload.name + ".")) {
        found = true;
        add_once(selected, find_neighbour(workload, name));
      }
    }
    require(found, "no workload or group is named '", name, "'; choose from ", list_choices(known));
  }
  return selected;
}

std::vector<Workload> with_neighbours(std::span<const Workload> workloads) {
  require(std::ranges::any_of(workloads, [](const Workload& w) { return !w.neighbours.empty(); }),
          "only the listed workloads of attention on the CPU have neighbours");
  std::vector<Workload> all;
  for (const Workload& workload : workloads) {
    add_once(all, workload);
    for (const Workload& neighbour : workload.neighbours) {
      add_once(all, neighbour);
    }
  }
  return all;
}

}  // namespace flexattn::bench
