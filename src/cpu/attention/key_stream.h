#pragma once

// Where an item's keys and values lie, be they dense, packed or paged.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "core/scalar.h"
#include "cpu/attention/panels.h"
#include "cpu/engines/prefetcher.h"

namespace flexattn::cpu {

enum class Side : std::uint8_t { keys, values };

class KeyStream {
 public:
  KeyStream(const Context& context, const plan::WorkItem& item)
      : context_(context),
        request_(item.request),
        kv_head_(item.heads.begin / context.problem.group()),
        keys_(item.keys),
        map_(context.selected.map_of(item)) {}

  // Sets the rows of `keys`, in the tile that starts at `first`. Those before the request's first
  // key are hidden and may be gone, so they repeat it. It is inlined to use its caller's vectors.
  [[gnu::always_inline]] void locate(Side side, std::int64_t first, Span keys,
                                     TileRows& rows) const {
    const plan::Rows& stored = stored_rows(side);
    rows.size = row_size(side);
    rows.stride = stored.dim_stride;
    rows.dtype = stored.dtype;
    if (has_lone_keys()) {
      const Span own = present(keys.shifted(first));
      const std::byte** to = rows.starts.data() + (own.begin - first);
      for_lone_rows(stored, own, [&](const std::byte* start) { *to++ = start; });
      pad(keys, own.shifted(-first), rows.starts.data());
      return;
    }
    fill(first, keys, rows.starts.data(),
         [&](const Stretch& stretch, const std::byte** to) __attribute__((always_inline)) {
           fill_addresses(row(stored, stretch), stored.token_step, stretch.count, to);
         });
  }

  // The same for their scales, if they have any. It may also fetch those of the next head.
  [[gnu::always_inline]] void read_scales(Side side, std::int64_t first, Span keys, TileRows& rows,
                                          bool fetches = false) const {
    const plan::Rows& scales =
        side == Side::keys ? context_.arguments.k_scales : context_.arguments.v_scales;
    if (scales.data != nullptr) {
      fill(first, keys, rows.scales.data(),
           [&](const Stretch& stretch, float* to) __attribute__((always_inline)) {
             const std::byte* own = row(scales, stretch);
             copy_scales(own, scales.token_step, stretch.count, to);
             if (fetches) {
               fetch_scales(own + scales.head_step, scales.token_step, stretch.count);
             }
           });
    }
  }

  // Which of its sequence's offsets each of them was stored without.
  void read_marks(const cache::KeyOffsets& offsets, std::int64_t first, Span keys,
                  std::uint8_t* marks) const {
    fill(first, keys, marks, [&](const Stretch& stretch, std::uint8_t* to) {
      const std::int64_t page = context_.problem.pages[stretch.place.page];
      std::copy_n(offsets.marks_of(page, kv_head_) + stretch.place.slot, stretch.count, to);
    });
  }

  // Queues the tile after `tile`: after the last, the first of `next`.
  void queue_next(const KeyTile& tile, Items next, FetchQueue& queue) const;

  // Queues one side of `keys`, which count from the request's first, for this KV head and the
  // `heads - 1` that lie after it.
  void queue_rows(Side side, Span keys, std::int64_t heads, FetchQueue& queue) const;

  // The same for keys that count from the item's first.
  void queue_first(Side side, Span keys, std::int64_t heads, FetchQueue& queue) const {
    queue_rows(side, keys.shifted(keys_.begin).intersect(keys_), heads, queue);
  }

  std::int64_t head_step(Side side) const { return stored_rows(side).head_step; }

 private:
  // Keys whose rows are evenly spaced: those of a page, consecutive picked rows, or all of them.
  struct Stretch {
    std::int64_t key;
    std::int64_t count;
    plan::KeyPlace place;
  };

  const plan::Request& request() const { return context_.problem.requests[request_]; }

  Span present(Span keys) const {
    return keys.intersect(map_.defined() ? map_.present : Span{request().first_key, kMaxPosition});
  }

  // Each key was selected by itself, so stretches would cost more than its products.
  bool has_lone_keys() const { return map_.defined() && map_.block == 1; }

