#pragma once

// Threads copy rows of any layout and type into a tile in shared memory.
//
// A tile is panels of kPanelBytes side by side, each with all the rows. Chunk c, of 16 bytes, of
// row r lies at place c ^ (r % 8) in its row. That is TMA's 128-byte swizzle, which wgmma reads and
// which spreads ldmatrix over the banks. Absent rows and columns are zeros, and are never read.

#include "item.cuh"

namespace flexattn::cuda::kernel {

inline constexpr int kChunkElements = 16 / sizeof(Element);
inline constexpr int kPanelElements = kPanelBytes / sizeof(Element);

__forceinline__ constexpr int panels_of(int width) {
  return (width + kPanelElements - 1) / kPanelElements;
}
__forceinline__ constexpr int tile_bytes(int rows, int width) {
  return rows * panels_of(width) * kPanelBytes;
}

template <int kRows>
__forceinline__ int chunk_offset(int row, int chunk) {
  return chunk / 8 * (kRows * kPanelBytes) + row * kPanelBytes + ((chunk ^ row) & 7) * 16;
}

// Whether it is finite once it is rounded to an Element.
__forceinline__ bool is_finite_element(float x) {
  return fabsf(x) < (kPrecise ? infinity() : kSame<Element, F16> ? 65520.0F : 0x1.ffp127F);
}

// A row in global memory, or null.
struct Line {
  const char* data = nullptr;
  float scale = 1;
};

__forceinline__ void store_chunk(char* to, const float (&x)[kChunkElements]) {
  u32 words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (kPrecise) {
      words[i] = __float_as_uint(x[i]);
    } else {
      words[i] = pack<Element>(x[2 * i], x[2 * i + 1]);
    }
  }
  *reinterpret_cast<uint4*>(to) = {words[0], words[1], words[2], words[3]};
}

// Past the L1 cache, which should keep the page table.
__forceinline__ uint2 stream_chunk(const char* from) {
  uint2 bytes = {};
  if constexpr (kChunkElements == 4) {
    asm volatile("ld.global.nc.L1::no_allocate.b32 %0, [%1];" : "=r"(bytes.x) : "l"(from));
  } else {
    asm volatile("ld.global.nc.L1::no_allocate.v2.b32 {%0, %1}, [%2];"
                 : "=r"(bytes.x), "=r"(bytes.y)
                 : "l"(from));
  }
  return bytes;
}

// Each warp takes an equal share of the rows. Its lanes find one row each, all at once, and then
// copy four rows in a pass: eight lanes share a row, so each has one chunk of each panel.
template <class Source, int kRows, int kWidth, int kThreads>
class Stager {
 public:
  // Takes the columns [first, first + kWidth) of rows that have `dim`.
  __forceinline__ Stager(char* tile, const View& view, int first, int dim)
      : tile_(tile),
        view_(view),
        column_(first + static_cast<int>(thread_ % 8) * kChunkElements),
        dim_(dim) {}

  // The row whose Line this thread gives.
  __forceinline__ int own_row() const { return first_row() + thread_ % kWarpRows; }
  // Several lanes may have the same row. This is true for one of them.
  __forceinline__ bool leads() const { return thread_ % 32 < kWarpRows; }

  // Whole warps call this. The copies may be asynchronous. With `only_finite`, other elements
  // become zeros.
  template <bool kScaled>
  __forceinline__ void stage(const Line& own, bool only_finite = false) const {
    if constexpr (kSame<Source, Element>) {
      if (view_.vectors && !only_finite) {
        return copy(own);
      }
    } else if constexpr (sizeof(Source) == 1) {
      if (view_.vectors && dim_ % kChunkElements == 0 && !only_finite) {
        return expand<kScaled>(own);
      }
    }
    convert<kScaled>(own, only_finite);
  }

 private:
  static constexpr int kPanels = panels_of(kWidth);
  static constexpr int kWarpRows = kRows / (kThreads / 32);
  static constexpr int kPasses = kWarpRows / 4;
  static_assert(kWarpRows % 8 == 0 && kWarpRows <= 32);

  __forceinline__ int first_row() const { return thread_ % kThreads / 32 * kWarpRows; }
  __forceinline__ int lane_of(int pass) const { return 4 * pass + thread_ % 32 / 8; }

  __forceinline__ const char* row_in(int pass, const Line& own) const {
    const auto address = reinterpret_cast<unsigned long long>(own.data);
    return reinterpret_cast<const char*>(__shfl_sync(kAllLanes, address, lane_of(pass)));
  }
  template <bool kScaled>
  __forceinline__ float scale_in(int pass, const Line& own) const {
    return kScaled ? __shfl_sync(kAllLanes, own.scale, lane_of(pass)) : 1;
  }

