#include "core/numa.h"

#include <algorithm>
#include <numeric>

#include "core/fork.h"
#include "core/mapping.h"
#include "core/topology.h"

namespace flexattn {
namespace {

const Topology& topology() {
  // Never freed, since other threads may go on computing while the process exits.
  return *made_once([] { return new Topology(Topology::load()); });
}

std::span<const Topology::Node> nodes() {
  const std::vector<Topology::Node>& all = topology().nodes;
  return std::span(all).first(std::min<std::size_t>(all.size(), kMostNodes));
}

CpuSet usable_cpus(const Topology::Node& node) {
  return topology().synthetic ? node.cpus : node.cpus & CpuSet::usable();
}

constinit thread_local int joined_node = -1;

}  // namespace

NodeSet NodeSet::for_memory() {
  NodeSet set;
  set.bits_ = 0;
  for (std::size_t node = 0; node < nodes().size(); ++node) {
    set.bits_ |= usable_cpus(nodes()[node]).count() > 0 ? 1U << node : 0;
  }
  return set.spreads() && !topology().has_memory_policy() ? set : NodeSet();
}

bool place_memory(std::span<std::byte> memory, int node) {
  const std::size_t page = system_page_bytes();
  std::byte* const end = memory.data() + memory.size();
  const auto page_of = [&](std::byte* at) {
    return at - reinterpret_cast<std::uintptr_t>(at) % page;
  };
  const std::span pages(page_of(memory.data()), page_of(end));
  return pages.empty() || topology().prefer(nodes()[node], pages);
}

std::vector<int> nodes_for_threads(int threads) {
  std::vector<int> cpus;
  for (const Topology::Node& node : topology().nodes) {
    cpus.push_back(usable_cpus(node).count());
  }
  const bool few = 2 * threads <= std::reduce(cpus.begin(), cpus.end()) && !topology().synthetic;
  const int most = cpus.empty() || few ? 0 : std::ranges::max(cpus);
  std::vector<int> order;
  for (int round = 0; most > 0 && std::ssize(order) < threads; ++round) {
    for (int node = 0; node < std::ssize(cpus); ++node) {
      if (round % most < cpus[node]) {
        order.push_back(node);
      }
    }
  }
  order.resize(threads, -1);
  return order;
}

void join_node(int node) {
  if (node < 0) {
    return;
  }
  joined_node = node;
  if (!topology().synthetic) {
    usable_cpus(topology().nodes[node]).bind();
  }
}

int current_node() {
  if (joined_node >= 0) {
    return joined_node;
  }
  const int cpu = sched_getcpu();
  const auto found = std::ranges::find_if(
      nodes(), [&](const Topology::Node& node) { return cpu >= 0 && node.cpus.has(cpu); });
  return found != nodes().end() ? static_cast<int>(found - nodes().begin()) : 0;
}

std::vector<NumaNode> describe_nodes() {
  const auto list = [](const CpuSet& set) {
    std::vector<int> cpus;
    for (int cpu = 0; cpu < CpuSet::kMostCpus; ++cpu) {
      if (set.has(cpu)) {
        cpus.push_back(cpu);
      }
    }
    return cpus;
  };
  if (nodes().empty()) {
    return {{.cpus = list(CpuSet::usable())}};
  }
  const bool spreads = NodeSet::for_memory().spreads();
  const std::size_t page = system_page_bytes();
  const std::shared_ptr<std::byte> probe = map_memory(page, false, "a probe");
  std::vector<NumaNode> described;
  for (int node = 0; node < std::ssize(nodes()); ++node) {
    const std::vector<int> cpus = list(usable_cpus(nodes()[node]));
    described.push_back({static_cast<int>(nodes()[node].id), cpus,
                         spreads && !cpus.empty() && place_memory({probe.get(), page}, node)});
  }
  return described;
}

}  // namespace flexattn
