#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "flexattn/export.h"

namespace flexattn {

/// The numbers are stable.
enum class Backend {
  automatic,  ///< The fast backend of the device that holds the tensors. Never `reference`.
  cpu,
  reference,  ///< Float64, row by row, and slow: the oracle for checks.
  cuda,       ///< Named for host tensors, it copies them to a GPU and the results back.
};

/// The CPU backend's instruction sets. The numbers are stable and imply no order.
enum class Isa { portable, neon, avx2, avx512, avx512_bf16, amx, avx512_vnni, neon_dot, neon_bf16 };

/// Whose code multiplies matrices on the CPU. The numbers are stable.
enum class GemmProvider {
  automatic,  ///< What FLEXATTN_GEMM names; else `builtin`.
  builtin,
  onednn,
};

/// The CUDA backend's kernels. The numbers are stable.
enum class CudaKernel {
  automatic,
  portable,  ///< For compute capability 8.0 and later.
  hopper,    ///< For 9.0, on wgmma and TMA.
};

FLEXATTN_API std::string_view to_string(Backend backend);
FLEXATTN_API std::string_view to_string(Isa isa);
FLEXATTN_API std::string_view to_string(GemmProvider provider);
FLEXATTN_API std::string_view to_string(CudaKernel kernel);

/// Runs the library's work on the caller's threads in place of its own.
class FLEXATTN_API ThreadPool {
 public:
  using Task = void (*)(void* context, int index) noexcept;

  virtual ~ThreadPool() = default;

  /// How many tasks can run at once.
  virtual int threads() const = 0;

  /// Calls `task(context, i)` once for each i in [0, count), and returns when all have finished.
  /// `count` is at most threads(). A task never waits for one that has not started, so any order
  /// will do. The caller's thread runs any that has not when this returns, and none runs twice.
  virtual void run(int count, Task task, void* context) = 0;
};

/// Makes all calls without a pool run on the calling thread's OpenMP team, in place of the
/// library's own threads. That is faster in a program that opens OpenMP regions between its calls.
FLEXATTN_API void use_openmp_threads(bool use = true);

/// Where a call runs. The threads, the pool and the stream never change the bits of a result.
struct Execution {
  /// At most this many: fewer where the system has no room. 0 is all of the pool's, or without
  /// one SystemInfo::threads.
  int threads = 0;
  ThreadPool* pool = nullptr;  ///< Borrowed: it must outlive any plan made with it.
  Backend backend = Backend::automatic;
  /// Caps the instruction set. The variable FLEXATTN_MAX_ISA caps it for the whole process.
  std::optional<Isa> max_isa = {};
  GemmProvider gemm = GemmProvider::automatic;
  CudaKernel cuda_kernel = CudaKernel::automatic;
  void* stream = nullptr;  ///< The cudaStream_t that takes GPU work. Null is the default stream.
};

struct BackendInfo {
  Backend backend = Backend::cpu;
  bool available = false;
  std::string detail;  ///< What it runs on, or why it is not available.
};

struct NumaNode {
  int id = 0;             ///< The operating system's number.
  std::vector<int> cpus;  ///< Those that the calling thread may use.
  /// Whether new caches and frozen weights have a part of their memory put here.
  bool takes_memory = false;
};

struct SystemInfo {
  std::string version;
  std::vector<Isa> isas;  ///< What this CPU runs under FLEXATTN_MAX_ISA, best first.
  /// The default thread count: what OMP_NUM_THREADS or omp_set_num_threads says, or else the CPUs
  /// of the calling thread's affinity mask, within its container's quota.
  int threads = 0;
  std::vector<BackendInfo> backends;
  std::vector<GemmProvider> gemm_providers;  ///< Those in this build, the preferred one first.
  std::vector<NumaNode> nodes = {};
};

FLEXATTN_API SystemInfo system_info();

}  // namespace flexattn
