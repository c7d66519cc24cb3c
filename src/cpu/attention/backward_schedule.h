#pragma once

// Cuts a backward call into items, in the order in which threads take them.
//
// An item is some blocks of queries against all their keys, so it packs Q and dO once, and has
// their dQ to itself. Each dK and dV is the sum of the blocks' shares, in the order of `blocks`,
// and each share is summed from zero. Every schedule keeps that, so the bits depend on none of it.

#include <cstdint>
#include <span>
#include <vector>

#include "core/math.h"
#include "plan/backward.h"
#include "plan/listing.h"

namespace flexattn::cpu {

// Some queries of one head.
struct QueryBlock {
  std::int32_t request = 0;
  std::int32_t head = 0;
  Span tokens;
  plan::Visits visits;
};

// The blocks that add to the same dK and dV: a KV head's of one request, or of all that share it.
// If the requests share only one of the two, each has a group, which hands that one on to the next.
struct SumGroup {
  std::int64_t kv_head = 0;
  Span blocks;
  std::int64_t keys = 0;
  bool first = true;  // Of those that hand a sum on.
  bool last = true;
  // If its blocks are items: the slot that has its sums, and the group that has that until then.
  std::int32_t slot = -1;
  std::int64_t after = -1;
};

// Whole groups, which it sums in its thread's own memory; or else one block, which it adds to its
// group's slot, tile by tile and in its turn.
struct BackwardItem {
  Span groups;
  std::int64_t block = -1;

  bool is_block() const { return block >= 0; }
};

class BackwardSchedule {
 public:
  // Reuses its memory. Gradients of tables are summed in the order of the items, so with `learns`
  // those do not depend on the threads.
  void build(const plan::Problem& problem, const plan::BackwardGoal& goal,
             const plan::Listing& listing, std::int64_t block_rows, bool learns, int threads);

  std::span<const QueryBlock> blocks() const { return blocks_; }
  std::span<const SumGroup> groups() const { return groups_; }
  // An item waits only for earlier ones.
  std::span<const BackwardItem> items() const { return items_; }
  // The keys that each slot must have room for, and each thread's own memory.
  std::span<const std::int64_t> slot_keys() const { return slot_keys_; }
  std::int64_t own_keys() const { return own_keys_; }
  double cost() const { return cost_; }

 private:
  // The groups that hand a sum on to each other, or just one.
  struct Unit {
    Span groups;
    double cost = 0;
    Span items = {};  // The hull of its own.
  };

  void add_blocks(const plan::Problem& problem, const plan::Listing& listing, std::int32_t b,
                  std::int64_t kv_head, std::int64_t block_rows);
  Span blocks_of(const Unit& unit) const;
  std::int64_t count_whole_units(int threads);
  void add_block_items(std::span<Unit> units);
  void give_slots(std::span<const Unit> units, int threads);

  std::vector<QueryBlock> blocks_;
  std::vector<SumGroup> groups_;
  std::vector<Unit> units_;
  std::vector<BackwardItem> items_;
  std::vector<std::int64_t> slot_keys_;
  std::vector<double> loads_;
  std::int64_t own_keys_ = 0;
  double cost_ = 0;
};

}  // namespace flexattn::cpu
