#pragma once

// The shared memory of Hopper's quick backward kernels, and the warpgroup that fills it.
//
// The producer takes parts of works from a counter. For each request of one it loads the work's own
// two slabs, and streams the other side's past them. TMA copies a factor if it can. Otherwise the
// producer's threads do: for odd strides, folded heads, a dO in f32, and slabs that reach past a
// request's keys.

#include "backward_steps.cuh"
#include "hopper_queue.cuh"

namespace flexattn::cuda::kernel {

// More bits of a posted step's checks.
inline constexpr int kBeginsSegment = 32;
inline constexpr int kEndsRequest = 64;
inline constexpr int kEndsPart = 128;
inline constexpr int kCopiedByThreads = 256;

struct PostedStep {
  Step step;
  int checks[kConsumers];
};

template <class Side>
struct Pipeline {
  static constexpr int kStages =
      Side::Walk::kOwnsKeys ? Backward::kKeyStages : Backward::kQueryStages;

  Factors own[kConsumers];
  Factors others[kStages];
  typename Side::Scratch scratch[kConsumers];
  PostedStep steps[kStages];
  // They travel with a part's first own slabs, and outlast them. A negative work means no more.
  Assignment assignments[2][kConsumers];
  int tickets[2];
  Queue<1> own_queue;
  Queue<kStages> step_queue;
};

template <class Side>
class SweepProducer {
 public:
  __forceinline__ SweepProducer(const Launch& launch, const BackwardLaunch& backward,
                                const BackwardMaps& maps, Pipeline<Side>& pipeline)
      : launch_(launch), backward_(backward), maps_(maps), pipeline_(pipeline) {}

  __forceinline__ void run() {
    const Sweep& sweep = backward_.sweep;
    int ticket = static_cast<int>(blockIdx.x);
    u32 count = 0;
    for (; ticket < sweep.works * sweep.parts; ++count) {
      take_part(ticket, count % 2);
      sync_group();
      ticket = gridDim.x + pipeline_.tickets[count % 2];
    }
    pipeline_.own_queue.acquire(own_uses_);
    if (threadIdx.x < kConsumers) {
      pipeline_.assignments[count % 2][threadIdx.x].share.work = -1;
    }
    pipeline_.own_queue.publish(own_uses_);
    asm volatile("cp.async.wait_all;" : : : "memory");
    await_last_kernel();  // Since the next waits only for this one.
  }

 private:
  using Walk = typename Side::Walk;

  // The last kernel is another sweep's, which let this one start once the row terms were there.
  static constexpr bool kRunsBeside = Walk::kOwnsKeys && Backward::kSweepsTogether;

  // A request without steps gets one that shows nothing.
  __forceinline__ void take_part(int ticket, u32 slot) {
    const Sweep& sweep = backward_.sweep;
    const bool whole = sweep.parts == 1;
    const int work = whole ? ticket : ticket / sweep.parts;
    const int part = ticket - work * sweep.parts;
    Route<Walk> route(launch_, backward_, work, part, whole);
    // Only now, since no kernel writes the lists that the route has read.
    if constexpr (!kRunsBeside) {
      await_last_kernel();
    }
    admit_next_kernel();
    bool first_request = true;
    for (bool first_step = true;;) {
      const bool empty = route.done();
      const Step step = empty ? Step{route.own()} : route.take();
      const bool ends_request = route.done();
      const bool ends_part = ends_request && route.in_last_request();
      // Late enough to balance the blocks, and early enough to hide the latency.
      const int taken =
          ends_part && threadIdx.x == 0 ? atomicAdd(&backward_.tallies[sweep.number].taken, 1) : 0;
      post(step, empty,
           (step.fresh ? kBeginsSegment : 0) | (ends_request ? kEndsRequest : 0) |
               (ends_part ? kEndsPart : 0));
      // After the first step, which need not wait until the last own slabs are done with.
      if (first_step) {
        if (!ends_part && !empty && threadIdx.x < kConsumers) {
          prefetch_own(step.tile, static_cast<int>(threadIdx.x));
        }
        Barrier& full = pipeline_.own_queue.acquire(own_uses_);
        if (first_request && threadIdx.x < kConsumers) {
          pipeline_.assignments[slot][threadIdx.x] = {{work, part, static_cast<int>(threadIdx.x)},
                                                      step.tile};
        }
#pragma unroll 1
        for (int slab = 0; slab < kConsumers; ++slab) {
          load<Walk::kOwnsKeys>(step.tile, slab, !empty, pipeline_.own[slab], full);
        }
        pipeline_.own_queue.publish(own_uses_++, true);
      }
      if (ends_part) {
        if (threadIdx.x == 0) {
          pipeline_.tickets[slot] = taken;
        }
        return;
      }
      if (ends_request) {
        route.next_request();
      }
      first_request = false;
      first_step = ends_request;
    }
  }

