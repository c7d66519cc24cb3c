#pragma once

// What a user of the host sets in the environment.

#include <optional>

#include "flexattn/attention.h"

namespace flexattn::ggml {

struct Settings {
  // Throws an Error that names the variable.
  static Settings read();

  ScoreMod user_mod;  // The user's score mod, with their mask folded in.
  std::optional<Products> products;

  bool reads_head() const;
};

// Whether attention that bypassed the plugin would lack a mod.
bool has_user_mods();

// Whether to say which attention the plugin takes, and why it declines the rest.
bool reports();

}  // namespace flexattn::ggml
