#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "flexattn/export.h"

namespace flexattn {

/// What computes a call. The numbers are stable.
enum class Backend {
  automatic,  ///< The fast backend of the tensors' device, or for f64 the reference.
  cpu,        ///< The vector kernels.
  reference,  ///< Float64, row by row, and slow: the oracle for checks.
  cuda,       ///< Named for host tensors, it copies them to a GPU and the results back.
};

/// The CPU backend's instruction sets. The numbers are stable and imply no order.
///
/// The first call that may use `amx` asks Linux for it, for the whole process. Signal frames then
/// take about 11 KB, so a smaller `sigaltstack` fails. If a thread has one already, Linux refuses,
/// and calls run on `avx512_vnni`. Under a lower cap the library never asks.
enum class Isa {
  portable,     ///< Any CPU.
  neon,         ///< Any 64-bit Arm.
  avx2,         ///< x86 with AVX2 and FMA.
  avx512,       ///< x86 with AVX-512. Like those above, it widens bf16 to f32.
  avx512_bf16,  ///< With AVX512_BF16 and VBMI, for AMD. On Intel it is slower than `avx512`.
  amx,          ///< With AMX-BF16 and Linux 5.16. f32 and f16 run as on `avx512`.
  avx512_vnni,  ///< With AVX512_VNNI, for Products::int8 and decoding over i8, q8_0 and q4_0.
  neon_dot,     ///< With Arm's dot product, for the same.
  neon_bf16,    ///< With Arm's BF16 too, for prefill.
};

/// Whose code multiplies matrices on the CPU. The numbers are stable.
///
/// The choice covers frozen weights and prefill. Decode, the backward pass and a weight with blocks
/// of zeros always run on `builtin`. With `onednn` the error bounds are the same, but:
///
/// - Calls allocate, even with a workspace, and the first of each size generates code.
/// - oneDNN runs on the call's own threads, and starts none. ONEDNN_MAX_CPU_ISA caps its
///   instruction set.
/// - `linear` pads its rows to tiles of 32 (bf16) or 24 (f32), which keeps their bits independent
///   of each other. Without AMX, a call with few rows is therefore much slower.
/// - It has not run on Arm.
enum class GemmProvider {
  automatic,  ///< What FLEXATTN_GEMM names; else `builtin`.
  builtin,    ///< The library's own kernels.
  onednn,     ///< oneDNN's matmul. It is an error in a build without oneDNN.
};

/// The CUDA backend's kernels. The numbers are stable.
enum class CudaKernel {
  automatic,  ///< The one that suits the GPU and the problem.
  portable,   ///< For compute capability 8.0 and later.
  hopper,     ///< For 9.0, on wgmma and TMA.
};

FLEXATTN_API std::string_view to_string(Backend backend);
FLEXATTN_API std::string_view to_string(Isa isa);
FLEXATTN_API std::string_view to_string(GemmProvider provider);
FLEXATTN_API std::string_view to_string(CudaKernel kernel);

/// Runs the library's work on the caller's threads in place of its own.
class FLEXATTN_API ThreadPool {
 public:
  /// One thread's share of a call.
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
///
/// The team is also used within a parallel region, and if OMP_PROC_BIND or OMP_PLACES is set.
/// Otherwise each calling thread gets helpers of its own, which inherit its affinity mask and end
/// with it. A helper stays awake for 2 ms after its last task, and offers its core to others
/// meanwhile.
///
/// So that a child can use the library, `fork()` first stops the forking thread's OpenMP team. Each
/// process starts a new one when it needs it.
FLEXATTN_API void use_openmp_threads(bool use = true);

/// Where a call runs. The threads, the pool and the stream never change the bits of a result.
struct Execution {
  /// At most this many, up to 4096: fewer for a small call, or where the system has no room. 0 is
  /// all of the pool's, or without one SystemInfo::threads. The library starts at most 64, or one
  /// for each CPU if that is more.
  int threads = 0;
  ThreadPool* pool = nullptr;            ///< Borrowed: it must outlive any plan made with it.
  Backend backend = Backend::automatic;  ///< A backend that cannot do the call is an error.
  /// Caps the instruction set. The variable FLEXATTN_MAX_ISA caps it for the whole process.
  std::optional<Isa> max_isa = {};
  GemmProvider gemm = GemmProvider::automatic;     ///< Whose matrix products the CPU runs.
  CudaKernel cuda_kernel = CudaKernel::automatic;  ///< Which kernel a GPU runs.
  void* stream = nullptr;  ///< The cudaStream_t that takes GPU work. Null is the default stream.
};

/// Whether a backend can run here.
struct BackendInfo {
  Backend backend = Backend::cpu;  ///< Which one this describes.
  bool available = false;          ///< Whether the build has it, and the machine its device.
  std::string detail;              ///< What it runs on, or why it is not available.
};

/// Some CPUs, and the memory that is nearest to them.
///
/// A KvCache of 32 MB or more, and a frozen weight of 1 MB or more, are spread evenly over the
/// nodes that the creating thread may run on. A weight is divided by its output features. A cache
/// is divided by its KV heads and, if the nodes do not divide those, by stretches of 8192 tokens.
/// Nothing is spread if that thread has a memory policy, nor is a weight that oneDNN packs. If a
/// caller has threads for more than half of the CPUs, each helper stays on one node.
struct NumaNode {
  int id = 0;             ///< The operating system's number.
  std::vector<int> cpus;  ///< Those that the calling thread may use.
  /// Whether new caches and frozen weights have a part of their memory put here.
  bool takes_memory = false;
};

/// What the library can use on this machine.
struct SystemInfo {
  std::string version;    ///< The library's, as "major.minor.patch".
  std::vector<Isa> isas;  ///< What this CPU runs under FLEXATTN_MAX_ISA, best first.
  /// The default thread count: what OMP_NUM_THREADS or omp_set_num_threads says, or else the CPUs
  /// of the calling thread's affinity mask, within its container's quota.
  int threads = 0;
  std::vector<BackendInfo> backends;         ///< All of them, available or not.
  std::vector<GemmProvider> gemm_providers;  ///< Those in this build, the preferred one first.
  std::vector<NumaNode> nodes = {};          ///< The machine's NUMA nodes.
};

/// Describes this build and this machine, as the calling thread sees it.
FLEXATTN_API SystemInfo system_info();

}  // namespace flexattn
