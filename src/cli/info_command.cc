#include "cli/commands.h"
#include "core/check.h"
#include "flexattn/execution.h"

namespace flexattn::cli {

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
  text += concat("\nthreads: ", info.threads, "\nbackends:\n");
  for (const BackendInfo& backend : info.backends) {
    text += concat("  ", backend.backend,
                   backend.available ? ": " : ": not available: ", backend.detail, "\n");
  }
  return text;
}

}  // namespace flexattn::cli
