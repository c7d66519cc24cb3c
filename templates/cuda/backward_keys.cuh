#pragma once

// The kernel that makes dK and dV. Its matrices have keys as rows and queries as columns, so its
// weights are the first operand of a product as they are.

#include "backward_steps.cuh"

namespace flexattn::cuda::kernel {

struct QueryTile {
  int token;
  int head;
  int checks;
};

// The tiles of queries that see a tile of keys. The last come first, since under a causal mask all
// blocks then read the same queries at about the same time.
class QueryWalk {
 public:
  QueryWalk() = default;
  __forceinline__ QueryWalk(const KeyLists& lists, const KeyWork& work, int b) {
    const KeyPlanes planes = lists.planes[b];
    if (work.tile < planes.tiles) {
      const int list = planes.first + work.kv_head * planes.head_step + work.tile;
      first_ = lists.starts[list];
      next_ = lists.starts[list + 1];
    }
  }

  __forceinline__ bool done() const { return stretch_.begin == stretch_.end && next_ == first_; }

  // Its head counts within the group.
  __forceinline__ QueryTile take(const KeyLists& lists) {
    if (stretch_.begin == stretch_.end) {
      stretch_ = lists.stretches[--next_];
    }
    const QueryTile tile = {(stretch_.end - 1) * kTileSide, stretch_.head + head_, stretch_.checks};
    if (++head_ == stretch_.heads) {
      head_ = 0;
      --stretch_.end;
    }
    return tile;
  }

 private:
  QueryStretch stretch_ = {};
  int head_ = 0;
  int first_ = 0;
  int next_ = 0;
};

using KeySums = GradientSums<(kQkWidth < Backward::kKeyColumns ? kQkWidth : Backward::kKeyColumns)>;
using ValueSums = GradientSums<(kVWidth < Backward::kKeyColumns ? kVWidth : Backward::kKeyColumns)>;

template <bool kCareful>
class KeySide {
 public:
  __forceinline__ KeySide(const Context& context, const BackwardLaunch& backward, Shared& shared,
                          KeySums::Archive& keys, ValueSums::Archive& values)
      : context_(context),
        backward_(backward),
        shared_(shared),
        work_(backward.key_lists.works[blockIdx.x]),
        d_k_(keys),
        d_v_(values) {
    if constexpr (kCareful) {  // Which leaves less to compile.
      d_k_.open_archive();
      d_v_.open_archive();
    }
  }

  // Returns whether this thread's sums can stand.
  __forceinline__ bool run() {
    const Launch& launch = context_.launch;
    bool exists[2] = {};
    item_.kv_head = work_.kv_head;
#pragma unroll 1
    for (item_.b = work_.request; item_.b < work_.request + work_.requests; ++item_.b) {
      item_.request = launch.requests[item_.b];
      walk_ = QueryWalk(backward_.key_lists, work_, item_.b);
      take_steps(launch, shared_, column(), *this);
      exists[0] |= item_.has_key(key(0));
      exists[1] |= item_.has_key(key(1));
    }
    // An element of dO that is not finite reaches every key's dV, whatever its weight.
    const bool stands =
        kCareful || !uncorrected_ & d_k_.is_finite(0) & d_k_.is_finite(1) & d_v_.is_finite(0);
    const auto targets = [&](const View& view) {
      Targets found;
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const bool written =
            view.data != nullptr && key(r) < max(backward_.dense_keys, item_.request.kv_len);
        found.rows[r] =
            written ? row_of(view, work_.request, work_.kv_head, item_.request.kv_begin + key(r))
                    : nullptr;
        found.zero[r] = !exists[r];
      }
      return found;
    };
    d_k_.store(backward_.d_k, targets(backward_.d_k), column(), launch.qk_dim, launch.scale);
    d_v_.store(backward_.d_v, targets(backward_.d_v), column(), launch.v_dim, 1);
    return stands;
  }

  __forceinline__ bool done() const { return walk_.done(); }
  __forceinline__ QueryTile take() { return walk_.take(backward_.key_lists); }

  __forceinline__ void stage_own(int first, Factors& to) const {
    stage_key_side(context_.launch, item_, first_key(), first, to);
  }

