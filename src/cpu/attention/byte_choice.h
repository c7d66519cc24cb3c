#pragma once

// Which requests gain from 8-bit products. Each decides for itself, as the choice changes its bits.

#include <vector>

#include "cpu/engines/prefill_products.h"
#include "plan/listing.h"
#include "plan/work.h"

namespace flexattn::cpu {

class ByteChoice {
 public:
  // `products` may be null. Reuses its memory.
  void build(const plan::Problem& problem, const plan::Listing& listing,
             const ByteProducts* products);

  bool any() const { return any_; }
  // For an item of the prefill kernel. Null if the usual products are as fast.
  const ByteProducts* of(const plan::WorkItem& item) const {
    const bool gains =
        products_ != nullptr &&
        (item.members.empty() ? gains_[item.request] : item.uncut_rows() >= products_->least_rows);
    return gains ? products_ : nullptr;
  }

 private:
  const ByteProducts* products_ = nullptr;
  bool any_ = false;
  std::vector<bool> gains_;
};

}  // namespace flexattn::cpu
