#pragma once

// How a run that cannot throw reports a mod's fault: as a positive number, whose two low bits are
// the mod and whose other bits are the cause.

#include <cstdint>
#include <map>
#include <string>

#include "plan/problem.h"

namespace flexattn::plan {

enum class ModKind : std::uint8_t { score = 1, mask = 2 };

constexpr std::int32_t zero_divisor_status(ModKind mod) {
  return 4 + static_cast<std::int32_t>(mod);
}
constexpr std::int32_t table_status(ModKind mod, std::int32_t table) {
  return zero_divisor_status(mod) + 4 * (table + 1);
}

// What each status that a run of `problem` can give means.
using FaultMessages = std::map<std::int32_t, std::string>;
FaultMessages fault_messages(const Problem& problem);

// Throws mod_fault, naming the table, unless `status` is 0; or invalid_argument if no run of
// `problem` gives it.
void check_status(const Problem& problem, std::int32_t status);

}  // namespace flexattn::plan
