#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "flexattn/export.h"
#include "flexattn/mods.h"
#include "flexattn/tensor.h"

/// Ready-made mask mods. They combine with `&`, `|` and `~`. A mod keeps its own copy of a
/// std::vector, and views a Tensor or a std::span. A batch or head dimension of size 1 broadcasts.
namespace flexattn::masks {

/// kv <= q
FLEXATTN_API MaskMod causal();

/// The last `size` keys, the current one included: q - size < kv <= q.
FLEXATTN_API MaskMod sliding_window(std::int64_t size);

/// q - left <= kv <= q + right
FLEXATTN_API MaskMod window(std::int64_t left, std::int64_t right);

/// Causal, except that every query sees the first `length` keys. `lengths` is `[batch]`, integers.
FLEXATTN_API MaskMod prefix_lm(std::int64_t length);
FLEXATTN_API MaskMod prefix_lm(const Tensor& lengths);
template <Element T>
MaskMod prefix_lm(std::vector<T> lengths) {
  return prefix_lm(Tensor(std::move(lengths)));
}

/// Keys with the query's id, before or after it. `ids` is `[length]` or `[batch, length]`.
FLEXATTN_API MaskMod document(const Tensor& ids);
template <Element T>
MaskMod document(std::vector<T> ids) {
  return document(Tensor(std::move(ids)));
}

/// Keys in the query's chunk of `size` positions, before or after it.
FLEXATTN_API MaskMod chunked(std::int64_t size);

/// Keys a multiple of `step` away from the query, before or after it.
FLEXATTN_API MaskMod dilated(std::int64_t step);

/// kv < lengths[b]. `lengths` is `[batch]`, integers.
FLEXATTN_API MaskMod padding(const Tensor& lengths);
template <Element T>
MaskMod padding(std::vector<T> lengths) {
  return padding(Tensor(std::move(lengths)));
}

/// An image whose pixels are the tokens, row by row, and the patch that each of them sees.
struct Neighborhood {
  std::int64_t height = 0;         ///< The image's rows.
  std::int64_t width = 0;          ///< The pixels in a row.
  std::int64_t kernel_height = 0;  ///< The patch's rows.
  std::int64_t kernel_width = 0;   ///< The patch's columns.
};

/// The patch centred on the query, moved inwards at the borders so that it keeps its size, as in
/// NATTEN. An even kernel reaches one pixel further up, or left.
FLEXATTN_API MaskMod neighborhood_2d(const Neighborhood& shape);

/// Booleans, true where visible: `[q_len, kv_len]`, `[heads, q_len, kv_len]` or
/// `[batch, heads, q_len, kv_len]`. Any dimension of size 1 broadcasts.
FLEXATTN_API MaskMod dense(const Tensor& visible);

}  // namespace flexattn::masks
