#pragma once

// The CPUs that the calling thread's work may use. Nothing here allocates.

#include <sched.h>

#include <array>
#include <optional>

namespace flexattn {

class CpuSet {
 public:
  static constexpr int kMostCpus = 4096;

  // The calling thread's affinity mask. Where OpenMP binds threads, each to a place, it is all of
  // the places.
  static CpuSet usable();

  int count() const { return CPU_COUNT_S(sizeof(sets_), sets_.data()); }
  bool has(int cpu) const { return CPU_ISSET_S(cpu, sizeof(sets_), sets_.data()); }
  void add(int cpu) { CPU_SET_S(cpu, sizeof(sets_), sets_.data()); }
  CpuSet operator&(const CpuSet& other) const;
  // Keeps the calling thread on these, if the system allows it.
  void bind() const { sched_setaffinity(0, sizeof(sets_), sets_.data()); }

 private:
  std::array<cpu_set_t, kMostCpus / CPU_SETSIZE> sets_ = {};
};

// How many whole CPUs, at least 1, the control groups let a process keep busy, if they limit it.
// `membership` lists its groups, which lie under `mount`.
std::optional<int> read_cpu_quota(const char* membership = "/proc/self/cgroup",
                                  const char* mount = "/sys/fs/cgroup");

// The same for this process, read at most once a second.
std::optional<int> cpu_quota();

}  // namespace flexattn
