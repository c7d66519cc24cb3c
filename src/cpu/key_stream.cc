#include "cpu/key_stream.h"

#include <algorithm>

#include "core/scalar.h"

namespace flexattn::cpu {

KeyStream::KeyStream(const Context& context, const plan::WorkItem& item)
    : context_(context),
      problem_(context.problem),
      arguments_(context.arguments),
      request_(item.request),
      kv_head_(item.heads.begin / context.problem.group()) {}

template <class Body>
void KeyStream::for_each_stretch(const plan::Rows& rows, Span keys, const Body& body) const {
  const std::int64_t page = problem_.page_size > 0 ? problem_.page_size : kMaxPosition;
  for (std::int64_t key = keys.begin; key < keys.end;) {
    const std::int64_t count = std::min(keys.end - key, page - key % page);
    body(key, problem_.key_row(rows, request_, kv_head_, key), count);
    key += count;
  }
}

void KeyStream::locate(Side side, const KeyTile& tile, KeyRows& rows) const {
  const plan::Rows& stored = side == Side::keys ? arguments_.k : arguments_.v;
  const plan::Rows& scales = side == Side::keys ? arguments_.k_scales : arguments_.v_scales;
  const Span keys = tile.seen.shifted(tile.first)
                        .intersect({problem_.requests[request_].first_key, kMaxPosition});
  const Span set = keys.shifted(-tile.first);
  const auto pad = [&](auto& values) {
    std::fill(&values[tile.seen.begin], &values[set.begin], values[set.begin]);
    std::fill_n(&values[set.end], KeyRows::kPadding, values[set.end - 1]);
  };
  for_each_stretch(
      stored, keys,
      [&, step = stored.token_step](std::int64_t key, const std::byte* row, std::int64_t count) {
        fill_addresses(row, step, std::span(rows.starts).subspan(key - tile.first, count));
      });
  pad(rows.starts);
  if (scales.data != nullptr) {
    for_each_stretch(
        scales, keys,
        [&, step = scales.token_step](std::int64_t key, const std::byte* row, std::int64_t count) {
          float* values = &rows.scales[key - tile.first];
          if (step == sizeof(float)) {
            std::memcpy(values, row, count * sizeof(float));
            return;
          }
          for (std::int64_t i = 0; i < count; ++i) {
            values[i] = load_as<float>(row + i * step, 0);
          }
        });
    pad(rows.scales);
  }
}

void KeyStream::queue(const plan::Rows& rows, std::int64_t bytes, Span keys,
                      Prefetcher& prefetcher) const {
  if (rows.data == nullptr || rows.dim_stride != 1) {
    return;
  }
  for_each_stretch(rows, keys, [&](std::int64_t /*key*/, const std::byte* row, std::int64_t count) {
    const std::int64_t together = rows.token_step == bytes ? count : 1;
    for (std::int64_t i = 0; i < count; i += together) {
      prefetcher.add(row + i * rows.token_step, together * bytes);
    }
  });
}

Prefetcher KeyStream::prefetch(const KeyTile& tile, const plan::WorkItem* next,
                               std::int64_t work) const {
  if (!tile.next.empty() || next == nullptr) {
    return prefetch(tile.next, work);
  }
  const Span first{next->keys.begin, std::min(next->keys.begin + kTileKeys, next->keys.end)};
  return KeyStream(context_, *next).prefetch(first, work);
}

Prefetcher KeyStream::prefetch(Span keys, std::int64_t work) const {
  const plan::Rows& k = arguments_.k;
  const plan::Rows& v = arguments_.v;
  const auto element = static_cast<std::int64_t>(size_of(k.dtype));
  const std::int64_t k_bytes = problem_.qk_dim * element;
  const std::int64_t v_bytes = problem_.v_dim * element;
  // Pieces of four lines keep the queue short, but must not reach far past rows that lie apart.
  const bool apart = k.token_step != k_bytes;
  Prefetcher prefetcher(!apart || k_bytes % 256 == 0 ? 2 : k_bytes % 128 == 0 ? 1 : 0);

  keys.begin = std::max(keys.begin, problem_.requests[request_].first_key);
  queue(k, k_bytes, keys, prefetcher);
  const std::int64_t into_k =
      reinterpret_cast<std::intptr_t>(v.data) - reinterpret_cast<std::intptr_t>(k.data);
  if (into_k < 0 || into_k >= k_bytes) {  // Latent values come with their keys.
    queue(v, v_bytes, keys, prefetcher);
  }
  for (const plan::Rows* scales : {&arguments_.k_scales, &arguments_.v_scales}) {
    if (scales->data != nullptr) {
      for_each_stretch(*scales, keys,
                       [&](std::int64_t /*key*/, const std::byte* row, std::int64_t count) {
                         for (std::int64_t i = 0; i < count; i += kCacheLine / sizeof(float)) {
                           __builtin_prefetch(row + i * scales->token_step, 0, 2);
                         }
                       });
    }
  }
  prefetcher.spread_over(work);
  return prefetcher;
}

}  // namespace flexattn::cpu
