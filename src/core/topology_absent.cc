// For a build without hwloc, to which every machine has one node.

#include "core/topology.h"

namespace flexattn {

Topology Topology::load() { return {}; }
bool Topology::has_memory_policy() const { return false; }
bool Topology::prefer(const Node& /*node*/, std::span<std::byte> /*pages*/) const { return false; }

}  // namespace flexattn
