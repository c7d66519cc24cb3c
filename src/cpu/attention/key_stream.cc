#include "cpu/attention/key_stream.h"

namespace flexattn::cpu {

// Memory is busiest if each tile fetches as many keys as it has. So where the item's last tile is
// short, the one before it starts on the next item.
void KeyStream::queue_next(const KeyTile& tile, Items next, FetchQueue& queue) const {
  const auto ahead_of = [&](std::int64_t key) { return key + kTileKeys - keys_.end; };
  Span early{keys_.begin < tile.first ? ahead_of(tile.first) : 0, kTileKeys};
  if (!tile.next.empty()) {
    early = {0, ahead_of(tile.first + kTileKeys)};
  } else if (keys_.end > tile.first + kTileKeys) {
    early.begin = 0;
  }
  for (const Side side : {Side::keys, Side::values}) {
    queue_rows(side, tile.next, 1, queue);
    if (!next.empty() && !early.empty()) {
      KeyStream(context_, next.front()).queue_first(side, early, 1, queue);
    }
  }
}

void KeyStream::queue_rows(Side side, Span keys, std::int64_t heads, FetchQueue& queue) const {
  keys = present(keys);
  if (keys.empty()) {
    return;
  }
  const plan::Rows& rows = stored_rows(side);
  const std::int64_t own = row_bytes(side);
  // What lies between the heads is fetched too, unless it is most of the memory.
  const bool close = heads == 1 || (rows.head_step >= own && rows.head_step <= 2 * own);
  const std::int64_t bytes = close ? (heads - 1) * rows.head_step + own : 0;
  if (has_lone_keys() && rows.dim_stride == 1 && context_.arguments.k_scales.data == nullptr &&
      context_.arguments.v_scales.data == nullptr) {
    for_lone_rows(rows, keys, [&](const std::byte* first) { queue.add(first, bytes); });
    return;
  }
  for (Stretch stretch = first_stretch(keys); stretch.count > 0; advance(stretch, keys)) {
    const std::byte* first = row(rows, stretch);
    if (rows.dim_stride > 1 && rows.token_step == bytes_of(rows.dtype, 1) && heads == 1) {
      queue_columns(side, first, stretch.count, queue);
    }
    const std::int64_t together = rows.token_step == bytes || bytes == 0 ? stretch.count : 1;
    for (std::int64_t i = 0; i < stretch.count; i += together) {
      queue.add(first + i * rows.token_step, together * bytes);
    }
    if (side == Side::keys) {
      fetch_scales(stretch, heads);
    }
  }
}

void KeyStream::queue_columns(Side side, const std::byte* first, std::int64_t keys,
                              FetchQueue& queue) const {
  const plan::Rows& rows = stored_rows(side);
  const std::int64_t step = bytes_of(rows.dtype, rows.dim_stride);
  for (std::int64_t d = 0; d < row_size(side); ++d) {
    queue.add(first + d * step, keys * rows.token_step);
  }
}

std::int64_t KeyStream::row_bytes(Side side) const {
  const plan::Rows& k = context_.arguments.k;
  const plan::Rows& v = context_.arguments.v;
  const std::int64_t k_bytes = k.dim_stride == 1 ? bytes_of(k.dtype, context_.problem.qk_dim) : 0;
  if (side == Side::keys) {
    return k_bytes;
  }
  const std::int64_t into_k =
      reinterpret_cast<std::intptr_t>(v.data) - reinterpret_cast<std::intptr_t>(k.data);
  const bool latent = into_k >= 0 && into_k < k_bytes;  // The values come with their keys.
  return v.dim_stride == 1 && !latent ? bytes_of(v.dtype, context_.problem.v_dim) : 0;
}

void KeyStream::fetch_scales(const Stretch& stretch, std::int64_t heads) const {
  for (const plan::Rows* scales : {&context_.arguments.k_scales, &context_.arguments.v_scales}) {
    for (std::int64_t head = 0; scales->data != nullptr && head < heads; ++head) {
      fetch_scales(row(*scales, stretch) + head * scales->head_step, scales->token_step,
                   stretch.count);
    }
  }
}

}  // namespace flexattn::cpu
