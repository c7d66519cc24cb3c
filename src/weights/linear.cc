// The front of frozen weights: the checks, and the choice of provider.

#include "flexattn/linear.h"

#include "core/access.h"
#include "core/check.h"
#include "core/threads.h"
#include "cpu/engines/provider.h"
#include "dispatch/workspace.h"
#include "weights/builtin.h"
#include "weights/checks.h"
#include "weights/onednn.h"

namespace flexattn {
namespace {

const weights::Packed& packed(const FrozenWeight& weight) {
  require(weight.defined(), "the frozen weight is not defined");
  return *detail::Access::data(weight);
}

std::shared_ptr<const weights::Packed> pack(const weights::Source& source, GemmProvider wanted) {
  const GemmProvider provider = cpu::choose_provider(wanted);
  // Only our kernels can leave blocks out.
  return provider == GemmProvider::onednn && !source.has_zero_blocks()
             ? weights::pack_for_onednn(source)
             : weights::pack_builtin(source);
}

weights::Product check_call(const Tensor& x, const weights::Description& weight, const Tensor& out,
                            const LinearOptions& options) {
  weights::check_activations({"x", x});
  weights::check_activations({"out", out});
  require(x.rank() > 0 && x.size(-1) == weight.in_features, "x must be [..., ", weight.in_features,
          "] for a weight of [", weight.out_features, ", ", weight.in_features, "], but has sizes ",
          x.sizes());
  Dims sizes = x.sizes();
  sizes[x.rank() - 1] = weight.out_features;
  check_floats({"out", out}, sizes);
  if (options.bias.defined()) {
    check_floats({"bias", options.bias}, {weight.out_features});
  }
  if (options.residual.defined()) {
    check_floats({"residual", options.residual}, sizes);
  }

  const Tensor none;
  const Tensor workspace(options.workspace.data(), DType::u8, {std::ssize(options.workspace)});
  check_outputs({{"out", out}, {"the workspace", workspace}},
                {{"x", same_view(x, out) ? none : x},
                 {"bias", options.bias},
                 {"residual", same_view(options.residual, out) ? none : options.residual}});
  return {.rows = out.numel() / std::max<std::int64_t>(weight.out_features, 1),
          .x = weights::Matrix(x),
          .out = weights::Matrix(out),
          .bias = weights::Matrix(options.bias),
          .residual = weights::Matrix(options.residual),
          .pool = options.execution.pool,
          .threads = thread_count(options.execution)};
}

}  // namespace

FrozenWeight FrozenWeight::freeze(const Tensor& weight, const FreezeOptions& options) {
  return freeze(std::span(&weight, 1), options);
}

FrozenWeight FrozenWeight::freeze(std::span<const Tensor> parts, const FreezeOptions& options) {
  return guarded([&] {
    FrozenWeight result;
    result.data_ = pack(weights::Source(parts, options), options.execution.gemm);
    return result;
  });
}

std::int64_t FrozenWeight::out_features() const { return packed(*this).description().out_features; }
std::int64_t FrozenWeight::in_features() const { return packed(*this).description().in_features; }
DType FrozenWeight::dtype() const { return packed(*this).description().dtype; }
GemmProvider FrozenWeight::provider() const { return packed(*this).description().provider; }
Isa FrozenWeight::isa() const { return packed(*this).description().isa; }
std::size_t FrozenWeight::bytes() const { return packed(*this).bytes(); }

double FrozenWeight::sparsity() const {
  const std::int64_t elements = std::max<std::int64_t>(out_features() * in_features(), 1);
  return 100 * static_cast<double>(data_->skipped_elements()) / static_cast<double>(elements);
}

Tensor FrozenWeight::unpack() const {
  return guarded([&] {
    Tensor values = Tensor::empty(DType::f32, {out_features(), in_features()});
    data_->unpack(values.data_as<float>());
    return values;
  });
}

std::size_t FrozenWeight::workspace_bytes(std::int64_t rows, const Execution& execution) const {
  return guarded([&] {
    require(rows >= 0, "the number of rows is negative: ", rows);
    return dispatch::Workspace::padded(
        packed(*this).workspace_bytes(rows, most_threads(execution)));
  });
}

void linear(const Tensor& x, const FrozenWeight& weight, const Tensor& out,
            const LinearOptions& options) {
  guarded([&] {
    const weights::Packed& copy = packed(weight);
    const weights::Product product = check_call(x, copy.description(), out, options);
    if (product.rows == 0) {
      return;
    }
    const std::size_t bytes = copy.workspace_bytes(product.rows, product.threads);
    const std::size_t needed = dispatch::Workspace::padded(bytes);
    require(options.workspace.data() == nullptr || options.workspace.size() >= needed,
            "the workspace has ", options.workspace.size(), " bytes, but ", product.rows,
            " rows on ", product.threads, " threads need ", needed);
    const dispatch::Workspace workspace(options.workspace, bytes);
    copy.multiply(product, workspace.data());
  });
}

}  // namespace flexattn
