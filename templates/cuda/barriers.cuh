#pragma once

// Barriers among some of a block's warps, and between kernels.

#include "elements.cuh"

namespace flexattn::cuda::kernel {

// The names of a block's barriers. A warpgroup has one of its own, and a consumer one for its turn.
inline constexpr int kFirstGroupBarrier = 1;
inline constexpr int kFirstTurnBarrier = 5;

// All the threads that wait at one of these three must do so at the same place in the code.
__forceinline__ void sync_named(int name, int threads) {
  asm volatile("bar.sync %0, %1;" : : "r"(name), "r"(threads) : "memory");
}
__forceinline__ void arrive_named(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" : : "r"(name), "r"(threads) : "memory");
}
// As sync_named. Returns whether any of the threads gave true.
__forceinline__ bool any_named(int name, int threads, bool value) {
  int any;
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0;\n"
      "bar.red.or.pred p, %1, %2, p; selp.b32 %0, 1, 0, p; }"
      : "=r"(any)
      : "r"(name), "r"(threads), "r"(value ? 1 : 0)
      : "memory");
  return __any_sync(kAllLanes, any != 0);  // Now the compiler knows that the lanes agree.
}

// Within the thread's warpgroup.
__forceinline__ int group_thread() { return static_cast<int>(threadIdx.x % kGroupThreads); }
__forceinline__ int group_warp() { return group_thread() / 32; }

// A barrier whose name is not a constant reserves all 16, which limits the blocks on a
// multiprocessor.
__forceinline__ int group_barrier() {
  return kFirstGroupBarrier + (Config::kSlabs > 1 ? threadIdx.x / kGroupThreads : 0);
}
__forceinline__ void sync_group() { sync_named(group_barrier(), kGroupThreads); }
__forceinline__ bool any_in_group(bool value) {
  return any_named(group_barrier(), kGroupThreads, value);
}

// With kOverlaps the host lets each kernel of a call start before the last has ended, which hides
// the time that a launch takes. Until it has called this, a kernel may touch nothing that the last
// ones write.
__forceinline__ void await_last_kernel() {
  if constexpr (Config::kOverlaps) {
    asm volatile("griddepcontrol.wait;" : : : "memory");
  }
}
__forceinline__ void admit_next_kernel() {
  if constexpr (Config::kOverlaps) {
    asm volatile("griddepcontrol.launch_dependents;");
  }
}
__forceinline__ void follow_last_kernel() {
  await_last_kernel();
  admit_next_kernel();
}

}  // namespace flexattn::cuda::kernel
