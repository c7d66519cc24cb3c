#pragma once

// The gradients of a score mod's tables. Any item may add to any entry, so items only note what
// they would add, and the notes are summed in the items' order, whichever threads made them.

#include <cstdint>
#include <limits>
#include <span>

#include "core/math.h"
#include "flexattn/execution.h"
#include "flexattn/tensor.h"

namespace flexattn::cpu {

class Notes {
 public:
  struct Note {
    std::int64_t entry;
    float value;
  };

  Notes() = default;
  // `room` is for as many as will be added.
  explicit Notes(Note* room) : room_(room) {}

  void add(std::int64_t entry, float value) {
    if (value != 0) {
      room_[count_++] = {entry, value};
      entries_ = hull(entries_, {entry, entry + 1});
    }
  }

 private:
  friend class TableGradients;

  static constexpr Span kNone{std::numeric_limits<std::int64_t>::max(), 0};

  Note* room_ = nullptr;
  std::int64_t count_ = 0;
  Span entries_ = kNone;
};

// The entries of all tables are numbered together, each table's in row-major order.
class TableGradients {
 public:
  // Tensors that are not defined have no entries. It clears `sums`, which has one for each.
  TableGradients(std::span<const Tensor> outputs, std::span<double> sums, ThreadPool* pool,
                 int threads);

  // Sums the notes, in order.
  void add(std::span<const Notes> items) const;
  void write() const;

 private:
  std::span<const Tensor> outputs_;
  std::span<double> sums_;
  ThreadPool* pool_;
  int threads_;
};

}  // namespace flexattn::cpu
