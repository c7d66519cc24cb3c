#include "expr/operations.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "expr/ranges_float.h"
#include "expr/scalar_ops.h"

namespace flexattn::expr {
namespace {

using detail::Fn;
using intervals::Interval;
using Int = std::int64_t;
using At = const Point&;

constexpr Syntax symbol(std::string_view text, Level level, std::string_view function = {}) {
  return {.function = function, .symbol = text, .level = level};
}

template <class Compare>
constexpr Meaning kCompared = {[](Int x, Int y) -> Int { return Compare()(x, y); },
                               [](double x, double y) -> double { return Compare()(x, y); }};

Real one_less_square(Real x) { return (x.number(1) - x) * (x.number(1) + x); }
Real inverse_root(Real x) { return x.number(1) / x.apply(Op::sqrt); }
Real slope_of_erf(Real x) {
  return (x * x).apply(Op::neg).apply(Op::exp) * x.number(2 * std::numbers::inv_sqrtpi);
}

// clang-format off
constexpr auto kTable = std::to_array<Operation>({
    // Its operands are rows, which expr/differentiate.cc varies itself.
    {.form = {Op::dot, Fn::dot, "dot", 2, typing::dot, {"dot"}},
     .derivative = flat},

    {.form = {Op::neg, Fn::neg, "neg", 1, typing::arithmetic, symbol("-", Level::prefix)},
     .meaning = {[](Int x, Int) { return wrap(0 - bits(x)); }, [](double x, double) { return -x; }},
     .bounds = {[](Interval x, Interval) { return intervals::difference({0, 0}, x); }, reals::negated},
     .shape = Shape::copy,
     .derivative = [](At at) { return -at.dx; },
     .cuda = {"neg", "-", "-"}},

    {.form = {Op::abs, Fn::abs, "abs", 1, typing::arithmetic, {"abs"}},
     .meaning = {[](Int x, Int) { return x < 0 ? wrap(0 - bits(x)) : x; },
                 [](double x, double) { return std::abs(x); }},
     .bounds = {[](Interval x, Interval) { return intervals::magnitude(x); }, reals::magnitude},
     .shape = Shape::copy,
     .derivative = [](At at) { return by_order(at.x, at.x.number(0), -at.dx, at.dx, {}); },
     .cuda = {"magnitude", "fabsf", "fabs"}},

    {.form = {Op::add, Fn::add, "add", 2, typing::arithmetic, symbol("+", Level::sum)},
     .meaning = {[](Int x, Int y) { return wrap(bits(x) + bits(y)); }, [](double x, double y) { return x + y; }},
     .bounds = {intervals::sum, reals::sum},
     .shape = Shape::sum,
     .derivative = [](At at) { return at.dx + at.dy; },
     .cuda = {"add", "+", "__dadd_rn", "__fadd_rn"}},

    {.form = {Op::sub, Fn::sub, "sub", 2, typing::arithmetic, symbol("-", Level::sum)},
     .meaning = {[](Int x, Int y) { return wrap(bits(x) - bits(y)); }, [](double x, double y) { return x - y; }},
     .bounds = {intervals::difference, reals::difference},
     .shape = Shape::sum,
     .derivative = [](At at) { return at.dx - at.dy; },
     .cuda = {"sub", "-", "double_sub", "__fsub_rn"}},

    {.form = {Op::mul, Fn::mul, "mul", 2, typing::arithmetic_or_and, symbol("*", Level::product)},
     .meaning = {[](Int x, Int y) { return wrap(bits(x) * bits(y)); }, [](double x, double y) { return x * y; }},
     .bounds = {intervals::product, reals::product},
     .shape = Shape::product,
     .derivative = [](At at) { return at.dx * at.y + at.dy * at.x; },
     .cuda = {"mul", "*", "__dmul_rn", "__fmul_rn"}},

    {.form = {Op::floor_div, Fn::floor_div, "floor_div", 2, typing::arithmetic, symbol("//", Level::product, "floor_div")},
     .meaning = {floor_div, float_floor_div, Op::equal},
     .bounds = {intervals::quotient, reals::floored_quotient},
     .shape = Shape::step,
     .derivative = flat,
     .cuda = {"floor_div", "float_floor_div", "float_floor_div"}},

    {.form = {Op::mod, Fn::mod, "mod", 2, typing::arithmetic, symbol("%", Level::product)},
     .meaning = {floor_mod, float_mod, Op::equal},
     .bounds = {intervals::modulo, reals::modulo},
     .shape = Shape::step,
     .derivative = [](At at) { return at.dx - at.dy * at.x.with(Op::floor_div, at.y); },
     .cuda = {"floor_mod", "float_mod", "float_mod"}},

    {.form = {Op::min, Fn::min, "min", 2, typing::arithmetic_or_and, {"min", "minimum"}},
     .meaning = {[](Int x, Int y) { return std::min(x, y); },
                 [](double x, double y) { return std::isunordered(x, y) ? x + y : std::min(x, y); }},
     .bounds = {intervals::least, reals::increasing_in_both},
     .shape = Shape::choice,
     .derivative = [](At at) { return by_order(at.x, at.y, at.dx, at.dy, (at.dx + at.dy) * at.x.number(0.5)); },
     .cuda = {"least", "float_min", "exact_min", "exact_min"}},

    {.form = {Op::max, Fn::max, "max", 2, typing::arithmetic_or_or, {"max", "maximum"}},
     .meaning = {[](Int x, Int y) { return std::max(x, y); },
                 [](double x, double y) { return std::isunordered(x, y) ? x + y : std::max(x, y); }},
     .bounds = {intervals::greatest, reals::increasing_in_both},
     .shape = Shape::choice,
     .derivative = [](At at) { return by_order(at.x, at.y, at.dy, at.dx, (at.dx + at.dy) * at.x.number(0.5)); },
     .cuda = {"greatest", "float_max", "exact_max", "exact_max"}},

    {.form = {Op::pow, Fn::pow, "pow", 2, typing::power, symbol("**", Level::power, "pow")},
     .meaning = {int_pow, [](double x, double y) { return std::pow(x, y); }, Op::less},
     .bounds = {intervals::power, reals::power},
     .derivative = [](At at) {
       const Real by_base = at.y * at.x.with(Op::pow, at.y - at.x.number(1));
       const Real by_exponent = at.result * at.x.apply(Op::log);
       return at.dx * by_base.unless_zero(at.y) + at.dy * by_exponent.unless_zero(at.x);
     },
     .cuda = {"power", "float_pow", "double_pow"}},

    {.form = {Op::bit_not, Fn::bit_not, "bit_not", 1, typing::bitwise, symbol("~", Level::prefix)},
     .meaning = {[](Int x, Int) { return ~x; }},
     .bounds = {.integer = [](Interval x, Interval) { return intervals::inverted(x); },
                .boolean = [](Interval x, Interval) { return intervals::negation(x); }},
     .derivative = flat,
     .cuda = {"~"}},

    {.form = {Op::bit_and, Fn::bit_and, "bit_and", 2, typing::bitwise, symbol("&", Level::bit_and)},
     .meaning = {[](Int x, Int y) { return x & y; }},
     .bounds = {.integer = intervals::bitwise_and, .boolean = intervals::least},
     .derivative = flat,
     .cuda = {"&"}},

    {.form = {Op::bit_or, Fn::bit_or, "bit_or", 2, typing::bitwise, symbol("|", Level::bit_or)},
     .meaning = {[](Int x, Int y) { return x | y; }},
     .bounds = {.integer = intervals::bitwise_or, .boolean = intervals::greatest},
     .derivative = flat,
     .cuda = {"|"}},

    {.form = {Op::bit_xor, Fn::bit_xor, "bit_xor", 2, typing::bitwise, symbol("^", Level::bit_xor)},
     .meaning = {[](Int x, Int y) { return x ^ y; }},
     .bounds = {intervals::bitwise_xor},
     .derivative = flat,
     .cuda = {"^"}},

    // A count outside [0, 63] shifts every bit out.
    {.form = {Op::shift_left, Fn::shift_left, "shift_left", 2, typing::on_integers, symbol("<<", Level::shift)},
     .meaning = {[](Int x, Int y) { return bits(y) < 64 ? wrap(bits(x) << y) : 0; }},
     .bounds = {intervals::shifted_left},
     .derivative = flat,
     .cuda = {"shift_left"}},

    {.form = {Op::shift_right, Fn::shift_right, "shift_right", 2, typing::on_integers, symbol(">>", Level::shift)},
     .meaning = {[](Int x, Int y) { return x >> std::min<std::uint64_t>(bits(y), 63); }},
     .bounds = {intervals::shifted_right},
     .derivative = flat,
     .cuda = {"shift_right"}},

    {.form = {Op::less, Fn::less, "less", 2, typing::comparison, symbol("<", Level::comparison)},
     .meaning = kCompared<std::less<>>,
     .bounds = {[](Interval x, Interval y) { return Interval{x.max < y.min, x.min < y.max}; }, reals::less},
     .shape = Shape::step,
     .derivative = flat,
     .cuda = {"<", "<", "<"}},

    {.form = {Op::less_equal, Fn::less_equal, "less_equal", 2, typing::comparison, symbol("<=", Level::comparison)},
     .meaning = kCompared<std::less_equal<>>,
     .bounds = {[](Interval x, Interval y) { return Interval{x.max <= y.min, x.min <= y.max}; }, reals::less_equal},
     .shape = Shape::step,
     .derivative = flat,
     .cuda = {"<=", "<=", "<="}},

    {.form = {Op::equal, Fn::equal, "equal", 2, typing::comparison, symbol("==", Level::comparison)},
     .meaning = kCompared<std::equal_to<>>,
     .bounds = {intervals::equality, reals::equal},
     .shape = Shape::step,
     .derivative = flat,
     .cuda = {"==", "==", "=="}},

    {.form = {Op::not_equal, Fn::not_equal, "not_equal", 2, typing::comparison, symbol("!=", Level::comparison)},
     .meaning = kCompared<std::not_equal_to<>>,
     .bounds = {[](Interval x, Interval y) { return intervals::negation(intervals::equality(x, y)); }, reals::not_equal},
     .shape = Shape::step,
     .derivative = flat,
     .cuda = {"!=", "!=", "!="}},

    {.form = {Op::where, Fn::where, "where", 3, typing::selection, {"where"}},
     .shape = Shape::copy,
     .derivative = [](At at) { return select(at.x, at.dy, at.dz); }},

    {.form = {Op::div, Fn::true_div, "true_div", 2, typing::on_floats, symbol("/", Level::product)},
     .meaning = {.real = [](double x, double y) { return x / y; }},
     .bounds = {.real = reals::quotient},
     .shape = Shape::product,
     .derivative = [](At at) { return at.dx * (at.x.number(1) / at.y) - at.dy * (at.result / at.y); },
     .cuda = {.float32 = "fast_div", .float64 = "/", .exact = "__fdiv_rn"}},

    {.form = {Op::floor, Fn::floor, "floor", 1, typing::keeping_integers, {"floor"}},
     .meaning = {.real = [](double x, double) { return std::floor(x); }},
     .bounds = {.real = reals::increasing},
     .shape = Shape::step,
     .derivative = flat,
     .cuda = {.float32 = "floorf", .float64 = "floor"}},

    {.form = {Op::exp, Fn::exp, "exp", 1, typing::on_floats, {"exp"}},
     .meaning = {.real = [](double x, double) { return std::exp(x); }},
     .bounds = {.real = reals::increasing},
     .shape = Shape::exponential,
     .derivative = [](At at) { return at.dx * at.result; },
     .cuda = {.float32 = "expf", .float64 = "double_exp", .rough = "fast_exp"}},

    {.form = {Op::exp2, Fn::exp2, "exp2", 1, typing::on_floats, {"exp2"}},
     .meaning = {.real = [](double x, double) { return std::exp2(x); }},
     .bounds = {.real = reals::increasing},
     .shape = Shape::exponential,
     .derivative = [](At at) { return at.dx * (at.result * at.x.number(std::numbers::ln2)); },
     .cuda = {.float32 = "exp2f", .float64 = "double_exp2", .rough = "exp2_flushed"}},

    {.form = {Op::log, Fn::log, "log", 1, typing::on_floats, {"log"}},
     .meaning = {.real = [](double x, double) { return std::log(x); }},
     .bounds = {.real = reals::increasing_from_zero},
     .shape = Shape::logarithmic,
     .derivative = [](At at) { return at.dx * (at.x.number(1) / at.x); },
     .cuda = {.float32 = "logf", .float64 = "double_log", .rough = "fast_log"}},

    {.form = {Op::log2, Fn::log2, "log2", 1, typing::on_floats, {"log2"}},
     .meaning = {.real = [](double x, double) { return std::log2(x); }},
     .bounds = {.real = reals::increasing_from_zero},
     .shape = Shape::logarithmic,
     .derivative = [](At at) { return at.dx * (at.x.number(std::numbers::log2e) / at.x); },
     .cuda = {.float32 = "log2f", .float64 = "double_log2", .rough = "__log2f"}},

    {.form = {Op::sqrt, Fn::sqrt, "sqrt", 1, typing::on_floats, {"sqrt"}},
     .meaning = {.real = [](double x, double) { return std::sqrt(x); }},
     .bounds = {.real = reals::increasing_from_zero},
     .shape = Shape::root,
     .derivative = [](At at) { return at.dx * (at.x.number(0.5) / at.result); },
     .cuda = {.float32 = "fast_sqrt", .float64 = "sqrt", .exact = "__fsqrt_rn"}},

    {.form = {Op::tanh, Fn::tanh, "tanh", 1, typing::on_floats, {"tanh"}},
     .meaning = {.real = [](double x, double) { return std::tanh(x); }},
     .bounds = {.real = reals::increasing},
     .shape = Shape::saturating,
     .derivative = [](At at) { return at.dx * (at.x.number(1) - at.result * at.result); },
     .cuda = {.float32 = "tanhf", .float64 = "double_tanh", .rough = "fast_tanh"}},

    {.form = {Op::sigmoid, Fn::sigmoid, "sigmoid", 1, typing::on_floats, {"sigmoid"}},
     .meaning = {.real = [](double x, double) { return 1 / (1 + std::exp(-x)); }},
     .bounds = {.real = reals::increasing},
     .shape = Shape::saturating,
     .derivative = [](At at) { return at.dx * (at.result * (at.x.number(1) - at.result)); },
     .cuda = {.float32 = "sigmoid", .float64 = "double_sigmoid", .rough = "fast_sigmoid"}},

    {.form = {Op::sin, Fn::sin, "sin", 1, typing::on_floats, {"sin"}},
     .meaning = {.real = [](double x, double) { return std::sin(x); }},
     .bounds = {.real = reals::wave},
     .shape = Shape::periodic,
     .derivative = [](At at) { return at.dx * at.x.apply(Op::cos); },
     .cuda = {.float32 = "float_sin", .float64 = "double_sin"}},

    {.form = {Op::cos, Fn::cos, "cos", 1, typing::on_floats, {"cos"}},
     .meaning = {.real = [](double x, double) { return std::cos(x); }},
     .bounds = {.real = reals::wave},
     .shape = Shape::periodic,
     .derivative = [](At at) { return -(at.dx * at.x.apply(Op::sin)); },
     .cuda = {.float32 = "float_cos", .float64 = "double_cos"}},

    {.form = {Op::tan, Fn::tan, "tan", 1, typing::on_floats, {"tan"}},
     .meaning = {.real = [](double x, double) { return std::tan(x); }},
     .derivative = [](At at) { return at.dx * (at.x.number(1) + at.result * at.result); },
     .cuda = {.float32 = "float_tan", .float64 = "double_tan"}},

    {.form = {Op::asin, Fn::asin, "asin", 1, typing::on_floats, {"asin"}},
     .meaning = {.real = [](double x, double) { return std::asin(x); }},
     .bounds = {.real = reals::monotonic_within_one},
     .derivative = [](At at) { return at.dx * inverse_root(one_less_square(at.x)); },
     .cuda = {.float32 = "float_asin", .float64 = "double_asin"}},

    {.form = {Op::acos, Fn::acos, "acos", 1, typing::on_floats, {"acos"}},
     .meaning = {.real = [](double x, double) { return std::acos(x); }},
     .bounds = {.real = reals::monotonic_within_one},
     .derivative = [](At at) { return -(at.dx * inverse_root(one_less_square(at.x))); },
     .cuda = {.float32 = "float_acos", .float64 = "double_acos"}},

    {.form = {Op::atan, Fn::atan, "atan", 1, typing::on_floats, {"atan"}},
     .meaning = {.real = [](double x, double) { return std::atan(x); }},
     .bounds = {.real = reals::increasing},
     .shape = Shape::saturating,
     .derivative = [](At at) { return at.dx * (at.x.number(1) / (at.x.number(1) + at.x * at.x)); },
     .cuda = {.float32 = "float_atan", .float64 = "double_atan"}},

    {.form = {Op::sinh, Fn::sinh, "sinh", 1, typing::on_floats, {"sinh"}},
     .meaning = {.real = [](double x, double) { return std::sinh(x); }},
     .bounds = {.real = reals::increasing},
     .shape = Shape::exponential,
     .derivative = [](At at) { return at.dx * at.x.apply(Op::cosh); },
     .cuda = {.float32 = "float_sinh", .float64 = "double_sinh"}},

    {.form = {Op::cosh, Fn::cosh, "cosh", 1, typing::on_floats, {"cosh"}},
     .meaning = {.real = [](double x, double) { return std::cosh(x); }},
     .bounds = {.real = reals::increasing_with_size},
     .shape = Shape::exponential,
     .derivative = [](At at) { return at.dx * at.x.apply(Op::sinh); },
     .cuda = {.float32 = "float_cosh", .float64 = "double_cosh"}},

    {.form = {Op::asinh, Fn::asinh, "asinh", 1, typing::on_floats, {"asinh"}},
     .meaning = {.real = [](double x, double) { return std::asinh(x); }},
     .bounds = {.real = reals::increasing},
     .shape = Shape::logarithmic,
     .derivative = [](At at) { return at.dx * (at.x.number(1) / at.x.with(Op::hypot, at.x.number(1))); },
     .cuda = {.float32 = "float_asinh", .float64 = "double_asinh"}},

    {.form = {Op::acosh, Fn::acosh, "acosh", 1, typing::on_floats, {"acosh"}},
     .meaning = {.real = [](double x, double) { return std::acosh(x); }},
     .bounds = {.real = reals::increasing_from_one},
     .derivative = [](At at) { return at.dx * inverse_root(one_less_square(at.x).apply(Op::abs)); },
     .cuda = {.float32 = "float_acosh", .float64 = "double_acosh"}},

    {.form = {Op::atanh, Fn::atanh, "atanh", 1, typing::on_floats, {"atanh"}},
     .meaning = {.real = [](double x, double) { return std::atanh(x); }},
     .bounds = {.real = reals::monotonic_within_one},
     .derivative = [](At at) { return at.dx * (at.x.number(1) / one_less_square(at.x)); },
     .cuda = {.float32 = "float_atanh", .float64 = "double_atanh"}},

    {.form = {Op::erf, Fn::erf, "erf", 1, typing::on_floats, {"erf"}},
     .meaning = {.real = [](double x, double) { return std::erf(x); }},
     .bounds = {.real = reals::increasing},
     .shape = Shape::saturating,
     .derivative = [](At at) { return at.dx * slope_of_erf(at.x); },
     .cuda = {.float32 = "float_erf", .float64 = "double_erf"}},

    {.form = {Op::erfc, Fn::erfc, "erfc", 1, typing::on_floats, {"erfc"}},
     .meaning = {.real = [](double x, double) { return std::erfc(x); }},
     .bounds = {.real = reals::decreasing},
     .derivative = [](At at) { return -(at.dx * slope_of_erf(at.x)); },
     .cuda = {.float32 = "float_erfc", .float64 = "double_erfc"}},

    {.form = {Op::log1p, Fn::log1p, "log1p", 1, typing::on_floats, {"log1p"}},
     .meaning = {.real = [](double x, double) { return std::log1p(x); }},
     .bounds = {.real = reals::increasing_from_minus_one},
     .shape = Shape::logarithmic,
     .derivative = [](At at) { return at.dx * (at.x.number(1) / (at.x.number(1) + at.x)); },
     .cuda = {.float32 = "float_log1p", .float64 = "double_log1p"}},

    {.form = {Op::expm1, Fn::expm1, "expm1", 1, typing::on_floats, {"expm1"}},
     .meaning = {.real = [](double x, double) { return std::expm1(x); }},
     .bounds = {.real = reals::increasing},
     .shape = Shape::exponential,
     .derivative = [](At at) { return at.dx * at.x.apply(Op::exp); },
     .cuda = {.float32 = "float_expm1", .float64 = "double_expm1"}},

    {.form = {Op::atan2, Fn::atan2, "atan2", 2, typing::on_floats, {"atan2"}},
     .meaning = {.real = [](double x, double y) { return std::atan2(x, y); }},
     .bounds = {.real = reals::angle},
     .derivative = [](At at) {
       const Real radius = at.x.with(Op::hypot, at.y);
       return at.dx * (at.y / radius / radius).unless_zero(radius) - at.dy * (at.x / radius / radius).unless_zero(radius);
     },
     .cuda = {.float32 = "float_atan2", .float64 = "double_atan2"}},

    {.form = {Op::hypot, Fn::hypot, "hypot", 2, typing::on_floats, {"hypot"}},
     .meaning = {.real = [](double x, double y) { return std::hypot(x, y); }},
     .bounds = {.real = reals::increasing_with_size},
     .derivative = [](At at) { return at.dx * (at.x / at.result).unless_zero(at.result) + at.dy * (at.y / at.result).unless_zero(at.result); },
     .cuda = {.float32 = "float_hypot", .float64 = "double_hypot"}},

    {.form = {Op::stop_gradient, Fn::stop_gradient, "stop_gradient", 1, typing::keeping_type, {"stop_gradient"}},
     .meaning = {.real = [](double x, double) { return x; }},
     .bounds = {.real = reals::increasing},
     .shape = Shape::copy,
     .derivative = flat,
     .cuda = {.float32 = "+", .float64 = "+"}},

    {.form = {Op::cast, Fn::to_float, "to_float", 1, typing::cast<Type::float32>, {"float32"}},
     .shape = Shape::copy,
     .derivative = [](At at) { return as_type_of(at.result, at.dx); }},
});

// Other ways to ask for those operations.
constexpr auto kOtherForms = std::to_array<Form>({
    {Op::div, Fn::div, "div", 2, typing::cpp_division},
    {Op::pow, Fn::int_pow, "int_pow", 2, typing::on_integers, {"int_pow"}},
    {Op::less, Fn::greater, "greater", 2, typing::reversed_comparison, symbol(">", Level::comparison)},
    {Op::less_equal, Fn::greater_equal, "greater_equal", 2, typing::reversed_comparison, symbol(">=", Level::comparison)},
    {Op::bit_not, Fn::logical_not, "logical_not", 1, typing::logical, symbol("not", Level::inversion, "logical_not")},
    {Op::bit_and, Fn::logical_and, "logical_and", 2, typing::logical, symbol("and", Level::conjunction, "logical_and")},
    {Op::bit_or, Fn::logical_or, "logical_or", 2, typing::logical, symbol("or", Level::disjunction, "logical_or")},
    {Op::not_equal, Fn::to_bool, "to_bool", 1, typing::cast<Type::boolean>, {"bool"}},
    {Op::cast, Fn::to_int, "to_int", 1, typing::cast<Type::int64>, {"int", "long"}},
    {Op::cast, Fn::to_double, "to_double", 1, typing::cast<Type::float64>, {"double"}},
});
// clang-format on

constexpr auto kForms = [] {
  std::array<Form, kTable.size() + kOtherForms.size()> all{};
  for (const Operation& row : kTable) {
    all.at(static_cast<std::size_t>(row.form.fn)) = row.form;
  }
  for (const Form& form : kOtherForms) {
    all.at(static_cast<std::size_t>(form.fn)) = form;
  }
  return all;
}();

constexpr bool follows_the_ops() {
  int op = static_cast<int>(Op::dot);
  return std::ranges::all_of(
             kTable, [&](const Operation& row) { return static_cast<int>(row.form.op) == op++; }) &&
         kTable.back().form.op == Op::cast;
}

static_assert(follows_the_ops(), "every Op from `dot` on needs a row, in the order of Op");
static_assert(std::ranges::none_of(kForms, [](const Form& form) { return form.name.empty(); }),
              "every Fn needs one form");

}  // namespace

constinit const std::span<const Operation> kOperations = kTable;

std::span<const Form> forms() { return kForms; }

}  // namespace flexattn::expr
