#include "cli/commands.h"
#include "core/check.h"
#include "flexattn/execution.h"

namespace flexattn::cli {
namespace {

// As Linux writes them: "0-15,32-47".
std::string ranges_of(const std::vector<int>& cpus) {
  std::string text;
  for (std::size_t first = 0, last = 0; first < cpus.size(); first = ++last) {
    while (last + 1 < cpus.size() && cpus[last + 1] == cpus[last] + 1) {
      ++last;
    }
    text += concat(first > 0 ? "," : "", cpus[first], last > first ? concat("-", cpus[last]) : "");
  }
  return text.empty() ? "none" : text;
}

}  // namespace

std::string info_command() {
  const SystemInfo info = system_info();
  std::string text = concat("flexattn ", info.version, "\ninstruction set: ");
  for (std::size_t i = 0; i < info.isas.size(); ++i) {
    text += concat(i == 0 ? "" : i == 1 ? " (also " : ", ", info.isas[i]);
  }
  text += concat(info.isas.size() > 1 ? ")" : "", "\ngemm: ", info.gemm_providers.front());
  for (std::size_t i = 1; i < info.gemm_providers.size(); ++i) {
    text += concat(" (also ", info.gemm_providers[i], ")");
  }
  text += concat("\nthreads: ", info.threads, "\nNUMA nodes: ", info.nodes.size(), "\n");
  for (const NumaNode& node : info.nodes) {
    text += concat("  node ", node.id, ": CPUs ", ranges_of(node.cpus),
                   node.takes_memory       ? ", a part of each cache and weight"
                   : info.nodes.size() > 1 ? ", only memory that is first written there"
                                           : "",
                   "\n");
  }
  text += "backends:\n";
  for (const BackendInfo& backend : info.backends) {
    text += concat("  ", backend.backend,
                   backend.available ? ": " : ": not available: ", backend.detail, "\n");
  }
  return text;
}

}  // namespace flexattn::cli
