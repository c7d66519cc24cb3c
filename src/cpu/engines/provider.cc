#include "cpu/engines/provider.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <string>

#include "core/check.h"
#include "core/fork.h"
#include "cpu/engines/onednn_matmul.h"

namespace flexattn::cpu {
namespace {

GemmProvider named_by(const char* variable) {
  const std::string_view value = variable != nullptr ? variable : "";
  if (value.empty()) {
    return GemmProvider::automatic;
  }
  for (const GemmProvider provider :
       {GemmProvider::automatic, GemmProvider::builtin, GemmProvider::onednn}) {
    if (std::ranges::equal(value, to_string(provider), {},
                           [](unsigned char c) { return std::tolower(c); })) {
      return provider;
    }
  }
  fail(ErrorCode::invalid_argument, "FLEXATTN_GEMM is '", value,
       "', but must be builtin, onednn or automatic");
}

}  // namespace

ProviderFacts ProviderFacts::of_this_process() {
  const std::string& variable = made_once([]() -> std::string {
    const char* value = std::getenv("FLEXATTN_GEMM");
    return value != nullptr ? value : "";
  });
  return {onednn::available(), variable.c_str()};
}

GemmProvider choose_provider(GemmProvider wanted, const ProviderFacts& facts) {
  const bool by_variable = wanted == GemmProvider::automatic;
  switch (by_variable ? named_by(facts.variable) : wanted) {
    case GemmProvider::automatic:
    case GemmProvider::builtin:
      return GemmProvider::builtin;
    case GemmProvider::onednn:
      if (!facts.has_onednn) {
        fail(ErrorCode::unsupported, by_variable ? "FLEXATTN_GEMM" : "the execution",
             " asks for onednn, but flexattn was built without it (see FLEXATTN_WITH_ONEDNN)");
      }
      return GemmProvider::onednn;
  }
  fail(ErrorCode::invalid_argument, "unknown GEMM provider number ", static_cast<int>(wanted));
}

std::vector<GemmProvider> usable_providers() {
  std::vector providers = {choose_provider(GemmProvider::automatic)};
  if (onednn::available()) {
    providers.push_back(providers[0] == GemmProvider::builtin ? GemmProvider::onednn
                                                              : GemmProvider::builtin);
  }
  return providers;
}

}  // namespace flexattn::cpu
