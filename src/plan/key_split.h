#pragma once

// Where a request's keys are split. The bits of its result depend on that, so it must not depend
// on the thread count or on other requests, and has to suit any machine.

#include <cstdint>

#include "core/math.h"

namespace flexattn::plan {

// The rows of a request that read each of its KV heads.
struct KeyReaders {
  enum class Kind : std::uint8_t { decoded, few_queries, many_queries };

  Kind kind = Kind::decoded;
  std::int64_t kv_heads = 1;
  std::int64_t rows = 1;
  std::int64_t row_size = 1;  // The two head sizes together.
  std::int64_t vector_rows = 1;
};

class KeySplit {
 public:
  // `keys` begin at a multiple of kSplitGrid. With `gaps`, the rows skip many of them.
  KeySplit(Span keys, const KeyReaders& readers, bool gaps);

  // False if so many keys, or fewer, stay whole.
  static bool may_split(std::int64_t keys, const KeyReaders& readers);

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
