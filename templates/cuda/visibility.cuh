#pragma once

// Which pairs of a tile are visible, as one bit per score. It needs no scores, so it can be worked
// out while they are being multiplied.

#include "item.cuh"

namespace flexattn::cuda::kernel {

// A thread's scores in one row.
inline constexpr int kRowScores = kKeys / 4;
static_assert(kRowScores <= 32);

// A thread's pairs of a tile, as in PairBits.
struct Visible {
  u32 rows[2] = {~0U, ~0U};
  u32 faulty = 0;  // Bit r says that the mask mod used a fault in row r.
};

__forceinline__ bool shows(const Visible& visible, int n, int r) {
  return (visible.rows[r] & 1U << n) != 0;
}

// Calls `function(b, h, q, kv)` with what a mod sees.
template <class Mod, class Function>
__forceinline__ auto at_pair(const Launch& launch, const Item& item, const Row& row, i64 key,
                             const Function& function) {
  using Index = typename Mod::Index;
  return function(static_cast<Index>(item.b), static_cast<Index>(row.head + launch.head_offset),
                  static_cast<Index>(row.position),
                  static_cast<Index>(item.key_position(launch, key)));
}

// The pairs at which a mod faults. Noting one takes an instruction, which pairs with the same index
// share.
class Faults {
 public:
  __forceinline__ void note(int n, int r, int fault) {
    if (fault != 0) {
      pairs_[r] |= 1U << n;
    }
  }

  // Tells the host of a `fault_at(n, r)` among the pairs of `used` in real rows, and returns a bit
  // for each row that has any. The whole warp calls this.
  template <class FaultAt>
  __forceinline__ u32 report(const Launch& launch, const RowPair& rows, const Visible& used,
                             const FaultAt& fault_at) const {
    const u32 first = rows[0].real ? pairs_[0] & used.rows[0] : 0;
    const u32 second = rows[1].real ? pairs_[1] & used.rows[1] : 0;
    if (rarely(__any_sync(kAllLanes, (first | second) != 0))) {
      const int fault = max(first != 0 ? fault_at(__ffs(first) - 1, 0) : 0,
                            second != 0 ? fault_at(__ffs(second) - 1, 1) : 0);
      if (fault != 0 && launch.status != nullptr) {
        atomicMax(launch.status, fault);
      } else if (fault != 0) {
        *static_cast<volatile u64*>(launch.late_fault) = u64{launch.ticket} << 32 | fault;
      }
      __syncwarp();
    }
    return (first != 0 ? 1 : 0) | (second != 0 ? 2 : 0);
  }

  // For the score mod, whose arguments were `scale` times `scores`.
  __forceinline__ u32 report_scores(const Context& context, const Item& item, const RowPair& rows,
                                    int key, const Visible& used, const Indexed<kKeys / 2>& scores,
                                    float scale) const {
    if constexpr (!Config::kScoreFaults) {
      return 0;
    }
    return report(context.launch, rows, used, [&](int n, int r) {
      const float score = __fmul_rn(scores[element_of(n, r)], scale);
      return at_pair<ScoreMod>(context.launch, item, rows[r], i64{key} + column_of(n),
                               [&](auto... at) { return context.score_mod.fault(score, at...); });
    });
  }

 private:
  u32 pairs_[2] = {};
};

// One NaN in each row that has its bit in `faulty`, which every sum of the row takes in.
__forceinline__ void spoil_rows(u32 faulty, Scores& scores) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    scores[element_of(0, r)] = (faulty >> r & 1) != 0 ? not_a_number() : scores[element_of(0, r)];
  }
}

// The thread's columns before `column`, which may lie outside the tile.
__forceinline__ u32 columns_before(i64 column) {
  const int within = static_cast<int>(max(min(column, i64{kKeys}), i64{0}));
  const int count = within / 8 * 2 + max(min(within % 8 - 2 * quad_lane(), 2), 0);
  return __funnelshift_lc(~0U, 0, count);
}

