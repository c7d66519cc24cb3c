#pragma once

// What a Constants holds.

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "flexattn/constants.h"

namespace flexattn::weights {

std::uint64_t next_serial();

struct Constant {
  // Defined for a tensor, and for a frozen weight whose original was kept.
  Tensor tensor = {};
  std::variant<std::monostate, FrozenWeight, MaskMod, ScoreMod, BlockMask> other = {};
  // The entry whose weight has this one's values. If it is set, `tensor` may be freed.
  std::string packed_into = {};
  // For a stacked weight, the entries that it was made from.
  std::vector<std::string> parts = {};
  // Tells what is set under a name from whatever had that name before. Freezing keeps it.
  std::uint64_t serial = next_serial();
  std::vector<std::uint64_t> part_serials = {};
  // For what `load` added: its checkpoint's folder, and why it has no tensor, if so.
  std::string folder = {};
  std::string unreadable = {};

  ConstantKind kind() const;
};

using Store = std::map<std::string, Constant, std::less<>>;

// Each throws an error that says what the name holds instead.
const Constant& find_constant(const Store& store, std::string_view name);
const Tensor& find_tensor(const Store& store, std::string_view name);

// See Constants::freeze.
FreezeReport freeze_constants(Store& store, std::span<const FreezeRequest> requests,
                              const FreezeOptions& options);

}  // namespace flexattn::weights
