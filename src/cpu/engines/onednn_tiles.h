#pragma once

// The two products of a panel and a tile of keys, through oneDNN. They start from and leave the
// same buffers as our micro-kernels, so that the rest of the prefill kernel serves both.
//
// Queries and weights are oneDNN's B operand: a panel of 64 bf16 in pairs is the very layout that
// AMX loads. Each product covers a window of whole steps of 32 keys, an AMX tile's depth. The
// window depends on the panel alone, so the other panels of an item change no bit.

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "cpu/attention/panels.h"
#include "cpu/engines/onednn_matmul.h"

namespace flexattn::cpu {

class OnednnTiles {
 public:
  // The head sizes are not 0. False if oneDNN has no kernel for bf16 pairs; true for `depth` 1.
  bool prepare(const plan::Problem& problem, std::int64_t panel_rows, int depth);

  std::int64_t scratch_bytes() const;  // Of Scratch::onednn.
  std::string kernel() const;

  // Once for each tile, the caller writes the values here, as [round_up(v_dim, 16)][the tile's
  // words], and has the staged keys taken.
  float* transposed_values(const Scratch& scratch) const { return buffers(scratch).values; }
  void take_keys(const Scratch& scratch, Span seen) const;

  // Sets Scratch::scores for the mask's segments.
  void multiply_keys(const Scratch& scratch, const float* queries, const TileMask& mask) const;

  // Returns V^T weights, as [v_dim][panel_rows]. It uses up the weights in Scratch::scores.
  const float* multiply_values(const Scratch& scratch, const TileMask& mask) const;

 private:
  static constexpr std::int64_t kStep = 32;

  // For windows of one size.
  struct Products {
    std::shared_ptr<const onednn::Matmul> chain;
    std::shared_ptr<const onednn::Matmul> last_chain;
    std::shared_ptr<const onednn::Matmul> values;
  };

  struct Buffers {
    float* keys;  // Chain after chain, each [kTileKeys][its words].
    float* values;
    float* window_values;
    float* result;
    std::byte* scratchpad;
  };

  Buffers lay_out(Arena& arena) const;
  Buffers buffers(const Scratch& scratch) const {
    Arena arena(scratch.onednn);
    return lay_out(arena);
  }
  static Span window_of(const TileMask& mask);
  const Products& products(Span window) const { return products_[window.size() / kStep - 1]; }

  std::int64_t panel_rows_ = 0;
  int depth_ = 1;
  std::int64_t key_words_ = 0;
  std::int64_t chain_words_ = 0;  // A score is summed in chains of at most this many words.
  std::int64_t value_rows_ = 0;
  std::int64_t scratchpad_bytes_ = 0;
  std::array<Products, kTileKeys / kStep> products_;
};

}  // namespace flexattn::cpu
