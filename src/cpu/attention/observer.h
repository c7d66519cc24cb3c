#pragma once

// Lets a benchmark time each piece of a run.

#include <cstdint>

#include "cpu/attention/backward_schedule.h"
#include "plan/schedule.h"

namespace flexattn::cpu {

// While one exists, it is told about the runs that its thread starts. It is called from whichever
// thread did the piece.
class RunObserver {
 public:
  RunObserver() : outer_(current_) { current_ = this; }
  RunObserver(const RunObserver&) = delete;
  RunObserver& operator=(const RunObserver&) = delete;
  virtual ~RunObserver() { current_ = outer_; }

  static RunObserver* current() { return current_; }

  // `threads` are about to take the schedule's items. It lasts only as long as the run.
  virtual void start(const plan::Schedule& schedule, int threads) = 0;
  virtual void start(const BackwardSchedule& schedule, int threads) = 0;
  // Each is an index into the schedule's list.
  virtual void item_done(std::int64_t item) = 0;
  virtual void node_done(std::int64_t node) = 0;

  // In the backward pass: around adding to the shared sums of the tile at `key`, after writing out
  // those of a group, and after adding up a wave's notes.
  virtual void tile_ready(std::int64_t key) = 0;
  virtual void tile_added() = 0;
  virtual void group_closed() = 0;
  virtual void wave_done() = 0;

 private:
  static inline thread_local RunObserver* current_ = nullptr;
  RunObserver* outer_;
};

}  // namespace flexattn::cpu
