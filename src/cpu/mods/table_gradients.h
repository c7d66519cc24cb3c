#pragma once

// The gradients of a score mod's tables. Any item may add to any entry, so items only note what
// they would add, and the notes are summed in the items' order, whichever threads made them.

#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "core/math.h"
#include "flexattn/execution.h"
#include "flexattn/tensor.h"

namespace flexattn::cpu {

class Notes {
 public:
  void reserve(std::int64_t count) { notes_.reserve(count); }
  void add(std::int64_t entry, float value) {
    if (value != 0) {
      notes_.push_back({entry, value});
      entries_ = hull(entries_, {entry, entry + 1});
    }
  }

 private:
  friend class TableGradients;

  struct Note {
    std::int64_t entry;
    float value;
  };
  static constexpr Span kNone{std::numeric_limits<std::int64_t>::max(), 0};

  std::vector<Note> notes_;
  Span entries_ = kNone;
};

class TableGradients {
 public:
  // Tensors that are not defined get no entries.
  explicit TableGradients(std::span<const Tensor> outputs);

  // The entries of all tables are numbered together, each table's in row-major order.
  std::int64_t first_entry(std::int32_t table) const { return firsts_[table]; }

  // Sums the notes, in order, and empties them.
  void add(std::span<Notes> items, ThreadPool* pool, int threads);
  void write(ThreadPool* pool, int threads) const;

 private:
  std::span<const Tensor> outputs_;
  std::vector<std::int64_t> firsts_;
  std::vector<double> sums_;
};

}  // namespace flexattn::cpu
