#pragma once

// Random problems of every kind against the reference, with a tally of what they covered.

#include <cmath>
#include <cstring>
#include <map>
#include <string>

#include "dispatch/random_batch.h"
#include "support/extremes.h"
#include "support/gradients.h"
#include "support/pools.h"
#include "support/random_mod.h"
#include "support/random_problem.h"

namespace flexattn::test {

// How many problems had each trait, by topic.
class Tally {
 public:
  template <class... Parts>
  void add(const std::string& topic, const Parts&... trait) {
    ++counts_[topic][concat(trait...)];
  }
  void add_each(const std::string& topic,
                std::initializer_list<std::pair<const char*, bool>> traits) {
    for (const auto& [trait, present] : traits) {
      counts_[topic][trait] += present ? 1 : 0;
    }
  }
  // Under the first of `limits` that `value` is within.
  void add_size(const std::string& topic, Int value, std::initializer_list<Int> limits) {
    const Int* limit = std::ranges::lower_bound(limits, value);
    add(topic, limit != limits.end() ? concat("to ", *limit) : "more than that");
  }

  // The traits of `add_each` that no problem had.
  std::string missing() const {
    std::string text;
    for (const auto& [topic, traits] : counts_) {
      for (const auto& [trait, count] : traits) {
        text += count == 0 ? concat(topic, ": ", trait, "\n") : "";
      }
    }
    return text;
  }

  std::string table() const {
    std::string text;
    for (const auto& [topic, traits] : counts_) {
      const char* separator = ": ";
      text += topic;
      for (const auto& [trait, count] : traits) {
        text += concat(std::exchange(separator, ", "), trait, " (", count, ")");
      }
      text += "\n";
    }
    return text;
  }

 private:
  // Puts "to 8" before "to 16".
  struct ShorterFirst {
    bool operator()(const std::string& a, const std::string& b) const {
      return a.size() != b.size() ? a.size() < b.size() : a < b;
    }
  };
  std::map<std::string, std::map<std::string, Int, ShorterFirst>> counts_;
};

// One problem, which depends on its seed alone.
class RandomCall {
 public:
  RandomCall(std::uint64_t seed, Tally& tally) : seed_(seed), random_(~seed), tally_(tally) {}

  testing::AssertionResult matches_reference() {
    const Int kind = random_.between(0, 19);
    tally_.add_each("kind", {{"dense decode", kind < 8},
                             {"dense prefill", kind >= 8 && kind < 12},
                             {"ragged", kind >= 12 && kind < 19},
                             {"gradients", kind == 19}});
    if (kind < 12) {
      return check_dense(kind < 8 ? decode_shape() : prefill_shape(kPairs));
    }
    return kind < 19 ? check_ragged() : check_gradients(prefill_shape(kPairs / 3));
  }

 private:
  using Runs = std::vector<std::pair<Target, NamedGradients>>;

  // The reference takes nearly all of the time. These hold an ordinary problem's query-key pairs
  // and elements of K and V, and a long one may have kLonger times as many.
  static constexpr Int kPairs = 2000;
  static constexpr Int kElements = 30000;
  static constexpr Int kLonger = 8;

  // Mostly within two of a multiple of a vector's, a tile's or a split's length.
  Int length_up_to(Int most) {
    const Int grid = random_.pick({1, 8, 16, 24, 32, 64, 128, 128, 128});
    const Int length = random_.between(1, std::max<Int>(most, 1));
    return length < grid ? length
                         : std::max<Int>(round_down(length, grid) + random_.between(-2, 2), 1);
  }
  Int long_length(Int most) {
    const Int split = random_.pick({1024, 2048, 2048});
    const Int splits = random_.between(2048 / split, std::clamp<Int>(most, 2048, 9000) / split);
    return splits * split + random_.pick<Int>({-1, 0, 1, 1, 2, length_up_to(300)});
  }
  Int key_count(Int rows, Int elements_per_key, bool is_long) {
    const Int most = std::min(kPairs / rows, kElements / elements_per_key);
    if (!is_long && random_.one_in(8)) {
      return length_up_to(std::min<Int>(4 * most, 2000));
    }
    return is_long ? long_length(kLonger * most)
                   : length_up_to(std::min<Int>(most, random_.pick({40, 300, 300, 1100})));
  }
  Int head_size(bool is_long) {
    if (is_long) {
      return random_.pick<Int>(
          {random_.between(1, 40), random_.between(1, 20), 16, 16, 32, random_.pick({64, 128})});
    }
    return random_.pick<Int>({random_.between(1, 40), random_.between(1, 140), 32, 64, 64, 128, 128,
                              random_.pick({80, 96, 112, 192, 256, 512})});
  }

