#pragma once

// Cuts a backward call into items, and groups those that can run at once.
//
// One pass makes all three gradients, so an item adds both to the dQ of its queries and to the dK
// and dV of its keys. Each dQ sums over tiles of keys in order, and each dK and dV over blocks of
// queries in order. Every schedule keeps those two orders, so the bits depend on none of it.

#include <cstdint>
#include <span>
#include <vector>

#include "core/math.h"
#include "plan/backward.h"

namespace flexattn::cpu {

// A strip has at most this many blocks of queries. They share each staged tile of keys.
inline constexpr std::int64_t kStripBlocks = 4;

// Some queries of one head.
struct Strip {
  std::int32_t request = 0;
  std::int32_t member = 0;  // Which head of its KV head's group.
  Span tokens;
  bool opens_request = false;
  bool closes_request = false;
};

// The strips that add to the same dK or dV: a KV head of one request, or of all that share it.
struct Unit {
  std::int64_t kv_head = 0;
  Span strips;
  std::int64_t keys = 0;
  std::int64_t chunks = 1;  // Its keys are cut into this many.
};

// Some of a unit's strips against one chunk of its keys.
struct BackwardItem {
  std::int64_t unit = 0;
  Span strips;
  std::int64_t chunk = 0;
};

class BackwardSchedule {
 public:
  BackwardSchedule(const plan::Problem& problem, const plan::Backward& call,
                   std::int64_t block_rows, int threads);

  std::span<const Strip> strips() const { return strips_; }
  // The most costly come first.
  std::span<const Unit> units() const { return units_; }
  // Whether there are enough units to give each thread whole ones. Otherwise use `wavefront`.
  bool whole_units() const { return whole_units_; }
  Span keys(const BackwardItem& item) const;

  // Step s pairs strip i with chunk s - i, so no two of its items touch the same sums, and at most
  // `chunks` strips of a unit are under way. Returns false after the last step of `units`.
  bool wavefront(Span units, std::int64_t step, std::vector<BackwardItem>& items) const;

 private:
  void add_strips(const plan::Problem& problem, std::int32_t b, std::int64_t block_rows);
  double cost(const Unit& unit) const;
  bool balances(int threads) const;
  void cut_keys(std::int64_t wanted_items, std::int64_t most_tiles);

  std::vector<Strip> strips_;
  std::vector<Unit> units_;
  bool whole_units_ = false;
  std::int64_t chunk_keys_ = kMaxPosition;
};

}  // namespace flexattn::cpu
