#include "expr/widen.h"

#include <algorithm>
#include <unordered_map>
#include <vector>

#include "core/access.h"
#include "expr/compile.h"
#include "expr/term.h"

namespace flexattn::expr {
namespace {

using Leaves = std::array<Expr, 5>;

// The deleter of a shared graph. It outlives the graph while a weak pointer does.
struct Source {
  Expr written;

  void operator()(const Graph* graph) {
    delete graph;
    written = {};
  }
};

class Widener {
 public:
  explicit Widener(const Leaves& leaves) : leaves_(leaves) {}

  // Visits a shared term once, and keeps its own stack.
  Expr run(const Expr& root) {
    std::vector<const Expr*> path = {&root};
    while (!path.empty()) {
      if (const Expr* part = missing_part(term_of(*path.back()))) {
        path.push_back(part);
      } else {
        known_.emplace(&term_of(*path.back()), rebuilt(*path.back()));
        path.pop_back();
      }
    }
    return as_float64(root);
  }

 private:
  struct Rebuilt {
    Expr value;
    bool uses_score = false;
  };

  const Rebuilt& of(const Expr& old) const { return known_.at(&term_of(old)); }

  const Expr* missing_part(const Term& term) const {
    const auto is_missing = [&](const Expr& part) { return !known_.contains(&term_of(part)); };
    if (term.for_float64) {
      return is_missing(*term.for_float64) ? &*term.for_float64 : nullptr;
    }
    if (term.wide && is_missing(*term.wide)) {
      return &*term.wide;
    }
    const auto found = std::ranges::find_if(term.args, is_missing);
    return found != term.args.end() ? &*found : nullptr;
  }

  Expr as_float64(const Expr& old) const {
    return convert(of(term_of(old).wide.value_or(old)).value, Type::float64);
  }

  Rebuilt rebuilt(const Expr& old) const {
    const Term& term = term_of(old);
    if (term.for_float64) {
      return of(*term.for_float64);
    }
    if (term.op < Op::constant) {
      return {leaves_[static_cast<std::size_t>(term.op)], term.op == Op::score};
    }
    if (term.op == Op::constant) {
      return {old};
    }
    bool uses_score = false;
    bool widens = false;
    for (const Expr& arg : term.args) {
      uses_score = uses_score || of(arg).uses_score;
      widens = widens || of(arg).value.type() != arg.type();
    }
    const bool computes_float = is_floating(term.type) && !term.table && term.op != Op::dot;
    widens = widens || (uses_score && computes_float);
    if (widens && computes_float && term.op == Op::cast) {
      return {as_float64(term.args[0]), uses_score};
    }
    std::vector<Expr> args;
    args.reserve(term.args.size());
    for (const Expr& arg : term.args) {
      args.push_back(widens && term_of(arg).type == Type::float32 ? as_float64(arg)
                                                                  : of(arg).value);
    }
    const Type type = widens && computes_float ? Type::float64 : term.type;
    return {make_term(term.op, type, args, term.table), uses_score};
  }

  const Leaves& leaves_;
  std::unordered_map<const Term*, Rebuilt> known_;
};

}  // namespace

std::shared_ptr<const Graph> with_source(Graph graph, const Expr& source) {
  return {new Graph(std::move(graph)), Source{source}};
}

Expr widened(const ScoreMod& mod, const Leaves& leaves) {
  const std::shared_ptr<const Graph>& graph = detail::Access::graph(mod);
  const Source* source = std::get_deleter<Source>(graph);
  const detail::Leaves at = detail::leaves();
  const Expr written = source != nullptr ? source->written
                                         : instantiate(*graph, {at.score, at.b, at.h, at.q, at.kv});
  const Term& term = term_of(written);
  const bool is_rounded = term.op == Op::cast && term.type == Type::float32 && !term.for_float64;
  return Widener(leaves).run(is_rounded ? term.args[0] : written);
}

ScoreMod widened(const ScoreMod& mod) {
  ScoreMod wide;
  if (mod.defined()) {
    const detail::Leaves at = detail::leaves();
    const Expr score = make_term(Op::score, Type::float64, {});
    detail::Access::graph(wide) =
        std::make_shared<const Graph>(compile(widened(mod, {score, at.b, at.h, at.q, at.kv})));
  }
  return wide;
}

}  // namespace flexattn::expr
