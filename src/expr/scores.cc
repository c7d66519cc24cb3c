#include "flexattn/scores.h"

#include <cmath>

#include "core/check.h"
#include "expr/alibi.h"
#include "expr/broadcast.h"

namespace flexattn::scores {
namespace {

using expr::checked;
using expr::read_broadcast;
using Index = const IntExpr&;

constexpr std::int64_t kMaxAlibiHeads = std::int64_t{1} << 20;
constexpr double kStandardMaxBias = 8;

constexpr expr::TableRule kSlopes = {"ALiBi slopes", "floats of [heads]", is_float, 1, 1};
constexpr expr::TableRule kBiasTable = {"a bias table", "floats of [size] or [heads, size]",
                                        is_float, 1, 2};
constexpr expr::TableRule kDenseBias = {"a dense bias", "floats of 2 to 4 dimensions", is_float, 2,
                                        4};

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
  const Captured slopes(expr::alibi_slopes(heads, kStandardMaxBias), "slopes");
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
