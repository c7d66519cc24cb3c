#pragma once

// A small server with continuous batching, whose model has three layers: full attention with mods
// that keep changing, a sliding window, and a whole frozen layer.

#include <functional>

#include "dispatch/ragged_batch.h"
#include "support/errors.h"

namespace flexattn::test {

class Server {
 public:
  struct Counts {
    Int steps = 0;
    Int tokens = 0;
    Int requests = 0;
    Int forks = 0;
    Int evictions = 0;
    Int refusals = 0;
    Int checked_steps = 0;
  };

  // Serves `steps` steps, and then ends every request. Each round has the same arrivals and
  // lengths, so that after the first no buffer has a reason to grow. Its words, sequence ids and
  // mods are new, so whatever remembers those does grow.
  void serve_round(Int steps) {
    traffic_ = Random(1);
    for (Int step = 0; step < steps && !testing::Test::HasFailure(); ++step) {
      if (step % 16 == 0) {
        change_mods();
      }
      admit();
      compute(step % 61 == 30);
      if (traffic_.one_in(8)) {
        refuse_bad_request();
      }
      retire();
    }
    while (!requests_.empty()) {
      release(0);
    }
    for (int group = 0; group < 2; ++group) {
      EXPECT_EQ(cache_.pages_free(group), cache_.options().groups[group].pages);
    }
  }

  const Counts& counts() const { return counts_; }

 private:
  static constexpr Int kWords = 509;
  static constexpr Int kMostRequests = 10;
  static constexpr Int kLongest = 600;
  static constexpr Int kWindow = 48;
  static constexpr Int kWidth = 64;
  static constexpr Model kModel = {.heads = 4, .kv_heads = 2, .qk_dim = 32};

  struct Request {
    SequenceId id = {};
    Ints words = {};  // The step's included.
    Int prompt = 0;   // Lengths.
    Int end = 0;
    Ints parents = {};  // Of the step's tokens.
    bool drafts = false;
  };

  static Tensor table(const Dims& sizes, std::uint64_t seed, double deviation = 1) {
    return random_tensor(kModel.dtype, sizes, seed, deviation);
  }

  // A token's inputs in `layer` are row (word + layer) of a table.
  static Tensor embed(const Tensor& table, std::span<const Int> words, int layer) {
    Dims sizes = table.sizes();
    sizes[0] = std::ssize(words);
    Tensor result = Tensor::empty(table.dtype(), sizes);
    const Int size = table.stride(0);
    for (Int i = 0; i < sizes[0]; ++i) {
      std::copy_n(table.data_as<BFloat16>() + (words[i] + layer) % kWords * size, size,
                  result.data_as<BFloat16>() + i * size);
    }
    return result;
  }