  Shape heads_of(Int group, bool is_long) {
    Shape shape{.kv_heads = is_long ? 1 : random_.pick({1, 1, 2, 3})};
    shape.heads = shape.kv_heads * group;
    shape.qk_dim = head_size(is_long);
    shape.v_dim = random_.one_in(3) ? head_size(is_long) : shape.qk_dim;
    return shape;
  }

  Shape decode_shape() {
    const bool is_long = random_.one_in(16);
    const Int rows = random_.between(1, random_.pick({8, 16, 16, is_long ? 16 : 40}));
    Int tokens = random_.one_in(2) ? 1 : random_.between(1, rows);
    while (rows % tokens != 0) {
      --tokens;
    }
    Shape shape = heads_of(rows / tokens, is_long);
    shape.batch = is_long ? 1 : random_.pick({1, 1, 2, 3});
    shape.shared_kv = random_.one_in(8);
    shape.q_len = tokens;
    const Int all_heads = shape.batch * shape.kv_heads;
    shape.kv_len = key_count(all_heads * rows, all_heads * (shape.qk_dim + shape.v_dim), is_long);
    return shape;
  }

  Shape prefill_shape(Int pairs) {
    const bool is_large = random_.one_in(16);
    Shape shape =
        heads_of(is_large ? random_.between(1, 2) : random_.pick({1, 1, 1, 2, 3, 4, 7}), is_large);
    shape.batch = is_large ? 1 : random_.pick({1, 1, 2});
    shape.shared_kv = random_.one_in(8);
    pairs = pairs * (is_large ? 3 * kLonger : 2) / (shape.batch * shape.heads);
    const Int most = kElements / (shape.batch * shape.heads * (shape.qk_dim + shape.v_dim));
    shape.q_len = length_up_to(is_large ? 400 : std::clamp<Int>(most, 20, 140));
    shape.kv_len = length_up_to(std::min<Int>(pairs / shape.q_len, 700));
    return shape;
  }

  Batch random_batch() {
    const bool is_long = random_.one_in(25);
    const Int group = random_.one_in(2) ? random_.between(1, 4) : random_.between(1, 17);
    const Shape shape = heads_of(group, is_long);
    const Model model{.dtype = kDTypes[seed_ % 3],
                      .storage = kStorageTypes.begin()[seed_ % 5],
                      .heads = shape.heads,
                      .kv_heads = shape.kv_heads,
                      .qk_dim = shape.qk_dim,
                      .v_dim = shape.v_dim,
                      .latent = shape.v_dim <= shape.qk_dim && random_.one_in(6)};
    const Int requests = random_.between(1, is_long || model.heads > 16 ? 2 : 4);
    const bool shares = requests > 1 && model.kv_heads < 3 && random_.one_in(5);
    std::vector<Lengths> lengths(requests);
    for (auto& [q_len, kv_len] : lengths) {
      const bool far = is_long && (shares || &q_len == &lengths[0].q_len);
      q_len = random_.pick<Int>({1, 1, random_.between(1, std::max<Int>(16 / group, 1))});
      if (!far && !shares && random_.one_in(4)) {
        q_len = random_.one_in(4)
                    ? 0
                    : length_up_to(std::min<Int>(260, kElements / (model.qk_dim + model.v_dim)) /
                                   (model.heads + 1));
      }
      kv_len = key_count(requests * model.heads * std::max<Int>(q_len, 1),
                         requests * model.kv_heads * (model.qk_dim + model.v_dim), far);
      kv_len = std::max(kv_len, q_len) + (shares && !far ? 128 : 0);
    }
    Batch batch(model, lengths, {}, seed_);
    for (Int r = 1; shares && r < requests; ++r) {
      const Int most = std::min(batch.sequences[0].old_keys(), batch.sequences[r].old_keys());
      batch.share(r, 0, random_.one_in(3) ? random_.between(0, most) : most);
    }
    add_random_options(batch, seed_, random_);
    if (random_.one_in(3)) {
      const Int length = count_positions(batch);
      RandomMods mods(seed_, {requests, model.heads, length, length, false, random_.pick({1, 2})});
      batch.options.score_mod = mods.score();
      batch.options.mask_mod = batch.options.block_mask.defined() ? MaskMod() : mods.mask();
    }
    batch.score_size.for_any_input = true;
    add_huge_rows(batch.options, batch.score_size, false);
    Ints keys;
    for (const Sequence& sequence : batch.sequences) {
      keys.insert(keys.end(), sequence.q_len, sequence.kv_len);
    }
    if (selects("ragged")) {
      add_random_selection(
          batch.options, {std::ssize(keys), model.heads, 0}, model.kv_heads,
          [&](Int token) { return keys[token]; }, seed_);
    }
    return batch;
  }

