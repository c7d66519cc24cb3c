#pragma once

// Which pairs of a square are visible, in one word for each thread as in SquareMark.

#include "backward_routes.cuh"
#include "visibility.cuh"

namespace flexattn::cuda::kernel {

static_assert(kKeys == kSquareSide && kRowScores == 16);

__forceinline__ u32 joined(const Visible& visible) {
  return __byte_perm(visible.rows[0], visible.rows[1], 0x5410);
}
__forceinline__ Visible split(u32 bits) { return {{bits, bits >> 16}}; }

// Of the slab, for the thread's row `r`.
__forceinline__ int own_row(int r) { return group_warp() * 16 + group_thread() % 32 / 4 + 8 * r; }

__forceinline__ bool is_marked(int checks) { return MaskMod::kDefined && (checks & kMarked) != 0; }
__forceinline__ const SquareMark& mark_of(const BackwardLaunch& backward, int checks) {
  return backward.square_marks[static_cast<u32>(checks) / kMarkStep];
}

// Shared memory, in which four warps turn the bits of a square round.
class Transposer {
 public:
  // From queries as rows to keys as rows. Key k was column k / 8 * 2 + k % 2 of lane k % 8 / 2, and
  // this thread's two are 8 apart.
  __forceinline__ u32 transpose(const Visible& visible) {
    sync_group();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      bits_[own_row(r)][quad_lane()] = static_cast<unsigned short>(visible.rows[r]);
    }
    sync_group();
    const int lane = own_row(0) % 8 / 2;
    const int shift = own_row(0) / 8 * 2 + own_row(0) % 2;
    u32 turned = 0;
#pragma unroll 4
    for (int n = 0; n < kRowScores; ++n) {
      const u32 bits = bits_[column_of(n)][lane] >> shift;
      turned |= ((bits & 1) | (bits & 4) << 14) << n;
    }
    return turned;
  }

 private:
  unsigned short bits_[kSquareSide][4];
};

// Block (x, y, z) takes the x-th Mark's square of the y-th slab of queries and the z-th of keys.
extern "C" __global__ void __launch_bounds__(kBackwardThreads)
    mark_squares(const __grid_constant__ Launch launch,
                 const __grid_constant__ BackwardLaunch backward,
                 const __grid_constant__ ScoreMod score_mod,
                 const __grid_constant__ MaskMod mask_mod) {
  admit_next_kernel();
  if constexpr (MaskMod::kDefined) {
    __shared__ Transposer transposer;
    const Mark mark = launch.marks[blockIdx.x];
    const Item item = Item::fetch(launch, mark.work);
    const RowPair rows = RowPair::of(launch, item, 4 * blockIdx.y + group_warp());
    const Tile tile = {mark.tile.key + static_cast<int>(blockIdx.z) * kSquareSide,
                       mark.tile.checks};
    const Visible visible = work_out_visible({launch, score_mod, mask_mod}, item, rows, tile);
    const int index = (blockIdx.x * Config::kSlabs + blockIdx.y) * Config::kSlabs + blockIdx.z;
    SquareMark& square = backward.square_marks[index];
    const u32 bits = joined(visible);
    square.by_queries[threadIdx.x] = bits;
    square.by_keys[threadIdx.x] = transposer.transpose(visible);
    square.faulty[threadIdx.x] = static_cast<unsigned char>(visible.faulty);
    const bool shows_any = any_in_group(bits != 0 || visible.faulty != 0);
    const bool hides_any = any_in_group(bits != ~0U || visible.faulty != 0);
    if (threadIdx.x == 0) {
      // In float32 even a square of zeros can move a carry into its sum, so all are taken.
      square.checks = !shows_any && !kPrecise ? kHidden
                      : !hides_any            ? 0
                                              : kMarked + index * kMarkStep;
    }
  }
  await_last_kernel();  // Since the next waits only for this one.
}

}  // namespace flexattn::cuda::kernel