  __forceinline__ void stage_other(QueryTile tile, int turn, int first, Factors& to) const {
    const Item item = item_of(tile);
    stage_query_side(context_.launch, backward_, item, first, to);
    if (threadIdx.x < kTileSide) {
      RowTerms& terms = shared_.terms[turn][threadIdx.x];
      if (const Row row = item.row(context_.launch, static_cast<int>(threadIdx.x)); row.real) {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 16;"
                     :
                     : "r"(shared_address(&terms)), "l"(item.query_row(backward_.row_terms, row))
                     : "memory");
      } else {
        terms = {-infinity(), 0, 1};
      }
    }
  }

  // The threads find the bits as if the queries were the rows, and trade them in shared memory.
  __forceinline__ void look(QueryTile tile, int turn) const {
    if (tile.checks != 0) {
      const Item item = item_of(tile);
      const RowPair rows = RowPair::of(context_.launch, item, static_cast<int>(threadIdx.x / 32));
      const Visible visible =
          work_out_visible<false>(context_, item, rows, {first_key(), tile.checks});
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        shared_.visible[turn][own_row(r)][quad_lane()] =
            static_cast<unsigned short>(visible.rows[r]);
      }
    }
  }

  __forceinline__ void await(int turn) {
    await_copies();
    const float lse = threadIdx.x < kTileSide ? shared_.terms[turn][threadIdx.x].lse : 0;
    special_ = __syncthreads_or(lse == -infinity() || is_coarse_lse(lse)) != 0;
    uncorrected_ |= !kCorrects && is_coarse_lse(lse);
  }

  __forceinline__ void add(QueryTile tile, int turn, Factors& queries, Scores& scores,
                           Scores& gradients) {
    const Launch& launch = context_.launch;
    const Item item = item_of(tile);
#pragma unroll
    for (int n = 0; n < kRowScores; ++n) {
      const Row row = item.row(launch, column_of(n));
      const RowTerms terms = shared_.terms[turn][column_of(n)];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const int at = element_of(n, r);
        const Pair pair = weigh_pair<kCareful>(launch, context_.score_mod, item, row, key(r),
                                               scores[at], gradients[at], terms);
        scores[at] = pair.weight;
        gradients[at] = pair.spread * pair.slope;
      }
    }
    if (kCorrects && rarely(special_)) {
      correct(turn, scores);
    }
    const bool checked = tile.checks != 0 || special_;
    apply_weights<kCareful>(checked, checked ? transposed(tile, turn) : Visible{}, scores,
                            gradients);
    char* const d_out = columns_from<kVWidth>(queries.values, column());
    char* const q = columns_from<kQkWidth>(queries.qk, column());
    if constexpr (kCareful) {
      d_v_.take_non_finite(scores, d_out);
      d_k_.take_non_finite(gradients, q);
    }
    d_v_.start(scores, d_out);
    d_k_.start(gradients, q);
    d_v_.finish();
    d_k_.finish();
  }

 private:
  // Without a mod, a coarse lse is rare enough to be left to the careful walk.
  static constexpr bool kCorrects = kCareful || ScoreMod::kDefined;

  static __forceinline__ int column() {
    return static_cast<int>(blockIdx.y) * Backward::kKeyColumns;
  }
  static __forceinline__ int own_row(int r) {
    return static_cast<int>(threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4) + 8 * r;
  }
  __forceinline__ int first_key() const { return work_.tile * kTileSide; }
  __forceinline__ int key(int r) const { return first_key() + own_row(r); }

  __forceinline__ Item item_of(QueryTile tile) const {
    Item item = item_;
    item.head = item.kv_head * context_.launch.group + tile.head;
    item.band = {
        .token = tile.token, .rows = min(item.request.q_len - tile.token, kTileSide), .heads = 1};
    return item;
  }

  __forceinline__ bool is_dropped(int turn, int query) const {
    return shared_.terms[turn][query].lse == -infinity();
  }

  __forceinline__ void correct(int turn, Scores& weights) const {
#pragma unroll
    for (int n = 0; n < kRowScores; ++n) {
      const float factor = shared_.terms[turn][column_of(n)].correction;
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        float& weight = weights[element_of(n, r)];
        weight = weight != 0 ? weight * factor : 0;
      }
    }
  }

  // Key k was column k / 8 * 2 + k % 2 of lane k % 8 / 2, and this thread's two are 8 apart.
  __forceinline__ Visible transposed(QueryTile tile, int turn) const {
    const int lane = own_row(0) % 8 / 2;
    const int shift = own_row(0) / 8 * 2 + own_row(0) % 2;
    Visible visible = {{0, 0}};
#pragma unroll 4
    for (int n = 0; n < kRowScores; ++n) {
      u32 bits = tile.checks != 0 ? shared_.visible[turn][column_of(n)][lane] >> shift : ~0U;
      bits = is_dropped(turn, column_of(n)) ? 0 : bits;
      visible.rows[0] |= (bits & 1) << n;
      visible.rows[1] |= (bits >> 2 & 1) << n;
    }
    return visible;
  }

  const Context& context_;
  const BackwardLaunch& backward_;
  Shared& shared_;
  KeyWork work_;
  Item item_ = {};  // Without a head or a band.
  QueryWalk walk_;
  bool special_ = false;  // Some of the step's queries add nothing, or have a coarse lse.
  bool uncorrected_ = false;
  KeySums d_k_;
  ValueSums d_v_;
};

// Block (x, y) takes the x-th KeyWork and the y-th piece of the columns of dK and dV.
extern "C" __global__ void __launch_bounds__(kBackwardThreads, 2)
    key_gradients(const __grid_constant__ Launch launch,
                  const __grid_constant__ BackwardLaunch backward,
                  const __grid_constant__ ScoreMod score_mod,
                  const __grid_constant__ MaskMod mask_mod) {
  extern __shared__ __align__(1024) char memory[];
  const Context context = {launch, score_mod, mask_mod};
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  KeySums::Archive keys;
  ValueSums::Archive values;
  if (in_any_thread(!KeySide<false>(context, backward, shared, keys, values).run())) {
    KeySide<true>(context, backward, shared, keys, values).run();
  }
}

}  // namespace flexattn::cuda::kernel
