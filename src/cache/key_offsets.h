#pragma once

// A constant offset in some channels of a sequence's keys, as a projection's bias gives, takes up
// the range of their codes. So a quantized key is stored less one of its sequence's few offsets, if
// that brings it nearer to zero, and its row's mark says which. Ordinary keys have none.
//
// An offset is made of one key, its origin, and serves no earlier one. So what a key is stored as
// depends neither on later keys nor on how they were cut into steps.

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "core/convert.h"

namespace flexattn::cache {

inline constexpr int kMostOffsets = 3;

// One sequence's, for each KV head of each layer, in the order of their origins. They are only ever
// added to, so those of a sequence's last page serve its earlier pages too, whoever wrote them. A
// sequence that loses an origin goes on with a copy.
class SequenceOffsets {
 public:
  SequenceOffsets(std::int64_t heads, std::int64_t dim);

  int count(std::int64_t head) const { return heads_[head].count; }
  // How many have their origin before `position`.
  int count_before(std::int64_t head, std::int64_t position) const;
  bool has_any_from(std::int64_t position) const;

  // Marks count from 1.
  const float* at(std::int64_t head, int mark) const {
    return &values_[(head * kMostOffsets + mark - 1) * dim_];
  }
  std::int64_t origin(std::int64_t head, int mark) const { return heads_[head].origins[mark - 1]; }

  // Room for the next, of which there must be some. It counts once it is added.
  float* next(std::int64_t head) { return const_cast<float*>(at(head, count(head) + 1)); }
  void add(std::int64_t head, std::int64_t origin) {
    heads_[head].origins[heads_[head].count++] = static_cast<std::int32_t>(origin);
  }

  void clear();
  // Takes what serves `other`'s first `length` tokens, and after them those that lay `moved`
  // further.
  void copy_from(const SequenceOffsets& other, std::int64_t length,
                 std::span<const std::int64_t> moved = {});

 private:
  struct Head {
    int count = 0;
    std::array<std::int32_t, kMostOffsets> origins{};
  };

  std::int64_t dim_;
  std::vector<Head> heads_;
  std::unique_ptr<float[]> values_;  // Untouched until they are needed.
};

// What the sequence that last wrote to a page has left there.
struct PageOffsets {
  std::shared_ptr<SequenceOffsets> offsets;
  std::int64_t first_position = 0;
  std::int64_t start = 0;  // The position of the sequence's first token.
};

// The offsets of a view of one layer's keys, which may have only some of the heads and channels.
struct KeyOffsets {
  const PageOffsets* by_page = nullptr;  // Null if the view has none.
  std::uint8_t* marks = nullptr;         // [page][head][slot]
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
    return defined() && by_page[page].offsets != nullptr
               ? by_page[page].offsets->count(index_of(head))
               : 0;
  }
  // From the view's first channel on. Null for the mark 0.
  const float* offset(std::int64_t page, std::int64_t head, int mark) const {
    return mark > 0 ? by_page[page].offsets->at(index_of(head), mark) + first_channel : nullptr;
  }
};

// Larger heads are stored as they come.
inline constexpr std::int64_t kMostCenteredDim = 1024;

// Where a key goes, in a view with all of its channels.
struct KeySlot {
  std::int64_t page;
  std::int64_t place;
  std::int64_t head;
};

// Whether the key at a place in its sequence may become an origin. Looking at all would slow writes
// down.
constexpr bool may_be_origin(std::int64_t place) { return place < 8 || place % 16 == 0; }

// Gives the key's sequence a new offset, if a few channels stand out whichever it has.
void look_for_offset(const Converters& convert, const Line& key, const KeyOffsets& offsets,
                     const KeySlot& slot);

// The mark of the offset that brings a key nearest to zero, or 0 if none helps.
int choose_offset(const Converters& convert, const Line& key, const KeyOffsets& offsets,
                  const KeySlot& slot);

}  // namespace flexattn::cache
