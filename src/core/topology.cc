#include "core/topology.h"

#include <hwloc.h>

#include <cstdlib>
#include <fstream>
#include <memory>
#include <string>

namespace flexattn {
namespace {

using Bitmap = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;

// hwloc takes milliseconds and megabytes to start, which a machine of one node need not pay.
bool may_have_nodes() {
  std::string online;
  std::ifstream("/sys/devices/system/node/online") >> online;
  return online.find_first_of(",-") != std::string::npos ||
         std::getenv("HWLOC_SYNTHETIC") != nullptr || std::getenv("HWLOC_XMLFILE") != nullptr;
}

}  // namespace

Topology Topology::load() {
  Topology found;
  if (!may_have_nodes() || hwloc_topology_init(&found.handle) != 0) {
    return {};
  }
  // Asking the CPUs themselves would move the caller's thread to each in turn.
  hwloc_topology_set_components(found.handle, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, "x86");
  if (hwloc_topology_load(found.handle) != 0) {
    hwloc_topology_destroy(found.handle);
    return {};
  }
  found.synthetic = hwloc_topology_is_thissystem(found.handle) == 0;
  // Further memory, such as a card's, shares its CPUs with an earlier node.
  CpuSet taken;
  for (hwloc_obj_t object = hwloc_get_obj_by_type(found.handle, HWLOC_OBJ_NUMANODE, 0);
       object != nullptr; object = object->next_cousin) {
    Node node{object->os_index, {}};
    for (int cpu = hwloc_bitmap_first(object->cpuset); cpu >= 0 && cpu < CpuSet::kMostCpus;
         cpu = hwloc_bitmap_next(object->cpuset, cpu)) {
      if (!taken.has(cpu)) {
        taken.add(cpu);
        node.cpus.add(cpu);
      }
    }
    if (node.cpus.count() > 0) {
      found.nodes.push_back(node);
    }
  }
  if (found.nodes.size() == 1) {
    found.nodes.clear();
  }
  return found;
}

bool Topology::has_memory_policy() const {
  const Bitmap set(hwloc_bitmap_alloc(), hwloc_bitmap_free);
  hwloc_membind_policy_t policy = HWLOC_MEMBIND_DEFAULT;
  return !synthetic && set != nullptr &&
         hwloc_get_membind(handle, set.get(), &policy,
                           HWLOC_MEMBIND_THREAD | HWLOC_MEMBIND_BYNODESET) == 0 &&
         policy != HWLOC_MEMBIND_DEFAULT && policy != HWLOC_MEMBIND_FIRSTTOUCH;
}

bool Topology::prefer(const Node& node, std::span<std::byte> pages) const {
  const Bitmap set(hwloc_bitmap_alloc(), hwloc_bitmap_free);
  return set != nullptr && hwloc_bitmap_only(set.get(), node.id) == 0 &&
         hwloc_set_area_membind(handle, pages.data(), pages.size(), set.get(), HWLOC_MEMBIND_BIND,
                                HWLOC_MEMBIND_BYNODESET) == 0;
}

}  // namespace flexattn
