#pragma once

// Masks and mods at positions in the whole context: which pieces they hide, and how a ragged call,
// whose kernels count from each rank's own first key, is made to see those positions.

#include <cstdint>
#include <vector>

#include "core/math.h"
#include "flexattn/mpi.h"

namespace flexattn::mpi {

// The tables of a block mask's mod as the mask holds them, under their names.
std::vector<Captured> snapshot_tables(const BlockMask& mask);

// Says which pieces of one range of queries may see which pieces of one range of keys, in any batch
// entry and head. Pieces are cut from each range's beginning. `options` have been checked.
class Visibility {
 public:
  Visibility(const Tensor& q, const AttentionOptions& options, Span queries, Span keys,
             std::int64_t piece_length);

  bool shows(Span queries, Span keys) const;

 private:
  BlockMask blocks_;  // Undefined if all may be visible.
  Span heads_;
  std::int64_t first_query_ = 0;  // The positions of the blocks' corner.
  std::int64_t first_key_ = 0;
  std::int64_t key_end_ = kMaxPosition;
};

// One request of a ragged call.
struct Placement {
  Span queries;  // They are the last of its positions.
  Ranges keys;   // Those that the kernel is given.
};

// `options` for the ragged call on this rank's keys, with the window and any block mask as a mod.
AttentionOptions placed_options(const AttentionOptions& options, std::optional<std::int64_t> window,
                                const std::vector<Placement>& requests, std::int64_t heads);

}  // namespace flexattn::mpi
