// The products of a frozen PyTorch model: one input, and the results of one or more linear layers.

#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/math.h"
#include "core/threads.h"
#include "python/activation.h"
#include "python/torch_views.h"

namespace flexattn::python {
namespace {

// Rows go in parts whose sums stay in the cache, but with enough of them to pay for reading the
// weights again.
constexpr std::int64_t kPartSums = std::int64_t{1} << 20;
constexpr std::int64_t kLeastPartRows = 256;
// Fewer are not worth waking another thread.
constexpr std::int64_t kItemSums = std::int64_t{1} << 14;

using Guards = std::vector<std::vector<nb::list>>;

void check_guards(std::span<const std::vector<nb::list>> layers) {
  for (const std::vector<nb::list>& guards : layers) {
    for (const nb::list& guard : guards) {
      if (!guard.empty()) {
        guard.attr("check")();
      }
    }
  }
}

Tensor as_rows(const Tensor& tensor) {
  return tensor.view({tensor.numel() / tensor.size(-1), tensor.size(-1)});
}

// The results of the latest product of several layers that have not been asked for yet. It knows
// its input by value, since no version counter sees every change.
struct Waiting {
  bool is_for(std::uint64_t product, const TorchView& x) const {
    return product == number && x.dtype() == dtype && x.sizes() == sizes &&
           inference == is_inference_mode_enabled() &&
           (input.empty() || std::memcmp(x.bytes().data(), input.data(), input.size()) == 0);
  }

  std::uint64_t number = 0;
  DType dtype = DType::f32;
  Dims sizes;
  bool inference = false;
  std::vector<std::byte> input;
  std::vector<nb::object> results;
};

// Guarded by the GIL. It is never destroyed, since it would outlive the interpreter.
Waiting& waiting() {
  static Waiting& one = *new Waiting;
  return one;
}

// The sums are x times each of the weights, plus the bias, side by side. Each layer has its
// `features` of them.
class Projection {
 public:
  // Each layer has `guards`, lists whose `check` method is due before a call unless they are empty.
  Projection(std::vector<FrozenWeight> weights, std::vector<std::int64_t> features, nb::handle bias,
             std::string_view dtype, Guards guards)
      : weights_(std::move(weights)),
        features_(std::move(features)),
        width_(std::reduce(features_.begin(), features_.end())),
        dtype_(parse_enum<DType>(dtype, "dtype")),
        guards_(std::move(guards)) {
    static std::uint64_t count = 0;
    number_ = ++count;
    std::int64_t width = 0;
    for (const FrozenWeight& weight : weights_) {
      width += weight.out_features();
    }
    require(width == width_ && !features_.empty() && std::ranges::min(features_) > 0,
            "the layers do not share the weights' ", width, " features");
    require(guards_.size() == features_.size(), "each layer needs its guards");
    if (!bias.is_none()) {
      bias_ = to_tensor(bias, "bias").to(DType::f32);
    }
  }

  // The result of a layer, or with an activation, that of the first layer times the second's.
  nb::object run(nb::handle x, std::size_t layer, std::string_view activation) const {
    const TorchView view(x);
    require(takes(view), "a frozen layer takes contiguous rows of ", weights_[0].in_features(),
            " floats in a plain tensor on the host");
    return result_of(x, view, layer, activation);
  }

  // The same, or None unless x has the layers' dtype and PyTorch need not hear of the call.
  nb::object run_if_plain(nb::handle x, std::size_t layer, std::string_view activation) const {
    if (operators_are_watched()) {
      return nb::none();
    }
    const TorchView view(x);
    if (!takes(view) || view.dtype() != dtype_ || (requires_grad(x) && is_grad_enabled())) {
      return nb::none();
    }
    return result_of(x, view, layer, activation);
  }

 private:
  bool takes(const TorchView& x) const {
    return x.defined() && !x.sizes().empty() &&
           x.sizes()[x.sizes().size() - 1] == weights_[0].in_features() &&
           x.borrowed().is_contiguous();
  }

