#include "plan/key_split.h"

#include <algorithm>
#include <bit>
#include <iterator>

#include "plan/work.h"

namespace flexattn::plan {
namespace {

// A part must be long enough to hide the cost of its partial result, which grows with its rows. It
// is shorter than kLongPart only where a request has too few KV heads to keep a machine busy.
constexpr std::int64_t kLongPart = 2048;
constexpr std::int64_t kPartKeysPerKvHead = 768;
constexpr std::int64_t kPartKeysPerRow = 96;

// Equal parts balance if the threads divide their number, and most servers have a power of two of
// cores or three times one. The last of these and kMostPartialRows bound a KV head's partial
// results, whatever the lengths.
constexpr std::int64_t kPartCounts[] = {1, 2, 4, 8, 12, 24, 48, 96, 192, 384};
constexpr std::int64_t kMostParts = *std::rbegin(kPartCounts);
constexpr std::int64_t kMostPartialRows = 8192;

// So many parts are worth making equal, off kSplitGrid.
constexpr std::int64_t kManyParts = 24;

// A thread that takes two short parts starts twice. So a long one gets this many keys more.
constexpr std::int64_t kExtraKeys = 32;

// Adds at most a 32nd, or up to a kernel's group of keys.
std::int64_t round_finely(std::int64_t length) {
  const auto step = std::bit_floor(static_cast<std::uint64_t>(length / 32));
  return round_up(length, std::clamp<std::int64_t>(static_cast<std::int64_t>(step), 8, kSplitGrid));
}

}  // namespace

std::int64_t KeySplit::longest_part(std::int64_t kv_heads, std::int64_t rows) {
  return std::min(std::max(kPartKeysPerKvHead * kv_heads, kPartKeysPerRow * rows), kLongPart);
}

KeySplit::KeySplit(Span keys, std::int64_t kv_heads, std::int64_t rows, bool gaps)
    : keys_(keys), tail_(keys.end) {
  const std::int64_t most = std::max<std::int64_t>(kMostPartialRows / rows, 1);
  const std::int64_t wanted =
      std::min(ceil_div(keys.size(), gaps ? kLongPart : longest_part(kv_heads, rows)), kMostParts);
  const std::int64_t parts = std::min(*std::ranges::lower_bound(kPartCounts, wanted), most);
  const std::int64_t length = std::max<std::int64_t>(ceil_div(keys.size(), parts), 1);
  if (gaps || parts < kManyParts) {
    length_ = round_up(length, kSplitGrid);  // Where a mask's blocks probably lie.
  } else if (parts * kv_heads >= kMostParts || parts + parts / 3 > most) {
    length_ = round_finely(length);
  } else {
    // Halving the last third lets 128 threads share 192 parts evenly too, for instance.
    const std::int64_t whole = parts - parts / 3;
    length_ = round_finely(length + kExtraKeys);
    tail_ = keys.begin + whole * length_;
    tail_length_ = round_finely(ceil_div(keys.end - tail_, 2 * (parts / 3)));
  }
}

}  // namespace flexattn::plan
