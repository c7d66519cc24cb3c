#pragma once

// Seeded random mods over every operation, for comparing readers of the graph with each other.

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "core/access.h"
#include "core/scalar.h"
#include "expr/evaluate.h"
#include "flexattn/mods.h"
#include "support/random.h"

namespace flexattn::test {

struct RandomModOptions {
  // Mods are made for positions from 0 up to these.
  std::int64_t batch = 2;
  std::int64_t heads = 4;
  std::int64_t q_len = 64;
  std::int64_t kv_len = 64;
  // Whether some mods use an out-of-range read or a zero divisor. Either way, some have ones whose
  // values go unused.
  bool faults = false;
  int depth = 3;
};

// The mods own their tables.
class RandomMods {
 public:
  explicit RandomMods(std::uint64_t seed, const RandomModOptions& options = {})
      : random_(seed),
        options_(options),
        bounds_{options.batch, options.heads, options.q_len, options.kv_len} {
    for (std::int64_t& bound : bounds_) {
      bound = std::max<std::int64_t>(bound, 1);
    }
  }

  // Shows between a tenth and nine tenths of the pairs, if there are enough of them.
  MaskMod mask() {
    constexpr int kTries = 40;
    for (int tries = 1;; ++tries) {
      MaskMod mod([&](const auto&... at) {
        leaves_ = {at...};
        return condition(options_.depth);
      });
      if (tries == kTries || is_balanced(mod)) {
        return mod;
      }
    }
  }

  // Finite, continuous in the score with a small slope, and within a few units of the score's size.
  ScoreMod score() {
    return [&](const Expr& score, const auto&... at) {
      leaves_ = {at...};
      return smooth(score, options_.depth);
    };
  }

 private:
  static constexpr int kB = 0;
  static constexpr int kH = 1;
  static constexpr int kQ = 2;
  static constexpr int kKv = 3;

  enum class Holds { booleans, integers, floats, times };

  // Times lie within 1 of this, where neighbouring float32 values are 128 apart.
  static constexpr double kEpoch = 1.7e9;

  std::int64_t between(std::int64_t low, std::int64_t high) { return random_.between(low, high); }
  double uniform(double low, double high) { return low + (high - low) * random_.uniform(); }
  bool one_in(int n) { return random_.one_in(n); }
  bool wants_fault() { return options_.faults && one_in(5); }
  std::int64_t length() const { return std::max(bounds_[kQ], bounds_[kKv]); }
  const Expr& q() const { return leaves_[kQ]; }
  const Expr& kv() const { return leaves_[kKv]; }
  int leaf() { return static_cast<int>(one_in(5) ? between(kB, kH) : between(kQ, kKv)); }

  // Builds every choice, which is cheap, and keeps one. Braces fix the order of their draws.
  Expr pick(std::initializer_list<Expr> choices) { return random_.pick(choices); }

  bool is_balanced(const MaskMod& mod) {
    constexpr int kSamples = 100;
    const expr::Graph& graph = *detail::Access::graph(mod);
    const std::vector<expr::Table> tables = expr::live_tables(graph);
    std::vector<expr::Value> values(graph.nodes.size());
    std::int64_t visible = 0;
    for (int i = 0; i < kSamples; ++i) {
      const expr::Position at = {between(0, bounds_[kB] - 1), between(0, bounds_[kH] - 1),
                                 between(0, bounds_[kQ] - 1), between(0, bounds_[kKv] - 1)};
      expr::evaluate(graph, tables, at, 0, values);
      visible += values[graph.result].i;
    }
    return visible >= kSamples / 10 && visible <= kSamples * 9 / 10;
  }

  // Floats are in [-1, 1]. Integers are small, and often rise in runs like document ids.
  Captured table(Holds holds, const Dims& sizes) {
    constexpr std::array kFloats = {DType::f32, DType::f32, DType::bf16,
                                    DType::f16, DType::f64, DType::fp8_e4m3};
    constexpr std::array kIntegers = {DType::i64, DType::i32, DType::i32, DType::i16,
                                      DType::i8,  DType::u8,  DType::u16, DType::u32};
    DType dtype = DType::boolean;
    if (holds == Holds::times) {
      dtype = DType::f64;
    } else if (holds != Holds::booleans) {
      dtype = holds == Holds::floats ? kFloats[between(0, std::ssize(kFloats) - 1)]
                                     : kIntegers[between(0, std::ssize(kIntegers) - 1)];
    }
    Dims stored = sizes;
    const bool strided = !sizes.empty() && one_in(4);
    if (strided) {
      stored[sizes.size() - 1] *= 2;
    }
    const Tensor values = Tensor::empty(dtype, stored);
    const std::int64_t count = values.numel();
    const std::int64_t run = holds == Holds::integers && one_in(2) ? between(1, count / 3 + 1) : 0;
    for (std::int64_t i = 0; i < count; ++i) {
      const std::int64_t whole =
          run > 0 ? i / run : (holds == Holds::booleans ? between(0, 1) : between(-4, 9));
      const double real = uniform(-1, 1) + (holds == Holds::times ? kEpoch : 0);
      store_double(values.mutable_data(), dtype, i,
                   is_float(dtype) ? real : static_cast<double>(whole));
    }
    return Captured(strided ? values.slice(-1, 0, stored[sizes.size() - 1], 2) : values);
  }

