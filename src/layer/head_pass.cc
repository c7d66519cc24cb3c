#include "layer/head_pass.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "core/isa.h"
#include "core/memory.h"
#include "core/scalar.h"
#include "core/threads.h"
#include "dispatch/workspace.h"
#include "layer/checks.h"
#include "layer/head_loops.h"

namespace flexattn {
namespace layer {
namespace {

// Enough work to be worth waking a thread for.
constexpr std::int64_t kElementsPerTask = std::int64_t{1} << 15;

std::int64_t tokens_per_task(const HeadPassSizes& sizes) {
  return ceil_div(kElementsPerTask, std::max<std::int64_t>(sizes.width, 1));
}

int worker_count(const HeadPassSizes& sizes) {
  return static_cast<int>(
      std::min<std::int64_t>(sizes.threads, ceil_div(sizes.tokens, tokens_per_task(sizes))));
}

struct WorkerRows {
  WorkerRows(const HeadPassSizes& sizes, Arena& arena)
      : token(arena.take<float>(sizes.width + kRowPadding)),
        scaled(arena.take<float>(sizes.dim + kRowPadding)),
        rotated(arena.take<float>(sizes.dim + kRowPadding)),
        cos(arena.take<float>(sizes.dim + kRowPadding)),
        sin(arena.take<float>(sizes.dim + kRowPadding)) {}

  float* token;
  float* scaled;
  float* rotated;
  float* cos;
  float* sin;
};

// The jobs' norm weights as floats, then each worker's rows.
class Scratch {
 public:
  Scratch(const HeadPassSizes& sizes, std::byte* base) : sizes_(sizes) {
    Arena one_worker;
    const WorkerRows counted(sizes, one_worker);
    worker_bytes_ = static_cast<std::int64_t>(one_worker.used());
    Arena arena(base);
    weights_ = arena.take<float>(sizes.jobs * (sizes.width + kRowPadding));
    workers_ = arena.take<std::byte>(worker_count(sizes) * worker_bytes_);
    bytes_ = arena.used();
  }

  std::size_t bytes() const { return bytes_; }
  float* weight(std::int64_t job) const { return weights_ + job * (sizes_.width + kRowPadding); }
  WorkerRows rows(int worker) const {
    Arena arena(workers_ + worker * worker_bytes_);
    return {sizes_, arena};
  }