  template <class Visit>
  [[gnu::always_inline]] void for_lone_rows(const plan::Rows& rows, Span keys,
                                            const Visit& visit) const {
    const plan::Problem& problem = context_.problem;
    const std::int32_t* const selected = map_.blocks;
    if (problem.page_size > 0) {
      for (std::int64_t key = keys.begin; key < keys.end; ++key) {
        visit(problem.key_row(rows, request_, kv_head_, selected[key]));
      }
      return;
    }
    const std::byte* const start = problem.key_row(rows, request_, kv_head_, 0);
    for (std::int64_t key = keys.begin, step = rows.token_step; key < keys.end; ++key) {
      visit(start + selected[key] * step);
    }
  }

  Stretch stretch_from(Span keys, plan::KeyPlace place) const {
    const plan::Problem& problem = context_.problem;
    if (problem.page_size == 0 || keys.empty()) {
      return {keys.begin, keys.size(), place};
    }
    const std::int64_t most =
        problem.picks_rows ? problem.following[place.page] : problem.page_size - place.slot;
    return {keys.begin, std::min(keys.size(), most), place};
  }

  Stretch first_stretch(Span keys) const {
    const Span real = map_.first_stretch(keys);
    return stretch_from(Span{0, real.size()}.shifted(keys.begin),
                        context_.problem.key_place(request_, real.begin));
  }

  void advance(Stretch& stretch, Span keys) const {
    if (map_.defined() || stretch.key < request().gap.end) {
      stretch = first_stretch({stretch.key + stretch.count, keys.end});
      return;
    }
    const std::int64_t pages = context_.problem.picks_rows ? stretch.count : 1;
    stretch =
        stretch_from({stretch.key + stretch.count, keys.end}, {stretch.place.page + pages, 0});
  }

  const std::byte* row(const plan::Rows& rows, const Stretch& stretch) const {
    return context_.problem.key_row(rows, request_, kv_head_, stretch.place);
  }

  [[gnu::always_inline]] static void fill_addresses(const std::byte* first, std::int64_t step,
                                                    std::int64_t count, const std::byte** to) {
    for (std::int64_t i = 0, offset = 0; i < count; ++i, offset += step) {
      to[i] = first + offset;
    }
  }

  [[gnu::always_inline]] static void copy_scales(const std::byte* first, std::int64_t step,
                                                 std::int64_t count, float* to) {
    constexpr std::int64_t kPiece = 8;  // Of a fixed size, which needs no call.
    std::int64_t i = 0;
    for (; step == sizeof(float) && i + kPiece <= count; i += kPiece) {
      std::memcpy(to + i, first + i * step, kPiece * sizeof(float));
    }
    for (; i < count; ++i) {
      to[i] = load_as<float>(first + i * step, 0);
    }
  }

  [[gnu::always_inline]] static void fetch_scales(const std::byte* first, std::int64_t step,
                                                  std::int64_t count) {
    for (std::int64_t i = 0; i < count; i += kCacheLine / sizeof(float)) {
      prefetch(first + i * step);
    }
  }

  template <class T, class Set>
  [[gnu::always_inline]] void fill(std::int64_t first, Span seen, T* values, const Set& set) const {
    const Span keys = present(seen.shifted(first));
    for (Stretch stretch = first_stretch(keys); stretch.count > 0; advance(stretch, keys)) {
      set(stretch, values + (stretch.key - first));
    }
    pad(seen, keys.shifted(-first), values);
  }

  template <class T>
  [[gnu::always_inline]] static void pad(Span seen, Span done, T* values) {
    std::fill(values + seen.begin, values + done.begin, T{values[done.begin]});
    std::fill_n(values + done.end, TileRows::kPadding, T{values[done.end - 1]});
  }

  const plan::Rows& stored_rows(Side side) const {
    return side == Side::keys ? context_.arguments.k : context_.arguments.v;
  }

  std::int64_t row_size(Side side) const {
    return side == Side::keys ? context_.problem.qk_dim : context_.problem.v_dim;
  }

  // For keys that are stored `[dim, len]`.
  void queue_columns(Side side, const std::byte* first, std::int64_t keys, FetchQueue& queue) const;
  // What is worth fetching of a row.
  std::int64_t row_bytes(Side side) const;
  void fetch_scales(const Stretch& stretch, std::int64_t heads) const;

  const Context& context_;
  std::int64_t request_;
  std::int64_t kv_head_;
  Span keys_;
  KeyMap map_;
};

}  // namespace flexattn::cpu
