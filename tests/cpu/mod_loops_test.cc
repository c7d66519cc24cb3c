// The vector loops of mods, against the meanings in the table of operations.

#include <gtest/gtest.h>

#include <cmath>

#include "core/check.h"
#include "core/isa.h"
#include "cpu/mods/loops.h"
#include "expr/operations.h"
#include "support/problem.h"
#include "support/random.h"

namespace flexattn::test {
namespace {

using expr::Op;

template <class T>
std::vector<T> samples(std::uint64_t seed) {
  std::vector<T> values;
  for (const double special :
       {0.0, 1.0, 0.99999994, 1.0000001, 88.9, 89.4, 1e-38, 3e38, kInf, kNan}) {
    values.insert(values.end(), {static_cast<T>(special), static_cast<T>(-special)});
  }
  Random random(seed);
  while (values.size() < 4096) {
    const double size = std::exp2(random.bell() * random.pick({1, 3, 25}));
    values.push_back(
        static_cast<T>(random.pick({size, -size, std::round(size), std::round(size) / -10})));
  }
  return values;
}

// Calls check(got, x, y) for samples of each operand, with every pair of special values among them.
template <class T, class Check>
void run_loop(cpu::Loop loop, const Check& check) {
  std::vector<T> x = samples<T>(1);
  std::vector<T> y = samples<T>(2);
  for (std::size_t i = 0; i < 400; ++i) {
    x[20 + i] = x[i % 20];
    y[20 + i] = y[i / 20];
  }
  std::vector<T> out(x.size());
  loop({1, static_cast<int>(x.size()), {out.data(), 0, 1}, {{{x.data(), 0, 1}, {y.data(), 0, 1}}}});
  for (std::size_t i = 0; i < x.size() && !testing::Test::HasFailure(); ++i) {
    check(out[i], x[i], y[i]);
  }
}

TEST(ModLoops, FunctionsAreWithinEightUlp) {
  for (const Isa isa : cpu::usable_isas()) {
    for (auto number = static_cast<int>(Op::asin); number <= static_cast<int>(Op::hypot);
         ++number) {
      const expr::Operation& row = expr::operation(static_cast<Op>(number));
      run_loop<float>(
          cpu::mod_loops(isa).find(row.form.op, expr::Type::float32, expr::Type::float32),
          [&](float got, float x, float y) {
            const auto wanted = static_cast<float>(row.meaning.real(x, y));
            EXPECT_TRUE(std::isfinite(wanted)
                            ? std::abs(got - wanted) <= 0x1p-20 * std::abs(wanted) + 1e-42
                            : got == wanted || (std::isnan(got) && std::isnan(wanted)))
                << row.form.name << " of " << x << " and " << y << " is " << got << ", not "
                << wanted << ", on " << to_string(isa);
          });
    }
  }
}

// Leeway counts on this.
TEST(ModLoops, Float64FunctionsAreCloseAndExactOnesRoundCorrectly) {
  for (const Isa isa : cpu::usable_isas()) {
    for (const expr::Operation& row : expr::kOperations) {
      if (!row.approximated() || row.meaning.real == nullptr) {
        continue;
      }
      SCOPED_TRACE(concat(row.form.name, " on ", isa));
      const auto same = [](double a, double b) {
        return a == b || (std::isnan(a) && std::isnan(b));
      };
      if (const cpu::Loop loop =
              cpu::mod_loops(isa).find(row.form.op, expr::Type::float64, expr::Type::float64)) {
        run_loop<double>(loop, [&](double got, double x, double y) {
          const double wanted = row.meaning.real(x, y);
          const double size = row.shape == expr::Shape::periodic ? 1 : std::abs(wanted);
          EXPECT_TRUE(same(got, wanted) || std::abs(got - wanted) <= 0x1p-40 * size)
              << x << ", " << y << ": " << got << ", not " << wanted;
        });
      }
      if (const cpu::Loop loop = cpu::mod_loops(isa).exact(row.form.op)) {
        run_loop<float>(loop, [&](float got, float x, float y) {
          EXPECT_TRUE(same(got, static_cast<float>(row.meaning.real(x, y)))) << x << ", " << y;
        });
      }
    }
  }
}

template <class T>
void expect_exact_division(expr::Type type) {
  for (const Isa isa : cpu::usable_isas()) {
    for (const Op op : {Op::floor_div, Op::mod}) {
      const cpu::Loop loop = cpu::mod_loops(isa).find(op, type, type);
      ASSERT_TRUE(loop != nullptr || isa == Isa::portable);
      if (loop != nullptr) {
        run_loop<T>(loop, [&](T got, T x, T y) {
          const auto wanted = static_cast<T>(expr::operation(op).meaning.real(x, y));
          EXPECT_TRUE(std::isnan(wanted)
                          ? std::isnan(got)
                          : got == wanted && std::signbit(got) == std::signbit(wanted))
              << expr::operation(op).form.name << " of " << x << " and " << y << " is " << got
              << ", not " << wanted;
        });
      }
    }
  }
}

TEST(ModLoops, FloorDivisionAndModuloAreExact) {
  expect_exact_division<float>(expr::Type::float32);
  expect_exact_division<double>(expr::Type::float64);
}

}  // namespace
}  // namespace flexattn::test
