#include "bench/attention_case.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "bench/checking.h"
#include "bench/inputs.h"
#include "bench/stopwatch.h"
#include "core/check.h"
#include "core/scalar.h"
#include "core/threads.h"

namespace flexattn::bench {
namespace {

void validate(const AttentionProblem& problem, std::int64_t v_dim) {
  const Shape& shape = problem.shape;
  constexpr std::int64_t kMaxSize = std::numeric_limits<std::int32_t>::max();
  const std::pair<const char*, std::int64_t> sizes[] = {
      {"batch", shape.batch},       {"heads", shape.heads},         {"kv-heads", shape.kv_heads},
      {"q-len", shape.q_len},       {"kv-len", shape.kv_len},       {"dim", shape.dim},
      {"q-block", problem.q_block}, {"kv-block", problem.kv_block}, {"v-dim", v_dim}};
  for (const auto& [name, size] : sizes) {
    require(size >= 1 && size <= kMaxSize, name, " must be from 1 to ", kMaxSize, ", not ", size);
  }
  require(problem.q_offset >= 0 && problem.q_offset <= kMaxSize, "q-offset must be from 0 to ",
          kMaxSize, ", not ", problem.q_offset);
  require(shape.heads % shape.kv_heads == 0, "heads (", shape.heads,
          ") must be a multiple of kv-heads (", shape.kv_heads, ")");
  require(is_compute_dtype(problem.dtype), "the dtype must be f32, bf16 or f16, not ",
          problem.dtype);

  // Before anything multiplies the sizes as integers, or spends time on the mask.
  const auto row_bytes = [&](std::int64_t heads, std::int64_t length) {
    return static_cast<double>(shape.batch * heads) * static_cast<double>(length) *
           static_cast<double>(shape.dim + v_dim) * static_cast<double>(size_of(problem.dtype));
  };
  require_memory(row_bytes(shape.heads, shape.q_len) + row_bytes(shape.kv_heads, shape.kv_len));
  const double pairs = static_cast<double>(shape.batch * shape.heads * shape.q_len) *
                       static_cast<double>(shape.kv_len);
  require(pairs < 0x1p62, "the problem has too many query-key pairs to count: ", pairs);
}

}  // namespace

std::string to_string(const AttentionProblem& problem) {
  const Shape& shape = problem.shape;
  std::string text = concat(shape.batch, ", ", shape.heads, "/", shape.kv_heads, ", ", shape.q_len,
                            " x ", shape.kv_len, ", ", shape.dim);
  if (problem.v_dim) {
    text += concat("/", *problem.v_dim);
  }
  text += concat(", ", problem.dtype, problem.length_major ? ", blhd" : "");
  if (problem.products != Products::exact) {
    text += concat(", ", problem.products, " products");
  }
  for (const std::string& mod : {problem.mask, problem.score}) {
    text += mod.empty() ? "" : "; " + mod;
  }
  return text + to_string(problem.selecting);
}

AttentionCase::AttentionCase(AttentionProblem problem, const Execution& execution)
    : problem_(std::move(problem)), v_dim_(problem_.v_dim.value_or(problem_.shape.dim)) {
  validate(problem_, v_dim_);
  options_.execution = execution;
  options_.products = problem_.products;
  if (problem_.q_offset != 0) {
    options_.q_offset = problem_.q_offset;
  }
  if (problem_.tables) {
    tables_ = problem_.tables();
  }
  if (!problem_.score.empty()) {
    options_.score_mod = ScoreMod::parse(problem_.score, tables_);
  }
  if (!problem_.mask.empty()) {
    mask_mod_ = MaskMod::parse(problem_.mask, tables_);
    options_.block_mask = build_mask();
  }
  visible_ = count_visible(options_.block_mask, problem_.shape, problem_.q_offset, execution);
  if (const Selecting& selecting = problem_.selecting; selecting.defined()) {
    const Shape& shape = problem_.shape;
    visible_.pairs = 0;
    for (std::int64_t token = 0; token < shape.q_len; ++token) {
      visible_.pairs +=
          shape.batch * shape.heads * selecting.visible_keys(problem_.q_offset + token);
    }
    for (std::int64_t seed = 0; seed < kSelections; ++seed) {
      selections_.push_back(
          selecting.draw(problem_.q_offset, shape.q_len, seed)
              .transpose(0, 1)
              .unsqueeze(0)
              .expand({shape.batch, selecting.heads, shape.q_len, selecting.count}));
    }
    options_.selected = selections_.front();
    options_.selected_block = selecting.block;
  }
  require(visible_.pairs > 0, "the mask hides every key, so there is nothing to time");
}

BlockMask AttentionCase::build_mask() const {
  BlockMaskOptions options{.q_len = problem_.q_offset + problem_.shape.q_len,
                           .kv_len = problem_.shape.kv_len,
                           .q_block = problem_.q_block,
                           .kv_block = problem_.kv_block,
                           .execution = options_.execution};
  if ((leaves_used(mask_mod_) & expr::kUsesB) != 0) {
    options.batch = problem_.shape.batch;
  }
  if ((leaves_used(mask_mod_) & expr::kUsesH) != 0) {
    options.heads = problem_.shape.heads;
  }
  return BlockMask::create(mask_mod_, options);
}

Fields AttentionCase::description() const {
  const Shape& shape = problem_.shape;
  return {{"kind", selections_.empty() ? "attention" : "selected"},
          {"batch", shape.batch},
          {"heads", shape.heads},
          {"kv_heads", shape.kv_heads},
          {"q_len", shape.q_len},
          {"kv_len", shape.kv_len},
          {"dim", shape.dim},
          {"v_dim", v_dim_},
          {"dtype", std::string(to_string(problem_.dtype))},
          {"products", std::string(to_string(problem_.products))},
          {"mask", problem_.mask},
          {"score", problem_.score},
          {"q_block", problem_.q_block},
          {"kv_block", problem_.kv_block},
          {"q_offset", problem_.q_offset},
          {"order", problem_.length_major ? "blhd" : "bhld"},
          {"pairs", visible_.pairs}};
}

Work AttentionCase::work() const {
  const Shape& shape = problem_.shape;
  const std::int64_t elements =
      shape.batch * shape.heads * shape.q_len * shape.dim + visible_.keys * (shape.dim + v_dim_);
  return {
      .flops = 2 * static_cast<double>(shape.dim + v_dim_) * static_cast<double>(visible_.pairs),
      .bytes = elements * static_cast<std::int64_t>(size_of(problem_.dtype)),
      .dtype = problem_.dtype,
      .warm = problem_.warm};
}

// Rotation is sized by the keys that are read, but each copy also holds the hidden ones among them.
void AttentionCase::require_room(std::int64_t copies) const {
  constexpr double kMostCopiedBytes = 0x1p32;
  const Shape& shape = problem_.shape;
  const double key_bytes = static_cast<double>(shape.batch * shape.kv_heads) *
                           static_cast<double>((shape.dim + v_dim_) * size_of(problem_.dtype));
  const double copied = key_bytes * static_cast<double>((copies - 1) * visible_.key_range.size());
  require(copied <= kMostCopiedBytes, "the visible keys are few and far apart, so keeping them ",
          "out of cache takes ", std::llround(copied / 1e9),
          " GB of copies; --warm times the problem without them");
  require_memory(key_bytes * static_cast<double>(shape.kv_len) + copied);
}

void AttentionCase::set_up(std::int64_t copies) {
  const Shape& shape = problem_.shape;
  const auto stored_sizes = [&](std::int64_t heads, std::int64_t length, std::int64_t dim) {
    return problem_.length_major ? Dims{shape.batch, length, heads, dim}
                                 : Dims{shape.batch, heads, length, dim};
  };
  const auto logical = [&](const Tensor& stored) {
    return problem_.length_major ? stored.transpose(-3, -2) : stored;
  };
  const auto input = [&](const Dims& sizes, Span used, std::uint64_t seed) {
    return logical(overlapping_copies(problem_.dtype, copies, sizes, problem_.length_major ? 1 : 2,
                                      used, seed, options_.execution));
  };
  require_room(copies);
  q_ = input(stored_sizes(shape.heads, shape.q_len, shape.dim), {0, shape.q_len}, 1);
  k_ = input(stored_sizes(shape.kv_heads, shape.kv_len, shape.dim), visible_.key_range, 2);
  v_ = input(stored_sizes(shape.kv_heads, shape.kv_len, v_dim_), visible_.key_range, 3);

  out_ = logical(unwritten(problem_.dtype, stored_sizes(shape.heads, shape.q_len, v_dim_)));
}

void AttentionCase::run(std::int64_t copy) {
  if (!selections_.empty()) {
    options_.selected = selections_[runs_++ % kSelections];
  }
  attention(q_.select(0, copy), k_.select(0, copy), v_.select(0, copy), out_, options_);
}

// The very first row gets no favour: under a causal mask it is an exact copy of a value, and would
// outweigh all the others.
std::vector<std::int64_t> AttentionCase::sampled_rows() const {
  constexpr std::int64_t kRows = 48;
  constexpr std::int64_t kMinSamples = 12;
  const Shape& shape = problem_.shape;
  const std::int64_t rows = shape.heads * shape.q_len;
  const std::int64_t wanted = std::max(kRows, ceil_div(4 * kSteadySample, v_dim_));
  return sample_rows(rows, std::min(rows, std::max(kMinSamples, ceil_div(wanted, shape.batch))));
}

// The reference gets the mask mod itself, so a wrong BlockMask fails the check too.
Tensor AttentionCase::reference_rows(const std::vector<std::int64_t>& samples) const {
  const Shape& shape = problem_.shape;
  const Execution& execution = options_.execution;
  Tensor expected = Tensor::empty(DType::f32, {shape.batch, std::ssize(samples), v_dim_});
  parallel_for(
      execution.pool, thread_count(execution), std::ssize(samples), [&](std::int64_t i, int) {
        const std::int64_t h = samples[i] / shape.q_len;
        const std::int64_t q = samples[i] % shape.q_len;
        const std::int64_t kv_head = h / (shape.heads / shape.kv_heads);
        const std::int64_t own = h * problem_.selecting.heads / shape.heads;
        const Tensor selected = selections_.empty()
                                    ? Tensor()
                                    : options_.selected.slice(1, own, own + 1).slice(2, q, q + 1);
        attention(q_.select(0, 0).slice(1, h, h + 1).slice(2, q, q + 1),
                  k_.select(0, 0).slice(1, kv_head, kv_head + 1),
                  v_.select(0, 0).slice(1, kv_head, kv_head + 1),
                  expected.slice(1, i, i + 1).unsqueeze(1),
                  {.score_mod = options_.score_mod,
                   .mask_mod = mask_mod_,
                   .q_offset = problem_.q_offset + q,
                   .head_offset = h,
                   .execution = {.threads = 1, .backend = Backend::reference},
                   .selected = selected,
                   .selected_block = options_.selected_block});
      });
  return expected;
}

Accuracy AttentionCase::check() const {
  const Shape& shape = problem_.shape;
  const std::vector<std::int64_t> samples = sampled_rows();
  const Tensor expected = reference_rows(samples);
  RelativeError error;
  for (std::int64_t b = 0; b < shape.batch; ++b) {
    for (std::int64_t i = 0; i < std::ssize(samples); ++i) {
      for (std::int64_t d = 0; d < v_dim_; ++d) {
        const double want = expected.get({b, i, d});
        const double got = out_.get({b, samples[i] / shape.q_len, samples[i] % shape.q_len, d});
        error.add(got, want);
      }
    }
  }
  constexpr double kInt8OverBf16 = 10;
  const DType precision = problem_.products == Products::exact ? problem_.dtype : DType::bf16;
  return {.error = error.value_or_absolute(),
          .limit = error_limit(precision, expected.numel()) *
                   (problem_.products == Products::int8 ? kInt8OverBf16 : 1)};
}

Fields AttentionCase::extra_figures() const {
  if (!mask_mod_.defined()) {
    return {};
  }
  const auto build = [&] { build_mask(); };
  return {{"mask_seconds", std::min(seconds_of(build), seconds_of(build))}};
}

NamedTensors AttentionCase::tensors() const {
  std::vector<std::int64_t> samples = sampled_rows();
  NamedTensors tensors{{"q", q_.select(0, 0)},
                       {"k", k_.select(0, 0)},
                       {"v", v_.select(0, 0)},
                       {"check.expected", reference_rows(samples)}};
  tensors.emplace_back("check.rows", Tensor(std::move(samples)));
  for (const Captured& table : tables_) {
    tensors.emplace_back(table.name(), table.values());
  }
  return tensors;
}

}  // namespace flexattn::bench
