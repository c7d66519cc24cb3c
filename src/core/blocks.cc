#include "core/blocks.h"

#include "core/check.h"

namespace flexattn {
namespace {

// The same memory, with each `from` elements of the last dimension as `to` of another dtype.
Tensor regroup(const Tensor& tensor, DType dtype, std::int64_t from, std::int64_t to) {
  Dims sizes = tensor.sizes();
  ViewOptions options{tensor.strides(), tensor.device(), tensor.owner()};
  const int last = tensor.rank() - 1;
  sizes[last] = sizes[last] / from * to;
  for (int dim = 0; dim <= last; ++dim) {
    options.strides[dim] = dim < last ? options.strides[dim] / from * to : 1;
  }
  return tensor.writable() ? Tensor(tensor.mutable_data(), dtype, sizes, std::move(options))
                           : Tensor(tensor.data(), dtype, sizes, std::move(options));
}

bool has_whole_groups(const Tensor& tensor, std::int64_t group) {
  bool whole = tensor.rank() > 0 && tensor.size(-1) % group == 0;
  for (int dim = 0; whole && tensor.numel() > 0 && dim < tensor.rank(); ++dim) {
    whole = dim + 1 == tensor.rank() ? tensor.stride(dim) == 1
                                     : tensor.size(dim) == 1 || tensor.stride(dim) % group == 0;
  }
  return whole;
}

}  // namespace

void check_blocks(const Tensor& tensor) {
  if (!has_blocks(tensor.dtype())) {
    return;
  }
  require(tensor.rank() > 0 && tensor.size(-1) % kBlockValues == 0, tensor.dtype(),
          " needs a last dimension, or head size, that is a multiple of 32, but the sizes are ",
          tensor.sizes());
  require(has_whole_groups(tensor, kBlockValues), tensor.dtype(),
          " needs a last stride of 1, and others that are multiples of 32 elements, but sizes ",
          tensor.sizes(), " have strides ", tensor.strides());
}

Tensor as_bytes(const Tensor& blocks) {
  return regroup(blocks, DType::u8, kBlockValues, bytes_of(blocks.dtype(), kBlockValues));
}

Tensor as_blocks(const Tensor& bytes, DType dtype) {
  require(has_blocks(dtype), "only q8_0 and q4_0 can be viewed in raw bytes, not ", dtype);
  const std::int64_t block = bytes_of(dtype, kBlockValues);
  require(bytes.dtype() == DType::u8 || bytes.dtype() == DType::i8, "the bytes of ", dtype,
          " must be u8, not ", bytes.dtype());
  require(has_whole_groups(bytes, block), "a block of ", dtype, " has ", block,
          " bytes, so the last dimension must be contiguous, and its size and the other strides "
          "multiples of that, but sizes ",
          bytes.sizes(), " have strides ", bytes.strides());
  return regroup(bytes, dtype, block, kBlockValues);
}

}  // namespace flexattn
