// Attention for the layers of one step of a transformers model, which share a mask and so a plan.

#include <algorithm>
#include <array>
#include <memory>

#include "python/torch_views.h"

namespace flexattn::python {
namespace {

class StepAttention {
 public:
  // `sizes` are the batch and the two lengths that the options are for, unless any will do.
  StepAttention(const nb::dict& options, std::optional<std::vector<std::int64_t>> sizes)
      : options_(to_attention_options(options)) {
    if (sizes) {
      sizes_ = Dims(*sizes);
    }
  }

  // The output, `[batch, length, heads, dim]`. None unless the tensors are plain ones of these
  // sizes, and PyTorch need not hear of the call. `sinks` may be None.
  nb::object run(nb::handle q, nb::handle k, nb::handle v, std::optional<double> scale,
                 nb::handle sinks) {
    const auto learns = [](nb::handle x) { return !x.is_none() && requires_grad(x); };
    if (operators_are_recorded() ||
        (is_grad_enabled() && std::ranges::any_of(std::array{q, k, v, sinks}, learns))) {
      return nb::none();
    }
    const std::array views = {TorchView(q), TorchView(k), TorchView(v)};
    const TorchView logits(sinks);
    const auto is_input = [](const TorchView& x) { return x.defined() && x.sizes().size() == 4; };
    if (!std::ranges::all_of(views, is_input) || (!sinks.is_none() && !logits.defined())) {
      return nb::none();
    }
    const Inputs inputs = {views[0].borrowed(), views[1].borrowed(), views[2].borrowed()};
    const auto& [queries, keys, values] = inputs;
    if (sizes_ && *sizes_ != Dims{queries.size(0), queries.size(2), keys.size(2)}) {
      return nb::none();
    }

    const std::shared_ptr<const Planned> planned = plan_for(inputs);
    nb::object out =
        new_empty(q, {queries.size(0), queries.size(2), queries.size(1), values.size(3)});
    const TorchView made = TorchView::unchecked(out);
    if (!made.defined()) {
      return nb::none();
    }
    {
      const WithoutGil released;
      planned->plan.run(queries, keys, values, made.borrowed().transpose(1, 2),
                        {.scale = scale, .sinks = logits.defined() ? logits.borrowed() : Tensor()});
    }
    return out;
  }

 private:
  using Inputs = std::array<Tensor, 3>;

  struct Planned {
    Inputs inputs;  // Only their sizes and dtypes are valid.
    int threads;
    Plan plan;
  };

  std::shared_ptr<const Planned> plan_for(const Inputs& inputs) {
    const int threads = torch_threads();
    const auto are_alike = [](const Tensor& x, const Tensor& y) {
      return x.sizes() == y.sizes() && x.dtype() == y.dtype();
    };
    if (latest_ != nullptr && latest_->threads == threads &&
        std::ranges::equal(latest_->inputs, inputs, are_alike)) {
      return latest_;
    }
    AttentionOptions options = options_;
    options.execution.threads = threads;
    auto planned = std::make_shared<Planned>(Planned{inputs, threads, {}});
    {
      const WithoutGil released;
      planned->plan.replan(inputs[0], inputs[1], inputs[2], options);
    }
    const auto replaced = std::exchange(latest_, planned);
    return planned;
  }

  AttentionOptions options_;
  std::optional<Dims> sizes_;
  std::shared_ptr<const Planned> latest_;  // Guarded by the GIL.
};

}  // namespace

void bind_step_attention(nb::module_& module) {
  nb::class_<StepAttention>(module, "StepAttention")
      .def(nb::init<const nb::dict&, std::optional<std::vector<std::int64_t>>>(), nb::arg(),
           nb::arg().none())
      .def("run", &StepAttention::run, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
           nb::arg().none());
}

}  // namespace flexattn::python
