#include "plan/backward.h"

#include <algorithm>
#include <memory>
#include <string>

#include "core/check.h"
#include "core/scalar.h"

namespace flexattn::plan {
namespace {

// A writable view without an owner. The forward call's checks then apply to its outputs as they
// did, although nothing writes them.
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

std::int32_t index_of(const Problem& problem, const Captured& captured) {
  const expr::Graph* graph = problem.score_graph();
  require(graph != nullptr && std::ranges::count(graph->captures, captured) > 0,
          "there is no gradient of '", captured.name(), "': the score mod does not capture it");
  return static_cast<std::int32_t>(std::ranges::find(graph->captures, captured) -
                                   graph->captures.begin());
}

bool is_shared(const Problem& problem, const Sizes& sizes, const Dims& own,
               const Tensor& gradient) {
  return !problem.ragged && gradient.defined() && own[0] != sizes.q[0];
}

// The tensors of a run, by name.
class Listed {
 public:
  Listed(const Problem& problem, const ModGradients& mod, const BackwardOperands& operands)
      : problem_(problem), mod_(mod), operands_(operands) {}

  template <class Visit>
  void for_outputs(const Visit& visit) const {
    const Gradients& gradients = operands_.gradients;
    for (const Named& output : {Named{"gradients.q", gradients.q},
                                {"gradients.k", gradients.k},
                                {"gradients.v", gradients.v},
                                {"gradients.sinks", gradients.sinks}}) {
      visit(output);
    }
    for (const auto& [captured, gradient] : gradients.captures) {
      visit(Named{mod_.names[index_of(problem_, captured)], gradient});
    }
  }

  template <class Visit>
  void for_inputs(const Visit& visit) const {
    const RunOptions& options = operands_.options;
    for (const Named& input : {Named{"q", operands_.q},
                               {"selected", options.selected},
                               {"k", operands_.kv.k},
                               {"v", operands_.kv.v},
                               {"out", operands_.out},
                               {"lse", options.lse},
                               {"sinks", options.sinks},
                               {"gradients.out", operands_.gradients.out},
                               {"gradients.lse", operands_.gradients.lse}}) {
      visit(input);
    }
    if (const expr::Graph* graph = problem_.score_graph()) {
      for (std::size_t index = 0; index < graph->captures.size(); ++index) {
        visit(Named{graph->names[index], values_of(graph->captures[index], options.captures)});
      }
    }
    // A plan has its own copy of these.
    if (const expr::Graph* graph = problem_.kept ? nullptr : problem_.mask_graph()) {
      for (std::size_t index = 0; index < graph->captures.size(); ++index) {
        visit(Named{graph->names[index], graph->captures[index].values()});
      }
    }
  }

  void check_disjoint() const {
    for_outputs([&](const Named& output) {
      bool later = false;
      for_outputs([&](const Named& other) {
        check_outputs({output}, {later ? other : Named{"", Tensor()}});
        later = later || &other.tensor == &output.tensor;
      });
      for_inputs([&](const Named& input) { check_apart({output}, input); });
    });
  }

