#include "cpu/engines/onednn_tiles.h"

#include <algorithm>
#include <cstring>
#include <functional>

namespace flexattn::cpu {
namespace {

// The words hold floats or pairs of bf16, so they are moved as bytes.
void copy_words(const float* from, std::int64_t count, float* to) {
  std::memmove(to, from, count * sizeof(float));
}

void clear_words(float* to, std::int64_t count) { std::memset(to, 0, count * sizeof(float)); }

}  // namespace

bool OnednnTiles::prepare(const Operands& operands, std::int64_t panel_rows, int depth) {
  panel_rows_ = panel_rows;
  depth_ = depth;
  key_words_ = depth == 2 ? round_up(operands.qk_dim, kStep) / 2 : operands.qk_dim;
  chain_words_ =
      operands.precision() == DType::bf16 ? key_words_ : std::min(key_words_, kPreciseChain);
  value_rows_ = round_up(operands.v_dim, kMostLanes);
  scratchpad_bytes_ = 0;

  bool found = true;
  const auto find = [&](std::int64_t m, std::int64_t k) {
    auto matmul = onednn::Matmul::find({m, panel_rows, k, depth == 2 ? DType::bf16 : DType::f32,
                                        depth == 2 ? onednn::Layout::pairs : onednn::Layout::rows});
    found = found && matmul != nullptr;
    scratchpad_bytes_ = std::max(scratchpad_bytes_, found ? matmul->scratch_bytes() : 0);
    return matmul;
  };
  const std::int64_t last_words = key_words_ - round_down(key_words_ - 1, chain_words_);
  for (std::int64_t keys = kStep; keys <= kTileKeys; keys += kStep) {
    products_[keys / kStep - 1] = {find(keys, chain_words_ * depth), find(keys, last_words * depth),
                                   find(value_rows_, keys)};
  }
  return found;
}

OnednnTiles::Buffers OnednnTiles::lay_out(Arena& arena) const {
  const std::int64_t value_words = value_rows_ * kTileKeys / depth_;
  return {arena.take<float>(kTileKeys * key_words_), arena.take<float>(value_words),
          arena.take<float>(value_words),
          arena.take<float>(std::max(kTileKeys, value_rows_) * panel_rows_),
          arena.take<std::byte>(scratchpad_bytes_)};
}

std::int64_t OnednnTiles::room_bytes() const {
  Arena arena;
  lay_out(arena);
  return static_cast<std::int64_t>(arena.used());
}

std::string OnednnTiles::describe() const {
  return "onednn (" + products_.back().chain->kernel() + ")";
}

Span OnednnTiles::window_of(const PanelPart& part) {
  const Span keys = part.hull();
  return {round_down(keys.begin, kStep), round_up(keys.end, kStep)};
}

void OnednnTiles::take_keys(const StagedTile& tile) const {
  float* keys = buffers(tile).keys;
  for (std::int64_t at = 0; at < key_words_; at += chain_words_) {
    const std::int64_t words = std::min(chain_words_, key_words_ - at);
    for (std::int64_t key = tile.seen.begin; key < tile.seen.end; ++key) {
      copy_words(tile.keys + key * tile.key_pitch + at, words, keys + at * kTileKeys + key * words);
    }
  }
}

// The window's other keys hold anything, which reaches only scores that nobody reads.
void OnednnTiles::multiply_keys(const PanelPart& part) const {
  const Buffers own = buffers(part.tile);
  const Span window = window_of(part);
  float* scores = part.scores + window.begin * panel_rows_;
  for (std::int64_t at = 0; at < key_words_; at += chain_words_) {
    const std::int64_t words = std::min(chain_words_, key_words_ - at);
    (words == chain_words_ ? products(window).chain : products(window).last_chain)
        ->run(own.keys + at * kTileKeys + window.begin * words, part.queries + at * panel_rows_,
              at == 0 ? scores : own.result, own.scratchpad);
    if (at > 0) {
      std::transform(scores, scores + window.size() * panel_rows_, own.result, scores, std::plus());
    }
  }
}

// Between the segments both operands must be zero: a zero weight does not hide a NaN.
const float* OnednnTiles::multiply_values(const PanelPart& part) const {
  const Buffers own = buffers(part.tile);
  const Span window = window_of(part);
  const std::int64_t first = window.begin / depth_;
  const std::int64_t words = window.size() / depth_;
  const auto words_of = [&](Span keys) {
    return Span{keys.begin / depth_, ceil_div(keys.end, depth_)}.shifted(-first);
  };

  // A pair of weights lies in the row of its even key, so pairs move up to close the gaps.
  float* weights = part.scores + window.begin * panel_rows_;
  std::int64_t done = 0;
  for (const Span keys : part.segments) {
    const Span held = words_of(keys);
    clear_words(weights + done * panel_rows_, (held.begin - done) * panel_rows_);
    for (std::int64_t word = held.begin; depth_ == 2 && word < held.end; ++word) {
      copy_words(weights + 2 * word * panel_rows_, panel_rows_, weights + word * panel_rows_);
    }
    done = held.end;
  }
  clear_words(weights + done * panel_rows_, (words - done) * panel_rows_);

  const bool whole = part.segments.front().size() == kTileKeys;
  if (!whole) {
    clear_words(own.window_values, value_rows_ * words);
    for (const Span keys : part.segments) {
      const Span held = words_of(keys);
      for (std::int64_t d = 0; d < value_rows_; ++d) {
        copy_words(own.values + d * kTileKeys / depth_ + first + held.begin, held.size(),
                   own.window_values + d * words + held.begin);
      }
    }
  }
  products(window).values->run(whole ? own.values : own.window_values, weights, own.result,
                               own.scratchpad);
  return own.result;
}

}  // namespace flexattn::cpu
