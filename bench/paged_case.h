#pragma once

// One ragged call of `attention` with bf16 queries, on shuffled pages of a KvCache.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "bench/case.h"
#include "bench/selection.h"
#include "flexattn/attention.h"
#include "flexattn/kv_cache.h"

namespace flexattn::bench {

struct Request {
  std::int64_t q_len = 1;
  std::int64_t kv_len = 1;  // With the new tokens.

  bool operator==(const Request&) const = default;
};

struct PagedProblem {
  std::vector<Request> requests = {};
  std::int64_t heads = 1;
  std::int64_t kv_heads = 1;
  std::int64_t dim = 1;
  DType storage = DType::bf16;
  std::optional<std::int64_t> latent_dim = {};  // V is this many leading elements of K.
  bool causal = false;
  std::vector<std::int64_t> parents = {};  // The tree of every request's new tokens.
  std::int64_t shared_keys = 0;            // Whole pages that all requests begin with.
  Selecting selecting = {};                // For requests of one token.
  bool warm = false;                       // See Work::warm.
};

// For example "8, 32/8, 1 x 8192, 128, bf16; i8 pages".
std::string to_string(const PagedProblem& problem);

class PagedCase final : public Case {
 public:
  PagedCase(PagedProblem problem, const Execution& execution);

  Fields description() const override;
  Work work() const override;
  void set_up(std::int64_t copies) override;
  void run(std::int64_t copy) override;
  // The relative L2 error of sampled rows, against the float64 reference on dense copies of the
  // stored values. So it leaves out what quantizing them lost.
  Accuracy check() const override;
  Fields extra_figures() const override { return {}; }
  NamedTensors tensors() const override;

  const Tensor& output() const { return out_; }

 private:
  struct Sample {
    std::int64_t request = 0;
    std::int64_t token = 0;  // Of the whole batch.
    std::int64_t head = 0;
  };

  std::int64_t pairs() const;
  std::int64_t distinct_keys() const;
  // Fills `batch_`, and returns how many pages it uses.
  std::int64_t place_pages();
  // Of a request's keys, in order.
  std::vector<std::int64_t> slots(std::int64_t request) const;
  // Sorted by request, then by head.
  std::vector<Sample> samples() const;
  // f32 [samples, v_dim].
  Tensor reference_rows(const std::vector<Sample>& samples) const;

  PagedProblem problem_;
  std::int64_t v_dim_;
  std::vector<std::int64_t> q_starts_ = {0};
  AttentionOptions options_;
  RaggedBatch batch_;
  std::optional<KvCache> cache_;  // A layer for each copy.
  Tensor q_;                      // [copies, tokens, heads, dim]
  Tensor out_;
  std::vector<Tensor> selections_;
  std::int64_t runs_ = 0;
};

}  // namespace flexattn::bench