  // Only the CPU takes a selection.
  bool selects(const char* kind) {
    const bool draws = Random(seed_).one_in(4) && cpu_targets().size() == targets().size();
    tally_.add_each("selections", {{kind, draws}});
    return draws;
  }

  void add_selection_and_dropout(Problem& problem, const char* kind) {
    Random random(seed_ + 5);
    problem.options.dropout = random.one_in(4) ? random.pick({0.1, 0.5}) : 0;
    tally_.add_each("dropout", {{kind, problem.options.dropout > 0}});
    problem.options.dropout_seed = random.next();
    if (selects(kind)) {
      add_random_selection(
          problem.options, problem.q.sizes(), problem.k.size(1),
          [&](Int /*b*/) { return problem.k.size(2); }, seed_);
    }
  }

  void add_huge_rows(AttentionOptions& options, ScoreSize& size, bool backward) {
    const bool adds = random_.one_in(backward ? 2 : 8);
    tally_.add_each("huge biases on whole rows", {{backward ? "backward" : "forward", adds}});
    if (adds) {
      options.score_mod = with_huge_rows(options.score_mod, random_);
      size.exact_from = kLeastHugeBias;
    }
  }

  // Puts NaN or infinity into a few places of some `inputs`, of which the last holds the values.
  // `results` may then differ from `clean`, which has them for each target, only where they see
  // one.
  template <class Results>
  testing::AssertionResult check_hidden(const char* pass, std::vector<Tensor> inputs,
                                        bool values_are_keys, const Runs& clean,
                                        const Results& results) {
    const bool values_only = random_.one_in(2);
    inputs.erase(inputs.begin(), values_only ? inputs.end() - 1 : inputs.begin());
    const bool has_infinity = std::ranges::none_of(
        inputs, [](const Tensor& input) { return input.dtype() == DType::fp8_e4m3; });
    const double value = has_infinity ? random_.pick({kNan, kInf, -kInf}) : kNan;
    const auto spoil_with = [&, seed = random_.next()](double with) {
      for (std::size_t i = 0; i < inputs.size(); ++i) {
        spoil(inputs[i], with, seed + i);
      }
    };
    spoil_with(kNan);
    const NamedGradients reach = results(reference().execution);
    spoil_with(value);
    // An infinite key may get a finite score or hide itself. A gradient skips weights of zero.
    const bool must_show =
        reach.contains("out") && (std::isnan(value) || (values_only && !values_are_keys));
    const Tensor& first = reach.at(reach.contains("out") ? "out" : "q");
    const Int nans = count_nans(first);
    tally_.add_each(concat("NaN and infinity in the ", pass, " pass"),
                    {{"hidden from all rows", nans == 0},
                     {"hidden from some", nans > 0 && nans < first.numel()}});
    for (const auto& [target, expected] : clean) {
      for (const auto& [name, result] : results(target.execution)) {
        if (auto same = differs_only_within(reach.at(name), result, expected.at(name), must_show);
            !same) {
          return same << ", in " << name << " with inputs of " << value << " on " << target.name;
        }
      }
    }
    return testing::AssertionSuccess();
  }

  static NamedGradients named(const Outputs& outputs) {
    return {{"out", outputs.out}, {"lse", outputs.lse}, {"max_scores", outputs.max_scores}};
  }

  testing::AssertionResult check_dense(const Shape& shape) {
    Problem problem = random_problem(seed_, shape, random_);
    AttentionOptions& options = problem.options;
    if (random_.one_in(4)) {
      // What most calls look like, and so what the kernels' quickest paths take.
      options.score_mod = {};
      options.block_mask = {};
      options.mask_mod = random_.one_in(2) ? masks::causal() : MaskMod();
      options.q_offset = std::max<Int>(shape.kv_len - shape.q_len, 0);
      for (Tensor* input : {&problem.q, &problem.k, &problem.v}) {
        *input = guarded_copy(*input, input->dtype());
      }
    }
    add_huge_rows(options, problem.score_size, false);
    add_selection_and_dropout(problem, "dense");
    note_request(shape.heads / shape.kv_heads, {shape.q_len, shape.kv_len});
    note_call(problem.q, problem.k, problem.v, options);
    return on_targets(
               options, [&](const Execution& execution) { return make_plan(problem, execution); },
               [&](const Plan& plan, const RunOptions& with) { return run(plan, problem, with); },
               Oracle(problem), {problem.k, problem.v}, false)
           << "\n"
           << problem.describe();
  }