  // Adds a dimension of at most `largest` entries, and its index.
  void add_dimension(int depth, std::int64_t largest, Dims& sizes, std::vector<Expr>& indices) {
    const int which = leaf();
    std::int64_t size = bounds_[which];
    Expr index = pick({leaves_[which], leaves_[which], -1 - leaves_[which]});
    if (one_in(5)) {
      size = bounds_[kQ] + bounds_[kKv] - 1;
      index = pick({kv() - q() + (bounds_[kQ] - 1), q() - kv() + (bounds_[kKv] - 1)});
    }
    if (size > largest || (depth > 0 && one_in(3))) {
      size = between(1, 24);
      const Expr any = integer(depth - 1);
      index = pick({any % size, clamp(any, 0, size - 1), clamp(any, -size, size - 1)});
    }
    sizes.push_back(wants_fault() ? size - between(1, size / 2 + 1) : size);
    indices.push_back(index);
  }

  // A row of that length if `row_length` is positive.
  Expr read(Holds holds, int depth, std::int64_t row_length = 0) {
    constexpr std::int64_t kMaxElements = 1 << 14;
    constexpr std::array kRanks = {0, 1, 1, 1, 1, 2, 2, 3, 4};
    Dims sizes;
    std::vector<Expr> indices;
    std::int64_t room = kMaxElements / std::max<std::int64_t>(row_length, 1);
    for (int rank = kRanks[between(0, std::ssize(kRanks) - 1)]; rank > 0 && room > 0; --rank) {
      add_dimension(depth, room, sizes, indices);
      room /= std::max<std::int64_t>(sizes[sizes.size() - 1], 1);
    }
    if (row_length > 0) {
      sizes.push_back(row_length);
    }
    return table(holds, sizes).read(indices);
  }

  // Out of range, or divided by zero, only on the side that is not selected.
  Expr guarded_integer(int depth) {
    const Expr x = integer(depth - 1);
    if (one_in(2)) {
      const Expr divisor = integer(depth - 1) % 5;
      return where(divisor != 0, pick({floor_div(x, divisor), x % divisor}), x);
    }
    const std::int64_t size = between(1, std::min<std::int64_t>(length(), 4096));
    const Expr& index = leaves_[leaf()];
    return where(index < size, table(Holds::integers, {size})(index), x);
  }

  // Small again, by way of values that need 64 bits or wrap.
  Expr wide_integer(const Expr& x) {
    constexpr std::int64_t kOdd = 0x5851F42D4C957F2D;
    constexpr std::int64_t kLarge = 5'000'000'011;
    return pick({(x * kOdd) >> 58, (x * kLarge + kv()) % 61, floor_div((x << 33) + q(), kLarge),
                 pow(x, 11) % 53, (x + kLarge) & 31});
  }

  Expr integer(int depth) {
    if (depth <= 0) {
      return pick({leaves_[leaf()], leaves_[leaf()], q() - kv(), kv() - q() + between(-9, 9)});
    }
    const std::int64_t kind = between(0, 13);
    if (kind <= 2) {
      return kind == 0 ? guarded_integer(depth) : read(Holds::integers, depth - 1);
    }
    if (kind == 3) {
      return one_in(3) ? to_int(condition(depth - 1)) : to_int(bias(depth - 1) * 8);
    }
    const Expr x = integer(depth - 1);
    const std::int64_t step = between(2, length() / 2 + 2);
    if (kind == 4) {
      return wide_integer(x);
    }
    if (kind <= 8) {
      return pick({-x, abs(x), ~x, x + step, x * between(-3, 5), floor_div(x, step), x % step,
                   floor_div(x, -step), x % -step, x >> between(1, 5), x << between(1, 3),
                   x & between(1, 63), clamp(x, -step, step), pow(x % 7, between(2, 3))});
    }
    const Expr y = integer(depth - 1);
    if (kind == 9) {
      return where(condition(depth - 1), x, y);
    }
    if (kind == 10) {
      const Expr divisor = wants_fault() ? y % 7 : pick({y % 7 + 1, y | 1});
      return pick({floor_div(x, divisor), x % divisor});
    }
    return pick({x + y, x - y, x * y, min(x, y), max(x, y), x & y, x | y, x ^ y, x << (y % 4),
                 x >> (y % 70 - 2),
                 to_int(pow(x % 5 - 2, y % 5 - (wants_fault() ? 1 : 0)))});  // -1 may give a float.
  }

  Expr compare(const Expr& x, const Expr& y) {
    return pick({x<y, x <= y, x> y, x >= y, x < y, x >= y, x == y, x != y});
  }

