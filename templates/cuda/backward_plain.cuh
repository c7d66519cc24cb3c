#pragma once

// The backward kernels whose four warps copy their own factors. They take any GPU, dtype and head
// size, and all the careful work.

#include "backward_keys.cuh"
#include "backward_queries.cuh"

namespace flexattn::cuda::kernel {

template <class Side>
struct PlainShared {
  Factors own;
  Factors others[kPieces ? 1 : 2];  // Steps take turns.
  typename Side::Scratch scratch;
};
static_assert(sizeof(PlainShared<QuerySide<true>>) == Backward::kQueryBytes);
static_assert(sizeof(PlainShared<KeySide<true>>) == Backward::kKeyBytes);

template <class Side>
class PlainFeed {
 public:
  __forceinline__ PlainFeed(const Context& context, const BackwardLaunch& backward,
                            const Share& share)
      : launch_(context.launch),
        backward_(backward),
        assignment_{share, Walk(context.launch, backward, share.work).tile} {}

  __forceinline__ const Assignment& assignment() const { return assignment_; }

  static __forceinline__ PlainShared<Side>& shared() {
    extern __shared__ __align__(1024) char memory[];
    return *reinterpret_cast<PlainShared<Side>*>(memory);
  }

  // Gives `side` the steps of its part, or those of the `whole` work.
  __forceinline__ void run(Side& side, bool whole = false) {
    const Share& share = assignment_.share;
    Route<Walk> route(launch_, backward_, share.work, share.part,
                      whole || backward_.sweep.parts == 1);
    fresh_ = false;
#pragma unroll 1
    for (; side.takes_steps(); route.next_request()) {
      take_request(route, side);
      if (route.in_last_request()) {
        return;
      }
    }
  }

 private:
  using Walk = typename Side::Walk;

  struct Shown {
    Step step;
    int checks = kHidden;
  };

  // The next step that shows anything, if the request has one.
  __forceinline__ Shown next_shown(Route<Walk>& route) {
    Shown shown;
#pragma unroll 1
    while (shown.checks == kHidden && !route.done()) {
      shown.step = route.take();
      shown.checks = route.checks_of(launch_, backward_, shown.step, assignment_.share.slab);
      shown.step.fresh |= fresh_;
      fresh_ = shown.step.fresh && shown.checks == kHidden;
    }
    return shown;
  }

  template <bool kOwn>
  __forceinline__ void stage(const Step& step, int column, Factors& to) const {
    constexpr bool kOfKeys = kOwn == Walk::kOwnsKeys;
    const auto stager = SlabStager<kOfKeys>::of(launch_, backward_, step.tile,
                                                kOwn ? assignment_.share.slab : step.slab);
    stager.stage_qk(column, to);
    stager.stage_values(column, to);
    if constexpr (!kOwn) {
      stager.stage_terms(to);
    }
  }

  static __forceinline__ void await_factors() {
    asm volatile("cp.async.wait_all;" : : : "memory");
    publish_tiles();
    __syncthreads();
  }

  __forceinline__ void take_request(Route<Walk>& route, Side& side) {
    Shown shown = next_shown(route);
    if (shown.checks == kHidden) {
      return;
    }
    Factors& own = shared().own;
    __syncthreads();
    if constexpr (!kPieces) {
      stage<true>(shown.step, 0, own);
      stage<false>(shown.step, 0, shared().others[0]);
    }
#pragma unroll 1
    for (int turn = 0; shown.checks != kHidden; turn ^= 1) {
      const Shown next = next_shown(route);
      Factors& other = shared().others[kPieces ? 0 : turn];
      if (rarely(shown.step.fresh)) {
        side.end_segment();
      }
      side.look(shown.step, shown.checks);
      Scores scores = {};
      Scores d_weights = {};
      const auto multiply = [&](const auto& meanwhile) {
        start_pairs<Backward::kQkDepth, kPieces>(own.qk, other.qk, scores);
        start_pairs<Backward::kVDepth, kPieces>(own.values, other.values, d_weights);
        meanwhile();
        finish_products(scores);
        finish_products(d_weights);
      };
      if constexpr (kPieces) {
        static_assert(!kPieces || kQkWidth == kVWidth);
        // The last round brings the columns whose gradients the block makes.
#pragma unroll 1
        for (int first = 0;; first += kQkWidth) {
          const bool piece = first < max(launch_.qk_dim, launch_.v_dim);
          __syncthreads();
          if (piece) {
            stage<true>(shown.step, first, own);
          }
          stage<false>(shown.step, piece ? first : side.column(), other);
          await_factors();
          if (!piece) {
            break;
          }
          multiply([] {});
        }
      } else {
        const auto stage_next = [&] {
          if (next.checks != kHidden) {
            stage<false>(next.step, 0, shared().others[turn ^ 1]);
          }
        };
        await_factors();
        if constexpr (FLEXATTN_WGMMA_PRODUCTS) {
          multiply(stage_next);
        } else {
          stage_next();
          multiply([] {});
        }
      }
      side.draw(shown.step, other);
      side.add(shown.step, shown.checks, other, scores, d_weights, [] {});
      shown = next;
    }
  }

  const Launch& launch_;
  const BackwardLaunch& backward_;
  Assignment assignment_;
  bool fresh_;  // A step that showed nothing has begun a segment.
};

// `take(side, feed)` runs the feed.
template <class Side, class Take>
__forceinline__ void take_share(const Context& context, const BackwardLaunch& backward,
                                const Share& share, const Take& take) {
  PlainFeed<Side> feed(context, backward, share);
  typename Side::Archives archives;
  Side side(context, backward, feed.assignment(), feed.shared().scratch, archives, nullptr);
  take(side, feed);
  side.finish();
}

// The blocks share out what the quick kernel has left, which mostly is nothing.
template <class Side, class Take>
__forceinline__ void take_redos(const Context& context, const BackwardLaunch& backward,
                                const Take& take) {
  follow_last_kernel();
#pragma unroll 1
  for (int index = blockIdx.x; index < backward.tallies[backward.sweep.number].redos;
       index += gridDim.x) {
    const Redo redo = backward.sweep.redos[index];
    take_share<Side>(context, backward, redo.share,
                     [&](Side& side, PlainFeed<Side>& feed) { take(redo, side, feed); });
  }
}

#define FLEXATTN_SWEEP_PARAMETERS                                                         \
  const __grid_constant__ Launch launch, const __grid_constant__ BackwardLaunch backward, \
      const __grid_constant__ ScoreMod score_mod, const __grid_constant__ MaskMod mask_mod

extern "C" __global__ void __launch_bounds__(kBackwardThreads, 2)
    careful_query_gradients(FLEXATTN_SWEEP_PARAMETERS) {
  take_redos<QuerySide<true>>({launch, score_mod, mask_mod}, backward,
                              [](const Redo& redo, auto& side, auto& feed) {
                                side.begin_carefully(redo.untouched != 0);
#pragma unroll 1
                                for (;; side.end_weighing()) {
                                  feed.run(side, side.weighs());
                                  if (!side.weighs()) {
                                    return;
                                  }
                                }
                              });
}

extern "C" __global__ void __launch_bounds__(kBackwardThreads, 2)
    careful_key_gradients(FLEXATTN_SWEEP_PARAMETERS) {
  take_redos<KeySide<true>>({launch, score_mod, mask_mod}, backward,
                            [](const Redo& /*redo*/, auto& side, auto& feed) { feed.run(side); });
}

}  // namespace flexattn::cuda::kernel