  testing::AssertionResult check_ragged() {
    Batch batch = random_batch();
    Placement placement = random_placement(random_);
    placement.share_prefixes = batch.sequences.back().shared_keys > 0 && !random_.one_in(4);
    add_random_streams(batch, placement, seed_);
    const Call call(batch, placement);
    for (const Sequence& sequence : batch.sequences) {
      note_request(batch.model.heads / batch.model.kv_heads, sequence);
    }
    note_call(call.q, call.kv.k, call.kv.v, call.options);
    tally_.add("ragged storage", batch.model.storage);
    tally_.add("ragged page size",
               placement.page_size > 0 ? concat(placement.page_size) : "packed");
    tally_.add_each("ragged options", {{"window", batch.window.has_value()},
                                       {"tree", call.ragged.parents.defined()},
                                       {"positions", call.ragged.positions.defined()},
                                       {"first tokens", batch.window && batch.first_tokens > 0},
                                       {"first positions", call.ragged.first_positions.defined()},
                                       {"skipped pages", placement.skips_pages},
                                       {"latent", batch.model.latent}});
    // Codes of i8 are all finite, so there the scales are spoilt.
    const bool scales =
        call.kv.k_scales.defined() && (batch.model.storage == DType::i8 || random_.one_in(2));
    return on_targets(
        call.options, [&](const Execution& execution) { return call.plan(execution); },
        [&](const Plan& plan, RunOptions with) {
          const Outputs outputs = call.outputs();
          with.lse = outputs.lse;
          with.max_scores = outputs.max_scores;
          plan.run(call.q, call.kv, outputs.out, with);
          return Outputs(take_output(outputs.out), take_output(outputs.lse),
                         take_output(outputs.max_scores));
        },
        BatchOracle(batch),
        scales ? std::vector{call.kv.k_scales, call.kv.v_scales}
               : std::vector{call.kv.k, call.kv.v},
        batch.model.latent);
  }

  testing::AssertionResult check_gradients(const Shape& shape) {
    Problem problem = random_problem(seed_, shape, random_);
    add_huge_rows(problem.options, problem.score_size, true);
    add_selection_and_dropout(problem, "gradients");
    note_call(problem.q, problem.k, problem.v, problem.options);
    const Loss loss(problem, random_.one_in(2));
    const GradientOracle oracle(problem, loss);
    const auto gradients = [&](const Execution& execution) {
      return differentiate(problem, loss, execution);
    };
    Runs clean;
    for (const Target& target : targets()) {
      clean.emplace_back(target, gradients(target.execution));
      if (testing::AssertionResult result = oracle.accepts(clean.back().second); !result) {
        return result << "\non " << target.name << ", " << problem.describe()
                      << "\nscore: " << to_string(problem.options.score_mod);
      }
    }
    return check_hidden("backward", {problem.q, loss.d_out, problem.k, problem.v}, false, clean,
                        gradients)
           << "\n"
           << problem.describe() << "\nscore: " << to_string(problem.options.score_mod);
  }

  // Poisoned, and ending at a guard page. Mapping one for each run would take longer than the run.
  static std::span<std::byte> workspace(std::size_t bytes) {
    static Tensor memory;
    if (!memory.defined() || std::cmp_less(memory.numel(), bytes)) {
      memory = poisoned(DType::u8, {2 * static_cast<Int>(bytes)});
    }
    const auto end =
        std::span(static_cast<std::byte*>(memory.mutable_data()), memory.numel()).last(bytes);
    std::memset(end.data(), 0xFF, bytes);
    return end;
  }

  static bool only_decodes(const std::string& explanation) {
    const std::size_t at = explanation.find("schedule: ") + std::strlen("schedule: ");
    const std::string items = explanation.substr(at, explanation.find(' ', at) - at);
    return explanation.find("(" + items + " on the decode kernel") != std::string::npos;
  }

