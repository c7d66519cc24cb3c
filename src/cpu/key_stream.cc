#include "cpu/key_stream.h"

#include <algorithm>

#include "core/scalar.h"

namespace flexattn::cpu {

KeyStream::KeyStream(const Context& context, const plan::WorkItem& item)
    : problem_(context.problem),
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
    std::fill_n(&values[set.end], kMostLanes, values[set.end - 1]);
  };
  for_each_stretch(
      stored, keys,
      [&, step = stored.token_step](std::int64_t key, const std::byte* row, std::int64_t count) {
        const std::byte** starts = &rows.starts[key - tile.first];
        for (std::int64_t i = 0; i < count; ++i) {
          starts[i] = row + i * step;
        }
      });
  pad(rows.starts);
  if (scales.data != nullptr) {
    for_each_stretch(
        scales, keys,
        [&, step = scales.token_step](std::int64_t key, const std::byte* row, std::int64_t count) {
          float* values = &rows.scales[key - tile.first];
          for (std::int64_t i = 0; i < count; ++i) {
            values[i] = load_as<float>(row + i * step, 0);
          }
        });
    pad(rows.scales);
  }
}

void KeyStream::queue(Side side, Span keys, Prefetcher& prefetcher) const {
  const plan::Rows& stored = side == Side::keys ? arguments_.k : arguments_.v;
  const plan::Rows& scales = side == Side::keys ? arguments_.k_scales : arguments_.v_scales;
  const std::int64_t bytes = (side == Side::keys ? problem_.qk_dim : problem_.v_dim) *
                             static_cast<std::int64_t>(size_of(stored.dtype));
  const std::int64_t from_keys = reinterpret_cast<std::intptr_t>(stored.data) -
                                 reinterpret_cast<std::intptr_t>(arguments_.k.data);
  const bool within_keys =
      side == Side::values && from_keys >= 0 &&
      from_keys < problem_.qk_dim * static_cast<std::int64_t>(size_of(stored.dtype));
  if (stored.dim_stride != 1 || within_keys) {
    return;
  }
  keys.begin = std::max(keys.begin, problem_.requests[request_].first_key);
  for_each_stretch(stored, keys,
                   [&](std::int64_t /*key*/, const std::byte* row, std::int64_t count) {
                     const std::int64_t together = stored.token_step == bytes ? count : 1;
                     for (std::int64_t i = 0; i < count; i += together) {
                       prefetcher.add(row + i * stored.token_step, together * bytes);
                     }
                   });
  // Scales are so few that they can all go at once.
  if (scales.data != nullptr) {
    for_each_stretch(scales, keys,
                     [&](std::int64_t /*key*/, const std::byte* row, std::int64_t count) {
                       for (std::int64_t i = 0; i < count; i += kMostLanes) {
                         __builtin_prefetch(row + i * scales.token_step, 0, 2);
                       }
                     });
  }
}

}  // namespace flexattn::cpu
