#pragma once

// How much each target's kernels hold in registers. vectors-inl.h picks the target's row as kSizes.

namespace flexattn::cpu {

struct BlockSizes {
  // gemm-inl.h keeps rows x vectors sums, a register for each vector of B, and one for A.
  int panel_vectors;   // With 4 rows.
  int narrow_vectors;  // Up to so many take 8 rows, to keep enough sums independent.
  // The vectors of queries in a tile of f32 weights, which must fit a 32 KB L1.
  int f32_query_vectors;
  // The keys that the softmax has in flight. Each takes three registers, and their chains are too
  // long for a core to overlap.
  int weighed_keys;

  // A linear layer's tile, whose width divides a block of 64 features.
  int linear_rows;
  int linear_vectors;

  // Decode takes rows in groups, against keys that are still in L1.
  int stream_rows;
  int stream_sums;
  int integer_key_vectors;  // That share each broadcast of a query.
  int most_decode_rows;     // With more, prefill repays staging the tile.
};

// 32 registers. Sixteen sums hide vdpbf16ps's latency on two pipes.
inline constexpr BlockSizes kAvx512Sizes{.panel_vectors = 4,  // 4 x 4 + 4 + 1
                                         .narrow_vectors = 3,
                                         .f32_query_vectors = 3,
                                         .weighed_keys = 8,
                                         .linear_rows = 6,  // 6 x 4 + 4 + 1
                                         .linear_vectors = 4,
                                         .stream_rows = 4,
                                         .stream_sums = 16,
                                         .integer_key_vectors = 2,
                                         .most_decode_rows = 24};

// 16 registers.
inline constexpr BlockSizes kAvx2Sizes{.panel_vectors = 3,  // 4 x 3 + 3 + 1
                                       .narrow_vectors = 1,
                                       .f32_query_vectors = 3,
                                       .weighed_keys = 2,
                                       .linear_rows = 6,  // 6 x 2 + 2 + 1
                                       .linear_vectors = 2,
                                       .stream_rows = 4,
                                       .stream_sums = 12,
                                       .integer_key_vectors = 1,
                                       .most_decode_rows = 16};

// 32 registers.
inline constexpr BlockSizes kNeonSizes{.panel_vectors = 4,  // 4 x 4 + 4 + 1
                                       .narrow_vectors = 2,
                                       .f32_query_vectors = 4,
                                       .weighed_keys = 4,
                                       .linear_rows = 4,
                                       .linear_vectors = 4,
                                       .stream_rows = 4,
                                       .stream_sums = 16,
                                       .integer_key_vectors = 1,
                                       .most_decode_rows = 16};

// 16 registers at the least, one of which holds a product, as nothing is fused.
inline constexpr BlockSizes kPortableSizes{.panel_vectors = 2,  // 4 x 2 + 2 + 1
                                           .narrow_vectors = 1,
                                           .f32_query_vectors = 2,
                                           .weighed_keys = 2,
                                           .linear_rows = 4,
                                           .linear_vectors = 2,
                                           .stream_rows = 2,
                                           .stream_sums = 8,
                                           .integer_key_vectors = 1,
                                           .most_decode_rows = 8};

}  // namespace flexattn::cpu
