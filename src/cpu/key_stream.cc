#include "cpu/key_stream.h"

namespace flexattn::cpu {

void KeyStream::queue_next(const KeyTile& tile, Items next, FetchQueue& queue) const {
  queue.clear();
  if (!tile.next.empty()) {
    queue_keys(tile.next, queue);
  } else if (!next.empty()) {
    const Span keys = next.front().keys;
    KeyStream(context_, next.front())
        .queue_keys(keys.intersect({keys.begin, keys.begin + kTileKeys}), queue);
  }
}

void KeyStream::queue_joined(Side side, Span keys, std::int64_t heads, FetchQueue& queue) const {
  queue.clear();
  const plan::Rows& rows = stored_rows(side);
  const std::int64_t own = row_bytes(side);
  // What lies between the heads is fetched too, unless it is most of the memory.
  const bool close = rows.head_step >= own && rows.head_step <= 2 * own;
  const std::int64_t bytes = close ? (heads - 1) * rows.head_step + own : 0;
  keys = present(keys);
  for (Stretch stretch = first_stretch(keys); stretch.count > 0; advance(stretch, keys)) {
    const std::byte* first = row(rows, stretch);
    const std::int64_t half = rows.token_step == bytes ? 0 : stretch.count / 2;
    for (std::int64_t i = 0; i < half; ++i) {
      queue.add(first + i * rows.token_step, bytes, first + (half + i) * rows.token_step, bytes);
    }
    if (2 * half < stretch.count) {
      queue.add(first + 2 * half * rows.token_step, (stretch.count - 2 * half) * bytes);
    }
    if (side == Side::keys) {
      fetch_scales(stretch, heads);
    }
  }
}

std::int64_t KeyStream::row_bytes(Side side) const {
  const plan::Rows& k = context_.arguments.k;
  const plan::Rows& v = context_.arguments.v;
  const auto element = static_cast<std::int64_t>(size_of(k.dtype));
  const std::int64_t k_bytes = k.dim_stride == 1 ? context_.problem.qk_dim * element : 0;
  if (side == Side::keys) {
    return k_bytes;
  }
  const std::int64_t into_k =
      reinterpret_cast<std::intptr_t>(v.data) - reinterpret_cast<std::intptr_t>(k.data);
  const bool latent = into_k >= 0 && into_k < k_bytes;  // The values come with their keys.
  return v.dim_stride == 1 && !latent ? context_.problem.v_dim * element : 0;
}

void KeyStream::fetch_scales(const Stretch& stretch, std::int64_t heads) const {
  for (const plan::Rows* scales : {&context_.arguments.k_scales, &context_.arguments.v_scales}) {
    for (std::int64_t head = 0; scales->data != nullptr && head < heads; ++head) {
      const std::byte* first = row(*scales, stretch) + head * scales->head_step;
      for (std::int64_t i = 0; i < stretch.count; i += kCacheLine / sizeof(float)) {
        __builtin_prefetch(first + i * scales->token_step, 0, 2);
      }
    }
  }
}

void KeyStream::queue_keys(Span keys, FetchQueue& queue) const {
  const plan::Rows& k = context_.arguments.k;
  const plan::Rows& v = context_.arguments.v;
  const std::int64_t k_bytes = row_bytes(Side::keys);
  const std::int64_t v_bytes = row_bytes(Side::values);
  const bool gapless = k.token_step == k_bytes && (v.token_step == v_bytes || v_bytes == 0);

  keys = present(keys);
  for (Stretch stretch = first_stretch(keys); stretch.count > 0; advance(stretch, keys)) {
    const std::byte* k_row = row(k, stretch);
    const std::byte* v_row = row(v, stretch);
    const std::int64_t together = gapless ? stretch.count : 1;
    for (std::int64_t i = 0; i < stretch.count; i += together) {
      queue.add(k_row + i * k.token_step, together * k_bytes, v_row + i * v.token_step,
                together * v_bytes);
    }
    fetch_scales(stretch, 1);
  }
}

}  // namespace flexattn::cpu
