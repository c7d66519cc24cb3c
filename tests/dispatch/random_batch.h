#pragma once

// Seeded options and placements for a ragged batch of any shape.

#include "dispatch/ragged_batch.h"

namespace flexattn::test {

// Mods see positions below this.
inline Int count_positions(const Batch& batch) {
  Int length = 1;
  for (const Sequence& sequence : batch.sequences) {
    length = std::max(length, sequence.kv_len);
    for (const Int position : sequence.positions) {
      length = std::max(length, position + 1);
    }
  }
  return length;
}

inline void add_random_mods(Batch& batch, Random& random, bool may_use_blocks) {
  const Int requests = std::ssize(batch.sequences);
  const Int length = count_positions(batch);
  const std::vector<Captured> tables = {
      Captured(random_tensor(DType::f32, {length}, random.next()), "gate"),
      Captured(random_tensor(DType::bf16, {requests, batch.model.heads}, random.next()), "bias")};
  AttentionOptions& options = batch.options;
  if (!random.one_in(3)) {
    options.mask_mod = MaskMod::parse(
        random.pick({"q >= kv", "q >= kv", "(q - kv < 20 + 9 * b) | (kv < 2 + h)",
                     "(kv + h + b) % 3 != q % 2", "(q > kv) & (gate[kv] > gate[q])"}),
        tables);
    if (may_use_blocks && random.one_in(2)) {
      options.block_mask = BlockMask::create(std::exchange(options.mask_mod, {}),
                                             {.batch = requests,
                                              .heads = batch.model.heads,
                                              .q_len = length,
                                              .kv_len = length,
                                              .q_block = length > 500 ? 256 : random.pick({16, 50}),
                                              .kv_block = random.pick({16, 24, 128})});
    }
  }
  if (random.one_in(2)) {
    options.score_mod =
        ScoreMod::parse(random.pick({"score + 0.01 * (h + 1) * (kv - q)", "2 * tanh(score / 2)",
                                     "score + gate[kv] * bias[b, h] + gate[q]",
                                     "score + (q + 2 * kv + b + h) % 5"}),
                        tables);
  }
}

inline void add_random_options(Batch& batch, std::uint64_t seed, Random& random) {
  const Model& model = batch.model;
  const bool trees = random.one_in(3);
  const bool placed = random.one_in(4);
  for (Sequence& sequence : batch.sequences) {
    for (Int token = 0; token < sequence.q_len; ++token) {
      if (trees) {
        sequence.parents.push_back(random.one_in(2) ? token - 1 : random.between(-1, token - 1));
      }
      if (placed) {
        sequence.positions.push_back(
            random.between(std::max<Int>(sequence.old_keys() - 5, 0), sequence.kv_len + 20));
      }
    }
  }
  add_random_mods(batch, random, !trees && !placed);
  if (random.one_in(3)) {
    batch.window = random.pick({1, 2, 17, 64, 100, 1500});
  }
  if (random.one_in(3)) {
    batch.options.sinks = random_tensor(model.dtype, {model.heads}, seed, 2);
  }
  if (random.one_in(4)) {
    batch.options.scale = random.pick({0.0, -0.1, 0.05});
  }
  batch.out_dtype = random.one_in(2) ? DType::f32 : model.dtype;
}

inline Placement random_placement(Random& random) {
  const auto layout = [&] {
    return random.one_in(4) ? random.pick(kLayouts)
                            : random.pick({Layout::row_major, Layout::token_major});
  };
  return {.page_size = random.pick({0, 1, 3, 16, 32, 128}),
          .layout = layout(),
          .seed = random.next(),
          .share_prefixes = random.one_in(4),
          .query_layout = layout(),
          .index_dtype = random.pick({DType::i32, DType::i64})};
}

// Kept first tokens, late starts and tables that leave pages out, which only the CPU takes.
inline void add_random_streams(Batch& batch, Placement& placement, std::uint64_t seed) {
  Random random(seed + 23);
  if (cpu_targets().size() < targets().size() || random.one_in(2)) {
    return;
  }
  batch.window = batch.window.value_or(random.pick({3, 40, 200, 1 << 20}));
  batch.first_tokens = random.pick({0, 1, 4, 20, 140});
  if (placement.page_size == 0 || std::ranges::any_of(batch.sequences, &Sequence::shared_keys)) {
    return;
  }
  placement.skips_pages = random.one_in(2);
  batch.window = random.one_in(5) ? std::nullopt : batch.window;
  for (Sequence& sequence : batch.sequences) {
    sequence.start = random.one_in(2) ? random.between(0, sequence.old_keys()) : 0;
  }
}

}  // namespace flexattn::test
