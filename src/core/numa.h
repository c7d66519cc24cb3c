#pragma once

// Which NUMA node threads and memory are on. Nodes are numbered from 0, in the topology's order.

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "flexattn/execution.h"

namespace flexattn {

// Any further ones get no memory, and their threads take others' work.
inline constexpr int kMostNodes = 32;

// The nodes that something is spread over, in equal parts.
class NodeSet {
 public:
  // For new memory: the nodes that the calling thread may run on. It is the default, which is no
  // spreading at all, if those are just one, or the thread has a memory policy.
  static NodeSet for_memory();

  int size() const { return std::popcount(bits_); }
  bool spreads() const { return size() > 1; }
  // The node of a part.
  int operator[](int part) const {
    std::uint32_t rest = bits_;
    for (; part > 0; --part) {
      rest &= rest - 1;
    }
    return std::countr_zero(rest);
  }
  bool operator==(const NodeSet&) const = default;

 private:
  std::uint32_t bits_ = 1;
};

// Puts mapped memory that nothing has touched yet on a node. A page goes with its last byte. Where
// the system refuses, it returns false, and each page will lie where it is first written.
bool place_memory(std::span<std::byte> memory, int node);

// The node of each of `threads`: in turn, so that any first few are spread evenly too. It is -1,
// for the system to choose, if they are so few that other teams probably share the machine.
std::vector<int> nodes_for_threads(int threads);

// Keeps the calling thread on those of its CPUs that the node has. With -1 it does nothing.
void join_node(int node);

int current_node();

// For SystemInfo.
std::vector<NumaNode> describe_nodes();

}  // namespace flexattn
