#include "flexattn/mods.h"

#include "core/access.h"
#include "core/check.h"
#include "expr/compile.h"
#include "expr/parse.h"
#include "expr/print.h"
#include "expr/term.h"
#include "expr/widen.h"

namespace flexattn {
namespace {

using expr::Graph;
using expr::Op;
using expr::Type;

Expr position(const char* name, const Expr& value) {
  if (expr::scalar_type(value) != Type::int64) {
    fail(ErrorCode::bad_expression, "a mod's ", name, " must be an integer, not ",
         expr::scalar_type(value));
  }
  return value;
}

Expr call_graph(const Graph& graph, const Expr& score, const Expr& b, const Expr& h, const Expr& q,
                const Expr& kv) {
  return guarded([&] {
    return expr::instantiate(
        graph, {score, position("b", b), position("h", h), position("q", q), position("kv", kv)});
  });
}

std::vector<Captured> named_captures(const Graph* graph) {
  return guarded([&] {
    std::vector<Captured> captures;
    for (std::size_t i = 0; graph != nullptr && i < graph->captures.size(); ++i) {
      captures.push_back(expr::renamed(graph->captures[i], graph->names[i]));
    }
    return captures;
  });
}

template <class Mod>
std::string print_mod(const Mod& mod, const char* if_undefined) {
  return guarded([&] {
    return mod.defined() ? expr::print(*detail::Access::graph(mod)) : std::string(if_undefined);
  });
}

}  // namespace

detail::Leaves detail::leaves() {
  return guarded([] {
    const auto index = [](Op op) { return IntExpr(expr::make_term(op, Type::int64, {})); };
    return Leaves{expr::make_term(Op::score, Type::float32, {}), index(Op::b), index(Op::h),
                  index(Op::q), index(Op::kv)};
  });
}

void MaskMod::compile(const Expr& result) {
  guarded([&] {
    auto graph = std::make_shared<const Graph>(expr::compile(expr::as_mask(result)));
    if ((graph->uses() & expr::kUsesScore) != 0) {
      fail(ErrorCode::bad_expression, "a mask mod cannot use score");
    }
    graph_ = std::move(graph);
  });
}

void ScoreMod::compile(const Expr& result) {
  guarded([&] { graph_ = expr::with_source(expr::compile(to_float(result)), result); });
}

MaskMod MaskMod::parse(std::string_view text, const std::vector<Captured>& captures) {
  MaskMod mod;
  mod.compile(
      guarded([&] { return expr::parse(text, captures, Type::boolean, expr::Language::native); }));
  return mod;
}

ScoreMod ScoreMod::parse(std::string_view text, const std::vector<Captured>& captures) {
  ScoreMod mod;
  mod.compile(
      guarded([&] { return expr::parse(text, captures, Type::float32, expr::Language::native); }));
  return mod;
}

Expr MaskMod::operator()(const Expr& b, const Expr& h, const Expr& q, const Expr& kv) const {
  return defined() ? call_graph(*graph_, {}, b, h, q, kv) : Expr(true);
}

Expr ScoreMod::operator()(const Expr& score, const Expr& b, const Expr& h, const Expr& q,
                          const Expr& kv) const {
  if (!defined()) {
    return to_float(score);
  }
  const Expr result = call_graph(*graph_, to_float(score), b, h, q, kv);
  return guarded([&] {
    return expr::with_float64_form(result, expr::widened(*this, {to_double(score), b, h, q, kv}));
  });
}

std::vector<Captured> MaskMod::captures() const { return named_captures(graph_.get()); }
std::vector<Captured> ScoreMod::captures() const { return named_captures(graph_.get()); }

std::string to_string(const MaskMod& mod) { return print_mod(mod, "True"); }
std::string to_string(const ScoreMod& mod) { return print_mod(mod, "score"); }

MaskMod operator&(const MaskMod& x, const MaskMod& y) {
  if (!x.defined() || !y.defined()) {
    return x.defined() ? x : y;
  }
  return [&](const auto&... at) { return x(at...) & y(at...); };
}

MaskMod operator|(const MaskMod& x, const MaskMod& y) {
  if (!x.defined() || !y.defined()) {
    return {};
  }
  return [&](const auto&... at) { return x(at...) | y(at...); };
}

MaskMod operator~(const MaskMod& x) {
  return [&](const auto&... at) { return ~x(at...); };
}

ScoreMod compose(const ScoreMod& first, const ScoreMod& second) {
  if (!first.defined() || !second.defined()) {
    return first.defined() ? first : second;
  }
  return [&](const Expr& score, const auto&... at) { return second(first(score, at...), at...); };
}

}  // namespace flexattn
