#pragma once

// What the host tells the kernels. Host code includes this file too.
//
// A row is one query of one head. A block of threads takes a Work: a band of rows, which all read
// one KV head, against the tiles of keys that the band lists. Tiles lie on a fixed grid from a
// request's key 0, and a tile that a row cannot see leaves its sums as they are. So the bits of a
// row do not depend on which rows share its band.

namespace flexattn::cuda::kernel {

using i64 = long long;
using u32 = unsigned;
using u64 = unsigned long long;

// Rows that four warps take together.
inline constexpr int kSlabRows = 64;
inline constexpr int kGroupThreads = 128;
// The most rows in a band of the decode kernel, which one warp takes.
inline constexpr int kDecodeRows = 16;
// The most parts that a request's keys are split into.
inline constexpr int kMostParts = 128;
inline constexpr int kMergeThreads = 128;
// Tensor cores round their sums towards zero, which over some 100,000 keys would add up to more
// than the error bound. So sums start anew in each epoch of so many.
inline constexpr int kEpochKeys = 1 << 15;
// Bytes in a row of a tile in shared memory. Wider tiles are panels of this width, side by side.
inline constexpr int kPanelBytes = 128;

// In the order of DType.
enum class Format : int { f32, bf16, f16, f64, fp8_e4m3 = 12 };

// As plan::Rows, with every step in bytes.
struct View {
  char* data;
  i64 request_step;
  i64 head_step;
  i64 token_step;
  i64 dim_step;
  Format format;
  bool vectors;  // Rows are contiguous, and start at multiples of 16 bytes.
};

// As plan::Request.
struct Request {
  i64 q_position;
  i64 q_begin;
  i64 kv_begin;
  i64 first_slot;  // Of its partial results, which are [heads][tokens][parts].
  int q_len;
  int kv_len;
  int first_key;
  int parts;        // 1 if its keys are not split.
  int first_block;  // The block mask's row for its first query,
  int next_block;   // and its first token in the row after that.
};

struct NewToken {
  i64 position;
  int order;
  int subtree;
};

// What decides the visible pairs of a tile. With none of these, all are visible.
inline constexpr int kAsk = 1;      // The mask mod.
inline constexpr int kLookUp = 2;   // The block mask's runs, which differ within the tile.
inline constexpr int kClip = 4;     // The length, the window and the tree.
inline constexpr int kHidden = 8;   // Nothing is visible: the tile of a band that lists no other.
inline constexpr int kMarked = 16;  // The tile's Mark, whose index is `checks / kMarkStep`.
inline constexpr int kMarkStep = 1 << 11;

// The tiles [begin, end), which are alike. If they are marked, their Marks follow each other.
struct Stretch {
  int begin;
  int end;
  int checks;
};

// Row r is head `r % heads` of token `token + r / heads`. Many requests and heads share one band.
struct Band {
  int token;
  int rows;
  int heads;
  int part;
  int first_stretch;
  int end_stretch;
};

struct Work {
  int request;
  int band;
  int head;
  int column;  // The first of the columns of V that it takes.
};

struct Tile {
  int key;
  int checks;
};

// A tile whose visible pairs are the same for many heads or requests. A run first finds them, once,
// as PairBits for each thread of the band.
struct Mark {
  int work;  // Any that has the tile.
  Tile tile;
};

// A thread's two rows of a tile. Bit n is for the n-th of its columns.
struct alignas(8) PairBits {
  u32 rows[2];
};

// As mask::Run.
struct Run {
  int begin;
  int end;
  int full;
};

// A block mask. Row r has the runs [starts[r], starts[r + 1]).
struct Blocks {
  const int* starts;
  const Run* runs;
  i64 batch_step;  // In rows.
  i64 head_step;
  i64 kv_block;
  int q_block;
};

// The softmax of one row over some keys, in the units of the kernel's scores.
struct alignas(16) Totals {
  float shift;
  float sum;
  float max;
};

// As plan::Dropout.
struct Dropout {
  u64 query_state;
  u64 key_state;
  u32 threshold;
  float factor;
};

struct Launch {
  View q;
  View k;
  View v;
  View k_scales;
  View v_scales;
  View out;
  View lse;
  View max_scores;
  View sinks;

  const Work* works;
  const Band* bands;
  const Stretch* stretches;
  const Request* requests;
  const i64* pages;
  const NewToken* new_tokens;
  const int* split_requests;
  const Mark* marks;
  const int* segments;  // For each request, the tiles in a segment of the backward pass's sums.
  Blocks blocks;

  PairBits* marked;
  unsigned char* marked_faults;  // Beside each, its Visible::faulty, if the mask mod may fault.
  float* partial_rows;
  Totals* partial_totals;
  int* counter;  // Of the works taken after each block's first. Null if there are none.
  int* status;
  u64* late_fault;  // In the host's memory. Without a status, a fault leaves ticket << 32 | status.

  Dropout dropout;
  i64 kv_offset;
  i64 window;
  int work_count;
  int heads;
  int head_offset;
  int group;
  int qk_dim;
  int v_dim;
  int partial_step;  // Floats from one partial row to the next.
  int page_size;
  u32 ticket;

  // Scores stay unscaled where they can, so that scaling folds into the exponential. Otherwise
  // `scales_first` is set, and `unit` is 1.
  float scale;
  float unit;       // A kernel's score times this is the true one.
  float log2_unit;  // The same for base 2.
  bool scales_first;
  bool trees;
  bool whole;  // A work of the decode kernel takes all the parts of its request.
};

// A CUtensorMap over [requests or pages, heads, tokens, dim], whose box is one panel wide.
struct alignas(64) TensorMap {
  unsigned char opaque[128];
  i64 tokens;    // Its extent. Boxes are filled with zeros past it.
  int box_rows;  // 0 if there is no map, since TMA cannot read the tensor.
  int by_head;   // 0 if the dimension is broadcast, or else 1.
  int by_request;
};

struct TensorMaps {
  TensorMap q;
  TensorMap k;
  TensorMap v;
};

}  // namespace flexattn::cuda::kernel
