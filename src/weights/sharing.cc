#include "weights/sharing.h"

#include <algorithm>
#include <unordered_set>

#include "core/access.h"
#include "core/check.h"
#include "core/overlap.h"
#include "expr/graph.h"

namespace flexattn::weights {
namespace {

bool same_owner(const Tensor& a, const Tensor& b) {
  return a.owner().use_count() > 0 && !a.owner().owner_before(b.owner()) &&
         !b.owner().owner_before(a.owner());
}

// Views that interleave share no byte, but lie in one allocation all the same.
bool share_memory(const Tensor& a, const Tensor& b) {
  return same_owner(a, b) || (a.device().type == b.device().type &&
                              !address_range(a).intersect(address_range(b)).empty());
}

const expr::Graph* graph_of(const Constant& constant) {
  using detail::Access;
  if (const auto* mask = std::get_if<MaskMod>(&constant.other)) {
    return Access::graph(*mask).get();
  }
  if (const auto* score = std::get_if<ScoreMod>(&constant.other)) {
    return Access::graph(*score).get();
  }
  if (const auto* blocks = std::get_if<BlockMask>(&constant.other)) {
    return Access::graph(blocks->mask_mod()).get();
  }
  return nullptr;
}

bool captures(const Constant& constant, const Tensor& tensor) {
  const expr::Graph* graph = graph_of(constant);
  return graph != nullptr && std::ranges::any_of(graph->captures, [&](const Captured& captured) {
           return share_memory(captured.values(), tensor);
         });
}

// Whatever holds an owner, and is not among the originals, is outside the store.
std::string obstacle_outside(std::span<Store::value_type* const> originals) {
  for (const Store::value_type* original : originals) {
    const Tensor& tensor = original->second.tensor;
    if (tensor.owner().use_count() == 0) {
      return concat("the store only borrows the memory of '", original->first, "'");
    }
    const auto inside = std::ranges::count_if(originals, [&](const Store::value_type* other) {
      return same_owner(tensor, other->second.tensor);
    });
    if (tensor.owner().use_count() > inside) {
      return "a tensor or a mod outside the store shares its memory";
    }
  }
  return {};
}

}  // namespace

Sharers find_sharers(Store& store, Store::value_type& original, const PendingReads& pending) {
  Sharers sharers{{&original}, {}};
  std::unordered_set<const Constant*> seen{&original.second};
  for (std::size_t next = 0; next < sharers.originals.size(); ++next) {
    const Tensor& tensor = sharers.originals[next]->second.tensor;
    for (Store::value_type& entry : store) {
      const Constant& other = entry.second;
      if (captures(other, tensor)) {
        return {{&original},
                concat("the ", other.kind(), " '", entry.first, "' captures its memory")};
      }
      if (!other.tensor.defined() || !share_memory(other.tensor, tensor)) {
        continue;
      }
      if (other.packed_into.empty() || pending.contains(&other)) {
        return {{&original}, concat("it shares its memory with '", entry.first, "'")};
      }
      if (seen.insert(&other).second) {
        sharers.originals.push_back(&entry);
      }
    }
  }
  sharers.obstacle = obstacle_outside(sharers.originals);
  return sharers;
}

std::size_t spanned_bytes(std::span<Store::value_type* const> originals) {
  std::vector<Span> ranges;
  for (const Store::value_type* original : originals) {
    ranges.push_back(address_range(original->second.tensor));
  }
  std::ranges::sort(ranges, {}, &Span::begin);
  std::int64_t bytes = 0;
  std::int64_t counted_to = 0;
  for (const Span range : ranges) {
    bytes += std::max<std::int64_t>(range.end - std::max(range.begin, counted_to), 0);
    counted_to = std::max(counted_to, range.end);
  }
  return static_cast<std::size_t>(bytes);
}

}  // namespace flexattn::weights
