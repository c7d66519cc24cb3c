#pragma once

// The table of operations. Whatever reads or writes a graph learns here what an operation is
// called, how it is typed, what it means, how it is bounded and differentiated, and how CUDA spells
// it. Leaves and table reads are no operations.

#include <concepts>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "expr/graph.h"
#include "expr/ranges.h"
#include "expr/ranges_int.h"
#include "expr/tangent.h"
#include "expr/typing.h"

namespace flexattn::expr {

// Python's precedences, loosest first.
enum class Level : std::uint8_t {
  conditional,
  disjunction,
  conjunction,
  inversion,
  comparison,
  bit_or,
  bit_xor,
  bit_and,
  shift,
  sum,
  product,
  prefix,
  power,
  atom,
};

// How text spells an operation. Any part may be empty. The printer prefers the symbol.
struct Syntax {
  std::string_view function = {};
  std::string_view synonym = {};
  std::string_view symbol = {};
  Level level = Level::atom;
};

// One way to ask for an operation.
struct Form {
  Op op;
  detail::Fn fn;
  std::string_view name;  // For bindings.
  int arity;
  Expr (*typing)(const Call& call);  // Checks and casts the operands, and records `op`.
  Syntax syntax = {};
};

// The value for every input. An operation on one operand ignores `y`, and a comparison gives 0 or
// 1. `where`, `dot` and `cast` have none, since their operands differ in type from their result.
struct Meaning {
  std::int64_t (*integer)(std::int64_t x, std::int64_t y) = nullptr;  // Also for booleans.
  double (*real)(double x, double y) = nullptr;
  // On integers it is a fault, where its value is used, if `y` compares so with 0.
  std::optional<Op> faults_if = {};
};

// Bounds on the true result, to which range analysis adds rounding. Null means any value.
struct Bounds {
  intervals::Interval (*integer)(intervals::Interval x, intervals::Interval y) = nullptr;
  Range (*real)(const Node& node, const Range& x, const Range& y) = nullptr;
  intervals::Interval (*boolean)(intervals::Interval x, intervals::Interval y) = nullptr;
};

// What an operation on floats does to an error in its operands. That decides where float64 may be
// narrowed, and where a backend may use a rough function.
enum class Shape : std::uint8_t {
  // Every backend rounds these correctly.
  copy,    // An operand, or its negative.
  choice,  // Whichever operand wins a comparison.
  sum,
  product,
  root,
  step,  // Any error can change it by a whole step.
  // Backends approximate these.
  saturating,  // Bounded, with a slope of at most 1 that vanishes for large operands.
  periodic,    // Bounded, with a slope of at most 1.
  exponential,
  logarithmic,
  other,  // Nothing is assumed.
};

// The tangent of an operation's result, from those of its operands.
class DerivativeRule {
 public:
  template <class T = void>
  constexpr DerivativeRule() {
    static_assert(detail::kNever<T>,
                  "every operation needs a derivative: give its row one, or write `flat` if it is "
                  "zero wherever it exists");
  }
  template <std::invocable<const Point&> Function>
  constexpr DerivativeRule(Function function) : function_(function) {}

  Tangent operator()(const Point& at) const { return function_(at); }

 private:
  Tangent (*function_)(const Point& at) = nullptr;
};

// Operators, CUDA's own functions, or those of templates/cuda/mod_ops.cuh.
struct CudaForm {
  const char* integer = nullptr;
  const char* float32 = nullptr;  // Within a few units in the last place.
  const char* float64 = nullptr;
  // For float32, rounded as Node::exact asks. If null, the float64 form is rounded where backends
  // approximate the operation, and elsewhere the float32 form will do.
  const char* exact = nullptr;
  const char* rough = nullptr;  // For float32, with an absolute error of up to 2^-21.
};

struct Operation {
  Form form;
  Meaning meaning = {};
  Bounds bounds = {};
  Shape shape = Shape::other;
  DerivativeRule derivative;
  CudaForm cuda = {};

  bool approximated() const { return shape >= Shape::saturating; }
};

// One for each Op from `dot` on, in that order.
extern const std::span<const Operation> kOperations;

constexpr bool is_operation(Op op) { return op >= Op::dot; }
inline const Operation& operation(Op op) {
  return kOperations[static_cast<int>(op) - static_cast<int>(Op::dot)];
}

// One for each Fn, in that order: the operations' own, and those that are written in their terms.
std::span<const Form> forms();

// Whether the smallest change in a float operand can change the node by a step.
inline bool is_step(const Node& node) {
  return !is_floating(node.type) ||
         (is_operation(node.op) && operation(node.op).shape == Shape::step);
}

// The comparison of its second operand with 0 that makes an operation a fault, if there is one.
inline std::optional<Op> fault_test(Op op, Type type) {
  return type == Type::int64 && is_operation(op) ? operation(op).meaning.faults_if : std::nullopt;
}

}  // namespace flexattn::expr
