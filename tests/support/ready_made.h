#pragma once

// Every ready-made mod, set up for one shape.

#include <string>
#include <vector>

#include "support/problem.h"
#include "support/random.h"

namespace flexattn::test {

struct Variant {
  std::string name;
  MaskMod mask = {};
  ScoreMod score = {};
};

// Tables have exactly the shape's sizes, and end at guard pages.
inline std::vector<Variant> ready_made_masks(const Shape& s) {
  Random random(1);
  const Tensor ids =
      tabulate(DType::i32, {s.batch, std::max(s.q_len, s.kv_len)},
               [&](const Dims& i) { return i[1] * i[1] * (9 - 6 * i[0]) / (s.kv_len * s.kv_len); });
  const Tensor pattern =
      tabulate(DType::boolean, {s.batch, s.heads, s.q_len, s.kv_len}, [&](const Dims& i) {
        return i[3] < s.kv_len / 2 ? i[2] < 130 + 128 * i[1] : random.one_in(3);
      });
  return {{"everything", MaskMod::parse("kv >= 0")},
          {"causal", masks::causal()},
          {"sliding_window", masks::sliding_window(150)},
          {"window", masks::window(33, 70)},
          {"prefix_lm", masks::prefix_lm(135)},
          {"prefix_lm per entry", masks::prefix_lm(integers({3, 260}))},
          {"document", masks::document(ids)},
          {"chunked", masks::chunked(130)},
          {"dilated", masks::dilated(3)},
          {"padding", masks::padding(integers({257, 70}))},
          {"neighborhood_2d", masks::neighborhood_2d({14, 22, 5, 7})},
          {"dense", masks::dense(pattern)},
          {"combined", (masks::causal() & ~masks::sliding_window(140)) | masks::chunked(7)}};
}

// The mask gives each block size empty, partial and full blocks.
inline std::vector<Variant> ready_made_scores(const Shape& s) {
  const MaskMod mask = masks::prefix_lm(256) & masks::window(260, 300);
  const Tensor dense = random_tensor(DType::bf16, {s.batch, s.heads, s.q_len, s.kv_len}, 1);
  return {{"alibi", mask, scores::alibi(s.heads)},
          {"softcap", mask, scores::softcap(2)},
          {"relative_position", mask, scores::relative_position()},
          {"bias_table", mask, scores::bias_table(random_tensor(DType::f32, {s.heads, 257}, 2))},
          {"dense_bias", mask, scores::dense_bias(dense)},
          {"composed", mask, compose(scores::alibi(s.heads), scores::softcap(30))}};
}

}  // namespace flexattn::test
