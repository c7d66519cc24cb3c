#pragma once

// Finds what else uses the memory of a weight's original.

#include <cstddef>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "weights/store.h"

namespace flexattn::weights {

// How many requests that have not run yet read each entry's tensor.
using PendingReads = std::unordered_map<const Constant*, int>;

// Packed originals that share memory, and so can only be freed together.
struct Sharers {
  std::vector<Store::value_type*> originals;
  std::string obstacle;  // Why they must be kept. If it is empty, `originals` is complete.
};

// `original` is packed, and still has its tensor.
Sharers find_sharers(Store& store, Store::value_type& original, const PendingReads& pending);

// The bytes from each tensor's lowest address to its highest, those in several counted once.
std::size_t spanned_bytes(std::span<Store::value_type* const> originals);

}  // namespace flexattn::weights
