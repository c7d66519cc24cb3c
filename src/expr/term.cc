#include "expr/term.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <utility>

#include "core/blocks.h"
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
    value.term_ = std::shared_ptr<expr::Term>(new expr::Term(std::move(term)), release);
    return value;
  }

  // Freeing a term frees its operands. They wait in a list, so that a long chain takes no stack.
  static void release(expr::Term* term) {
    thread_local expr::Term* waiting = nullptr;
    thread_local bool freeing = false;
    term->next_to_free = std::exchange(waiting, term);
    if (std::exchange(freeing, true)) {
      return;
    }
    while (waiting != nullptr) {
      delete std::exchange(waiting, waiting->next_to_free);
    }
    freeing = false;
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
namespace {

// Past this, float32 cannot tell a position from one that is a sixteenth away.
constexpr double kLargeLiteral = 0x1p20;

bool is_large(double literal) {
  const double size = std::abs(literal);
  return std::isfinite(size) && size != 0 &&
         (size > kLargeLiteral || size < std::numeric_limits<float>::min());
}

bool is_written_negative(Op op, std::span<const Expr> args) {
  if (args.empty()) {
    return false;
  }
  const Term& x = term_of(args.front());
  const Term& y = term_of(args.back());
  switch (op) {
    case Op::neg:
      return !x.negative;
    case Op::mul:
    case Op::floor_div:
      return x.negative != y.negative;
    case Op::add:
    case Op::max:
      return x.negative && y.negative;
    case Op::min:
      return x.negative || y.negative;
    case Op::sub:
      return (x.negative || (x.op == Op::constant && x.constant.i == 0)) && !y.negative;
    default:
      return false;
  }
}

// Notes where an integer comes from.
void trace_origin(Term& term) {
  term.from_table = term.op == Op::read;
  term.negative = is_written_negative(term.op, term.args);
  for (const Expr& arg : term.args) {
    const Term& operand = term_of(arg);
    term.from_table = term.from_table || operand.from_table || operand.type == Type::float64;
    term.large = term.large || operand.large;
  }
}

}  // namespace

std::string_view to_string(Type type) {
  constexpr std::array<std::string_view, 5> kNames = {"a boolean", "an integer", "a float",
                                                      "a table row", "a float"};
  return kNames[static_cast<std::size_t>(type)];
}

const Term& term_of(const Expr& value) {
  const Term* term = detail::Tracer::term(value);
  if (term == nullptr) {
    fail(ErrorCode::bad_expression, "an Expr was used before it was given a value");
  }
  return *term;
}

Expr make_constant(Type type, Value value) {
  return detail::Tracer::wrap({.type = type,
                               .constant = value,
                               .large = is_large(static_cast<double>(value.i)),
                               .negative = value.i < 0});
}

Expr make_literal(double value) {
  return detail::Tracer::wrap(
      {.type = Type::float32,
       .constant = float_constant(Type::float32, value),
       .wide = make_constant(Type::float64, float_constant(Type::float64, value)),
       .large = is_large(value)});
}

Expr make_integer_literal(std::int64_t wrapped, double value) {
  // Wrapping takes a multiple of 2^64 off it, and rounding far less.
  if (std::isnan(value) || std::abs(value - static_cast<double>(wrapped)) < 0x1p63) {
    return make_constant(Type::int64, {.i = wrapped});
  }
  return detail::Tracer::wrap({.type = Type::int64,
                               .constant = {.i = wrapped},
                               .wide = make_constant(Type::float64, {.f = value}),
                               .large = true,
                               .negative = value < 0});
}

bool is_oversize(const Expr& value) {
  return term_of(value).type == Type::int64 && term_of(value).wide;
}

Expr make_widthless(const Expr& narrow, const Expr& wide, bool large) {
  Term term = term_of(narrow);
  term.wide = wide;
  term.large = large;
  return detail::Tracer::wrap(std::move(term));
}

Expr with_fixed_width(const Expr& value) {
  if (!term_of(value).wide) {
    return value;
  }
  Term term = term_of(value);
  term.wide.reset();
  term.large = false;
  return detail::Tracer::wrap(std::move(term));
}

Expr with_float64_form(const Expr& value, const Expr& form) {
  Term term = term_of(value);
  term.for_float64 = form;
  return detail::Tracer::wrap(std::move(term));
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
  Term term{.op = op,
            .type = type,
            .depth = depth,
            .table = std::move(table),
            .args = {args.begin(), args.end()}};
  if (type == Type::int64) {
    trace_origin(term);
  }
  return detail::Tracer::wrap(std::move(term));
}

Expr convert(const Expr& value, Type type) {
  const Type from = scalar_type(value);
  if (from == type) {
    return value;
  }
  const Term& term = term_of(value);
  if (term.wide && type == Type::float64) {
    return *term.wide;
  }
  const Expr& source = term.wide && (term.large || term.op == Op::constant) ? *term.wide : value;
  if (type == Type::boolean) {
    return make_term(Op::not_equal, type,
                     std::array{source, make_constant(term_of(source).type, {})});
  }
  return make_term(Op::cast, type, std::array{source});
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
              static_cast<int>(ExprType::row) == static_cast<int>(expr::Type::row) &&
              static_cast<int>(ExprType::float64) == static_cast<int>(expr::Type::float64));

void Expr::set_constant(ExprType type, std::int64_t integer, double real) {
  guarded([&] {
    if (type == ExprType::float32) {
      *this = expr::make_literal(real);
    } else if (real >= 0x1p63) {
      *this = expr::make_integer_literal(integer, real);
    } else {
      *this = expr::make_constant(static_cast<expr::Type>(type), {.i = integer});
    }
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
    require(!has_blocks(values.dtype()), "a mod cannot read a table of ", values.dtype(),
            ": convert it first");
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
      if (expr::is_oversize(index)) {
        fail(ErrorCode::bad_expression, "an index of ", describe(*this), " does not fit 64 bits");
      }
    }
    if (is_row) {
      return expr::make_term(expr::Op::row, expr::Type::row, indices, *this);
    }
    const expr::Type type = table.dtype() == DType::f64 ? expr::Type::float64
                            : is_float(table.dtype())   ? expr::Type::float32
                            : is_integer(table.dtype()) ? expr::Type::int64
                                                        : expr::Type::boolean;
    return expr::make_term(expr::Op::read, type, indices, *this);
  });
}

}  // namespace flexattn