  template <class MakePlan, class Run, class Judge>
  testing::AssertionResult on_targets(const AttentionOptions& options, const MakePlan& make,
                                      const Run& run_plan, const Judge& oracle,
                                      const std::vector<Tensor>& keys_and_values, bool latent) {
    const int threads = random_.pick({1, 1, 2, 2, 3, 8, 64});
    SerialPool serial(threads);
    SpawningPool spawning(threads);
    const bool on_helpers = threads <= 2;
    ThreadPool* pool = threads == 3 ? static_cast<ThreadPool*>(&spawning) : &serial;
    tally_.add("threads", threads, on_helpers ? " of the library" : " of a pool");

    Runs clean;
    for (const Target& target : cpu_targets()) {
      Execution execution = target.execution;
      execution.threads = threads;
      execution.pool = on_helpers ? nullptr : pool;
      const Plan plan = make(execution);
      const std::string explanation = plan.explain();
      if (execution.gemm == GemmProvider::onednn && only_decodes(explanation) &&
          cpu_targets().size() > 1) {
        continue;  // oneDNN has no part in the decode kernel.
      }
      const Outputs outputs = run_plan(plan, {.workspace = workspace(plan.workspace_bytes())});
      note_plan(target.name, explanation);
      clean.emplace_back(Target{target.name, execution}, named(outputs));
      testing::AssertionResult result = oracle.accepts(outputs);
      if (result && threads > 2) {
        execution.threads = 1;
        result = same_bits(outputs, run_plan(make(execution), {})) << " (against one thread)";
      }
      if (!result) {
        const BlockMask& blocks = options.block_mask;
        return result << "\non " << target.name << ", " << explanation
                      << "score: " << to_string(options.score_mod) << "\nmask: "
                      << to_string(blocks.defined() ? blocks.mask_mod() : options.mask_mod);
      }
    }
    if (random_.one_in(2)) {
      return testing::AssertionSuccess();
    }
    return check_hidden("forward", keys_and_values, latent, clean, [&](const Execution& execution) {
      const Plan plan = make(execution);
      return named(run_plan(plan, {.workspace = workspace(plan.workspace_bytes())}));
    });
  }

  void note_request(Int group, const Lengths& lengths) {
    const Int rows = group * lengths.q_len;
    tally_.add_size("requests by rows per KV head", rows, {0, 1, 2, 3, 4, 6, 8, 12, 16, 64, 256});
    tally_.add_size("requests by keys", lengths.kv_len, {16, 128, 256, 1024, 2048, 4096});
    tally_.add_size("requests by group", group, {1, 2, 3, 4, 7, 8, 16});
  }

  void note_call(const Tensor& q, const Tensor& k, const Tensor& v,
                 const AttentionOptions& options) {
    const BlockMask& blocks = options.block_mask;
    const auto is_odd = [](Int size) { return (size & (size - 1)) != 0; };
    const auto reads_float64 = [](const auto& mod) {
      return mod.defined() && std::ranges::any_of(mod.captures(), [](const Captured& table) {
               return table.values().dtype() == DType::f64;
             });
    };
    tally_.add_each(
        "float64 tables",
        {{"in the score mod", reads_float64(options.score_mod)},
         {"in the mask", reads_float64(blocks.defined() ? blocks.mask_mod() : options.mask_mod)}});
    tally_.add("dtype", q.dtype());
    tally_.add_size("head size", q.size(-1), {15, 32, 63, 64, 127, 128, 512});
    tally_.add_each("layout", {{"contiguous keys", k.is_contiguous()},
                               {"strided elements", k.stride(-1) != 1},
                               {"negative strides", k.stride(0) < 0},
                               {"head size no multiple of 8", q.size(-1) % 8 != 0},
                               {"v_dim differs", q.size(-1) != v.size(-1)}});
    tally_.add_each("options", {{"score mod", options.score_mod.defined()},
                                {"mask mod", options.mask_mod.defined()},
                                {"block mask", blocks.defined()},
                                {"odd block size", blocks.defined() && is_odd(blocks.kv_block())},
                                {"no mod", !options.score_mod.defined() &&
                                               !options.mask_mod.defined() && !blocks.defined()},
                                {"sinks", options.sinks.defined()},
                                {"scale", options.scale.has_value()},
                                {"offsets", options.q_offset || options.kv_offset ||
                                                options.head_offset || options.q_offsets.defined()},
                                {"kv_lens", options.kv_lens.defined()}});
  }

  void note_plan(const std::string& target, const std::string& explanation) {
    const auto says = [&](const char* words) {
      return explanation.find(words) != std::string::npos;
    };
    const std::string topic = "runs on " + target;
    tally_.add_each(topic, {{"all", true},
                            {"decode kernel", !says("(0 on the decode kernel")},
                            {"several threads", !says(" 1 threads")}});
    // oneDNN gets few of these, as most go to the decode kernel alone.
    tally_.add_each("plans", {{"split keys", !says(" 0 merges")},
                              {"shared prefixes", says("shared prefixes")}});
  }

  std::uint64_t seed_;
  Random random_;
  Tally& tally_;
};

}  // namespace flexattn::test