  // Masks like those that people write, which have empty and full blocks.
  Expr structured() {
    const std::int64_t step = between(1, length() / 2 + 1);
    const Captured ids = table(Holds::integers, {std::min<std::int64_t>(length(), 1 << 16)});
    const std::int64_t size = ids.values().size(0);
    return pick({q() >= kv(), q() + between(-step, step) >= kv(), abs(q() - kv()) < step,
                 q() - kv() < step, kv() < step + leaves_[leaf()] % 3,
                 floor_div(q(), step) == floor_div(kv(), step),
                 size == length() ? ids(q()) == ids(kv()) : ids(q() % size) == ids(kv() % size)});
  }

  Expr condition(int depth) {
    const std::int64_t kind = between(0, depth <= 0 ? 3 : 11);
    if (kind <= 1) {
      return structured();
    }
    if (kind == 2) {
      return read(Holds::booleans, depth - 1);
    }
    if (kind <= 5) {
      const Expr x = integer(depth);
      return compare(x, one_in(2) ? Expr(between(-2, 9)) : integer(depth - 1));
    }
    if (kind == 6) {
      const Expr x = bias(depth - 1);
      // The logarithm brings NaN and infinity.
      const Expr y = one_in(2) ? Expr(uniform(-0.5, 0.5)) : bias(depth - 1);
      return compare(one_in(6) ? log(x) : x, y);
    }
    const Expr x = condition(depth - 1);
    if (kind == 7) {
      const std::int64_t size = between(1, std::min<std::int64_t>(length(), 4096));
      const Expr& index = leaves_[leaf()];
      const Expr entry = table(Holds::booleans, {size})(index) ^ x;
      return pick({!x, index < size && entry, entry || index >= size});
    }
    const Expr y = condition(depth - 1);
    if (kind == 8) {
      return where(condition(depth - 1), x, y);
    }
    return pick({x && y, x && y, x || y, x || y, x && !y, x ^ y});
  }

  // A float in [-2, 2] that does not depend on the score.
  Expr bias(int depth) {
    const std::int64_t kind = between(0, depth <= 0 ? 3 : 8);
    if (kind == 0 && one_in(2)) {
      const Expr time = read(Holds::times, depth - 1);
      return time - (one_in(3) ? Expr(kEpoch + 0.1) : read(Holds::times, depth - 1));
    }
    if (kind <= 1) {
      return read(Holds::floats, depth - 1);
    }
    if (kind == 2) {
      const auto span = static_cast<double>(length());
      return pick({(kv() - q()) * (uniform(0.5, 2) / span), log(1 + abs(q() - kv())) * 0.05,
                   true_div(integer(depth) % 33 - 16, 8), uniform(-2, 2)});
    }
    if (kind == 3) {
      const std::int64_t size = between(1, 20);
      const Expr row = read(Holds::floats, depth - 1, size);
      return dot(row, read(Holds::floats, depth - 1, size)) / static_cast<double>(size);
    }
    const Expr x = bias(depth - 1);
    if (kind == 6 && one_in(2)) {
      return pick({tan(x / 2), asin(x / 3), acos(x / 3) - 1, atan(x), sinh(x / 2), cosh(x / 2),
                   asinh(x), acosh(x + 4) - 1, atanh(x / 3), erf(x), erfc(x), log1p(x / 3),
                   expm1(x / 2), atan2(x, x + 3), hypot(x / 2, 1)});
    }
    if (kind <= 6) {
      return pick({-x, abs(x), tanh(x), sigmoid(x), sin(3 * x), cos(3 * x), exp(x - 2), exp2(x - 1),
                   log(x + 3), log2(x + 3) - 1, sqrt(x + 3) - 1, pow(x + 3, 0.4), floor(x * 2) / 2,
                   x % 0.75, floor_div(x, 0.75) / 2, stop_gradient(x), to_double(x), to_float(x)});
    }
    const Expr y = bias(depth - 1);
    if (kind == 7) {
      return where(condition(depth - 1), x, y);
    }
    return pick({(x + y) * 0.5, (x - y) * 0.5, x * y * 0.5, x / (y + 3), min(x, y), max(x, y),
                 pow(x * 0.25 + 1, y * 0.5)});
  }

  Expr smooth(const Expr& score, int depth) {
    const Expr x = depth <= 1 ? score : smooth(score, depth - 1);
    const std::int64_t kind = between(0, 6);
    if (kind <= 3) {
      const Expr y = bias(depth - 1);
      return pick({x + y, x + y, y - x, x * (1 + y * 0.2), x / (1.25 + y * 0.2), max(x, y - 2)});
    }
    const double cap = uniform(2, 30);
    const Expr bent =
        pick({cap * tanh(x / cap), cap * tanh(x / cap), clamp(x, -cap, cap), max(x, x * 0.25),
              x + sin(x) * 0.25, x - cos(x) * 0.25, x + sigmoid(x), abs(x), sqrt(1 + pow(x, 2)),
              log(1 + x * x), log2(2 + abs(x)), x + exp(-abs(x)) * 0.5, exp2(min(x, 1)),
              pow(1 + abs(x), 0.75), x / (1 + abs(x))});
    return kind == 4 ? where(condition(depth - 1), bent, x) : bent;
  }

  Random random_;
  RandomModOptions options_;
  std::array<std::int64_t, 4> bounds_;
  std::array<Expr, 4> leaves_;
};

}  // namespace flexattn::test
