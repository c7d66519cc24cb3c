// The products of a frozen PyTorch model: one input, and the results of one or more linear layers.

#include <algorithm>

#include "core/math.h"
#include "core/threads.h"
#include "python/activation.h"
#include "python/bindings.h"

namespace flexattn::python {
namespace {

// Rows go in parts whose sums stay in the cache, but with enough of them to pay for reading the
// weights again.
constexpr std::int64_t kPartSums = std::int64_t{1} << 20;
constexpr std::int64_t kLeastPartRows = 256;
// Fewer are not worth waking another thread.
constexpr std::int64_t kItemSums = std::int64_t{1} << 14;

// The sums are x times each of the weights, plus the bias, side by side.
class Projection {
 public:
  Projection(std::vector<FrozenWeight> weights, nb::handle bias) : weights_(std::move(weights)) {
    require(!weights_.empty(), "a projection needs a weight");
    for (const FrozenWeight& weight : weights_) {
      width_ += weight.out_features();
    }
    if (!bias.is_none()) {
      bias_ = to_tensor(bias, "bias").to(DType::f32);
      require(bias_.sizes() == Dims{width_}, "the bias must have ", width_, " elements");
    }
  }

  // The outputs take the sums in turn, after the activation. With `gated` there is one: the
  // activation of the first half, times the second. All tensors are contiguous.
  void run(nb::handle x, const std::vector<nb::handle>& outs, std::string_view activation_name,
           bool gated) const {
    const auto activation = parse_enum<Activation>(activation_name, "activation");
    const Tensor input = as_rows(to_tensor(x, "x"));
    std::vector<Tensor> outputs;
    outputs.reserve(outs.size());
    std::int64_t width = 0;
    for (const nb::handle out : outs) {
      const Tensor& output = outputs.emplace_back(as_rows(to_tensor(out, "out")));
      require(output.size(0) == input.size(0) && output.dtype() == input.dtype() &&
                  output.device() == Device{},
              "an output must have x's rows and dtype, and lie on the host");
      width += output.size(1);
    }
    require(gated ? outputs.size() == 1 && 2 * width == width_ : width == width_,
            "the outputs do not fit ", width_, " sums");
    Execution execution;
    const nb::dict no_fields;
    Fields(no_fields).read_threads(execution.threads);

    const WithoutGil released;
    if (outputs.size() == 1 && activation == Activation::identity && !gated) {
      multiply(input, outputs[0], execution);
      return;
    }
    const std::int64_t rows = input.size(0);
    const std::int64_t parts = ceil_div(rows, std::max(kLeastPartRows, kPartSums / width_));
    for (std::int64_t part = 0; part < parts; ++part) {
      const Span span{rows * part / parts, rows * (part + 1) / parts};
      float* const sums = room(span.size() * width_ + kActivationOverrun);
      multiply(input.slice(0, span.begin, span.end), Tensor(sums, {span.size(), width_}),
               execution);
      const std::int64_t each = ceil_div(kItemSums, width_);
      const auto finish = [&](std::int64_t item, int) {
        for (auto row = item * each; row < std::min((item + 1) * each, span.size()); ++row) {
          write(sums + row * width_, outputs, span.begin + row, activation, gated);
        }
      };
      parallel_for(nullptr, thread_count(execution), ceil_div(span.size(), each), finish);
    }
  }

 private:
  static Tensor as_rows(const Tensor& tensor) {
    require(tensor.rank() > 0 && tensor.size(-1) > 0 && tensor.is_contiguous(),
            "a projection takes contiguous rows, not a tensor of sizes ", tensor.sizes());
    return tensor.view({tensor.numel() / tensor.size(-1), tensor.size(-1)});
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
             Activation activation, bool gated) const {
    for (const Tensor& output : outputs) {
      const std::int64_t size = output.size(1);
      activate(weights_[0].isa(), activation,
               {.sums = sums,
                .factors = gated ? sums + size : nullptr,
                .out = static_cast<std::byte*>(output.mutable_data()) +
                       size_of(output.dtype(), row * size),
                .dtype = output.dtype(),
                .size = size});
      sums += size;
    }
  }

  std::vector<FrozenWeight> weights_;
  Tensor bias_;
  std::int64_t width_ = 0;
};

}  // namespace

void bind_projection(nb::module_& module) {
  nb::class_<Projection>(module, "Projection")
      .def(nb::init<std::vector<FrozenWeight>, nb::handle>(), nb::arg(), nb::arg().none())
      .def("run", &Projection::run);
}

}  // namespace flexattn::python
