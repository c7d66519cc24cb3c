#pragma once

// A run's selection in one form: each query's blocks ascend, without repeats, and hold some key
// that the request still has. So the order in which they were given changes no bit.

#include <cstdint>
#include <span>

#include "core/memory.h"
#include "cpu/engines/key_map.h"
#include "plan/work.h"

namespace flexattn::cpu {

class SelectedBlocks {
 public:
  // It takes no memory if the problem has no selection.
  SelectedBlocks(Arena& arena, const plan::Problem& problem, int threads);

  // Before anything else in a run. Throws if an entry is out of range.
  void read(const plan::Rows& selected, ThreadPool* pool, int team) const;

  std::int64_t block() const { return problem_.selection.block; }

  std::span<const std::int32_t> of(std::int64_t b, std::int64_t head, std::int64_t token) const {
    const std::int32_t* list = list_of(b, head / sharing_, token);
    return {list + 1, static_cast<std::size_t>(*list)};
  }

  // For the item's first token. It is not defined unless the item goes by token.
  KeyMap map_of(const plan::WorkItem& item) const {
    return item.walk == plan::Walk::by_token
               ? map_of(item.request, item.heads.begin, item.tokens.begin)
               : KeyMap();
  }

 private:
  KeyMap map_of(std::int64_t b, std::int64_t head, std::int64_t token) const;

  // The number of blocks, and then the blocks.
  std::int32_t* list_of(std::int64_t b, std::int64_t own_head, std::int64_t token) const {
    const std::int64_t first = problem_.tokens_before(b);
    return lists_ + (own_head * tokens_ + first + token) * (problem_.selection.count + 1);
  }

  void read_row(const plan::Rows& selected, std::int64_t b, std::int64_t own_head,
                std::int64_t token, std::uint64_t* bits) const;

  const plan::Problem& problem_;
  int threads_;
  std::int64_t tokens_;
  std::int64_t sharing_;  // The query heads of each of the selection's.
  std::int32_t* lists_;
  std::uint64_t* bits_;  // For each thread, as many words as a query has entries.
};

}  // namespace flexattn::cpu
