// examples/continuous_batching.cc: a server's loop over a paged cache that is too small for all of
// its requests at once. Each step mixes chunked prefill with decode.
#include <flexattn/flexattn.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <deque>
#include <vector>

namespace fa = flexattn;

namespace {

constexpr int kHeads = 4, kKvHeads = 2, kDim = 32;
constexpr int kChunk = 32, kMostRunning = 3;

struct Request {
  std::int64_t tokens = 0;  // The prompt's, and those generated so far.
  std::int64_t to_generate = 0;
  fa::SequenceId sequence = {};
};

bool fits(fa::KvCache& cache, const std::vector<fa::Append>& step) {
  for (int group = 0; group < std::ssize(cache.options().groups); ++group) {
    if (cache.pages_needed(step, group) > cache.pages_free(group)) {
      return false;
    }
  }
  return true;
}

// Stands in for a model, whose projections would fill q, k and v in each layer.
class Model {
 public:
  void forward(fa::KvCache& cache, std::int64_t tokens) {
    const fa::Tensor q = q_.slice(0, 0, tokens), out = out_.slice(0, 0, tokens);
    const fa::Tensor k = k_.slice(0, 0, tokens), v = v_.slice(0, 0, tokens);
    plans_.resize(cache.options().groups.size());
    for (int group = 0; group < std::ssize(plans_); ++group) {
      const int any_layer = cache.options().groups[group].layers.front();
      plans_[group].replan(q, cache.layer(any_layer), cache.batch(group), options_);
    }
    for (int layer = 0; layer < cache.layers(); ++layer) {
      cache.write(layer, k, v);
      plans_[cache.group_of(layer)].run(q, cache.layer(layer), out);
    }
  }

 private:
  static fa::Tensor buffer(int heads) {
    return fa::Tensor::zeros(fa::DType::bf16, {kMostRunning * kChunk, heads, kDim});
  }

  fa::Tensor q_ = buffer(kHeads), k_ = buffer(kKvHeads), v_ = buffer(kKvHeads);
  fa::Tensor out_ = buffer(kHeads);
  fa::AttentionOptions options_ = {.mask_mod = fa::masks::causal()};
  std::vector<fa::Plan> plans_;  // One for each group of layers.
};

}  // namespace

int main() {
  // Windowed and global layers alternate. Any one request must fit by itself.
  fa::KvCache cache(
      {.groups = {{.layers = {0, 2}, .pages = 12, .window = 32}, {.layers = {1, 3}, .pages = 14}},
       .kv_heads = kKvHeads,
       .qk_dim = kDim,
       .page_size = 16});
  Model model;
  std::deque<Request> waiting = {{70, 40}, {50, 60}, {20, 50}, {100, 10}, {5, 30}};
  std::vector<Request> running;
  std::vector<fa::Append> step;
  int finished = 0, generated = 0, preempted = 0;
  bool admitting = true;

  while (!waiting.empty() || !running.empty()) {
    while (admitting && !waiting.empty() && running.size() < kMostRunning) {
      running.push_back(waiting.front());
      running.back().sequence = cache.add();
      waiting.pop_front();
    }

    // Each request brings its tokens that are not cached yet: a chunk of its prompt, or just one.
    step.clear();
    for (const Request& request : running) {
      const std::int64_t uncached = request.tokens - cache.length(request.sequence);
      step.push_back({request.sequence, std::min<std::int64_t>(uncached, kChunk)});
    }

    // The youngest gives up its pages, and is computed again once another request has finished.
    while (!fits(cache, step)) {
      cache.release(running.back().sequence);
      waiting.push_front(running.back());
      running.pop_back();
      step.pop_back();
      admitting = false;
      ++preempted;
    }

    cache.reserve(step);
    model.forward(cache, cache.slots(0).numel());

    for (Request& request : running) {
      if (cache.length(request.sequence) == request.tokens) {
        ++request.tokens;  // A server samples it from the request's last row of logits.
        --request.to_generate;
        ++generated;
      }
      if (request.to_generate == 0) {
        cache.release(request.sequence);
        admitting = true;
        ++finished;
      }
    }
    std::erase_if(running, [](const Request& request) { return request.to_generate == 0; });
  }

  // Prints: 5 requests, 190 tokens, 2 preempted, 14 pages free
  std::printf("%d requests, %d tokens, %d preempted, %d pages free\n", finished, generated,
              preempted, static_cast<int>(cache.pages_free(1)));
}
