#pragma once

/// @file
/// What a call on a ragged batch takes. The call itself is in attention.h.

#include <cstdint>
#include <optional>

#include "flexattn/tensor.h"

namespace flexattn {

/// One layer's keys and values for a ragged batch: views, with any strides.
///
///     paged    k [pages, kv_heads, page_size, qk_dim]   v [pages, kv_heads, page_size, v_dim]
///     packed   k [keys, kv_heads, qk_dim]               v [keys, kv_heads, v_dim]
///
/// Token-major pages are the same after `transpose(1, 2)`. For latent attention, `v` is a slice of
/// `k`'s last dimension. Each is f32, bf16, f16, i8, fp8_e4m3, q8_0 or q4_0, whatever the other
/// and the queries are.
struct KeyValues {
  Tensor k = {};  ///< The keys.
  Tensor v = {};  ///< The values.
  ///@{
  /// With i8 and fp8_e4m3 only: f32, with the sizes of `k` or `v` but the last. A row's values are
  /// its stored ones times its scale. For latent attention, both are the same tensor.
  Tensor k_scales = {};
  Tensor v_scales = {};
  ///@}
};

/// Which queries and keys belong to each request. Every tensor holds integers on the host.
/// A request's queries are its last keys' tokens, so the first is at position kv_len - q_len.
/// Set the fields by name: later releases add more.
struct RaggedBatch {
  /// `[requests + 1]`, from 0 to the number of tokens: request r has the queries
  /// [q_starts[r], q_starts[r + 1]).
  Tensor q_starts = {};

  /// Packed keys: the same for them. The default is `q_starts`.
  Tensor kv_starts = {};

  /// Paged keys: `[requests]`, each one's number of keys, those of its new tokens included.
  Tensor kv_lens = {};
  /// Paged keys: `[requests, any]`. Key j is in page page_table[r, j / page_size]. Entries for keys
  /// that no query can see, past the length or outside every window, are never read. A row leaves
  /// out the pages before that of its first position, and its `skipped_pages`.
  Tensor page_table = {};

  /// Hides the keys that lie this many positions or more before the query. It hides no later key:
  /// that is what a causal mask is for.
  std::optional<std::int64_t> window = {};

  /// `[tokens]`: makes each request's new tokens a tree. An entry is the index of an earlier new
  /// token of that request, or -1. Of the new tokens, a query sees only itself and its ancestors.
  Tensor parents = {};
  /// `[tokens]`: what mods and the window see for each new token, as a query and as a key. With
  /// `parents` the default is kv_len - q_len plus the token's depth.
  Tensor positions = {};

  /// Reads the leading pages that several requests with few queries have in common once for all of
  /// them. A request's bits then depend on its batch mates.
  /// Prefixes count in multiples of 128 keys, and of nested ones one level is shared, by up to 1024
  /// query rows of a KV head at a time.
  bool share_prefixes = false;

  /// How many of each request's first keys the window does not hide. For the CPU.
  std::int64_t first_tokens = 0;
  /// Paged keys: `[requests]`, the position of each one's first key. It has no earlier ones, though
  /// `kv_lens` counts them. The default is 0. For the CPU.
  Tensor first_positions = {};
  /// Paged keys: `[requests]`, how many pages each row of the table leaves out, after those that
  /// hold `first_tokens`. They must lie before the window. The default is 0.
  Tensor skipped_pages = {};
};

}  // namespace flexattn
