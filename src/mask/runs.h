#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace flexattn::mask {

// The key blocks [begin, end) of one row of blocks, all full or all partial.
struct Run {
  std::int32_t begin = 0;
  std::int32_t end = 0;
  bool full = false;

  bool operator==(const Run&) const = default;
};

// Rows of runs. Within a row they ascend and do not overlap, and neighbours of one kind are
// merged. Blocks in no run are empty.
class RunRows {
 public:
  // Adds to the open row, after its other runs.
  void append(Run run) {
    const bool open = std::ssize(runs_) > (ends_.empty() ? 0 : ends_.back());
    if (open && runs_.back().end == run.begin && runs_.back().full == run.full) {
      runs_.back().end = run.end;
    } else {
      runs_.push_back(run);
    }
  }
  void end_row() { ends_.push_back(std::ssize(runs_)); }
  // Adds all rows of `other`. Neither has an open row.
  void append_rows(const RunRows& other) {
    const std::int64_t before = runs();
    runs_.insert(runs_.end(), other.runs_.begin(), other.runs_.end());
    for (const std::int64_t end : other.ends_) {
      ends_.push_back(before + end);
    }
  }
  void reserve(std::int64_t row_count, std::int64_t run_count) {
    ends_.reserve(row_count);
    runs_.reserve(run_count);
  }
  // Keeps the memory.
  void clear() {
    runs_.clear();
    ends_.clear();
  }

  bool operator==(const RunRows&) const = default;

  std::int64_t rows() const { return std::ssize(ends_); }
  std::int64_t runs() const { return std::ssize(runs_); }
  std::size_t bytes() const {
    return sizeof(RunRows) + runs_.capacity() * sizeof(Run) +
           ends_.capacity() * sizeof(std::int64_t);
  }
  std::span<const Run> row(std::int64_t index) const {
    return {runs_.data() + (index == 0 ? 0 : ends_[index - 1]), runs_.data() + ends_[index]};
  }

 private:
  std::vector<Run> runs_;
  std::vector<std::int64_t> ends_;
};

}  // namespace flexattn::mask
