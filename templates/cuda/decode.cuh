#pragma once

// The kernel for requests with at most kDecodeRows rows for each KV head, on any GPU. Their time
// goes to reading keys, and widening those that are quantized.
//
// A block takes one Work, which is one part of the keys or, if Launch::whole, each in turn. Every
// warp has all the rows and every fourth tile, which it copies for itself, so no warp waits for
// another until a part ends. It asks for the next keys as soon as it has the scores, and for the
// next values as soon as it has used the last.

#include "decode_sums.cuh"
#include "decode_tiles.cuh"

namespace flexattn::cuda::kernel {

inline constexpr int kWarps = kGroupThreads / 32;
// Those of a warp's rows that are one of each thread's two.
inline constexpr int kHalfRows = kDecodeRows / 2;

struct HalfResults {
  float sums[kHalfRows][kVWidth + 8];  // The padding spreads the rows over the banks.
  Totals totals[kHalfRows];
};

struct WarpMemory {
  StoredTile<kQkWidth> keys;
  union {
    StoredTile<kVWidth> values;
    HalfResults results;
  };
};

struct Shared {
  char queries[tile_bytes(kDecodeRows, kQkWidth)];
  WarpMemory warps[kWarps];
  // Of the parts so far.
  float sums[kDecodeRows][kVWidth];
  Totals totals[kDecodeRows];
};
static_assert(sizeof(Shared) <= Config::kSharedBytes);

// A warp's tiles among some stretches. It goes by their keys, so that hidden tiles move no others.
class WarpWalk {
 public:
  __forceinline__ WarpWalk(int first_stretch, int end_stretch, int warp)
      : next_(first_stretch), end_(end_stretch), warp_(warp) {}

  // A negative key means that there are no more.
  __forceinline__ Tile take(const Launch& launch) {
    stretch_.begin += kWarps;
#pragma unroll 1
    while (stretch_.begin >= stretch_.end) {
      if (next_ >= end_) {
        next_ = end_ + 1;
        return {-1};
      }
      stretch_ = launch.stretches[next_++];
      stretch_.begin += (warp_ - stretch_.begin) & kWarps - 1;
    }
    return {stretch_.begin * kKeys, stretch_.checks};
  }

  // Whether the last tile was one, and came before this stretch.
  __forceinline__ bool is_before(int stretch) const { return next_ <= stretch; }

 private:
  Stretch stretch_ = {};
  int next_;
  int end_;
  int warp_;
};

// The whole block calls its functions. For `again`, see non_finite.cuh.
class Decoder {
 public:
  __forceinline__ Decoder(const Context& context, Shared& shared, bool again)
      : context_(context),
        launch_(context.launch),
        shared_(shared),
        warp_(__shfl_sync(kAllLanes, group_warp(), 0)),
        own_(shared.warps[warp_]),
        item_(Item::fetch(launch_, static_cast<int>(blockIdx.x))),
        again_(again) {}

  // Returns whether this thread's sums are finite.
  __forceinline__ bool run() {
    if (warp_ == 0) {
      stage_queries<kDecodeRows, 32>(launch_, item_, 0, 0, shared_.queries);
    }
    end_copy_group();
    // The bands of a request's parts follow each other, and so do their stretches.
    const int parts = launch_.whole ? item_.request.parts : 1;
    const Band* const bands = launch_.bands + launch_.works[blockIdx.x].band;
    WarpWalk walk(item_.band.first_stretch, bands[parts - 1].end_stretch, warp_);
    Tile tile = walk.take(launch_);
    request_keys(tile);
    const RowPair rows = RowPair::of(launch_, item_, 0);
    salts_ = Salts::of(launch_, item_, rows);
#pragma unroll 1
    for (int part = 0; part < parts; ++part) {
      const int end = bands[part].end_stretch;
      request_values(walk.is_before(end) ? tile : Tile{-1});
      if (part == 0) {
        await_copy_groups<2>();
        __syncthreads();
      }
      Softmax softmax;
      DecodeProducts products;
      NonFiniteSums left_out;
#pragma unroll 1
      while (walk.is_before(end)) {
        const Tile next = walk.take(launch_);
        take_tile(tile, next, rows, softmax, products, left_out);
        request_values(walk.is_before(end) ? next : Tile{-1});
        tile = next;
      }
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (r * kHalfRows < item_.band.rows) {
          publish(r, softmax, products, left_out);
          __syncthreads();
          join_warps(r * kHalfRows, part, part == parts - 1);
          __syncthreads();
        }
      }
    }
    return finite_;
  }

