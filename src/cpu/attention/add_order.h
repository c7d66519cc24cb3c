#pragma once

// Lets the blocks of a group add to each tile of its sums one after another, in their order. A
// block waits only for items that were taken before it, which are running or done.

#include <atomic>
#include <cstdint>

#include "core/memory.h"
#include "cpu/attention/backward_schedule.h"

namespace flexattn::cpu {

class AddOrder {
 public:
  AddOrder(Arena& arena, const BackwardSchedule& schedule);

  // Before any item runs.
  void reset() const;
  // Ends all waits, now and later, as an item has failed. They then return false.
  void give_up() const { *failed_ = true; }

  // For a group's first block, which then clears the sums and opens them.
  bool wait_for_slot(std::int64_t group) const;
  void open(std::int64_t group) const { groups_[group].stage = Stage::open; }

  // Waits until no earlier block can add to the tile at `key`.
  bool wait_for_tile(const BackwardItem& item, std::int64_t key) const;
  // The block will add nothing more before `key`.
  void pass(std::int64_t block, std::int64_t key) const { passed_[block] = key; }

  // Returns whether the block was its group's last, which then writes the sums out and closes them.
  bool finish(const BackwardItem& item) const;
  void close(std::int64_t group) const { groups_[group].stage = Stage::closed; }

 private:
  enum class Stage : std::uint8_t { waiting, open, closed };

  struct alignas(kCacheLine) Group {
    std::atomic<Stage> stage;
    std::atomic<std::int64_t> unfinished;
    std::atomic<std::int64_t> front;  // The blocks before this have finished.
  };

  template <class Ready>
  bool wait(const Ready& ready) const;

  const BackwardSchedule& schedule_;
  std::atomic<bool>* failed_;
  Group* groups_;
  std::atomic<std::int64_t>* passed_;
};

}  // namespace flexattn::cpu
