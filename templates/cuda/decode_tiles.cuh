#pragma once

// A warp's own tiles of keys and values in the decode kernel, and its products with them.
//
// They lie in shared memory as they are stored, in the panels of staging.cuh. Quantized ones are
// widened in registers, on their way to the tensor cores.

#include "warp_products.cuh"

namespace flexattn::cuda::kernel {

__forceinline__ void end_copy_group() { asm volatile("cp.async.commit_group;" : : : "memory"); }

// Until all but the warp's last `kPending` groups of copies have landed.
template <int kPending>
__forceinline__ void await_copy_groups() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kPending) : "memory");
  __syncwarp();
}

// The whole warp calls its functions.
template <int kWidth>
struct alignas(kPanelBytes) StoredTile {
  static constexpr int kRowBytes = kWidth * sizeof(Storage);
  static constexpr int kPanels = (kRowBytes + kPanelBytes - 1) / kPanelBytes;
  static constexpr int kFound = kKeys < 32 ? kKeys : 32;  // Rows that the lanes find at a time.
  static constexpr int kChunkValues = 16 / sizeof(Storage);

  char rows[kPanels * kKeys * kPanelBytes];
  float scales[kKeys];

  // Starts to copy the tile from `key` on. Absent rows and columns become zeros. The lanes find one
  // row each, and then copy several in each pass.
  __forceinline__ void request(const Launch& launch, const Item& item, u32 key, const View& view,
                               const View& scale_view, int dim) {
    const int lane = static_cast<int>(threadIdx.x % 32);
    const int bytes = dim * static_cast<int>(sizeof(Storage));
#pragma unroll
    for (int first = 0; first < kKeys; first += kFound) {
      const int own = first + lane % kFound;
      const bool present = item.has_key(key + own);
      const Item::Slot slot = present ? item.slot(launch, key + own) : Item::Slot{};
      const char* const row = item.key_row(view, slot);
      if (kQuantized && lane < kFound) {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
                     :
                     : "r"(shared_address(&scales[own])), "l"(item.key_row(scale_view, slot)),
                       "r"(present ? 4 : 0)
                     : "memory");
      }
      // Whole rows take a third of the instructions.
      if (view.vectors && bytes == kRowBytes && __all_sync(kAllLanes, present)) {
        copy<true>(first, row, bytes);
      } else if (view.vectors) {
        copy<false>(first, present ? row : nullptr, bytes);
      } else {
        gather(first, present ? row : nullptr, view.dim_step, dim);
      }
    }
  }

  // Replaces the values that are not finite with zeros, and returns whether there were any.
  __forceinline__ bool zero_non_finite() {
    bool found = false;
#pragma unroll 1
    for (int row = late_thread() & 31; row < kKeys; row += 32) {
      const float scale = kQuantized ? scales[row] : 1;
#pragma unroll 1
      for (int column = 0; column < kWidth; ++column) {
        if (!is_finite_element(widen(at(row, column)) * scale)) {
          at(row, column) = {};
          found = true;
        }
      }
      scales[row] = fabsf(scale) < infinity() ? scale : 0;
    }
    __syncwarp();
    return __any_sync(kAllLanes, found);
  }

  // For ldmatrix: the 16 keys from `key` on, in this chunk of their rows and the next.
  __forceinline__ const char* matrices(int key, int chunk) const {
    const int lane = static_cast<int>(threadIdx.x % 32);
    return rows + chunk_offset<kKeys>(lane % 16, chunk + lane / 16) + key * kPanelBytes;
  }

 private:
  __forceinline__ Storage& at(int row, int column) {
    return reinterpret_cast<Storage*>(
        rows + chunk_offset<kKeys>(row, column / kChunkValues))[column % kChunkValues];
  }

  static __forceinline__ const char* row_of_lane(const char* own, int lane) {
    return reinterpret_cast<const char*>(__shfl_sync(kAllLanes, reinterpret_cast<u64>(own), lane));
  }

  // The rows from `first` on, of which each lane has found its `own`.
  template <bool kWhole>
  __forceinline__ void copy(int first, const char* own, int bytes) {
    constexpr int kRowLanes = kRowBytes <= 64 ? 4 : 8;
    const int lane = static_cast<int>(threadIdx.x % 32);
#pragma unroll(kWhole ? kFound : 2)
    for (int done = 0; done < kFound; done += 32 / kRowLanes) {
      const char* const row = row_of_lane(own, done + lane / kRowLanes);
      char* const to = rows + chunk_offset<kKeys>(done % 8 + lane / kRowLanes, lane % kRowLanes) +
                       (first + done / 8 * 8) * kPanelBytes;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const int byte = panel * kPanelBytes + lane % kRowLanes * 16;
        if (byte < kRowBytes) {
          asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                       :
                       : "r"(shared_address(to + panel * kKeys * kPanelBytes)), "l"(row + byte),
                         "r"(kWhole           ? 16
                             : row != nullptr ? max(min(bytes - byte, 16), 0)
                                              : 0)
                       : "memory");
        }
      }
    }
  }

  __forceinline__ void gather(int first, const char* own, i64 step, int dim) {
#pragma unroll 1
    for (int row = 0; row < kFound; ++row) {
      const char* const from = row_of_lane(own, row);
#pragma unroll 1
      for (int column = late_thread() & 31; column < kWidth; column += 32) {
        at(first + row, column) =
            from != nullptr && column < dim ? load<Storage>(from + column * step) : Storage{};
      }
    }
  }
};