 private:
  // Each is one group of copies, even without a tile.
  __forceinline__ void request_keys(Tile tile) {
    if (tile.key >= 0) {
      own_.keys.request(launch_, item_, tile.key, launch_.k, launch_.k_scales, launch_.qk_dim);
    }
    end_copy_group();
  }
  __forceinline__ void request_values(Tile tile) {
    if (tile.key >= 0) {
      own_.values.request(launch_, item_, tile.key, launch_.v, launch_.v_scales, launch_.v_dim);
    }
    end_copy_group();
  }

  __forceinline__ void take_tile(Tile tile, Tile next, const RowPair& rows, Softmax& softmax,
                                 DecodeProducts& products, NonFiniteSums& left_out) {
    const Visible visible = work_out_visible(context_, item_, rows, tile);
    const KeyWords words(launch_, item_, tile.key);
    Scores scores = {};
    await_copy_groups<1>();
    products.add_scores(shared_.queries, own_.keys, scores);
    __syncwarp();
    request_keys(next);
    modify(context_, item_, rows, tile, visible, scores);
    const bool filters = Config::kHidesKeys && rarely(again_) && may_hide_keys(tile);
    if (filters) {
      left_out.look(scores);
    }
    softmax.weigh(launch_, scores).apply(products.sums);
    salts_.drop(launch_, words, scores);
    await_copy_groups<1>();
    if (filters && own_.values.zero_non_finite()) {
      left_out.add(launch_, item_, tile.key);
    }
    products.add_values(scores, own_.values);
    __syncwarp();
  }

  // The results of each thread's row `r`.
  __forceinline__ void publish(int r, const Softmax& softmax, const DecodeProducts& products,
                               const NonFiniteSums& left_out) {
    const int row = static_cast<int>(threadIdx.x % 32 / 4);
    const Totals totals = softmax.totals(r);
    if (quad_lane() == 0) {
      own_.results.totals[row] = totals;
    }
#pragma unroll
    for (int n = 0; n < kVWidth / 4; ++n) {
      own_.results.sums[row][products.column(n)] = products.sums[element_of(n, r)];
    }
    __syncwarp();
#pragma unroll 1
    for (int n = 0; n < kVWidth / 4 && left_out.any(); ++n) {
      own_.results.sums[row][column_of(n)] += left_out[element_of(n, r)];
    }
  }

  // Of the rows from `first` on, which have been published. A warp takes a row.
  __forceinline__ void join_warps(int first, int part, bool last) {
    using Joined = RowSums<kVWidth / 32>;
    const int lane = static_cast<int>(threadIdx.x % 32);
#pragma unroll 1
    for (int row = first + warp_; row < min(item_.band.rows, first + kHalfRows); row += kWarps) {
      Joined own;
#pragma unroll
      for (const WarpMemory& warp : shared_.warps) {
        const HalfResults& results = warp.results;
        own.add(launch_, Joined::at(results.totals[row - first], results.sums[row - first] + lane));
      }
      Joined all = part > 0 ? Joined::at(shared_.totals[row], shared_.sums[row] + lane) : Joined{};
      all.add(launch_, own);
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kVWidth / 32; ++i) {
        finite_ &= fabsf(own.values[i]) < infinity();
        shared_.sums[row][lane + 32 * i] = all.values[i];
      }
      if (lane == 0) {
        shared_.totals[row] = all.totals;
      }
      if (last) {
        all.write(launch_, item_, item_.row(launch_, row), lane,
                  !launch_.whole && item_.request.parts > 1);
      }
    }
  }

  const Context& context_;
  const Launch& launch_;
  Shared& shared_;
  int warp_;
  WarpMemory& own_;
  Item item_;
  Salts salts_;
  bool again_;
  bool finite_ = true;
};

extern "C" __global__ void __launch_bounds__(kGroupThreads, Config::kResidentBlocks)
    attend(const __grid_constant__ Launch launch, const __grid_constant__ ScoreMod score_mod,
           const __grid_constant__ MaskMod mask_mod) {
  extern __shared__ __align__(kPanelBytes) char memory[];
  admit_next_kernel();
  const Context context = {launch, score_mod, mask_mod};
  bool again = false;
#pragma unroll 1
  do {
    const bool finite = Decoder(context, *reinterpret_cast<Shared*>(memory), again).run();
    again = Config::kHidesKeys && in_any_thread(!finite && !again);
  } while (again);
}

}  // namespace flexattn::cuda::kernel
