#pragma once

// What the values of an additive mask say, found at the speed of reading them.

#include <cstdint>
#include <span>

#include "core/math.h"
#include "flexattn/tensor.h"

namespace flexattn::mask {

inline constexpr std::int64_t kAdditiveQueryBlock = 16;
inline constexpr std::int64_t kAdditiveKeyBlock = 32;

// What some values hold, as flags.
inline constexpr std::uint8_t kShows = 1;  // One is not -inf.
inline constexpr std::uint8_t kHides = 2;  // One is -inf.
inline constexpr std::uint8_t kAdds = 4;   // One is neither that nor 0.

// `values` is [batch, heads, q_len, kv_len]. From this key on, batch entry `b` hides every key.
std::int64_t shown_length(const Tensor& values, std::int64_t b);

// Sets the flags of each block of the first `length` keys, over some queries of one head.
void scan_blocks(const Tensor& values, std::int64_t b, std::int64_t head, Span queries,
                 std::int64_t length, std::span<std::uint8_t> flags);

}  // namespace flexattn::mask
