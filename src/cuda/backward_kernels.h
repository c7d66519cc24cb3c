#pragma once

// The shape of the backward kernels, and their source. It needs no GPU.

#include <string>

#include "cuda/kernels.h"
#include "expr/differentiate.h"

namespace flexattn::cuda {

// It depends on the dtypes, the head sizes, the GPU and whether tables get gradients.
struct BackwardShape {
  // The kernel, the element and the tiles' widths.
  KernelShape tiles;
  bool wide_upstream = false;  // The output and its gradient are f32.
  bool pieces = false;         // Heads are taken a tile's width at a time.
  int qk_depth = 0;            // The columns of a tile that may be other than zero.
  int v_depth = 0;
  int query_columns = 0;  // Of dQ, that one block makes.
  int key_columns = 0;    // Of dK and dV.
  bool tables = false;

  int key_shared_bytes() const;
  int query_shared_bytes() const;
};

// Throws as choose_kernel does.
BackwardShape choose_backward(const plan::Problem& problem, DType out_dtype,
                              const expr::Derivative& derivative, const DeviceProperties& gpu,
                              CudaKernel wanted);

// Indices into the source's kernels.
inline constexpr std::size_t kRowTermsKernel = 0;
inline constexpr std::size_t kQueryKernel = 1;
inline constexpr std::size_t kKeyKernel = 2;
inline constexpr std::size_t kSinksKernel = 3;
inline constexpr std::size_t kTableKernel = 4;

// The score mod in `mods` has `derivative`.
Source backward_source(const plan::Problem& problem, const BackwardShape& shape,
                       const expr::Derivative& derivative, int capability, const ModsSource& mods);

}  // namespace flexattn::cuda
