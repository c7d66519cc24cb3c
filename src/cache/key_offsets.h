#pragma once

// A constant offset in some channels of a sequence's keys, as a projection's bias gives, takes up
// the range of their codes. So a quantized key is stored less one of its sequence's few offsets, if
// that brings it nearer to zero, and its row's mark says which. Ordinary keys have none.

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "core/convert.h"

namespace flexattn::cache {

inline constexpr int kMostOffsets = 3;

// One sequence's, for each KV head of each layer. They are only ever added to, so those of a
// sequence's last page serve its earlier pages too, whoever wrote them.
class SequenceOffsets {
 public:
  SequenceOffsets(std::int64_t heads, std::int64_t dim);

  int count(std::int64_t head) const { return counts_[head]; }
  // Marks count from 1.
  const float* at(std::int64_t head, int mark) const {
    return &values_[(head * kMostOffsets + mark - 1) * dim_];
  }
  // Room for the next, of which there must be some. It counts once it is added.
  float* next(std::int64_t head) { return const_cast<float*>(at(head, count(head) + 1)); }
  void add(std::int64_t head) { ++counts_[head]; }

  void clear();
  void copy_from(const SequenceOffsets& other);

 private:
  std::int64_t dim_;
  std::vector<std::uint8_t> counts_;
  std::unique_ptr<float[]> values_;  // Untouched until they are needed.
};

// The offsets of a view of one layer's keys, which may have only some of the heads and channels.
struct KeyOffsets {
  const std::shared_ptr<SequenceOffsets>* by_page = nullptr;  // Null if the view has none.
  std::uint8_t* marks = nullptr;                              // [page][head][slot]
  std::int64_t layer = 0;
  std::int64_t heads = 0;
  std::int64_t page_size = 0;
  std::int64_t dim = 0;
  std::int64_t first_head = 0;
  std::int64_t head_step = 1;
  std::int64_t first_channel = 0;

  bool defined() const { return by_page != nullptr; }

  // In these, `head` is the view's.
  std::uint8_t* marks_of(std::int64_t page, std::int64_t head) const {
    return marks + (page * heads + first_head + head * head_step) * page_size;
  }
  std::int64_t index_of(std::int64_t head) const {
    return layer * heads + first_head + head * head_step;
  }
  int count(std::int64_t page, std::int64_t head) const {
    return defined() && by_page[page] != nullptr ? by_page[page]->count(index_of(head)) : 0;
  }
  // From the view's first channel on. Null for the mark 0.
  const float* offset(std::int64_t page, std::int64_t head, int mark) const {
    return mark > 0 ? by_page[page]->at(index_of(head), mark) + first_channel : nullptr;
  }
};

// Larger heads are stored as they come.
inline constexpr std::int64_t kMostCenteredDim = 1024;
// How many of a write's keys are looked at for an offset.
inline constexpr int kSampledKeys = 16;

// Gives the sequence that holds `page` a new offset, if `keys` share one that it lacks.
void look_for_offset(const Converters& convert, std::span<const Line> keys,
                     const KeyOffsets& offsets, std::int64_t page, std::int64_t head);

// The mark of the offset that brings a whole key nearest to zero, or 0 if none helps.
int choose_offset(const Converters& convert, const Line& key, const KeyOffsets& offsets,
                  std::int64_t page, std::int64_t head);

}  // namespace flexattn::cache
