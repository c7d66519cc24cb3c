#include "expr/tangent.h"

#include "expr/builder.h"
#include "expr/scalar_ops.h"

namespace flexattn::expr {
namespace {

Type type_of(Real x) { return x.builder->node(x.id).type; }

Real compared(Op op, Real x, Real y) {
  return {x.builder, x.builder->add(op, Type::boolean, {x.id, y.id})};
}

Real chosen(Real condition, Real x, Real y) {
  return {x.builder, x.builder->add(Op::where, type_of(x), {condition.id, x.id, y.id})};
}

}  // namespace

Real Real::number(double value) const {
  return {builder, builder->constant(type_of(*this), float_constant(type_of(*this), value))};
}

Real Real::apply(Op op) const { return {builder, builder->add(op, type_of(*this), {id})}; }

Real Real::with(Op op, Real y) const {
  return {builder, builder->add(op, type_of(*this), {id, y.id})};
}

Real Real::unless_zero(Real guard) const {
  const Real zero = number(0);
  return chosen(compared(Op::equal, guard, zero), zero, *this);
}

Tangent Tangent::operator*(Real local) const {
  if (!value) {
    return {};
  }
  if (is_one(local.builder->node(value->id))) {
    return {local};
  }
  const Real product = *value * local;
  if (!selected || local.builder->node(local.id).op == Op::constant) {
    return {product, selected};
  }
  return {product.unless_zero(*value), true};
}

Tangent Tangent::operator+(const Tangent& other) const {
  if (!value || !other.value) {
    return value ? *this : other;
  }
  return {*value + *other.value, selected && other.selected};
}

Tangent select(Real condition, const Tangent& if_true, const Tangent& if_false) {
  const std::optional<Real>& either = if_true.value ? if_true.value : if_false.value;
  if (!either) {
    return {};
  }
  const Real zero = either->number(0);
  return {chosen(condition, if_true.value.value_or(zero), if_false.value.value_or(zero)), true};
}

Tangent by_order(Real x, Real y, const Tangent& below, const Tangent& above, const Tangent& tie) {
  const Tangent otherwise = select(compared(Op::less, y, x), above, tie);
  return select(compared(Op::less, x, y), below, otherwise);
}

Tangent as_type_of(Real model, const Tangent& tangent) {
  if (!tangent.value) {
    return {};
  }
  return {Real{model.builder, model.builder->add(Op::cast, type_of(model), {tangent.value->id})},
          tangent.selected};
}

}  // namespace flexattn::expr
