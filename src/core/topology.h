#pragma once

// What hwloc knows of the machine's memory.

#include <cstddef>
#include <span>
#include <vector>

#include "core/cpus.h"

struct hwloc_topology;

namespace flexattn {

struct Topology {
  struct Node {
    unsigned id = 0;  // The operating system's.
    CpuSet cpus;
  };

  // The NUMA nodes that have CPUs. Empty if there is only one, or the build has no hwloc.
  std::vector<Node> nodes;
  bool synthetic = false;  // One of hwloc's variables describes another machine.
  hwloc_topology* handle = nullptr;

  static Topology load();

  // Whether the calling thread has a memory policy of its own, as under numactl.
  bool has_memory_policy() const;
  // Asks that these whole pages lie on the node while it has room. False if the system refuses.
  bool prefer(const Node& node, std::span<std::byte> pages) const;
};

}  // namespace flexattn
