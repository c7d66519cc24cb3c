#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "flexattn/export.h"
#include "flexattn/expr.h"
#include "flexattn/mods.h"
#include "flexattn/tensor.h"

/// Ready-made score mods. Tables hold floats and are read at call time; pass a Captured to rebind
/// one per run. A mod keeps its own copy of a std::vector, and views a Tensor or a std::span. A
/// batch or head dimension of size 1 broadcasts.
namespace flexattn::scores {

using flexattn::compose;

/// score + slopes[h] * (kv - q)
FLEXATTN_API ScoreMod alibi(const Captured& slopes);
FLEXATTN_API ScoreMod alibi(const Tensor& slopes);
template <Element T>
ScoreMod alibi(std::vector<T> slopes) {
  return alibi(Tensor(std::move(slopes)));
}
/// With the standard slopes: 2^(-8 (h + 1) / heads) if `heads` is a power of two. Otherwise those
/// of the power of two below it, followed by every other slope of the one above.
FLEXATTN_API ScoreMod alibi(std::int64_t heads);

/// cap * tanh(score / cap)
FLEXATTN_API ScoreMod softcap(double cap);

/// score + (q - kv)
FLEXATTN_API ScoreMod relative_position();

/// score + table[h, clamp(kv - q + center, 0, size - 1)], for a table of `[heads, size]` or
/// `[size]`. The default center is size / 2.
FLEXATTN_API ScoreMod bias_table(const Captured& table, std::optional<std::int64_t> center = {});
FLEXATTN_API ScoreMod bias_table(const Tensor& table, std::optional<std::int64_t> center = {});
template <Element T>
ScoreMod bias_table(std::vector<T> table, std::optional<std::int64_t> center = {}) {
  return bias_table(Tensor(std::move(table)), center);
}

/// score + bias[b, h, q, kv], for `[q_len, kv_len]`, `[heads, q_len, kv_len]` or
/// `[batch, heads, q_len, kv_len]`. Any dimension of size 1 broadcasts.
FLEXATTN_API ScoreMod dense_bias(const Captured& bias);
FLEXATTN_API ScoreMod dense_bias(const Tensor& bias);

}  // namespace flexattn::scores
