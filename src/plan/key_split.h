#pragma once

// Where the keys of a request with few queries are split. The bits of its result depend on that, so
// it must not depend on the thread count or on other requests, and has to suit any machine.

#include <cstdint>

#include "core/math.h"

namespace flexattn::plan {

class KeySplit {
 public:
  // `keys` begin at a multiple of kSplitGrid, and `rows` read them. With `gaps`, those rows skip
  // many of them.
  KeySplit(Span keys, std::int64_t kv_heads, std::int64_t rows, bool gaps);

  // Up to this many keys stay whole.
  static std::int64_t longest_part(std::int64_t kv_heads, std::int64_t rows);

  // `key` is the first of all, or the end of a part.
  Span part_from(std::int64_t key) const {
    return keys_.intersect({key, key + (key < tail_ ? length_ : tail_length_)});
  }

 private:
  Span keys_;
  std::int64_t length_;
  std::int64_t tail_;  // From this key on, parts have `tail_length_`.
  std::int64_t tail_length_ = 0;
};

}  // namespace flexattn::plan