  // The serial number makes each mod one that the library has not seen, and hides no key.
  void change_mods() {
    const Int serial = counts_.steps;
    const Captured gate(table({kLongest}, serial).to(DType::f32), "gate");
    const MaskMod mask =
        MaskMod::parse(concat(traffic_.pick({"(q >= kv)", "(q >= kv) & ((q - kv < 200) | (kv < 4))",
                                             "(q >= kv) & ((kv + h) % 7 != 0)"}),
                              " & (kv < ", 1'000'000'000 + serial, ")"));
    const double slope = 0.01 + 1e-8 * static_cast<double>(serial);
    options_.mask_mod = mask;
    options_.score_mod = traffic_.pick<ScoreMod>(
        {{}, scores::softcap(1 / slope), [&](auto score, auto /*b*/, auto h, auto q, auto kv) {
           return score + gate(kv) + slope * (h + 1) * (kv - q);
         }});
    blocks_ = BlockMask::create(
        mask, {{}, kModel.heads, kLongest, kLongest, 128, traffic_.pick({32, 128})});
  }

  void admit() {
    if (!requests_.empty() && (std::ssize(requests_) == kMostRequests || !traffic_.one_in(4))) {
      return;
    }
    Request request;
    if (!requests_.empty() && traffic_.one_in(2)) {
      const Request& parent = requests_[traffic_.between(0, std::ssize(requests_) - 1)];
      request = {.id = cache_.fork(parent.id), .words = parent.words};
      ++counts_.forks;
    } else {
      request.id = cache_.add();
    }
    const Int known = std::ssize(request.words);
    request.prompt = std::min(known + traffic_.between(1, known > 0 ? 20 : 260), kLongest - 10);
    request.end = std::min(request.prompt + traffic_.between(1, 80), kLongest - 10);
    requests_.push_back(request);
    ++counts_.requests;
  }

  void release(Int index) {
    cache_.release(requests_[index].id);
    requests_.erase(requests_.begin() + index);
  }

  // A chunk of the prompt, one token, or a tree of drafted ones. Evicts until the step fits.
  std::vector<Append> reserve() {
    const bool speculates = traffic_.one_in(4);
    std::vector<Append> step;
    for (Request& request : requests_) {
      const Int unread = request.prompt - std::ssize(request.words);
      request.drafts = unread <= 0 && speculates;
      request.parents.resize(request.drafts ? traffic_.between(2, 5)
                                            : std::clamp<Int>(unread, 1, 80));
      for (Int token = 0; token < std::ssize(request.parents); ++token) {
        request.parents[token] =
            request.drafts && token > 0 ? traffic_.between(0, token - 1) : token - 1;
        request.words.push_back(text_.between(0, kWords - 1));
      }
      step.push_back({request.id, std::ssize(request.parents)});
    }
    while (cache_.pages_needed(step, 0) > cache_.pages_free(0)) {
      EXPECT_TRUE(fails_with(ErrorCode::cache_full, {}, [&] { cache_.reserve(step); }));
      step.pop_back();
      release(std::ssize(step));
      ++counts_.evictions;
    }
    cache_.reserve(step);
    if (traffic_.one_in(16)) {
      cache_.cancel();
      cache_.reserve(step);
    }
    return step;
  }

  void compute(bool checks) {
    const std::vector<Append> step = reserve();
    Ints words;
    Ints parents;
    for (const Request& request : requests_) {
      words.insert(words.end(), request.words.end() - std::ssize(request.parents),
                   request.words.end());
      parents.insert(parents.end(), request.parents.begin(), request.parents.end());
    }
    const bool has_trees = std::ranges::any_of(requests_, &Request::drafts);
    const Tensor tree = has_trees ? Tensor(parents) : Tensor();
    const Int tokens = std::ssize(words);

    for (int layer = 0; layer < 2; ++layer) {
      cache_.write(layer, embed(k_, words, layer), embed(v_, words, layer));
      const Tensor q = embed(q_, words, layer);
      const auto per_row = [&] { return Tensor::empty(DType::f32, {tokens, kModel.heads}); };
      const Outputs outputs(Tensor::empty(kModel.dtype, q.sizes()), per_row(), per_row());
      RaggedBatch batch = cache_.batch(layer);
      batch.parents = tree;
      batch.share_prefixes = true;
      AttentionOptions options = options_;
      options.lse = outputs.lse;
      options.max_scores = outputs.max_scores;
      if (!has_trees && traffic_.one_in(2)) {
        options.mask_mod = {};
        options.block_mask = blocks_;
      }
      if (layer == 0) {
        plan_.replan(q, cache_.layer(layer), batch, options);
        plan_.run(q, cache_.layer(layer), outputs.out);
      } else {
        attention(q, cache_.layer(layer), outputs.out, batch, options);
      }
      if (checks) {
        check_attention(layer, outputs);
      }
    }

    const Tensor x = embed(x_, words, 2);
    const Tensor out = Tensor::empty(DType::f32, x.sizes());
    LayerStep layer_step = LayerStep::of(cache_, 2);
    layer_step.batch.parents = tree;
    layer_plan_.replan(layer_, x, layer_step);
    layer_plan_.run(layer_, x, cache_, 2, out);
    if (checks) {
      check_layer(requests_[0], out.slice(0, 0, step[0].tokens));
    }
    ++counts_.steps;
    counts_.tokens += tokens;
    counts_.checked_steps += checks ? 1 : 0;
  }

  // From the words alone, so that damage to the cache shows.
  void check_attention(int layer, const Outputs& outputs) const {
    Batch batch(kModel, {}, options_);
    batch.window = cache_.options().groups[layer].window;
    for (const Request& request : requests_) {
      const std::span words(request.words);
      batch.sequences.push_back({{std::ssize(request.parents), std::ssize(words)},
                                 embed(q_, words.last(request.parents.size()), layer),
                                 {embed(k_, words, layer), embed(v_, words, layer)},
                                 request.parents,
                                 {}});
    }
    EXPECT_TRUE(BatchOracle(batch).accepts(outputs))
        << "layer " << layer << ", step " << counts_.steps;
  }

  // Against the whole sequence at once, without a cache.
  void check_layer(const Request& request, const Tensor& out) const {
    const Int length = std::ssize(request.words);
    const Int old = length - std::ssize(request.parents);
    Ints parents(length);
    for (Int token = 0; token < length; ++token) {
      parents[token] = token < old ? token - 1 : old + request.parents[token - old];
    }
    const Tensor whole = Tensor::empty(DType::f32, {length, kWidth});
    layer_.forward(embed(x_, request.words, 2),
                   {.batch = {.q_starts = Ints{0, length}, .parents = parents}}, whole,
                   {.execution = reference().execution});
    // Attention's bound, for values and a projection whose rows have a norm of about 1.
    EXPECT_TRUE(compare("the layer's output", out, whole.slice(0, old, length),
                        [](Int /*element*/) { return 4 * unit_roundoff(kModel.dtype); }))
        << "step " << counts_.steps;
  }

  // None may disturb the step, which `retire` goes on with.
  void refuse_bad_request() {
    const RaggedBatch batch = cache_.batch(0);
    const Tensor q = Tensor::zeros(kModel.dtype, {cache_.slots(0).numel(), kModel.heads, 32});
    const Tensor out = Tensor::empty(q.dtype(), q.sizes());
    const auto reserve = [&](const Append& append) { cache_.reserve({&append, 1}); };
    const std::string serial = concat(counts_.steps);
    const std::pair<ErrorCode, std::function<void()>> cases[] = {
        {ErrorCode::invalid_argument, [&] { reserve({SequenceId{}, 1}); }},
        {ErrorCode::cache_full, [&] { reserve({requests_[0].id, 100'000}); }},
        {ErrorCode::invalid_argument, [&] { cache_.fork(requests_[0].id, kLongest + 1); }},
        {ErrorCode::invalid_argument, [&] { cache_.write(0, q, q); }},
        {ErrorCode::bad_expression, [&] { MaskMod::parse("q >= kv + name_" + serial); }},
        {ErrorCode::invalid_argument,
         [&] { plan_.replan(q.slice(2, 0, 31), cache_.layer(0), batch); }},
        {ErrorCode::mod_fault, [&] {
           attention(q, cache_.layer(0), out, batch,
                     {.score_mod = ScoreMod::parse("score + " + serial + " // (q - kv)")});
         }}};
    const auto& [code, call] = cases[traffic_.between(0, std::ssize(cases) - 1)];
    EXPECT_TRUE(fails_with(code, {}, call));
    ++counts_.refusals;
  }

  // Keeps one branch of each tree, and ends the requests that are done or that a client cancels.
  void retire() {
    for (Int index = std::ssize(requests_) - 1; index >= 0; --index) {
      Request& request = requests_[index];
      if (request.drafts) {
        const Int start = std::ssize(request.words) - std::ssize(request.parents);
        Ints accepted;
        for (Int token = traffic_.between(0, std::ssize(request.parents) - 1); token >= 0;
             token = request.parents[token]) {
          accepted.insert(accepted.begin(), token);
        }
        cache_.keep(request.id, start, accepted);
        for (Int i = 0; i < std::ssize(accepted); ++i) {
          request.words[start + i] = request.words[start + accepted[i]];
        }
        request.words.resize(start + accepted.size());
      }
      if (std::ssize(request.words) >= request.end || traffic_.one_in(200)) {
        release(index);
      }
    }
  }

  Tensor q_ = table({kWords, kModel.heads, kModel.qk_dim}, 1);
  Tensor k_ = table({kWords, kModel.kv_heads, kModel.qk_dim}, 2);
  Tensor v_ = table({kWords, kModel.kv_heads, kModel.v_dim}, 3);
  Tensor x_ = table({kWords, kWidth}, 4);
  AttentionLayer layer_{{.heads = kModel.heads,
                         .kv_heads = kModel.kv_heads,
                         .qk_dim = kModel.qk_dim,
                         .rotary = {rotary_frequencies(kModel.qk_dim)},
                         .mask_mod = masks::causal()},
                        {.qkv = FrozenWeight::freeze(table({256, kWidth}, 5, 1.0 / 8)),
                         .output = FrozenWeight::freeze(table({kWidth, 128}, 6, 1.0 / 12))}};
  // Only the first group ever runs out of pages.
  KvCache cache_{{.groups = {{.layers = {0, 2}, .pages = 64},
                             {.layers = {1}, .pages = 10 * kMostRequests, .window = kWindow}},
                  .kv_heads = kModel.kv_heads,
                  .qk_dim = kModel.qk_dim,
                  .dtype = kModel.storage,
                  .page_size = 16}};
  AttentionOptions options_;
  BlockMask blocks_;
  Plan plan_;
  LayerPlan layer_plan_;
  std::vector<Request> requests_;
  Random traffic_{0};
  Random text_{2};
  Counts counts_;
};

}  // namespace flexattn::test
