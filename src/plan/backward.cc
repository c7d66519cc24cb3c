#include "plan/backward.h"

#include <algorithm>
#include <string>

#include "core/check.h"
#include "core/scalar.h"

namespace flexattn::plan {
namespace {

// The forward call's checks then apply to its outputs as they did, although nothing writes them.
Tensor as_output(const Tensor& tensor) {
  return {const_cast<void*>(tensor.data()),
          tensor.dtype(),
          tensor.sizes(),
          {.strides = tensor.strides(), .device = tensor.device()}};
}

void check_input_gradient(const Problem& problem, Place place, Named gradient, const Dims& sizes) {
  if (gradient.tensor.defined()) {
    const DType dtype = gradient.tensor.dtype();
    require(dtype == DType::f32 || dtype == problem.dtype, gradient.name, " must be f32 or q's ",
            problem.dtype, ", but is ", dtype);
    place.check(gradient, dtype, sizes);
  }
}

void check_parameter_gradient(Place place, Named gradient, const Dims& sizes) {
  const DType dtype = gradient.tensor.dtype();
  require(is_compute_dtype(dtype) || dtype == DType::f64, gradient.name,
          " must be f32, bf16, f16 or f64, but is ", dtype);
  place.check(gradient, dtype, sizes);
}

// Sets d_tables, and names each gradient in `names`.
void bind_captures(const Problem& problem, Place place, const Gradients& gradients,
                   std::vector<std::string>& names, Backward& call) {
  const expr::Graph* graph = problem.score_graph();
  call.d_tables.resize(call.tables.size());
  names.resize(call.tables.size());
  std::vector<std::int32_t> learned;
  for (const auto& [captured, gradient] : gradients.captures) {
    require(graph != nullptr && std::ranges::count(graph->captures, captured) > 0,
            "there is no gradient of '", captured.name(), "': the score mod does not capture it");
    const auto index = static_cast<std::int32_t>(std::ranges::find(graph->captures, captured) -
                                                 graph->captures.begin());
    names[index] = concat("the gradient of '", graph->names[index], "'");
    require(is_float(captured.values().dtype()), names[index], " does not exist: it holds ",
            captured.values().dtype());
    require(!call.d_tables[index].defined(), names[index], " is asked for twice");
    check_parameter_gradient(place, {names[index], gradient}, captured.values().sizes());
    call.d_tables[index] = gradient;
    learned.push_back(index);
  }
  if (graph != nullptr) {
    call.derivative = expr::differentiate(*graph, learned);
  }
}

void check_disjoint(std::span<const Named> outputs, std::span<const Named> inputs) {
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    for (const std::span<const Named> others : {outputs.subspan(i + 1), inputs}) {
      for (const Named& other : others) {
        check_outputs({outputs[i]}, {other});
      }
    }
  }
}

void add_tables(const expr::Graph* graph, std::vector<Named>& inputs) {
  for (std::size_t index = 0; graph != nullptr && index < graph->captures.size(); ++index) {
    inputs.push_back({graph->names[index], graph->captures[index].values()});
  }
}

}  // namespace

Backward bind_backward(const Problem& problem, const Sizes& sizes, const Tensor& q,
                       const KeyValues& kv, const Tensor& out, const Gradients& gradients,
                       const AttentionOptions& options, Device (*normalized)(Device)) {
  const Place place{problem.device, normalized};
  if (problem.picks_rows) {
    fail(ErrorCode::unsupported, "a call with kv_rows has no gradients");
  }
  if (problem.page_size > 0 || problem.k_dtype != problem.dtype ||
      problem.v_dtype != problem.dtype) {
    fail(ErrorCode::unsupported, "gradients need dense or packed keys and values of q's ",
         problem.dtype, ", but these are ", problem.page_size > 0 ? "paged " : "",
         problem.k_dtype != problem.dtype ? problem.k_dtype : problem.v_dtype);
  }
  require(out.defined(), "out is not defined");
  require(options.lse.defined(), "attention_backward needs the forward call's lse in options.lse");
  Backward call;
  call.tables.resize(problem.score_graph() != nullptr ? problem.score_graph()->captures.size() : 0);
  call.forward = bind(problem, sizes, q, kv, as_output(out),
                      {.scale = options.scale,
                       .sinks = options.sinks,
                       .lse = as_output(options.lse),
                       .status = options.status,
                       .stream = options.execution.stream},
                      call.tables, normalized);

  const Named d_out{"gradients.out", gradients.out};
  const Named d_lse{"gradients.lse", gradients.lse};
  std::vector<Named> outputs = {{"gradients.q", gradients.q},
                                {"gradients.k", gradients.k},
                                {"gradients.v", gradients.v},
                                {"gradients.sinks", gradients.sinks}};
  place.check(d_out, out.dtype(), out.sizes());
  if (gradients.lse.defined()) {
    place.check(d_lse, DType::f32, options.lse.sizes());
  }
  check_input_gradient(problem, place, outputs[0], sizes.q);
  check_input_gradient(problem, place, outputs[1], sizes.k);
  check_input_gradient(problem, place, outputs[2], sizes.v);
  if (gradients.sinks.defined()) {
    require(options.sinks.defined(), "gradients.sinks is set, but the call has no sinks");
    check_parameter_gradient(place, outputs[3], {problem.heads});
    call.d_sinks = Rows::of(gradients.sinks.unsqueeze(0).unsqueeze(2), false);
  }
  std::vector<std::string> names;
  bind_captures(problem, place, gradients, names, call);
  for (std::size_t index = 0; index < names.size(); ++index) {
    outputs.push_back({names[index], call.d_tables[index]});
  }
  std::vector<Named> inputs = {{"q", q},
                               {"k", kv.k},
                               {"v", kv.v},
                               {"out", out},
                               {"lse", options.lse},
                               {"sinks", options.sinks},
                               d_out,
                               d_lse};
  add_tables(problem.score_graph(), inputs);
  add_tables(problem.mask_graph(), inputs);
  check_disjoint(outputs, inputs);

  call.d_out = Rows::of(gradients.out, problem.ragged);
  call.d_lse = Rows::of(gradients.lse, problem.ragged);
  call.d_q = Rows::of(gradients.q, problem.ragged);
  call.d_k = Rows::of(gradients.k, problem.ragged);
  call.d_v = Rows::of(gradients.v, problem.ragged);
  if (!problem.ragged) {
    call.shared_k = gradients.k.defined() && sizes.k[0] != sizes.q[0];
    call.shared_v = gradients.v.defined() && sizes.v[0] != sizes.q[0];
    call.dense_keys = sizes.k[2];
  }
  return call;
}

}  // namespace flexattn::plan