// The bytes `first` and `first + 2` of a word, as Elements, which hold them exactly.
__forceinline__ u32 widen_pair(u32 word, int first) {
  if constexpr (kSame<Storage, I8> && kSame<Element, Bf16>) {
    // 128 plus the low seven bits, less 128 or, if the sign is set, 256.
    const u32 bytes = word >> 8 * first;
    u32 pair;
    asm("{ .reg .b32 low, sign;\n"
        "lop3.b32 low, %1, 0x007f007f, 0x43004300, 0xea;\n"
        "lop3.b32 sign, %1, 0x00800080, 0xc300c300, 0xea;\n"
        "fma.rn.bf16x2 %0, low, %2, sign; }"
        : "=r"(pair)
        : "r"(bytes), "r"(0x3f803f80));
    return pair;
  } else {
    return pack<Element>(widen_byte<Storage>(word, first), widen_byte<Storage>(word, first + 2));
  }
}

// As WarpProducts, from StoredTiles.
class DecodeProducts : public WarpProducts<false> {
 public:
  static __forceinline__ void add_scores(const char* queries, const StoredTile<kQkWidth>& keys,
                                         Scores& scores) {
    if constexpr (kQuantized) {
      add_quantized_scores(queries, keys, scores);
      scale_by_keys(scores, keys.scales);
    } else {
      WarpProducts::add_scores<kDecodeRows>(queries, 0, keys.rows, scores);
    }
  }

  __forceinline__ void add_values(Scores& weights, const StoredTile<kVWidth>& values) {
    if constexpr (kQuantized && kScalesWeights) {
      scale_by_keys(weights, values.scales);
    }
    take(weights);
    if constexpr (kQuantized) {
      add_quantized_values(values);
    } else {
      WarpProducts::add_values(values.rows);
    }
  }

  // Of the thread's n-th sum in one row.
  static __forceinline__ int column(int n) {
    return kQuantized ? n / 4 * 16 + 4 * quad_lane() + n % 2 * 2 + n / 2 % 2 : column_of(n);
  }

 private:
  // The values' scales go to the weights, which are fewer, if their type has the range for that.
  static constexpr bool kScalesWeights = kSame<Element, Bf16>;

  static __forceinline__ u32 widen_values(u32 word, int first, float2 scales) {
    return kScalesWeights ? widen_pair(word, first)
                          : pack<Element>(widen_byte<Storage>(word, first) * scales.x,
                                          widen_byte<Storage>(word, first + 2) * scales.y);
  }

  // A lane's word of a key has four columns that follow each other, and so it takes the same of the
  // queries, the even ones first.
  static __forceinline__ void add_quantized_scores(const char* queries,
                                                   const StoredTile<kQkWidth>& keys,
                                                   Scores& scores) {
    const int row = static_cast<int>(threadIdx.x % 32 / 4);
#pragma unroll
    for (int step = 0; step < kQkWidth / 16; step += 2) {
      u32 a[2][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint2 words = load<uint2>(
            queries + chunk_offset<kDecodeRows>(row, 2 * (step + i / 2) + quad_lane() / 2) +
            i % 2 * 8 * kPanelBytes + quad_lane() % 2 * 8);
        a[i / 2][i % 2] = __byte_perm(words.x, words.y, 0x5410);
        a[i / 2][i % 2 + 2] = __byte_perm(words.x, words.y, 0x7632);
      }
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        u32 words[4];
        load_matrices<false>(words, keys.matrices(key, step));
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const u32 first = words[2 * i];
          const u32 second = words[2 * i + 1];
          multiply_16(scores + key / 2, a[i],
                      {widen_pair(first, 0), widen_pair(first, 1), widen_pair(second, 0),
                       widen_pair(second, 1)});
        }
      }
    }
  }

  // A lane's word of values has two columns of two keys. So the even columns of each 16
  // are one matrix, and the odd ones another: see column().
  __forceinline__ void add_quantized_values(const StoredTile<kVWidth>& values) {
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      const float2* scales = reinterpret_cast<const float2*>(values.scales + key) + quad_lane();
      const float2 low = scales[0];
      const float2 high = scales[4];
#pragma unroll
      for (int step = 0; step < kVWidth / 16; step += 2) {
        u32 words[4];
        load_matrices<true>(words, values.matrices(key, step));
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const u32 first = words[2 * i];
          const u32 second = words[2 * i + 1];
          multiply_16(sums + 8 * (step + i), weights_.pairs + key / 4,
                      {widen_values(first, 0, low), widen_values(second, 0, high),
                       widen_values(first, 1, low), widen_values(second, 1, high)});
        }
      }
    }
  }
};

}  // namespace flexattn::cuda::kernel
