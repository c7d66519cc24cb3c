#pragma once

// The steps that a work of either sweep takes, in order.

#include "backward_launch.cuh"
#include "item.cuh"

namespace flexattn::cuda::kernel {

inline constexpr int kTileSide = Config::kSlabs * kSquareSide;

// A band of queries, as in Band and Work, and the keys from `key` on.
struct ListedTile {
  int b;
  int kv_head;
  int head;
  int token;
  int rows;
  int heads;
  int key;
  int checks;

  __forceinline__ Item item(const Launch& launch) const {
    const Band band = {.token = token, .rows = rows, .heads = Backward::kFolds ? heads : 1};
    return {launch.requests[b], band, b, head, kv_head, 0};
  }

  // What decides the visible pairs of one square. A marked one's index is that of its SquareMark.
  __forceinline__ int checks_of(const Launch& launch, const BackwardLaunch& backward,
                                int query_slab, int key_slab) const {
    if (Config::kSlabs > 1 &&
        (query_slab * kSquareSide >= rows ||
         (checks != 0 && key_slab * kSquareSide >= launch.requests[b].kv_len - key))) {
      return kHidden;
    }
    if (!MaskMod::kDefined || (checks & kMarked) == 0) {
      return checks;
    }
    const u32 mark = static_cast<u32>(checks) / kMarkStep;
    return backward.square_marks[(mark * Config::kSlabs + query_slab) * Config::kSlabs + key_slab]
        .checks;
  }
};

// The tiles of keys that a band of queries sees.
class KeyWalk {
 public:
  static constexpr bool kOwnsKeys = false;

  ListedTile tile;  // The last that was taken.
  int segment;

  __forceinline__ KeyWalk(const Launch& launch, const BackwardLaunch& /*backward*/, int index)
      : launch_(launch) {
    const Work work = launch.works[index];
    const Band band = launch.bands[work.band];
    tile = {work.request, work.head / launch.group, work.head, band.token, band.rows, band.heads};
    segment = launch.segments[work.request];
    next_ = band.first_stretch;
    end_ = band.end_stretch;
  }

  __forceinline__ bool done() const { return stretch_.begin == stretch_.end && next_ == end_; }
  static __forceinline__ bool in_last_request() { return true; }
  static __forceinline__ void next_request() {}

  // Takes from 1 to `most` tiles, and returns how many. `tile` is then the first of them.
  __forceinline__ int take(int most) {
    if (stretch_.begin == stretch_.end) {
      stretch_ = launch_.stretches[next_++];
    }
    tile.key = stretch_.begin * kTileSide;
    tile.checks = stretch_.checks;
    const int count = most == 1 ? 1 : min(most, stretch_.end - stretch_.begin);
    stretch_.begin += count;
    stretch_.checks += (tile.checks & kMarked) != 0 ? count * kMarkStep : 0;
    return count;
  }

 private:
  const Launch& launch_;
  Stretch stretch_ = {};
  int next_;
  int end_;
};

// The bands of queries that see a tile of keys, as KeyWalk. The last come first, since under a
// causal mask all blocks then read the same queries at about the same time.
class QueryWalk {
 public:
  static constexpr bool kOwnsKeys = true;

  ListedTile tile;
  int segment;

  __forceinline__ QueryWalk(const Launch& launch, const BackwardLaunch& backward, int index)
      : launch_(launch), lists_(backward.key_lists) {
    const KeyWork work = lists_.works[index];
    tile = {.b = work.request, .kv_head = work.kv_head, .key = work.tile * kTileSide};
    segment = work.segment;
    last_request_ = work.request + work.requests - 1;
    open_list();
  }

  __forceinline__ bool done() const { return stretch_.begin == stretch_.end && next_ == first_; }
  __forceinline__ bool in_last_request() const { return tile.b == last_request_; }
  __forceinline__ void next_request() {
    ++tile.b;
    open_list();
  }

  __forceinline__ int take(int most) {
    if (stretch_.begin == stretch_.end) {
      stretch_ = lists_.stretches[--next_];
    }
    const KeyPlanes& planes = lists_.planes[tile.b];
    tile.head = tile.kv_head * launch_.group + stretch_.head + repeat_;
    tile.heads = min(planes.band_heads, launch_.group - stretch_.head);
    tile.token = (stretch_.end - 1) * planes.band_tokens;
    tile.rows = tile.heads * min(launch_.requests[tile.b].q_len - tile.token, planes.band_tokens);
    tile.checks = stretch_.checks;
    const int count =
        most == 1 ? 1 : min(most, (stretch_.end - stretch_.begin) * stretch_.repeats - repeat_);
    repeat_ += count;
    const int bands = most == 1 ? repeat_ == stretch_.repeats : repeat_ / stretch_.repeats;
    stretch_.end -= bands;
    repeat_ -= bands * stretch_.repeats;
    return count;
  }

 private:
  __forceinline__ void open_list() {
    const KeyPlanes& planes = lists_.planes[tile.b];
    first_ = next_ = 0;
    if (const int index = tile.key / kTileSide; index < planes.tiles) {
      const int list = planes.first + tile.kv_head * planes.head_step + index;
      first_ = lists_.starts[list];
      next_ = lists_.starts[list + 1];
    }
  }

  const Launch& launch_;
  const KeyLists& lists_;
  QueryStretch stretch_ = {};
  int repeat_ = 0;
  int first_;
  int next_;
  int last_request_;
};

// One slab of the side that a work does not own.
struct Step {
  ListedTile tile;
  int slab;
  bool fresh;  // It begins a segment, other than the first.
};

// The steps of one part of a work, or of all of it if `whole`. They come request by request.
template <class Walk>
class Route {
 public:
  __forceinline__ Route(const Launch& launch, const BackwardLaunch& backward, int work, int part,
                        bool whole)
      : walk_(launch, backward, work),
        whole_(whole),
        skipped_(whole ? 0 : part * walk_.segment),
        left_(walk_.segment) {
    skip();
  }

  // Only what it says of the work's own side holds.
  __forceinline__ const ListedTile& own() const { return walk_.tile; }

  // With this request.
  __forceinline__ bool done() const { return slab_ == 0 && (walk_.done() || spent()); }
  __forceinline__ bool in_last_request() const { return walk_.in_last_request() || spent(); }
  __forceinline__ void next_request() {
    walk_.next_request();
    skip();
  }

  __forceinline__ Step take() {
    const int slab = slab_;
    const bool fresh = slab == 0 && left_ == 0;
    if (slab == 0) {
      walk_.take(1);
      left_ = (fresh ? walk_.segment : left_) - 1;
    }
    slab_ = (slab + 1) % Config::kSlabs;
    return {walk_.tile, slab, fresh};
  }

  static __forceinline__ int checks_of(const Launch& launch, const BackwardLaunch& backward,
                                       const Step& step, int own_slab) {
    return Walk::kOwnsKeys ? step.tile.checks_of(launch, backward, step.slab, own_slab)
                           : step.tile.checks_of(launch, backward, own_slab, step.slab);
  }

 private:
  __forceinline__ bool spent() const { return !whole_ && left_ == 0; }

  __forceinline__ void skip() {
    while (rarely(skipped_ > 0 && !walk_.done())) {
      skipped_ -= walk_.take(skipped_);
    }
  }

  Walk walk_;
  bool whole_;
  int skipped_;  // Tiles of earlier parts that are still to come.
  int left_;     // Tiles of the segment.
  int slab_ = 0;
};

}  // namespace flexattn::cuda::kernel