 private:
  HeadPassSizes sizes_;
  std::int64_t worker_bytes_ = 0;
  float* weights_ = nullptr;
  std::byte* workers_ = nullptr;
  std::size_t bytes_ = 0;
};

StoredRow head_of(const plan::Rows& rows, std::int64_t token, std::int64_t head, std::int64_t dim) {
  return {rows.row(0, head, token), rows.dtype, rows.dim_stride, dim};
}

void stage_weight(const HeadJob& job, float* to) {
  const Tensor& weight = job.weight;
  if (!weight.defined()) {
    std::fill_n(to, job.from.size(2), 1.0F);
    return;
  }
  const void* data = weight.data();
  const DType dtype = weight.dtype();
  const std::int64_t stride = weight.stride(0);
  const float offset = job.norm->one_plus_weight ? 1 : 0;
  for (std::int64_t i = 0, size = weight.size(0); i < size; ++i) {
    to[i] = offset + static_cast<float>(load_double(data, dtype, i * stride));
  }
}

// A float32 angle would be off by up to 0.03 at position 10^6.
Turns turns_at(const Rotary& rotary, std::int64_t position, std::int64_t length,
               const WorkerRows& rows) {
  const bool is_long = rotary.original_length && length > *rotary.original_length;
  const Tensor& frequencies =
      is_long && rotary.long_frequencies.defined() ? rotary.long_frequencies : rotary.frequencies;
  const Turns turns{rows.cos, rows.sin, frequencies.size(0),
                    rotary.layout == RotaryLayout::interleaved};
  // Each frequency shrinks by this much more than the one before it.
  double decay = 1;
  if (is_long && turns.pairs > 1) {
    const double excess =
        static_cast<double>(length) / static_cast<double>(*rotary.original_length) - 1;
    decay = std::pow(1 + rotary.dynamic_factor * excess, -1 / static_cast<double>(turns.pairs - 1));
  }
  auto distance = static_cast<double>(position);
  for (std::int64_t i = 0; i < turns.pairs; ++i) {
    const double angle = distance * load_double(frequencies.data(), frequencies.dtype(),
                                                i * frequencies.strides()[0]);
    distance *= decay;
    const auto cos = static_cast<float>(std::cos(angle) * rotary.factor);
    const auto sin = static_cast<float>(std::sin(angle) * rotary.factor);
    if (turns.interleaved) {
      rows.cos[2 * i] = rows.cos[2 * i + 1] = cos;
      rows.sin[2 * i] = -sin;
      rows.sin[2 * i + 1] = sin;
    } else {
      rows.cos[i] = cos;
      rows.sin[i] = sin;
    }
  }
  return turns;
}

// What the jobs of one token share.
struct Token {
  const HeadLoops& loops;
  const WorkerRows& rows;
  std::int64_t index = 0;
  Turns turns = {};
};

void run_job(const HeadJob& job, const float* weight, const Token& token) {
  const auto& [loops, rows, index, turns] = token;
  const std::int64_t heads = job.from.size(1);
  const std::int64_t dim = job.from.size(2);
  const plan::Rows from = plan::Rows::of(job.from, true);
  const plan::Rows to = plan::Rows::of(job.to, true);
  // A span is the heads that share a mean.
  const std::int64_t span = job.weight.defined() ? job.weight.size(0) / dim : 1;
  for (std::int64_t first = 0; first < heads; first += span) {
    for (std::int64_t i = 0; i < span; ++i) {
      loops.load(head_of(from, index, first + i, dim), rows.token + i * dim);
    }
    float factor = 1;
    if (job.norm != nullptr) {
      const double mean =
          loops.sum_squares(rows.token, span * dim) / static_cast<double>(span * dim);
      factor = static_cast<float>(1 / std::sqrt(mean + job.norm->eps));
    }
    for (std::int64_t i = 0; i < span; ++i) {
      const float* values = rows.token + i * dim;
      if (job.norm != nullptr) {
        loops.scale(values, factor, weight + i * dim, dim, rows.scaled);
        values = rows.scaled;
      }
      if (job.rotate) {
        loops.rotate(values, turns, dim, rows.rotated);
        values = rows.rotated;
      }
      loops.store(values, head_of(to, index, first + i, dim));
    }
  }
}

// Checks the operands of a step that is called alone.
HeadJob single_job(const Tensor& x, const Tensor& out, Named parameter) {
  check_activations({"x", x});
  check_activations({"out", out});
  require(x.rank() == 2 || x.rank() == 3,
          "x must be [tokens, heads, dim] or [tokens, dim], but has sizes ", x.sizes());
  require(out.sizes() == x.sizes(), "out must have x's sizes ", x.sizes(), ", but has ",
          out.sizes());
  check_outputs({{"out", out}}, {parameter});
  check_in_place(out, {"x", x});
  return x.rank() == 3 ? HeadJob{x, out} : HeadJob{x.unsqueeze(1), out.unsqueeze(1)};
}

void run_alone(const HeadJob& job, HeadPass pass, const Execution& execution) {
  pass.sizes.threads = thread_count(execution);
  pass.isa = cpu::best_isa(execution.max_isa);
  pass.pool = execution.pool;
  if (job.from.numel() == 0) {
    return;
  }
  pass.jobs = {&job, 1};
  pass.sizes.tokens = job.from.size(0);
  pass.sizes.dim = job.from.size(2);
  pass.sizes.width = job.from.size(1) * job.from.size(2);
  const dispatch::Workspace workspace({}, scratch_bytes(pass.sizes));
  run_head_pass(pass, workspace.data());
}

}  // namespace

std::size_t scratch_bytes(const HeadPassSizes& sizes) { return Scratch(sizes, nullptr).bytes(); }

void run_head_pass(const HeadPass& pass, std::byte* scratch) {
  const Scratch memory(pass.sizes, scratch);
  const HeadLoops& loops = head_loops(pass.isa);
  for (std::int64_t job = 0; job < std::ssize(pass.jobs); ++job) {
    if (pass.jobs[job].norm != nullptr) {
      stage_weight(pass.jobs[job], memory.weight(job));
    }
  }
  const std::int64_t per_task = tokens_per_task(pass.sizes);
  const auto at = [](const Tensor& integers, std::int64_t token) {
    return load_int(integers.data(), integers.dtype(), token * integers.stride(0));
  };
  const auto run_task = [&](std::int64_t task, int worker) {
    const WorkerRows rows = memory.rows(worker);
    const std::int64_t end = std::min((task + 1) * per_task, pass.sizes.tokens);
    for (Token token{loops, rows, task * per_task}; token.index < end; ++token.index) {
      if (pass.rotary != nullptr) {
        token.turns = turns_at(*pass.rotary, at(pass.positions, token.index),
                               at(pass.lengths, token.index), rows);
      }
      for (std::int64_t job = 0; job < std::ssize(pass.jobs); ++job) {
        run_job(pass.jobs[job], memory.weight(job), token);
      }
    }
  };
  parallel_for(pass.pool, pass.sizes.threads, ceil_div(pass.sizes.tokens, per_task), run_task);
}

}  // namespace layer

void rms_norm(const Tensor& x, const Tensor& weight, const Tensor& out, const RmsNorm& norm,
              const Execution& execution) {
  guarded([&] {
    layer::HeadJob job = layer::single_job(x, out, {"weight", weight});
    layer::check_norm(norm);
    if (weight.defined()) {
      const std::int64_t dim = x.size(-1);
      layer::check_vector({"weight", weight}, {dim, job.from.size(1) * dim});
    }
    job.norm = &norm;
    job.weight = weight;
    layer::run_alone(job, {}, execution);
  });
}

Tensor rotary_frequencies(std::int64_t dim, double base) {
  return guarded([&] {
    require(dim >= 0 && dim % 2 == 0, "the rotary dim must be even and not negative, but is ", dim);
    plan::check_limit("the rotary dim", dim, plan::kMaxHeadSize);
    require(base > 0 && std::isfinite(base), "the rotary base must be positive and finite, but is ",
            base);
    Tensor frequencies = Tensor::empty(DType::f64, {dim / 2});
    for (std::int64_t i = 0; i < dim / 2; ++i) {
      frequencies.set({i}, std::pow(base, static_cast<double>(-2 * i) / static_cast<double>(dim)));
    }
    return frequencies;
  });
}

void rotary(const Tensor& x, const Tensor& positions, const Tensor& out, const Rotary& embedding,
            const Execution& execution) {
  guarded([&] {
    layer::HeadJob job = layer::single_job(x, out, {"frequencies", embedding.frequencies});
    layer::check_rotary(embedding, x.size(-1));
    const plan::Integers places = layer::checked_positions({"positions", positions}, x.size(0));
    check_outputs({{"out", out}},
                  {{"positions", positions}, {"long_frequencies", embedding.long_frequencies}});
    std::int64_t length = 0;
    for (std::int64_t token = 0; token < x.size(0); ++token) {
      length = std::max(length, places[token] + 1);
    }
    job.rotate = true;
    layer::run_alone(job,
                     {.rotary = &embedding,
                      .positions = positions,
                      .lengths = Tensor(&length, {1}).expand({x.size(0)})},
                     execution);
  });
}

}  // namespace flexattn
