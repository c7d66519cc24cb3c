#include "flexattn/scores.h"

#include <bit>
#include <cmath>

#include "core/check.h"
#include "expr/broadcast.h"

namespace flexattn::scores {
namespace {

using expr::checked;
using expr::read_broadcast;
using Index = const IntExpr&;

constexpr std::int64_t kMaxAlibiHeads = std::int64_t{1} << 20;

constexpr expr::TableRule kSlopes = {"ALiBi slopes", "floats of [heads]", is_float, 1, 1};
constexpr expr::TableRule kBiasTable = {"a bias table", "floats of [size] or [heads, size]",
                                        is_float, 1, 2};
constexpr expr::TableRule kDenseBias = {"a dense bias", "floats of 2 to 4 dimensions", is_float, 2,
                                        4};

Tensor standard_slopes(std::int64_t heads) {
  const auto whole = static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(heads)));
  Tensor slopes = Tensor::empty(DType::f32, {heads});
  for (std::int64_t h = 0; h < heads; ++h) {
    const double step =
        h < whole ? static_cast<double>(h + 1) : static_cast<double>(h - whole) + 0.5;
    slopes.set({h}, std::exp2(-8 * step / static_cast<double>(whole)));
  }
  return slopes;
}

}  // namespace

ScoreMod alibi(const Captured& slopes) {
  checked(slopes.values(), kSlopes);
  return [&](const Expr& score, Index, Index h, Index q, Index kv) {
    return score + read_broadcast(slopes, {h}) * (kv - q);
  };
}

ScoreMod alibi(const Tensor& slopes) { return alibi(Captured(checked(slopes, kSlopes), "slopes")); }

ScoreMod alibi(std::int64_t heads) {
  require(heads >= 1 && heads <= kMaxAlibiHeads, "ALiBi needs 1 to ", kMaxAlibiHeads,
          " heads, not ", heads);
  // Never broadcast: slopes made for one head are wrong for more, which must be an error.
  const Captured slopes(standard_slopes(heads), "slopes");
  return [&](const Expr& score, Index, Index h, Index q, Index kv) {
    return score + slopes(h) * (kv - q);
  };
}

ScoreMod softcap(double cap) {
  require(cap >= 1e-30 && cap <= 1e30, "a softcap must be between 1e-30 and 1e30, not ", cap);
  return
      [&](const Expr& score, Index, Index, Index, Index) { return cap * tanh(score * (1 / cap)); };
}

ScoreMod relative_position() {
  return [](const Expr& score, Index, Index, Index q, Index kv) { return score + (q - kv); };
}

ScoreMod bias_table(const Captured& table, std::optional<std::int64_t> center) {
  const std::int64_t size = checked(table.values(), kBiasTable).size(-1);
  const std::int64_t origin = center.value_or(size / 2);
  require(origin >= 0 && origin < size, "a bias table's center must be one of its ", size,
          " entries, not ", origin);
  return [&](const Expr& score, Index, Index h, Index q, Index kv) {
    return score + read_broadcast(table, {h, clamp(kv - q + origin, 0, size - 1)});
  };
}

ScoreMod bias_table(const Tensor& table, std::optional<std::int64_t> center) {
  return bias_table(Captured(checked(table, kBiasTable), "bias_table"), center);
}

ScoreMod dense_bias(const Captured& bias) {
  checked(bias.values(), kDenseBias);
  return [&](const Expr& score, Index b, Index h, Index q, Index kv) {
    return score + read_broadcast(bias, {b, h, q, kv});
  };
}

ScoreMod dense_bias(const Tensor& bias) {
  return dense_bias(Captured(checked(bias, kDenseBias), "bias"));
}

}  // namespace flexattn::scores
