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

// A request by itself should make this many pieces of work, of KV heads, parts and rows.
constexpr std::int64_t kWantedPieces = 64;
constexpr std::int64_t kPieceRows = 32;

// The shortest part that costs one thread next to nothing.
std::int64_t shortest_part(const KeyReaders& readers) {
  constexpr std::int64_t kLeastKeys = 256;
  constexpr std::int64_t kLeastValues = 49152;
  constexpr std::int64_t kFreeRows = 8;
  constexpr std::int64_t kKeysPerRow = 64;
  if (readers.kind != KeyReaders::Kind::decoded) {
    // A slice of one wide vector runs at half speed, so few queries would sooner have more parts.
    const bool wide =
        readers.kind == KeyReaders::Kind::few_queries && 2 * readers.vector_rows >= kPieceRows;
    return kLongPart / (wide ? 4 : 2);
  }
  return std::clamp(std::max(kLeastValues / std::max<std::int64_t>(readers.row_size, 1),
                             readers.rows > kFreeRows ? kKeysPerRow * readers.rows : 0),
                    kLeastKeys, kLongPart / 2);
}

// Only the decode kernel's rows cannot be cut apart.
std::int64_t parts_to_fill_a_machine(std::int64_t keys, const KeyReaders& readers) {
  const std::int64_t row_pieces =
      readers.kind == KeyReaders::Kind::decoded ? 1 : ceil_div(readers.rows, kPieceRows);
  const std::int64_t shortest = shortest_part(readers);
  return std::min(ceil_div(kWantedPieces, readers.kv_heads * row_pieces),
                  (keys + shortest / 4) / shortest);
}

// Many queries have rows enough for a machine of any size.
std::int64_t parts_for_length(std::int64_t keys, const KeyReaders& readers, bool gaps) {
  const std::int64_t longest = std::min(
      std::max(kPartKeysPerKvHead * readers.kv_heads, kPartKeysPerRow * readers.rows), kLongPart);
  const std::int64_t wanted = std::min(ceil_div(keys, gaps ? kLongPart : longest), kMostParts);
  return readers.kind == KeyReaders::Kind::many_queries
             ? 1
             : *std::ranges::lower_bound(kPartCounts, wanted);
}

}  // namespace

bool KeySplit::may_split(std::int64_t keys, const KeyReaders& readers) {
  return parts_to_fill_a_machine(keys, readers) > 1 || parts_for_length(keys, readers, false) > 1;
}

KeySplit::KeySplit(Span keys, const KeyReaders& readers, bool gaps) : keys_(keys), tail_(keys.end) {
  const std::int64_t most = std::max<std::int64_t>(kMostPartialRows / readers.rows, 1);
  const std::int64_t for_length = parts_for_length(keys.size(), readers, gaps);
  const std::int64_t parts =
      std::min(std::max(for_length, parts_to_fill_a_machine(keys.size(), readers)), most);
  const std::int64_t length = std::max<std::int64_t>(ceil_div(keys.size(), parts), 1);
  if (parts > for_length) {
    // Whole tiles, with a few keys left over rather than a tile more for each part.
    length_ =
        round_up(std::max<std::int64_t>(length - (parts < most ? kSplitGrid / 2 / parts : 0), 1),
                 kSplitGrid);
  } else if (gaps || parts < kManyParts) {
    length_ = round_up(length, kSplitGrid);  // Where a mask's blocks probably lie.
  } else if (parts * readers.kv_heads >= kMostParts || parts + parts / 3 > most) {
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