  __forceinline__ void post(const Step& step, bool empty, int flags) {
    int checks[kConsumers];
#pragma unroll
    for (int slab = 0; slab < kConsumers; ++slab) {
      checks[slab] = empty ? kHidden : Route<Walk>::checks_of(launch_, backward_, step, slab);
    }
    const u32 stage = pipeline_.step_queue.stage(steps_);
    Barrier& full = pipeline_.step_queue.acquire(steps_);
    if ((checks[0] & checks[1] & kHidden) == 0) {
      flags |= load<!Walk::kOwnsKeys>(step.tile, step.slab, true, pipeline_.others[stage], full);
    }
    if (threadIdx.x == 0) {
      pipeline_.steps[stage] = {step, {checks[0] | flags, checks[1] | flags}};
    }
    // Queries have terms.
    pipeline_.step_queue.publish(steps_++, Walk::kOwnsKeys || (flags & kCopiedByThreads) != 0);
  }

  // Where a slab lies for TMA.
  struct Boxes {
    const TensorMap& qk;
    const TensorMap& values;
    BoxOrigin origin;
    bool any_rows;
    bool mapped;  // Its rows follow each other, and all may be read or lie past the map.
  };

  template <bool kOfKeys>
  __forceinline__ Boxes boxes_of(const SlabStager<kOfKeys>& slab) const {
    const Item& item = slab.item;
    const Request& request = item.request;
    if constexpr (kOfKeys) {
      const int rows = request.kv_len - slab.first;
      const bool whole =
          rows >= kSquareSide || request.kv_begin + request.kv_len == maps_.inputs.k.tokens;
      return {maps_.inputs.k,
              maps_.inputs.v,
              {0, static_cast<int>(request.kv_begin) + slab.first, item.kv_head, item.b},
              rows > 0,
              whole && slab.first >= request.first_key};
    } else {
      const int token = static_cast<int>(request.q_begin) + item.band.token + slab.first;
      return {maps_.inputs.q,
              maps_.d_out,
              {0, token, item.head, item.b},
              slab.first < item.band.rows,
              item.band.heads == 1};
    }
  }

  // Into the L2 cache, while the consumers still use the last ones.
  __forceinline__ void prefetch_own(const ListedTile& tile, int slab) const {
    const Boxes boxes = boxes_of(SlabStager<Walk::kOwnsKeys>::of(launch_, backward_, tile, slab));
    if (boxes.any_rows && boxes.mapped && boxes.qk.box_rows > 0 && boxes.values.box_rows > 0) {
      prefetch_panels<kQkWidth>(boxes.qk, boxes.origin);
      prefetch_panels<kVWidth>(boxes.values, boxes.origin);
    }
  }

  // The rows' terms, and `with_factors` the rest. Returns kCopiedByThreads or 0.
  template <bool kOfKeys>
  __forceinline__ int load(const ListedTile& tile, int slab, bool with_factors, Factors& to,
                           Barrier& full) const {
    const auto stager = SlabStager<kOfKeys>::of(launch_, backward_, tile, slab);
    const Boxes boxes = boxes_of(stager);
    const bool wanted = with_factors && boxes.any_rows;
    const bool by_tma = boxes.mapped && boxes.qk.box_rows > 0 && boxes.values.box_rows > 0;
    if (wanted && by_tma && threadIdx.x == kSquareSide) {  // Its warp copies no terms.
      copy_panels<kSquareSide, kQkWidth>(to.qk, boxes.qk, boxes.origin, full);
      copy_panels<kSquareSide, kVWidth>(to.values, boxes.values, boxes.origin, full);
    }
    stager.stage_terms(to);
    if (rarely(wanted && !by_tma)) {
      stager.stage_qk(0, to);
      stager.stage_values(0, to);
    }
    return by_tma ? 0 : kCopiedByThreads;
  }

  const Launch& launch_;
  const BackwardLaunch& backward_;
  const BackwardMaps& maps_;
  Pipeline<Side>& pipeline_;
  u32 steps_ = 0;
  u32 own_uses_ = 0;
};

}  // namespace flexattn::cuda::kernel
