#pragma once

/// @file
/// Weights that are packed once for the GEMM kernels, and the linear operation on them.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "flexattn/execution.h"
#include "flexattn/export.h"
#include "flexattn/tensor.h"

namespace flexattn {

namespace detail {
struct Access;
}
namespace weights {
class Packed;
}

/// How a weight is frozen. Set the fields by name: later releases add more.
struct FreezeOptions {
  /// How it is stored: f32, bf16, f16 or i8. The default is the weight's own dtype. A value too
  /// large for f16 is an error. For i8, each output feature's scale takes its largest magnitude to
  /// 127, so an element is off by at most 1/254 of that, and NaN or infinity is an error.
  std::optional<DType> dtype = {};
  /// `[out_features]`, floats: the scales of a weight that is i8 already.
  Tensor scales = {};
  /// The threads that pack it. `max_isa` and `gemm` fix its layout, and so every later call's code.
  Execution execution = {};
};

/// A weight in the layout of the kernels that multiply it: one copy, for any number of rows.
/// Immutable, cheap to copy.
///
/// Blocks of 64 x 64 that hold only zeros are neither stored nor multiplied. NaN or infinity in the
/// input that meets such a block still gives NaN, as in a dense product.
class FLEXATTN_API FrozenWeight {
 public:
  /// No weight.
  FrozenWeight() = default;

  /// `weight` is `[out_features, in_features]`, as PyTorch stores it, with any strides. It is only
  /// read, and is not needed afterwards.
  static FrozenWeight freeze(const Tensor& weight, const FreezeOptions& options = {});
  /// One weight whose output features are those of `parts`, in order: Q, K and V, say.
  static FrozenWeight freeze(std::span<const Tensor> parts, const FreezeOptions& options = {});

  /// False for the default, which is no weight.
  bool defined() const { return data_ != nullptr; }
  /// The rows of the original.
  std::int64_t out_features() const;
  /// The columns of the original.
  std::int64_t in_features() const;
  /// How it is stored.
  DType dtype() const;
  ///@{
  /// Whose code multiplies by it, and on which instruction set. Freezing fixed both.
  GemmProvider provider() const;
  Isa isa() const;
  ///@}
  /// The percentage, 0 to 100, of its elements that lie in blocks which it left out.
  double sparsity() const;
  /// The memory that it holds: its elements, with the output features rounded up to 64 and the
  /// input features to 4 (16 and 32 for oneDNN), and little more. From 128 KB on, that is mapped
  /// from the system, and goes back to it with the last copy of the weight.
  std::size_t bytes() const;

  /// A new f32 `[out_features, in_features]` tensor of the values that it multiplies by.
  Tensor unpack() const;

  /// The workspace that `linear` needs for up to `rows` rows of any dtype. On the built-in kernels
  /// it is at most about 16 MB, or 6 rows in f32 if that is more, and 192 KB for each thread.
  std::size_t workspace_bytes(std::int64_t rows, const Execution& execution = {}) const;

 private:
  friend struct detail::Access;
  std::shared_ptr<const weights::Packed> data_;
};

/// The options of `linear`. Set the fields by name: later releases add more.
struct LinearOptions {
  Tensor bias = {};      ///< `[out_features]`, floats.
  Tensor residual = {};  ///< Floats, with the output's sizes.
  /// At least FrozenWeight::workspace_bytes(), of any alignment and content. With it a call on the
  /// built-in kernels allocates nothing. Without it the call uses a buffer of the calling thread.
  std::span<std::byte> workspace = {};
  /// Of this, only the threads and the pool apply: the rest was fixed when the weight was frozen.
  Execution execution = {};
};

/// out = x weight^T + bias + residual, summed in float32 and rounded once.
///
///     x    [..., in_features]   f32, bf16 or f16, whatever the weight is
///     out  [..., out_features]  f32, bf16 or f16
///
/// Any strides work. `out` may be the very view that `x` or `residual` is; any other overlap is an
/// error. A row's bits depend on neither the thread count nor the other rows.
///
/// Products are summed in runs of 256 (up to 2048 on AMX), which are then added up. On
/// `avx512_bf16` and `amx`, bf16 inputs are multiplied as they are, with subnormals taken for zero.
FLEXATTN_API void linear(const Tensor& x, const FrozenWeight& weight, const Tensor& out,
                         const LinearOptions& options = {});

/// The options of `prune_blocks`. Set the fields by name: later releases add more.
struct PruneOptions {
  double sparsity = 0;  ///< The percentage, 0 to 100, of the blocks that become zero.
  ///@{
  /// The size of a block. A FrozenWeight skips those of multiples of 64 in full.
  std::int64_t block_rows = 64;
  std::int64_t block_columns = 64;
  ///@}
};

/// A copy of `weight` in which the blocks of least mean square are zero. This changes what a model
/// computes, so nothing else in the library does it.
///
/// In a tie the earlier block goes first, and blocks with a NaN go last. Prune parts that will be
/// stacked only if their output features are multiples of 64, or the grids will not line up.
FLEXATTN_API Tensor prune_blocks(const Tensor& weight, const PruneOptions& options);

}  // namespace flexattn
