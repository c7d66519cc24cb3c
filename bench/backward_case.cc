#include "bench/backward_case.h"

#include <algorithm>
#include <cmath>

#include "bench/checking.h"
#include "bench/inputs.h"

namespace flexattn::bench {
namespace {

Gradients places_for(const Tensor& q, const Tensor& k, const Tensor& v, DType dtype,
                     const ScoreMod& mod) {
  Gradients gradients{.q = unwritten(dtype, q.sizes()),
                      .k = unwritten(dtype, k.sizes()),
                      .v = unwritten(dtype, v.sizes())};
  for (const Captured& table : mod.captures()) {
    gradients.captures.push_back({table, unwritten(DType::f32, table.values().sizes())});
  }
  return gradients;
}

double relative_error(const Tensor& actual, const Tensor& expected) {
  const Tensor got = actual.to(DType::f32);
  const Tensor want = expected.to(DType::f32);
  RelativeError error;
  const auto* found = got.data_as<const float>();
  for (const double value : std::span(want.data_as<const float>(), want.numel())) {
    error.add(*found++, value);
  }
  return error.value();
}

}  // namespace

BackwardCase::BackwardCase(const AttentionProblem& problem, const Execution& execution)
    : forward_(problem, execution), options_(forward_.options()) {}

Fields BackwardCase::description() const {
  Fields fields = forward_.description();
  std::ranges::find(fields, "kind", &Fields::value_type::first)->second = "backward";
  return fields;
}

Work BackwardCase::work() const {
  Work work = forward_.work();
  work.flops *= 2.5;
  work.warm = true;
  return work;
}

void BackwardCase::set_up(std::int64_t /*copies*/) {
  forward_.set_up(1);
  const std::vector<Tensor> inputs = forward_.inputs();
  q_ = inputs[0];
  k_ = inputs[1];
  v_ = inputs[2];
  const Tensor& out = forward_.output();
  options_.lse = Tensor::empty(DType::f32, {out.size(0), out.size(1), out.size(2)});
  attention(q_, k_, v_, out, options_);
  gradients_ = places_for(q_, k_, v_, q_.dtype(), options_.score_mod);
  gradients_.out = normal(out.dtype(), out.sizes(), 10);
}

void BackwardCase::run(std::int64_t /*copy*/) {
  attention_backward(q_, k_, v_, forward_.output(), gradients_, options_);
}

Span BackwardCase::checked_heads() const {
  return {q_.size(1) - q_.size(1) / k_.size(1), q_.size(1)};
}

Gradients BackwardCase::reference_gradients() const {
  const Span heads = checked_heads();
  const auto own = [&](const Tensor& tensor) { return tensor.slice(1, heads.begin, heads.end); };
  const Tensor k = k_.select(1, k_.size(1) - 1).unsqueeze(1);
  const Tensor v = v_.select(1, v_.size(1) - 1).unsqueeze(1);
  Gradients expected = places_for(own(q_), k, v, DType::f32, options_.score_mod);
  expected.out = own(gradients_.out);
  AttentionOptions options = options_;
  options.lse = own(options_.lse);
  options.head_offset = heads.begin;
  options.execution.backend = Backend::reference;
  attention_backward(own(q_), k, v, own(forward_.output()), expected, options);
  return expected;
}

Accuracy BackwardCase::check() const {
  const Gradients expected = reference_gradients();
  const Span heads = checked_heads();
  const std::int64_t last = k_.size(1) - 1;
  std::vector<double> errors = {
      relative_error(gradients_.q.slice(1, heads.begin, heads.end), expected.q),
      relative_error(gradients_.k.select(1, last), expected.k),
      relative_error(gradients_.v.select(1, last), expected.v)};
  for (std::size_t i = 0; i < expected.captures.size(); ++i) {
    errors.push_back(
        relative_error(gradients_.captures[i].gradient.slice(0, heads.begin, heads.end),
                       expected.captures[i].gradient.slice(0, heads.begin, heads.end)));
  }
  const auto is_better = [](double a, double b) { return a < b || std::isnan(b); };
  return {.error = std::ranges::max(errors, is_better),
          .limit = q_.dtype() == DType::bf16 ? 4e-3 : error_limit(q_.dtype())};
}

NamedTensors BackwardCase::tensors() const {
  const Gradients expected = reference_gradients();
  NamedTensors tensors = forward_.tensors();
  tensors.insert(tensors.end(), {{"d_out", gradients_.out},
                                 {"check.d_q", expected.q},
                                 {"check.d_k", expected.k},
                                 {"check.d_v", expected.v}});
  for (const auto& [table, gradient] : expected.captures) {
    tensors.push_back({"check.d_" + table.name(), gradient});
  }
  return tensors;
}

}  // namespace flexattn::bench