  __forceinline__ char* target(int pass, int panel) const {
    return tile_ + chunk_offset<kRows>(first_row() + lane_of(pass % 2), thread_ % 8) +
           (panel * kRows + pass / 2 * 8) * kPanelBytes;
  }
  __forceinline__ int column(int panel) const { return column_ + panel * kPanelElements; }
  __forceinline__ int present(const char* row, int panel) const {
    const int count = max(min(dim_ - column(panel), kChunkElements), 0);
    return row != nullptr ? count : 0;
  }

  __forceinline__ void copy(const Line& own) const {
#pragma unroll(kPanels <= 2 ? 4 : 1)
    for (int pass = 0; pass < kPasses; ++pass) {
      const char* row = row_in(pass, own);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        // It reads as many bytes as its last operand says, and fills the rest with zeros.
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     :
                     : "r"(shared_address(target(pass, panel))),
                       "l"(row + column_ * sizeof(Source) + panel * kPanelBytes),
                       "r"(present(row, panel) * static_cast<int>(sizeof(Source)))
                     : "memory");
      }
    }
  }

  // Bytes pass through registers, so many rows are requested before the first is used.
  template <bool kScaled>
  __forceinline__ void expand(const Line& own) const {
    constexpr int kMost = kPanels <= 2 ? 8 : kPanels <= 4 ? 2 : 1;
    constexpr int kBatch = kPasses < kMost ? kPasses : kMost;
#pragma unroll 1
    for (int first = 0; first < kPasses; first += kBatch) {
      uint2 bytes[kBatch][kPanels] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const char* row = row_in(first + i, own);
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) {
          const char* from = row + column_ + panel * kPanelElements;
          if (present(row, panel) > 0) {
            bytes[i][panel] = stream_chunk(from);
          }
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float scale = scale_in<kScaled>(first + i, own);
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) {
          float x[kChunkElements];
#pragma unroll
          for (int j = 0; j < kChunkElements; ++j) {
            x[j] = widen_byte<Source>(j < 4 ? bytes[i][panel].x : bytes[i][panel].y, j % 4) * scale;
          }
          store_chunk(target(first + i, panel), x);
        }
      }
    }
  }

  template <bool kScaled>
  __forceinline__ void convert(const Line& own, bool only_finite) const {
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) {
      const char* row = row_in(pass, own);
      const float scale = scale_in<kScaled>(pass, own);
#pragma unroll 1
      for (int panel = 0; panel < kPanels; ++panel) {
        const int count = present(row, panel);
        const char* from = row + column(panel) * view_.dim_step;
        float x[kChunkElements];
#pragma unroll
        for (int j = 0; j < kChunkElements; ++j, from += view_.dim_step) {
          x[j] = j < count ? widen(load<Source>(from)) * scale : 0;
        }
#pragma unroll
        for (int j = 0; j < kChunkElements; ++j) {
          x[j] = only_finite & !is_finite_element(x[j]) ? 0 : x[j];
        }
        store_chunk(target(pass, panel), x);
      }
    }
  }

  // Only Hopper's producer has several stages. It has few registers, and mostly leaves this to TMA.
  u32 thread_ = Config::kStages > 1 ? late_thread() : threadIdx.x;
  char* tile_;
  const View& view_;
  int column_;
  int dim_;
};

// The band's rows from `first_row` on.
template <int kRows, int kThreads>
__forceinline__ void stage_queries(const Launch& launch, const Item& item, int first_row,
                                   int column, char* tile) {
  const Stager<Query, kRows, kQkWidth, kThreads> stager(tile, launch.q, column, launch.qk_dim);
  const Row row = item.row(launch, first_row + stager.own_row());
  stager.template stage<false>({row.real ? item.query_row(launch.q, row) : nullptr});
}

__forceinline__ Line key_line(const Launch& launch, const Item& item, u32 key, const View& rows,
                              const View& scales) {
  if (!item.has_key(key)) {
    return {};
  }
  const Item::Slot slot = item.slot(launch, key);
  return {item.key_row(rows, slot), kQuantized ? load<float>(item.key_row(scales, slot)) : 1};
}

// Quantized keys are exact as Elements. Their scales go to `scales`, to be applied to the scores.
template <int kThreads>
__forceinline__ void stage_keys(const Launch& launch, const Item& item, u32 key, int column,
                                char* tile, float* scales) {
  const Stager<Storage, kKeys, kQkWidth, kThreads> stager(tile, launch.k, column, launch.qk_dim);
  const Line line = key_line(launch, item, key + stager.own_row(), launch.k, launch.k_scales);
  stager.template stage<false>(line);
  if (kQuantized && stager.leads()) {
    scales[stager.own_row()] = line.scale;
  }
}

template <int kThreads>
__forceinline__ void stage_values(const Launch& launch, const Item& item, u32 key, char* tile,
                                  bool only_finite) {
  const Stager<Storage, kKeys, kVWidth, kThreads> stager(tile, launch.v, item.column, launch.v_dim);
  stager.template stage<kQuantized>(
      key_line(launch, item, key + stager.own_row(), launch.v, launch.v_scales), only_finite);
}

}  // namespace flexattn::cuda::kernel
