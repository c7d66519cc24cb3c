#pragma once

// What the host tells the backward kernels, beside a Launch. Host code includes this file too.
//
// One kernel makes dQ and the tables' gradients from a Launch's works. Another makes dK and dV from
// the same tiles, listed by their keys. Each sum has one owner, so only the tables need atomics.

#include "launch.cuh"

namespace flexattn::cuda::kernel {

// A tile has this many queries, of one head, and as many keys.
inline constexpr int kTileSide = kSlabRows;
inline constexpr int kBackwardThreads = 128;
inline constexpr int kMostTableRank = 8;

// What all the pairs of a row have in common.
struct alignas(16) RowTerms {
  float lse;     // -inf if the row adds nothing to any gradient.
  float common;  // d_lse - d_out . out
  // The weights are exp(score - lse) times this. It is 1 unless the lse is too large to hold the
  // logarithm of the row's sum.
  float correction;
};

// The tiles of queries [begin, end), in each of `heads` heads of a group from `head` on.
struct QueryStretch {
  int begin;
  int end;
  int checks;
  int head;
  int heads;
};

// A request's tile t of KV head h has list number first + h * head_step + t, if t < tiles.
struct KeyPlanes {
  int first;
  int head_step;
  int tiles;
};

// A tile of keys, which `requests` requests from `request` on share.
struct KeyWork {
  int request;
  int requests;
  int kv_head;
  int tile;
};

struct KeyLists {
  const KeyWork* works;
  const KeyPlanes* planes;  // One for each request.
  const int* starts;        // List n has the stretches [starts[n], starts[n + 1]).
  const QueryStretch* stretches;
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
  KeyLists key_lists;
  double* table_sums;
  int requests;
  int dense_keys;  // As in plan::Backward.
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

// The direction in which the pairs of a tile are likeliest to read the same entry of a table.
enum class Grain : int { tile, row, column, diagonal };

struct TermKind {
  Grain grain;
  bool of_rows;  // It comes from a `dot`.
};

}  // namespace flexattn::cuda::kernel
