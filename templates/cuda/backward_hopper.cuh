#pragma once

// The quick backward kernels for compute capability 9.0, and heads of up to 128. One block stays on
// each multiprocessor, with a producer warpgroup and two consumers. Each consumer owns a slab, and
// both multiply it with the same slabs of the other side, which halves what the L2 cache must
// deliver. One's exponentials hide behind the other's products. Making them take turns, as in
// hopper.cuh, is slower.
//
// A consumer's own factors stay in shared memory. They are no faster in registers, where ptxas 13.0
// can also overwrite them between the steps.

#include "backward_plain.cuh"
#include "backward_producer.cuh"

namespace flexattn::cuda::kernel {

static_assert(kConsumers == 2 && !kPieces);

template <class Side>
class SweepConsumer {
 public:
  __forceinline__ SweepConsumer(const Context& context, const BackwardLaunch& backward,
                                Pipeline<Side>& pipeline, int slab)
      : context_(context), backward_(backward), pipeline_(pipeline), slab_(slab) {}

  __forceinline__ void run() {
    typename Side::Archives archives;
    for (u32 count = 0;; ++count) {
      pipeline_.own_queue.await(own_uses_);
      const Assignment& assignment = pipeline_.assignments[count % 2][slab_];
      if (__any_sync(kAllLanes, assignment.share.work < 0)) {
        return;
      }
      Side side(context_, backward_, assignment, pipeline_.scratch[slab_], archives,
                &pipeline_.own[slab_]);
      while (!take_request(side)) {
        pipeline_.own_queue.await(own_uses_);
      }
      side.finish();
    }
  }

 private:
  // Returns whether it was the last of its part.
  __forceinline__ bool take_request(Side& side) {
    fence_async();
    const Factors& own = pipeline_.own[slab_];
    int flags;
    do {
      const u32 stage = pipeline_.step_queue.stage(steps_);
      pipeline_.step_queue.await(steps_);
      const PostedStep& posted = pipeline_.steps[stage];
      flags = __shfl_sync(kAllLanes, posted.checks[slab_], 0);
      const int checks = flags & kTileChecks;
      const auto release_own = [&] {
        if ((flags & kEndsRequest) != 0) {
          pipeline_.own_queue.release(own_uses_);
        }
      };
      if (rarely((flags & kBeginsSegment) != 0)) {
        side.end_segment();
      }
      if (checks != kHidden && side.takes_steps()) {
        Factors& other = pipeline_.others[stage];
        side.look(posted.step, checks);
        if (rarely((flags & kCopiedByThreads) != 0)) {
          fence_async();
        }
        Scores scores;
        Scores d_weights;
        start_pairs<Backward::kQkDepth, false>(own.qk, other.qk, scores);
        start_pairs<Backward::kVDepth, false>(own.values, other.values, d_weights);
        side.draw(posted.step, other);
        await_products<1>(scores);
        side.add(posted.step, checks, other, scores, d_weights, [&] {
          await_products<0>(d_weights);
          release_own();
        });
      } else {
        release_own();
      }
      pipeline_.step_queue.release(steps_++);
    } while ((flags & kEndsRequest) == 0);
    ++own_uses_;
    return (flags & kEndsPart) != 0;
  }

  const Context& context_;
  const BackwardLaunch& backward_;
  Pipeline<Side>& pipeline_;
  int slab_;
  u32 steps_ = 0;
  u32 own_uses_ = 0;
};

template <class Side>
__forceinline__ void sweep(const Context& context, const BackwardLaunch& backward,
                           const BackwardMaps& maps) {
  static_assert(sizeof(Pipeline<Side>) <=
                (Side::Walk::kOwnsKeys ? Backward::kPipedKeyBytes : Backward::kPipedQueryBytes));
  extern __shared__ __align__(kTileAlignment) char memory[];
  Pipeline<Side>& pipeline = *reinterpret_cast<Pipeline<Side>*>(memory);
  if (threadIdx.x == 0) {
    pipeline.own_queue.init();
    pipeline.step_queue.init();
    fence_async();
  }
  __syncthreads();
  // Beside more than 64 sums, a consumer needs all the registers that can be spared.
  take_roles<(sizeof(typename Side::Archives) > 64 * sizeof(float) ? 40 : 56)>(
      [&] { SweepProducer<Side>(context.launch, backward, maps, pipeline).run(); },
      [&](int warp) { SweepConsumer<Side>(context, backward, pipeline, warp / 4).run(); });
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    query_gradients(FLEXATTN_SWEEP_PARAMETERS, const __grid_constant__ BackwardMaps maps) {
  sweep<QuerySide<false>>({launch, score_mod, mask_mod}, backward, maps);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    key_gradients(FLEXATTN_SWEEP_PARAMETERS, const __grid_constant__ BackwardMaps maps) {
  sweep<KeySide<false>>({launch, score_mod, mask_mod}, backward, maps);
}

}  // namespace flexattn::cuda::kernel
