#pragma once

#include <cstdint>
#include <numeric>

#include "core/math.h"
#include "core/numa.h"

namespace flexattn::cache {

// Which NUMA node has each head's share of each page of a layer. If there are several, memory has
// all the pages of one head after all those of the last, and each node gets an equal stretch of it.
struct Placement {
  NodeSet nodes;
  std::int64_t heads = 1;
  std::int64_t pages = 1;

  int node_of(std::int64_t head, std::int64_t page) const {
    return nodes[static_cast<int>((head * pages + page) * nodes.size() / (heads * pages))];
  }
  // Where a node's part begins, as head * pages + page.
  std::int64_t first_of(int part) const { return ceil_div(part * heads * pages, nodes.size()); }

  // The pages fall into this many equal zones, within which the head alone decides the node. There
  // is one if the nodes divide the heads.
  int zones() const { return static_cast<int>(nodes.size() / std::gcd(nodes.size(), heads)); }
  int zone_of(std::int64_t page) const { return static_cast<int>(page * zones() / pages); }

  bool operator==(const Placement&) const = default;
};

}  // namespace flexattn::cache
