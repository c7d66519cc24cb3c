#pragma once

// A Work as a block of threads sees it: its rows, its keys and its tiles.
//
// From here on, the kernels' files follow `Config`, `ScoreMod` and `MaskMod`, which the host
// writes.
//
// Both kernels hold a matrix of N columns as tensor cores do. A warp has 16 rows. Lane l has the
// rows l / 4 and l / 4 + 8, and of each group of 8 columns the two from 2 * (l % 4). Its element
// 4 * g + 2 * r + c is column c of group g in its row r. The four lanes of a row are a quad.

#include "barriers.cuh"

namespace flexattn::cuda::kernel {

using Element = Config::Element;  // What the products multiply.
using Query = Config::Query;
using Storage = Config::Storage;

inline constexpr int kKeys = Config::kKeys;  // In a tile.
inline constexpr int kQkWidth = Config::kQkWidth;
inline constexpr int kVWidth = Config::kVWidth;
inline constexpr bool kPrecise = kSame<Element, float>;
inline constexpr bool kQuantized = sizeof(Storage) == 1;

using Scores = float[kKeys / 2];
using Sums = float[kVWidth / 2];

// The kernel's parameters, which stay in constant memory.
struct Context {
  const Launch& launch;
  const ScoreMod& score_mod;
  const MaskMod& mask_mod;
};

__forceinline__ int quad_lane() { return static_cast<int>(threadIdx.x % 4); }

// threadIdx.x, for a rare path. The compiler cannot work out what depends on it ahead of the loops,
// where that would take their registers.
__forceinline__ int late_thread() {
  int thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

// Of the thread's n-th element in one row, and where that element is among those of both rows.
__forceinline__ int column_of(int n, int lane = quad_lane()) {
  return n / 2 * 8 + n % 2 + 2 * lane;
}
__forceinline__ constexpr int element_of(int n, int r) { return n / 2 * 4 + 2 * r + n % 2; }

struct Row {
  int head;
  int token;
  i64 position;
  bool real;  // Rows past the band's end repeat its last, and are not written.
};

struct Item {
  Request request;
  Band band;
  int b;
  int head;
  int kv_head;
  int column;

  static __forceinline__ Item fetch(const Launch& launch, int index) {
    const Work work = launch.works[index];
    return {launch.requests[work.request],
            launch.bands[work.band],
            work.request,
            work.head,
            work.head / launch.group,
            work.column};
  }

  __forceinline__ const NewToken& new_token(const Launch& launch, int token) const {
    return launch.new_tokens[request.q_begin + token];
  }

  __forceinline__ Row row(const Launch& launch, int index) const {
    const u32 within = min(index, band.rows - 1);
    const u32 tokens = band.heads == 1 ? within : within / band.heads;
    const int token = band.token + tokens;
    return {static_cast<int>(head + within - tokens * band.heads), token,
            Config::kNewTokens ? new_token(launch, token).position : request.q_position + token,
            index < band.rows};
  }

  // The new token whose key this is, or -1.
  __forceinline__ int token_of(i64 key) const {
    const i64 token = key - (request.kv_len - request.q_len);
    return token >= 0 && token < request.q_len ? static_cast<int>(token) : -1;
  }

  __forceinline__ i64 key_position(const Launch& launch, i64 key) const {
    if (Config::kNewTokens && token_of(key) >= 0) {
      return new_token(launch, token_of(key)).position;
    }
    return key + launch.kv_offset;
  }

  // Whether the key may be read.
  __forceinline__ bool has_key(u32 key) const {
    return key >= static_cast<u32>(request.first_key) && key < static_cast<u32>(request.kv_len);
  }

  // A key's page or request, and its place there.
  struct Slot {
    i64 outer;
    i64 token;
  };

  __forceinline__ Slot slot(const Launch& launch, u32 key) const {
    if constexpr (Config::kPaged) {
      const u32 page = key / launch.page_size;
      return {launch.pages[request.kv_begin + page], key - page * launch.page_size};
    } else {
      return {b, request.kv_begin + key};
    }
  }

  __forceinline__ const char* key_row(const View& view, Slot at) const {
    return row_of(view, at.outer, kv_head, at.token);
  }

  __forceinline__ char* query_row(const View& view, const Row& row) const {
    return row_of(view, b, row.head, request.q_begin + row.token);
  }
};

// The thread's two rows of the band, if its warp is the `warp`-th.
struct RowPair {
  Row rows[2];

  static __forceinline__ RowPair of(const Launch& launch, const Item& item, int warp) {
    const int first = 16 * warp + static_cast<int>(threadIdx.x % 32 / 4);
    return {{item.row(launch, first), item.row(launch, first + 8)}};
  }

  __forceinline__ const Row& operator[](int r) const { return rows[r]; }
};

// See Archive.
__forceinline__ bool crosses_epoch(int last_key, int key) {
  return !kPrecise && (last_key ^ key) >= kEpochKeys;
}

// The tiles of a band, in ascending order. There is at least one.
class Walk {
 public:
  __forceinline__ explicit Walk(const Band& band)
      : next_(band.first_stretch), end_(band.end_stretch) {}

  __forceinline__ bool done() const { return stretch_.begin == stretch_.end && next_ == end_; }

  __forceinline__ Tile take(const Launch& launch) {
    if (stretch_.begin == stretch_.end) {
      stretch_ = launch.stretches[next_++];
    }
    const Tile tile = {stretch_.begin++ * kKeys, stretch_.checks};
    stretch_.checks += (tile.checks & kMarked) != 0 ? kMarkStep : 0;
    return tile;
  }

 private:
  Stretch stretch_ = {};
  int next_;
  int end_;
};

}  // namespace flexattn::cuda::kernel
