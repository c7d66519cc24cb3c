#include "ggml/runner.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "core/blocks.h"
#include "core/check.h"
#include "expr/alibi.h"
#include "flexattn/additive_mask.h"

namespace flexattn::ggml {
namespace {

// A model has a few kinds of layers, and its steps have a few shapes.
constexpr std::size_t kMostKinds = 8;

// All that the nodes of one plan and one set of mods agree in.
struct Signature {
  Signature(const Node& node, int thread_count)
      : sizes{node.q.sizes(), node.k.sizes(), node.v.sizes(), node.mask.sizes(),
              node.kv_rows.sizes()},
        types{node.k.dtype(), node.v.dtype()},
        mask(node.mask.data()),
        mask_strides(node.mask.strides()),
        max_bias(node.max_bias),
        soft_cap(node.soft_cap),
        threads(thread_count) {}

  bool operator==(const Signature&) const = default;

  std::array<Dims, 5> sizes;
  std::array<DType, 2> types;
  const void* mask;
  Dims mask_strides;
  float max_bias;
  float soft_cap;
  int threads;
};

}  // namespace

class Runner::Kind {
 public:
  Kind(const Node& node, const Signature& signature, const Settings& settings, Plan plan)
      : signature_(signature),
        // Over quantized keys the host rounds the queries to 8 bits, which loses more than bf16.
        products_(settings.products.value_or(has_blocks(node.k.dtype()) ? Products::bf16
                                                                        : Products::exact)),
        plain_mod_(make_mod(node, settings, nullptr)),
        rows_(node.kv_rows.defined() ? node.kv_rows.numel() : 0),
        plan_(std::move(plan)) {
    if (node.mask.defined()) {
      adding_mod_ =
          make_mod(node, settings, &mask_.emplace(node.mask, node.q.size(0), node.q.size(1)));
    }
  }

  const Signature& signature() const { return signature_; }
  Plan take_plan() { return std::move(plan_); }

  void run(const Node& node) {
    const Execution execution{.threads = signature_.threads};
    bool holds = std::exchange(planned_, false);
    if (mask_ && mask_->read(execution)) {
      holds = false;
    }
    if (node.kv_rows.defined() && copy_rows(node.kv_rows)) {
      holds = false;
    }
    if (!holds) {
      AttentionOptions options = mask_ ? mask_->options() : AttentionOptions();
      options.score_mod = options.score_mod.defined() ? adding_mod_ : plain_mod_;
      options.execution = execution;
      options.products = products_;
      if (node.kv_rows.defined()) {
        options.kv_rows = Tensor(rows_.data(), node.kv_rows.sizes());
      }
      plan_.replan(node.q, node.k, node.v, options);
    }
    planned_ = true;
    plan_.run(node.q, node.k, node.v, node.out, {.scale = node.scale, .sinks = node.sinks});
  }

 private:
  // The soft cap, then the mask's values if `added` is set, then the user's own.
  static ScoreMod make_mod(const Node& node, const Settings& settings, const AdditiveMask* added) {
    if (node.soft_cap == 0 && added == nullptr) {
      return settings.user_mod;
    }
    return [&](Expr score, const Expr& b, const Expr& h, const Expr& q, const Expr& kv) {
      if (node.soft_cap != 0) {
        score = node.soft_cap * tanh(score / node.soft_cap);
      }
      if (added != nullptr && node.max_bias > 0) {
        score +=
            Captured(expr::alibi_slopes(node.q.size(1), node.max_bias))(h) * (*added)(b, h, q, kv);
      } else if (added != nullptr) {
        score += (*added)(b, h, q, kv);
      }
      return settings.user_mod.defined() ? settings.user_mod(score, b, h, q, kv) : score;
    };
  }

  // Returns whether they have changed. The mask hides the negative ones, so any row does for those.
  bool copy_rows(const Tensor& rows) {
    const std::int64_t count = rows.size(1);
    std::int32_t differences = 0;
    for (std::int64_t b = 0; b < rows.size(0); ++b) {
      const std::int32_t* from = static_cast<const std::int32_t*>(rows.data()) + b * rows.stride(0);
      std::int32_t* to = &rows_[b * count];
      for (std::int64_t key = 0; key < count; ++key) {
        const std::int32_t row = std::max(from[key], 0);
        differences |= std::exchange(to[key], row) ^ row;
      }
    }
    return differences != 0;
  }

  Signature signature_;
  Products products_;
  ScoreMod plain_mod_;  // For a mask of 0 and -inf alone.
  ScoreMod adding_mod_;
  std::optional<AdditiveMask> mask_;
  std::vector<std::int32_t> rows_;
  Plan plan_;
  bool planned_ = false;
};

Runner::Runner(Settings settings) : settings_(std::move(settings)) {
  use_openmp_threads();  // The host computes on them.
}
Runner::~Runner() = default;

void Runner::run(const Node& node, int threads) {
  require(!node.renumbers_heads || !settings_.reads_head(),
          "a mod reads h, but this model does not tell attention the heads' numbers");
  const Signature signature(node, threads);
  const auto known = std::ranges::find(kinds_, signature, &Kind::signature);
  if (known != kinds_.end()) {
    std::rotate(kinds_.begin(), known, known + 1);
  } else {
    Plan plan;
    if (kinds_.size() == kMostKinds) {
      plan = kinds_.back()->take_plan();
      kinds_.pop_back();
    }
    kinds_.insert(kinds_.begin(),
                  std::make_unique<Kind>(node, signature, settings_, std::move(plan)));
  }
  kinds_.front()->run(node);
}

}  // namespace flexattn::ggml
