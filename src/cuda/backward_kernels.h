#pragma once

// The shape of the backward kernels, and their source. It needs no GPU.

#include <cstdint>
#include <string>

#include "cuda/kernels.h"
#include "cuda/work_lists.h"
#include "expr/differentiate.h"

namespace flexattn::cuda {

// The shared memory of one sweep's kernels.
struct SweepShape {
  int plain_bytes = 0;  // If the threads copy their own factors.
  int piped_bytes = 0;  // If a producer does,
  int stages = 0;       // into so many buffers.
};

// It depends on the dtypes, the head sizes, the score mod's structure and the GPU.
struct BackwardShape {
  // The kernel, the element, the slabs and their widths.
  KernelShape tiles;
  bool wide_upstream = false;  // The output and its gradient are f32.
  bool pieces = false;         // Heads are taken a slab's width at a time.
  bool folds = false;          // As in Tiling.
  int qk_depth = 0;            // The columns of a slab that may be other than zero.
  int v_depth = 0;
  int key_columns = 0;  // Of dK and dV, that one block makes.
  int salt_bytes = 0;   // What dropout adds to a slab in shared memory.
  SweepShape by_queries = {};
  SweepShape by_keys = {};

  // Whether the quick kernels are those of backward_hopper.cuh.
  bool piped() const { return tiles.slabs > 1; }
  // Whether those of all sweeps can run at once. Otherwise the keys need what the queries find:
  // faults, and under a score mod the corrections.
  bool sweeps_together(const plan::Problem& problem, const ModsSource& mods) const {
    return piped() && problem.score_graph() == nullptr && !mods.mask_faults;
  }
  Tiling tiling(const DeviceProperties& gpu) const;
};

// Throws as choose_kernel does.
BackwardShape choose_backward(const plan::Problem& problem, DType out_dtype,
                              const expr::Derivative& derivative, const DeviceProperties& gpu,
                              CudaKernel wanted);

// In the order of the source's kernels.
enum class BackwardKernel : std::uint8_t {
  find_row_terms,
  mark_squares,
  query_gradients,
  careful_query_gradients,
  add_query_parts,
  key_gradients,
  careful_key_gradients,
  add_key_parts,
  sum_sinks,
  store_table
};

// The score mod in `mods` has `derivative`.
Source backward_source(const plan::Problem& problem, const BackwardShape& shape,
                       const expr::Derivative& derivative, int capability, const ModsSource& mods);

}  // namespace flexattn::cuda
