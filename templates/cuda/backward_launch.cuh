#pragma once

// What the host tells the backward kernels, beside a Launch. Host code includes this file too.
//
// One sweep over the tiles makes dQ and the tables' gradients from a Launch's works. Another makes
// dK and dV from the same tiles, listed by their keys. Each sum has one owner, so only the tables
// need atomics.
//
// A tile has one or two slabs of queries and as many of keys. A slab of each is a square, which
// four warps take in one step.

#include "launch.cuh"

namespace flexattn::cuda::kernel {

inline constexpr int kSquareSide = kSlabRows;
inline constexpr int kBackwardThreads = kGroupThreads;
// Rows that one block takes in find_row_terms, and in the kernels that add up parts.
inline constexpr int kTermRows = kBackwardThreads / 4;
inline constexpr int kAddedRows = kBackwardThreads / 32;
inline constexpr int kMostTableRank = 8;

// What all the pairs of a row have in common.
struct alignas(16) RowTerms {
  float lse;     // +inf, which makes its weights zero, if the row adds nothing to any gradient.
  float common;  // d_lse - d_out . out
  // The weights are exp(score - lse) times this. It is 1 unless the lse is too large to hold the
  // logarithm of the row's sum.
  float correction;
  float exponent;  // -lse, in base 2.
};

// The bands [begin, end), counted along the tokens, of each of `repeats` heads of a group from
// `head` on. Bands of several heads do not repeat.
struct QueryStretch {
  int begin;
  int end;
  int checks;
  int head;
  int repeats;
};

// A request's tile t of KV head h has list number first + h * head_step + t, if t < tiles.
struct KeyPlanes {
  int first;
  int head_step;
  int tiles;
  int band_heads;  // The most in a band.
  int band_tokens;
};

// A tile of keys, which `requests` requests from `request` on share.
struct KeyWork {
  int request;
  int requests;
  int kv_head;
  int tile;
  int segment;  // As in Launch::segments.
};

struct KeyLists {
  const KeyWork* works;
  const KeyPlanes* planes;  // One for each request.
  const int* starts;        // List n has the stretches [starts[n], starts[n + 1]).
  const QueryStretch* stretches;
};

// The visible pairs of a square of a Mark's tile, for each thread. Bit 16 r + n is for the n-th of
// its columns in its row r.
struct SquareMark {
  u32 by_queries[kBackwardThreads];  // If the queries are the rows.
  u32 by_keys[kBackwardThreads];
  unsigned char faulty[kBackwardThreads];  // As in Visible.
  int checks;                              // 0 or kHidden if the bits need no reading.
};

// The sums that four warps own.
struct Share {
  int work;
  int part;
  int slab;
  int piece;  // Of the gradient's columns.
};

// A share that the quick kernel leaves to the careful one.
struct Redo {
  Share share;
  int untouched;  // It has added nothing to the tables' gradients.
};

struct Tally {
  int taken;  // Parts of works, after each block's first.
  int redos;
};
// One for dQ, and two for dK and dV, of which the batch may share only one.
inline constexpr int kMostSweeps = 3;

// A work's sums are made in segments of its tiles, which are then added in order. If works are too
// few to fill the GPU, each segment is a part with a block of its own, which changes no bit.
struct Sweep {
  float* partials;  // [works][parts][partial_rows][partial_step], if there are several parts.
  Redo* redos;
  int number;  // Among those of the call.
  int works;
  int parts;
  int partial_rows;
  int partial_step;
  int value_column;  // Where dV starts in a partial row.
};

// A view without data was not given, or is not wanted.
struct BackwardLaunch {
  View d_out;
  View d_lse;
  View d_q;
  View d_k;
  View d_v;
  View d_sinks;
  View row_terms;
  View salts;  // A u64 for each row, if there is dropout.
  KeyLists key_lists;
  Sweep sweep;
  Tally* tallies;            // One for each sweep.
  SquareMark* square_marks;  // [marks][slabs of queries][slabs of keys]
  double* table_sums;
  int requests;
  int dense_keys;  // As in plan::Backward.
};

struct BackwardMaps {
  TensorMaps inputs;
  TensorMap d_out;
};

// Where the sums of one table go.
struct TableGradient {
  const double* sums;  // Null if they are all zero.
  char* data;
  i64 count;
  i64 sizes[kMostTableRank];
  i64 steps[kMostTableRank];
  int rank;
  Format format;
};

// The direction in which the pairs of a square are likeliest to read the same entry of a table.
enum class Grain : int { square, row, column, diagonal };

struct TermKind {
  Grain grain;
  bool of_rows;  // It comes from a `dot`.
};

}  // namespace flexattn::cuda::kernel
