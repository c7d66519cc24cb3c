#include "ggml/settings.h"

#include <cstdlib>
#include <limits>
#include <string_view>

#include "core/access.h"
#include "core/check.h"
#include "expr/graph.h"

namespace flexattn::ggml {
namespace {

constexpr const char* kScoreVariable = "FLEXATTN_SCORE_MOD";
constexpr const char* kMaskVariable = "FLEXATTN_MASK_MOD";

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

template <class Mod>
Mod read_mod(const char* name) {
  if (variable(name).empty()) {
    return {};
  }
  try {
    const Mod mod = Mod::parse(variable(name));
    require(
        (detail::Access::graph(mod)->uses() & (expr::kUsesB | expr::kUsesQ | expr::kUsesKv)) == 0,
        "it reads b, q or kv, but llama.cpp does not tell attention a token's sequence or "
        "position");
    return mod;
  } catch (const Error& error) {
    fail(error.code(), name, ": ", error.what());
  }
}

std::optional<Products> read_products() {
  const std::string_view name = variable("FLEXATTN_PRODUCTS");
  if (name.empty()) {
    return {};
  }
  for (const Products products : {Products::exact, Products::bf16, Products::int8}) {
    if (name == to_string(products)) {
      return products;
    }
  }
  fail(ErrorCode::invalid_argument, "FLEXATTN_PRODUCTS is '", name,
       "', but must be exact, bf16 or int8");
}

}  // namespace

Settings Settings::read() {
  system_info();  // It checks the library's own variables.
  const auto score_mod = read_mod<ScoreMod>(kScoreVariable);
  const auto mask_mod = read_mod<MaskMod>(kMaskVariable);
  Settings settings{score_mod, read_products()};
  if (mask_mod.defined()) {
    settings.user_mod = [&](const Expr& score, const Expr& b, const Expr& h, const Expr& q,
                            const Expr& kv) {
      return where(mask_mod(b, h, q, kv),
                   score_mod.defined() ? score_mod(score, b, h, q, kv) : score,
                   -std::numeric_limits<float>::infinity());
    };
  }
  return settings;
}

bool Settings::reads_head() const {
  return user_mod.defined() && (detail::Access::graph(user_mod)->uses() & expr::kUsesH) != 0;
}

bool has_user_mods() {
  return !variable(kScoreVariable).empty() || !variable(kMaskVariable).empty();
}

bool reports() { return variable("FLEXATTN_REPORT") == "1"; }

}  // namespace flexattn::ggml
