#include "expr/term.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/check.h"
#include "core/scalar.h"
#include "expr/scalar_ops.h"

namespace flexattn {

struct detail::CapturedState {
  Tensor values;
};

struct detail::Tracer {
  static const expr::Term* term(const Expr& value) { return value.term_.get(); }

  static Expr wrap(expr::Term&& term) {
    Expr value;
    value.term_ = std::make_shared<const expr::Term>(std::move(term));
    return value;
  }

  static void rename(Captured& captured, std::string name) { captured.name_ = std::move(name); }
};

namespace {

std::string describe(const Captured& table) {
  return concat(table.name().empty() ? "a table" : concat("table '", table.name(), "'"),
                " of sizes ", table.values().sizes());
}

std::string index_count_message(const Captured& table, std::size_t count) {
  const int rank = table.values().rank();
  return concat(describe(table), " takes ", rank, rank == 1 ? " index" : " indices", ", not ",
                count);
}

}  // namespace

namespace expr {

std::string_view to_string(Type type) {
  constexpr std::array<std::string_view, 4> kNames = {"a boolean", "an integer", "a float",
                                                      "a table row"};
  return kNames[static_cast<std::size_t>(type)];
}

const Term& term_of(const Expr& value) {
  const Term* term = detail::Tracer::term(value);
  if (term == nullptr) {
    fail(ErrorCode::bad_expression, "an Expr was used before it was given a value");
  }
  return *term;
}

Expr make_literal(double value) {
  return detail::Tracer::wrap(
      {.type = Type::float32, .constant = float_constant(value), .literal = value});
}

Expr make_constant(Type type, Value value) {
  return detail::Tracer::wrap({.type = type, .constant = value, .literal = value.f});
}

Expr make_term(Op op, Type type, std::span<const Expr> args, std::optional<Captured> table) {
  int depth = 0;
  std::vector<Value> constants;
  for (const Expr& arg : args) {
    const Term& term = term_of(arg);
    depth = std::max(depth, term.depth + 1);
    if (term.op == Op::constant) {
      constants.push_back(term.constant);
    }
  }
  if (!table && !args.empty() && constants.size() == args.size()) {
    if (const auto value = fold(op, type, term_of(args[0]).type, constants)) {
      return make_constant(type, *value);
    }
  }
  if (depth > kMaxDepth) {
    fail(ErrorCode::limit_exceeded, "the expression has a chain of more than ", kMaxDepth,
         " operations");
  }
  return detail::Tracer::wrap({.op = op,
                               .type = type,
                               .depth = depth,
                               .table = std::move(table),
                               .args = {args.begin(), args.end()}});
}

Expr convert(const Expr& value, Type type) {
  const Type from = scalar_type(value);
  if (from == type) {
    return value;
  }
  if (type == Type::boolean) {
    return make_term(Op::not_equal, type, std::array{value, make_constant(from, {})});
  }
  return make_term(Op::cast, type, std::array{value});
}

Type scalar_type(const Expr& value) {
  const Term& term = term_of(value);
  if (term.type == Type::row && term.table) {
    fail(ErrorCode::bad_expression, index_count_message(*term.table, term.args.size()),
         " (only dot takes a whole row)");
  }
  return term.type;
}

Expr as_mask(const Expr& value) {
  if (scalar_type(value) != Type::boolean) {
    fail(ErrorCode::bad_expression, "a mask mod must give a boolean, not ", scalar_type(value),
         ": compare it with something");
  }
  return value;
}

Captured renamed(Captured captured, std::string name) {
  detail::Tracer::rename(captured, std::move(name));
  return captured;
}

}  // namespace expr

// The public enumeration and the graph's convert by value.
static_assert(static_cast<int>(ExprType::boolean) == static_cast<int>(expr::Type::boolean) &&
              static_cast<int>(ExprType::int64) == static_cast<int>(expr::Type::int64) &&
              static_cast<int>(ExprType::float32) == static_cast<int>(expr::Type::float32) &&
              static_cast<int>(ExprType::row) == static_cast<int>(expr::Type::row));

void Expr::set_constant(ExprType type, std::int64_t integer, double real) {
  guarded([&] {
    *this = expr::make_constant(static_cast<expr::Type>(type), type == ExprType::float32
                                                                   ? expr::float_constant(real)
                                                                   : expr::Value{.i = integer});
  });
}

ExprType Expr::type() const { return static_cast<ExprType>(expr::term_of(*this).type); }

IntExpr::IntExpr(const Expr& value) : Expr(value) {
  if (type() != ExprType::int64) {
    fail(ErrorCode::bad_expression, "an integer variable cannot hold ", expr::term_of(value).type,
         ": declare it as Expr, or convert with to_int");
  }
}

Captured::Captured(Tensor values, std::string name) : name_(std::move(name)) {
  guarded([&] {
    require(values.defined(), "cannot capture an undefined tensor",
            name_.empty() ? "" : concat(" as '", name_, "'"));
    state_ =
        std::make_shared<const detail::CapturedState>(detail::CapturedState{std::move(values)});
  });
}

const Tensor& Captured::values() const {
  require(state_ != nullptr, "a Captured was used after it was moved from");
  return state_->values;
}

Expr Captured::read(std::span<const Expr> indices) const {
  return guarded([&] {
    const Tensor& table = values();
    const bool is_row = std::ssize(indices) == table.rank() - 1;
    if (!is_row && std::ssize(indices) != table.rank()) {
      fail(ErrorCode::bad_expression, index_count_message(*this, indices.size()));
    }
    for (const Expr& index : indices) {
      if (index.type() != ExprType::int64) {
        fail(ErrorCode::bad_expression, describe(*this), " is indexed by integers, not by ",
             expr::scalar_type(index));
      }
    }
    if (is_row) {
      return expr::make_term(expr::Op::row, expr::Type::row, indices, *this);
    }
    const expr::Type type = is_float(table.dtype())     ? expr::Type::float32
                            : is_integer(table.dtype()) ? expr::Type::int64
                                                        : expr::Type::boolean;
    return expr::make_term(expr::Op::read, type, indices, *this);
  });
}

}  // namespace flexattn
