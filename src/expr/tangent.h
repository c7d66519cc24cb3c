#pragma once

// What the derivatives in the table of operations are written in. All of it adds nodes to a graph.

#include <optional>

#include "expr/graph.h"

namespace flexattn::expr {

class Builder;

// A node, which is a float but for the condition of `where`.
struct Real {
  Builder* builder = nullptr;
  NodeId id = 0;

  // A constant of this one's type.
  Real number(double value) const;
  Real apply(Op op) const;
  Real with(Op op, Real y) const;
  // This, but 0 where `guard` is 0.
  Real unless_zero(Real guard) const;

  Real operator+(Real y) const { return with(Op::add, y); }
  Real operator-(Real y) const { return with(Op::sub, y); }
  Real operator*(Real y) const { return with(Op::mul, y); }
  Real operator/(Real y) const { return with(Op::div, y); }
};

// The derivative of a node by the one that is being varied.
struct Tangent {
  std::optional<Real> value = {};  // None if it is zero everywhere.
  bool selected = false;           // It is zero wherever some selection took another side.

  // Where a selection has made it zero it stays zero, whatever `local` is.
  Tangent operator*(Real local) const;
  Tangent operator+(const Tangent& other) const;
  Tangent operator-() const { return value ? *this * value->number(-1) : *this; }
  Tangent operator-(const Tangent& other) const { return *this + -other; }
};

// An operation's first two operands and its result, and the tangents of its operands.
struct Point {
  Real x;
  Real y;
  Real result;
  Tangent dx;
  Tangent dy;
  Tangent dz;
};

// The derivative of an operation that is constant between its steps, or gives no float.
inline Tangent flat(const Point& /*at*/) { return {}; }

Tangent select(Real condition, const Tangent& if_true, const Tangent& if_false);

// `below` where x < y, `above` where y < x, and otherwise `tie`.
Tangent by_order(Real x, Real y, const Tangent& below, const Tangent& above, const Tangent& tie);

Tangent as_type_of(Real model, const Tangent& tangent);

inline bool is_one(const Node& node) { return node.op == Op::constant && node.constant.f == 1; }

}  // namespace flexattn::expr
