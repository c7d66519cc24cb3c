#pragma once

// Walking a part of a table, one line of elements at a time.

#include <array>
#include <cstdint>
#include <span>

#include "core/math.h"
#include "expr/table.h"

namespace flexattn::expr {

// Parallel lines of `length` elements, `stride` apart. Dimensions that add no elements are left
// out, so a broadcast element is met once.
class TableLines {
 public:
  // `box` has one span per dimension, inside the table and not empty.
  TableLines(const Table& table, std::span<const Span> box) {
    for (int dim = 0; dim < table.sizes.size(); ++dim) {
      const std::int64_t stride = table.strides[dim];
      first_ += box[dim].begin * stride;
      if (box[dim].size() == 1 || stride == 0) {
        continue;
      }
      if (length_ > 1 && stride_ == stride * box[dim].size()) {
        length_ *= box[dim].size();
      } else {
        if (length_ > 1) {
          outer_[depth_++] = {length_, stride_};
          count_ *= length_;
        }
        length_ = box[dim].size();
      }
      stride_ = stride;
    }
  }

  std::int64_t count() const { return count_; }
  std::int64_t length() const { return length_; }
  std::int64_t stride() const { return stride_; }

  // The offsets of the first and last element in row-major order.
  std::int64_t first() const { return first_; }
  std::int64_t last() const {
    std::int64_t offset = first_ + (length_ - 1) * stride_;
    for (int level = 0; level < depth_; ++level) {
      offset += (outer_[level].size - 1) * outer_[level].stride;
    }
    return offset;
  }

  // Calls `visit(offset)` for the start of each line in row-major order, while it returns true.
  template <class Visit>
  void for_each(const Visit& visit) const {
    walk(0, first_, visit);
  }

 private:
  struct Axis {
    std::int64_t size;
    std::int64_t stride;
  };

  template <class Visit>
  [[gnu::noinline]] bool walk(int level, std::int64_t offset, const Visit& visit) const {
    if (level == depth_) {
      return visit(offset);
    }
    for (std::int64_t i = 0; i < outer_[level].size; ++i) {
      if (!walk(level + 1, offset + i * outer_[level].stride, visit)) {
        return false;
      }
    }
    return true;
  }

  std::array<Axis, kMaxRank> outer_;  // Only the first depth_ are set.
  int depth_ = 0;
  std::int64_t first_ = 0;
  std::int64_t count_ = 1;
  std::int64_t length_ = 1;
  std::int64_t stride_ = 1;
};

}  // namespace flexattn::expr