// What the length, the window and the tree leave.
__forceinline__ u32 unclipped(const Launch& launch, const Item& item, const Row& row, int key) {
  u32 bits = columns_before(item.request.kv_len - key);
  if (launch.window > 0) {
    // New tokens have positions of their own.
    const i64 old_keys = item.request.kv_len - item.request.q_len;
    const i64 begin = row.position - launch.window + 1;
    bits &= ~columns_before((Config::kNewTokens ? min(begin, old_keys) : begin) - key);
  }
  if constexpr (Config::kNewTokens) {
    const int order = item.new_token(launch, row.token).order;
#pragma unroll 1
    for (int n = 0; n < kRowScores; ++n) {
      if (const int token = item.token_of(i64{key} + column_of(n)); token >= 0) {
        const NewToken other = item.new_token(launch, token);
        const bool ancestor = order >= other.order && order - other.order < other.subtree;
        if ((launch.trees && !ancestor) ||
            (launch.window > 0 && row.position - other.position >= launch.window)) {
          bits &= ~(1U << n);
        }
      }
    }
  }
  return bits;
}

struct Listed {
  u32 any = 0;
  u32 full = 0;
};

__forceinline__ Listed look_up(const Launch& launch, const Item& item, const Row& row, int key) {
  const Blocks& blocks = launch.blocks;
  const int past = row.token - item.request.next_block;
  const i64 index = item.b * blocks.batch_step +
                    (row.head + launch.head_offset) * blocks.head_step + item.request.first_block +
                    (past < 0 ? 0 : 1 + static_cast<u32>(past) / blocks.q_block);
  const i64 origin = key + launch.kv_offset;
  const int end = blocks.starts[index + 1];
  int at = blocks.starts[index];
  for (int high = end; at < high;) {
    const int middle = (at + high) / 2;
    if (blocks.runs[middle].end * blocks.kv_block <= origin) {
      at = middle + 1;
    } else {
      high = middle;
    }
  }
  Listed listed;
#pragma unroll 1
  for (; at < end && blocks.runs[at].begin * blocks.kv_block < origin + kKeys; ++at) {
    const Run run = blocks.runs[at];
    const u32 bits = columns_before(run.end * blocks.kv_block - origin) &
                     ~columns_before(run.begin * blocks.kv_block - origin);
    listed.any |= bits;
    listed.full |= run.full != 0 ? bits : 0;
  }
  return listed;
}

// Hides the pairs that the mod hides, except in full blocks.
template <bool kFindsFaults>
__forceinline__ void ask_mod(const Context& context, const Item& item, const RowPair& rows, int key,
                             const Visible& full, Visible& visible) {
  const Launch& launch = context.launch;
  const Visible asked = {{visible.rows[0] & ~full.rows[0], visible.rows[1] & ~full.rows[1]}};
  Faults faults;
  Visible shown = full;
#pragma unroll(Config::kSmallMask ? kRowScores : 1)
  for (int n = 0; n < kRowScores; ++n) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const auto result =
          at_pair<MaskMod>(launch, item, rows[r], i64{key} + column_of(n),
                           [&](auto... at) { return context.mask_mod.evaluate(at...); });
      if (result.value) {
        shown.rows[r] |= 1U << n;
      }
      faults.note(n, r, result.fault);
    }
  }
  visible.rows[0] &= shown.rows[0];
  visible.rows[1] &= shown.rows[1];
  if constexpr (kFindsFaults) {
    visible.faulty = faults.report(launch, rows, asked, [&](int n, int r) {
      return at_pair<MaskMod>(launch, item, rows[r], i64{key} + column_of(n),
                              [&](auto... at) { return context.mask_mod.fault(at...); });
    });
  }
}

template <bool kFindsFaults = Config::kMaskFaults>
__forceinline__ Visible work_out_visible(const Context& context, const Item& item,
                                         const RowPair& rows, Tile tile) {
  Visible visible;
  Visible full = {{0, 0}};
  if ((tile.checks & ~kAsk) != 0) {
#pragma unroll 1
    for (int r = 0; r < 2; ++r) {
      const Row row = r == 0 ? rows[0] : rows[1];
      const Listed listed = (tile.checks & kLookUp) != 0
                                ? look_up(context.launch, item, row, tile.key)
                                : Listed{(tile.checks & kHidden) != 0 ? 0 : ~0U, 0};
      // Rotating the pair keeps it in registers.
      visible = {{visible.rows[1], listed.any & unclipped(context.launch, item, row, tile.key)}};
      full = {{full.rows[1], listed.full}};
    }
  }
  if (MaskMod::kDefined && (tile.checks & kAsk) != 0) {
    ask_mod<kFindsFaults>(context, item, rows, tile.key, full, visible);
  }
  return visible;
}

}  // namespace flexattn::cuda::kernel