 private:
  const Problem& problem_;
  const ModGradients& mod_;
  const BackwardOperands& operands_;
};

void bind_captures(const Problem& problem, Place place, const BackwardGoal& goal,
                   const ModGradients& mod, const Gradients& gradients, std::span<Tensor> views) {
  std::uninitialized_value_construct(views.begin(), views.end());
  for (const auto& [captured, gradient] : gradients.captures) {
    const std::int32_t index = index_of(problem, captured);
    require(std::ranges::binary_search(goal.learned, index), "the plan is not for ",
            mod.names[index]);
    require(!views[index].defined(), mod.names[index], " is asked for twice");
    check_parameter_gradient(place, {mod.names[index], gradient}, captured.values().sizes());
    views[index] = as_output(gradient);
  }
  for (const std::int32_t index : goal.learned) {
    require(views[index].defined(), "the plan is for ", mod.names[index],
            ", which gradients.captures lacks");
  }
}

}  // namespace

void describe_backward(Problem& problem, const Sizes& sizes, const Gradients& gradients,
                       BackwardGoal& goal) {
  if (problem.picks_rows) {
    fail(ErrorCode::unsupported, "a call with kv_rows has no gradients");
  }
  if (problem.page_size > 0 || problem.k_dtype != problem.dtype ||
      problem.v_dtype != problem.dtype) {
    fail(ErrorCode::unsupported, "gradients need dense or packed keys and values of q's ",
         problem.dtype, ", but these are ", problem.page_size > 0 ? "paged " : "",
         problem.k_dtype != problem.dtype ? problem.k_dtype : problem.v_dtype);
  }
  goal.shared_k = is_shared(problem, sizes, sizes.k, gradients.k);
  goal.shared_v = is_shared(problem, sizes, sizes.v, gradients.v);
  goal.dense_keys = problem.ragged ? 0 : sizes.k[2];
  goal.learned.clear();
  for (const CapturedGradient& wanted : gradients.captures) {
    const std::int32_t index = index_of(problem, wanted.captured);
    const DType dtype = wanted.captured.values().dtype();
    const std::string& name = problem.score_graph()->names[index];
    require(is_float(dtype), "the gradient of '", name, "' does not exist: it holds ", dtype);
    require(std::ranges::count(goal.learned, index) == 0, "the gradient of '", name,
            "' is asked for twice");
    goal.learned.push_back(index);
  }
  std::ranges::sort(goal.learned);
  // Keys that an empty batch shares get their zeros from a request without queries.
  if (problem.requests.empty() && (goal.shared_k || goal.shared_v)) {
    problem.requests.emplace_back();
  }
}

ModGradients::ModGradients(const Problem& problem, const BackwardGoal& goal) {
  const expr::Graph* graph = problem.score_graph();
  if (graph == nullptr) {
    return;
  }
  derivative = expr::differentiate(*graph, goal.learned);
  for (Captured& captured : derivative.graph.captures) {
    const Tensor& values = captured.values();
    captured = Captured(Tensor(values.data(), values.dtype(), values.sizes(),
                               {.strides = values.strides(), .device = values.device()}));
  }
  for (const std::string& name : graph->names) {
    names.push_back(concat("the gradient of '", name, "'"));
  }
}

BackwardViews::BackwardViews(Arena& arena, const Problem& problem) {
  const expr::Graph* graph = problem.score_graph();
  const std::size_t count = graph != nullptr ? graph->captures.size() : 0;
  tables = {arena.take<expr::Table>(static_cast<std::int64_t>(count)), count};
  gradients = {arena.take<Tensor>(static_cast<std::int64_t>(count)), count};
}

Backward bind_backward(const Problem& problem, const Sizes& sizes, const BackwardGoal& goal,
                       const ModGradients& mod, const BackwardOperands& operands,
                       const BackwardViews& views, Device (*normalized)(Device)) {
  const auto& [q, kv, out, gradients, options] = operands;
  const Place place{problem.device, normalized};
  require(out.defined(), "out is not defined");
  require(options.lse.defined(), "attention_backward needs the forward call's lse in options.lse");
  const Listed listed(problem, mod, operands);
  if (!options.workspace.empty()) {
    const Tensor workspace(options.workspace.data(), DType::u8, {std::ssize(options.workspace)},
                           {.device = problem.device});
    const auto check = [&](const Named& other) {
      check_apart({{"the workspace", workspace}}, other);
    };
    listed.for_outputs(check);
    listed.for_inputs(check);
  }
  Backward call{goal, mod.derivative};
  call.forward = bind(problem, sizes, q, kv, as_output(out),
                      {.scale = options.scale,
                       .sinks = options.sinks,
                       .lse = as_output(options.lse),
                       .captures = options.captures,
                       .status = options.status,
                       .stream = options.stream,
                       .selected = options.selected,
                       .dropout_seed = options.dropout_seed},
                      views.tables, normalized);

  place.check({"gradients.out", gradients.out}, out.dtype(), out.sizes());
  if (gradients.lse.defined()) {
    place.check({"gradients.lse", gradients.lse}, options.lse.dtype(), options.lse.sizes());
  }
  check_input_gradient(problem, place, {"gradients.q", gradients.q}, sizes.q);
  check_input_gradient(problem, place, {"gradients.k", gradients.k}, sizes.k);
  check_input_gradient(problem, place, {"gradients.v", gradients.v}, sizes.v);
  require((goal.shared_k || !is_shared(problem, sizes, sizes.k, gradients.k)) &&
              (goal.shared_v || !is_shared(problem, sizes, sizes.v, gradients.v)),
          "the gradient of a k or v that the batch shares must be named in the plan too");
  if (gradients.sinks.defined()) {
    require(options.sinks.defined(), "gradients.sinks is set, but the call has no sinks");
    check_parameter_gradient(place, {"gradients.sinks", gradients.sinks}, {problem.heads});
    call.d_sinks = Rows::of(gradients.sinks.unsqueeze(0).unsqueeze(2), false);
  }
  bind_captures(problem, place, goal, mod, gradients, views.gradients);
  listed.check_disjoint();

  // A gradient without elements has nothing to write, even for a request that stands in for none.
  const auto rows_of = [&](const Tensor& gradient) {
    return gradient.numel() > 0 ? Rows::of(gradient, problem.ragged) : Rows();
  };
  call.d_tables = views.gradients;
  call.d_out = Rows::of(gradients.out, problem.ragged);
  call.d_lse = Rows::of(gradients.lse, problem.ragged);
  call.d_q = Rows::of(gradients.q, problem.ragged);
  call.d_k = rows_of(gradients.k);
  call.d_v = rows_of(gradients.v);
  return call;
}

}  // namespace flexattn::plan
