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

#include "cpu/engines/onednn_matmul.h"
#include "cpu/engines/prefill_products.h"

namespace flexattn::cpu {

class OnednnTiles final : public Prepared {
 public:
  // The head sizes are not 0. False if oneDNN has no kernel for bf16 pairs; true for `depth` 1.
  bool prepare(const Operands& operands, std::int64_t panel_rows, int depth);

  void check_run(int threads) const override { onednn::check_room_to_run(threads); }
  std::int64_t room_bytes() const override;
  std::string describe() const override;

  // Once for each tile, the caller writes the values here, as [round_up(v_dim, 16)][the tile's
  // words], and has the staged keys taken.
  float* transposed_values(const StagedTile& tile) const { return buffers(tile).values; }
  void take_keys(const StagedTile& tile) const;

  // Sets the tile's scores for the part's segments.
  void multiply_keys(const PanelPart& part) const;

  // Returns V^T weights, as [v_dim][panel_rows]. It uses up the weights.
  const float* multiply_values(const PanelPart& part) const;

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
  Buffers buffers(const StagedTile& tile) const {
    Arena arena(tile.room);
    return lay_out(arena);
  }
  static Span window_of(const PanelPart& part);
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
