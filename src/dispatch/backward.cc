#include "flexattn/gradients.h"

#include "core/check.h"
#include "dispatch/dispatcher.h"
#include "plan/backward.h"
#include "plan/dense.h"
#include "plan/ragged.h"

namespace flexattn {
namespace {

using dispatch::normalized;

void run(const plan::Problem& problem, const plan::Backward& call, const Execution& execution) {
  dispatch::choose_backend(problem, execution.backend).backward(problem, call, execution);
}

}  // namespace

void attention_backward(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
                        const Gradients& gradients, const AttentionOptions& options) {
  guarded([&] {
    plan::Problem problem;
    const plan::Sizes sizes =
        plan::describe_dense(normalized(q), normalized(k), normalized(v), options, problem);
    plan::Backward call =
        plan::bind_backward(problem, sizes, q, {k, v}, out, gradients, options, normalized);
    // Keys that an empty batch shares get their zeros from a request without queries.
    if (problem.requests.empty() && (call.shared_k || call.shared_v)) {
      problem.requests.emplace_back();
      call.d_k = call.shared_k ? call.d_k : plan::Rows();
      call.d_v = call.shared_v ? call.d_v : plan::Rows();
    }
    run(problem, call, options.execution);
  });
}

void attention_backward(const Tensor& q, const KeyValues& kv, const Tensor& out,
                        const RaggedBatch& batch, const Gradients& gradients,
                        const AttentionOptions& options) {
  guarded([&] {
    plan::Problem problem;
    const plan::Sizes sizes = plan::describe_ragged(
        normalized(q), {normalized(kv.k), normalized(kv.v)}, batch, options, problem);
    run(problem, plan::bind_backward(problem, sizes, q, kv, out, gradients, options, normalized),
        options.execution);
  });
}

}  // namespace flexattn
