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

// Eight threads share a row, so each has one chunk of each panel.
template <class Source, int kRows, int kWidth, int kThreads>
class Stager {
 public:
  // Takes the columns [first, first + kWidth) of rows that have `dim`.
  __forceinline__ Stager(char* tile, const View& view, int first, int dim)
      : tile_(tile + chunk_offset<kRows>(first_row(), threadIdx.x % 8)),
        view_(view),
        column_(first + static_cast<int>(threadIdx.x % 8) * kChunkElements),
        dim_(dim) {}

  // The copies may be asynchronous.
  template <class LineAt>
  __forceinline__ void stage(const LineAt& line_at) const {
    if constexpr (kSame<Source, Element>) {
      if (view_.vectors) {
        return copy(line_at);
      }
    } else if constexpr (sizeof(Source) == 1) {
      if (view_.vectors && dim_ % kChunkElements == 0) {
        return expand(line_at);
      }
    }
    convert(line_at);
  }

 private:
  static constexpr int kPanels = panels_of(kWidth);
  static constexpr int kRowStep = kThreads / 8;
  static constexpr int kPasses = kRows / kRowStep;
  static_assert(kRows % kRowStep == 0 && kRowStep % 8 == 0);

  static __forceinline__ int first_row() { return static_cast<int>(threadIdx.x % kThreads / 8); }

  __forceinline__ char* target(int pass, int panel) const {
    return tile_ + (panel * kRows + pass * kRowStep) * kPanelBytes;
  }
  __forceinline__ int column(int panel) const { return column_ + panel * kPanelElements; }
  __forceinline__ int present(const Line& line, int panel) const {
    return line.data != nullptr ? max(min(dim_ - column(panel), kChunkElements), 0) : 0;
  }

  template <class LineAt>
  __forceinline__ void copy(const LineAt& line_at) const {
#pragma unroll(Config::kCopyUnroll)
    for (int pass = 0; pass < kPasses; ++pass) {
      const Line line = line_at(first_row() + pass * kRowStep);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const int bytes = present(line, panel) * sizeof(Source);
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     :
                     : "r"(shared_address(target(pass, panel))),
                       "l"(bytes > 0 ? line.data + column(panel) * sizeof(Source) : view_.data),
                       "r"(bytes)
                     : "memory");
      }
    }
  }

  // Bytes pass through registers, so several rows are requested before the first is used.
  template <class LineAt>
  __forceinline__ void expand(const LineAt& line_at) const {
    constexpr int kMost = kPanels <= 2 ? 4 : kPanels <= 4 ? 2 : 1;
    constexpr int kBatch = kPasses < kMost ? kPasses : kMost;
#pragma unroll 1
    for (int pass = 0; pass < kPasses; pass += kBatch) {
      uint2 bytes[kBatch][kPanels] = {};
      float scales[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const Line line = line_at(first_row() + (pass + i) * kRowStep);
        scales[i] = line.scale;
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) {
          if (present(line, panel) > 0) {
            const char* from = line.data + column(panel);
            bytes[i][panel] = kPrecise ? uint2{load<u32>(from), 0} : load<uint2>(from);
          }
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch * kPanels; ++i) {
        const uint2 words = bytes[i / kPanels][i % kPanels];
        float x[kChunkElements];
#pragma unroll
        for (int j = 0; j < kChunkElements; ++j) {
          const u32 word = j < 4 ? words.x : words.y;
          x[j] = widen(Source{static_cast<unsigned char>(word >> j % 4 * 8)}) * scales[i / kPanels];
        }
        store_chunk(target(pass + i / kPanels, i % kPanels), x);
      }
    }
  }

  template <class LineAt>
  __forceinline__ void convert(const LineAt& line_at) const {
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) {
      const Line line = line_at(first_row() + pass * kRowStep);
#pragma unroll 1
      for (int panel = 0; panel < kPanels; ++panel) {
        const int count = present(line, panel);
        const char* from = line.data + column(panel) * view_.dim_step;
        float x[kChunkElements];
#pragma unroll
        for (int j = 0; j < kChunkElements; ++j, from += view_.dim_step) {
          x[j] = j < count ? widen(load<Source>(from)) * line.scale : 0;
        }
        store_chunk(target(pass, panel), x);
      }
    }
  }

  char* tile_;
  const View& view_;
  int column_;
  int dim_;
};

// The band's rows from `first_row` on.
template <int kRows, int kThreads>
__forceinline__ void stage_queries(const Launch& launch, const Item& item, int first_row,
                                   int column, char* tile) {
  Stager<Query, kRows, kQkWidth, kThreads>(tile, launch.q, column, launch.qk_dim)
      .stage([&](int index) {
        const Row row = item.row(launch, first_row + index);
        return row.real ? Line{item.query_row(launch.q, row)} : Line{};
      });
}

// Quantized keys are exact as Elements. Their scales go to `scales`, to be applied to the scores.
template <int kThreads>
__forceinline__ void stage_keys(const Launch& launch, const Item& item, u32 key, int column,
                                char* tile, float* scales) {
  const u32 own = threadIdx.x % kThreads;
  float scale = 0;
  if (kQuantized && own < kKeys && item.has_key(key + own)) {
    scale = load<float>(item.key_row(launch.k_scales, item.slot(launch, key + own)));
  }
  Stager<Storage, kKeys, kQkWidth, kThreads>(tile, launch.k, column, launch.qk_dim)
      .stage([&](int index) {
        return item.has_key(key + index)
                   ? Line{item.key_row(launch.k, item.slot(launch, key + index))}
                   : Line{};
      });
  if (kQuantized && own < kKeys) {
    scales[own] = scale;
  }
}

template <int kThreads>
__forceinline__ void stage_values(const Launch& launch, const Item& item, u32 key, char* tile) {
  Stager<Storage, kKeys, kVWidth, kThreads>(tile, launch.v, item.column, launch.v_dim)
      .stage([&](int index) {
        if (!item.has_key(key + index)) {
          return Line{};
        }
        const Item::Slot slot = item.slot(launch, key + index);
        return Line{item.key_row(launch.v, slot),
                    kQuantized ? load<float>(item.key_row(launch.v_scales, slot)) : 1};
      });
}

// Quantized rows are not copied asynchronously, so the next tile is called into the L2 cache.
template <int kThreads>
__forceinline__ void prefetch_tile(const Launch& launch, const Item& item, u32 key) {
  const u32 own = threadIdx.x % kThreads;
  if (kQuantized && own < kKeys && item.has_key(key + own)) {
    const Item::Slot slot = item.slot(launch, key + own);
    const auto prefetch = [&](const View& view, int bytes) {
#pragma unroll 1
      for (int at = 0; at < bytes; at += 128) {
        asm volatile("prefetch.global.L2 [%0];" : : "l"(item.key_row(view, slot) + at));
      }
    };
    prefetch(launch.k, launch.k.vectors ? launch.qk_dim : 0);
    prefetch(launch.v, launch.v.vectors ? launch.v_dim : 0);
    prefetch(launch.k_scales, 1);
    prefetch(launch.v_scales, 1);
  }
}

}  // namespace flexattn::cuda::kernel