  nb::object result_of(nb::handle x, const TorchView& view, std::size_t layer,
                       std::string_view activation) const {
    require(layer < features_.size(), "the product has no layer ", layer);
    check_guards(activation.empty() ? std::span(guards_).subspan(layer, 1) : guards_);
    if (!activation.empty()) {
      require(features_.size() <= 2 && features_.front() == features_.back(),
              "a gate needs two layers of one size");
      return results(x, view, 1, parse_enum<Activation>(activation, "activation"))[0];
    }
    if (features_.size() == 1) {
      return results(x, view, 1, Activation::identity)[0];
    }
    // Python may run wherever a tensor is made or freed, so nothing does while `waiting` changes.
    Waiting mine = std::exchange(waiting(), {});
    if (!mine.is_for(number_, view) || !mine.results[layer].is_valid()) {
      mine = {.number = number_,
              .dtype = view.dtype(),
              .sizes = view.sizes(),
              .inference = is_inference_mode_enabled(),
              .input = {view.bytes().begin(), view.bytes().end()},
              .results = results(x, view, features_.size(), Activation::identity)};
    }
    nb::object result = std::move(mine.results[layer]);
    if (std::ranges::any_of(mine.results, &nb::object::is_valid)) {
      std::swap(waiting(), mine);
    }
    return result;
  }

  // With fewer results than layers, the second layer is the first one's gate.
  std::vector<nb::object> results(nb::handle x, const TorchView& view, std::size_t count,
                                  Activation activation) const {
    std::vector<nb::object> tensors;
    std::vector<Tensor> outputs;
    outputs.reserve(count);
    for (std::size_t layer = 0; layer < count; ++layer) {
      Dims sizes = view.sizes();
      sizes[sizes.size() - 1] = features_[layer];
      const TorchView made = TorchView::unchecked(tensors.emplace_back(new_empty(x, sizes)));
      require(made.defined() && made.sizes() == sizes, "new_empty gave no plain tensor");
      outputs.push_back(as_rows(made.borrowed()));
    }
    const Execution execution = {.threads = torch_threads()};
    {
      const WithoutGil released;
      project(as_rows(view.borrowed()), outputs, activation, execution);
    }
    return tensors;
  }

  void project(const Tensor& x, const std::vector<Tensor>& outputs, Activation activation,
               const Execution& execution) const {
    if (features_.size() == 1 && activation == Activation::identity) {
      multiply(x, outputs[0], execution);
      return;
    }
    const std::int64_t rows = x.size(0);
    const std::int64_t parts = ceil_div(rows, std::max(kLeastPartRows, kPartSums / width_));
    for (std::int64_t part = 0; part < parts; ++part) {
      const Span span{rows * part / parts, rows * (part + 1) / parts};
      float* const sums = room(span.size() * width_ + kActivationOverrun);
      multiply(x.slice(0, span.begin, span.end), Tensor(sums, {span.size(), width_}), execution);
      const std::int64_t each = ceil_div(kItemSums, width_);
      const auto finish = [&](std::int64_t item, int) {
        for (auto row = item * each; row < std::min((item + 1) * each, span.size()); ++row) {
          write(sums + row * width_, outputs, span.begin + row, activation);
        }
      };
      parallel_for(nullptr, thread_count(execution), ceil_div(span.size(), each), finish);
    }
  }

  static float* room(std::int64_t count) {
    thread_local std::vector<float> floats;
    floats.resize(std::max<std::size_t>(floats.size(), count));
    return floats.data();
  }

  void multiply(const Tensor& x, const Tensor& out, const Execution& execution) const {
    std::int64_t begin = 0;
    for (const FrozenWeight& weight : weights_) {
      const std::int64_t end = begin + weight.out_features();
      linear(x, weight, out.slice(1, begin, end),
             {.bias = bias_.defined() ? bias_.slice(0, begin, end) : Tensor(),
              .execution = execution});
      begin = end;
    }
  }

  void write(const float* sums, const std::vector<Tensor>& outputs, std::int64_t row,
             Activation activation) const {
    for (const Tensor& output : outputs) {
      const std::int64_t size = output.size(1);
      activate(weights_[0].isa(), activation,
               {.sums = sums,
                .factors = outputs.size() < features_.size() ? sums + size : nullptr,
                .out = static_cast<std::byte*>(output.mutable_data()) +
                       size_of(output.dtype(), row * size),
                .dtype = output.dtype(),
                .size = size});
      sums += size;
    }
  }

  std::vector<FrozenWeight> weights_;
  std::vector<std::int64_t> features_;
  std::int64_t width_;
  DType dtype_;
  Guards guards_;
  Tensor bias_;
  std::uint64_t number_ = 0;
};

}  // namespace

void bind_projection(nb::module_& module) {
  nb::class_<Projection>(module, "Projection")
      .def(nb::init<std::vector<FrozenWeight>, std::vector<std::int64_t>, nb::handle,
                    std::string_view, Guards>(),
           nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def("run", &Projection::run)
      .def("run_if_plain", &Projection::run_if_plain, nb::arg().none(), nb::arg(), nb::arg());
}

}  // namespace flexattn::python
