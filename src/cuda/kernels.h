#pragma once

// Which kernel takes a problem, in what shape, and its source. It needs no GPU.

#include <optional>
#include <string>

#include "cuda/compiler.h"
#include "cuda/device.h"
#include "flexattn/execution.h"
#include "plan/problem.h"

namespace flexattn::cuda {

// It depends on the dtypes, the head sizes and the GPU: never on lengths or strides.
struct KernelShape {
  CudaKernel kernel = CudaKernel::portable;  // Never `automatic`.
  const char* reason = "";                   // Why it is that one.
  DType element = DType::f32;                // What the products multiply.
  int slabs = 1;                             // Of 64 rows, in a band.
  int keys = 0;                              // In a tile.
  int qk_width = 0;                          // Wider heads are taken in pieces, one after another.
  int v_width = 0;                           // Wider values are cut among blocks of threads.
  int stages = 1;                            // Tiles of K, and of V, in shared memory.
  int query_stages = 1;
  int stored_bytes = 0;  // Of an element of K in the decode kernel, which keeps it as it is stored.
  bool overlaps = false;  // As in Launches.

  bool decodes() const { return stored_bytes > 0; }
  std::string name() const;  // That of its file, too.
  int rows() const;
  int threads() const;
  int row_bytes(int width) const;  // In shared memory.
  int shared_bytes() const;
  // For NVRTC, such as "sm_90a".
  std::string architecture(int capability) const;
};

// Throws unsupported if `wanted` is hopper and the GPU is not one.
KernelShape choose_kernel(const plan::Problem& problem, const DeviceProperties& gpu,
                          CudaKernel wanted);

// For the requests that have few rows, whichever kernel is wanted for the others. There is none for
// float32 or very wide heads.
std::optional<KernelShape> choose_decode(const plan::Problem& problem, const DeviceProperties& gpu);

// Indices into the source's kernels.
inline constexpr std::size_t kAttendKernel = 0;
inline constexpr std::size_t kMergeKernel = 1;
inline constexpr std::size_t kMarkKernel = 2;  // The decode kernel has none.

// The text of both mods' structs, and whether the kernels must look for the faults of each.
struct ModsSource {
  std::string text;
  bool score_faults = false;
  bool mask_faults = false;
};

// What comes before any kernel's file.
std::string kernel_prelude(const plan::Problem& problem, const KernelShape& shape,
                           const ModsSource& mods);

Source kernel_source(const plan::Problem& problem, const KernelShape& shape, int capability,
                     const ModsSource& mods);

}  // namespace flexattn::cuda
