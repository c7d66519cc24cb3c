#include "expr/print.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <limits>
#include <vector>

#include "core/check.h"
#include "expr/parse.h"

namespace flexattn::expr {
namespace {

// A part gets a name of its own if it is shared and longer than kMaxRepeated, or is too long or too
// deeply nested to read. A level here costs the parser at most two.
constexpr std::size_t kMaxRepeated = 40;
constexpr std::size_t kMaxInline = 2000;
constexpr int kMaxInlineNesting = kMaxNesting / 3;

// Python's precedences, loosest first.
enum Level : std::uint8_t {
  kCompare,
  kOr,
  kXor,
  kAnd,
  kShift,
  kSum,
  kProduct,
  kPrefix,
  kPower,
  kAtom
};

struct Syntax {
  Op op;
  std::string_view text;
  Level level = kAtom;  // kAtom for a leaf or a function.
};

constexpr auto kSyntax = std::to_array<Syntax>({
    {Op::score, "score"},
    {Op::b, "b"},
    {Op::h, "h"},
    {Op::q, "q"},
    {Op::kv, "kv"},
    {Op::dot, "dot"},
    {Op::neg, "-", kPrefix},
    {Op::abs, "abs"},
    {Op::add, "+", kSum},
    {Op::sub, "-", kSum},
    {Op::mul, "*", kProduct},
    {Op::floor_div, "//", kProduct},
    {Op::mod, "%", kProduct},
    {Op::min, "min"},
    {Op::max, "max"},
    {Op::pow, "**", kPower},
    {Op::bit_not, "~", kPrefix},
    {Op::bit_and, "&", kAnd},
    {Op::bit_or, "|", kOr},
    {Op::bit_xor, "^", kXor},
    {Op::shift_left, "<<", kShift},
    {Op::shift_right, ">>", kShift},
    {Op::less, "<", kCompare},
    {Op::less_equal, "<=", kCompare},
    {Op::equal, "==", kCompare},
    {Op::not_equal, "!=", kCompare},
    {Op::where, "where"},
    {Op::div, "/", kProduct},
    {Op::floor, "floor"},
    {Op::exp, "exp"},
    {Op::exp2, "exp2"},
    {Op::log, "log"},
    {Op::log2, "log2"},
    {Op::sqrt, "sqrt"},
    {Op::tanh, "tanh"},
    {Op::sigmoid, "sigmoid"},
    {Op::sin, "sin"},
    {Op::cos, "cos"},
});

struct Part {
  std::string text;
  Level level = kAtom;
  int nesting = 0;
  bool named = false;
};

std::string float_text(double value) {
  std::array<char, 32> buffer{};
  char* end = std::to_chars(buffer.begin(), buffer.end(), static_cast<float>(value)).ptr;
  std::string text(buffer.data(), end);
  if (!std::isfinite(value)) {
    return text;
  }
  // Literals are read as float64 and then rounded, which can land on a neighbouring float32.
  double read_back = 0;
  std::from_chars(buffer.data(), end, read_back);
  if (static_cast<float>(read_back) != value) {
    text = format_number(value);
  }
  return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
}

Part constant_part(const Node& node) {
  if (node.type == Type::boolean) {
    return {node.constant.i != 0 ? "True" : "False"};
  }
  if (node.constant.i == std::numeric_limits<std::int64_t>::min()) {
    return {concat(node.constant.i + 1, " - 1"), kSum};
  }
  const std::string text =
      node.type == Type::int64 ? concat(node.constant.i) : float_text(node.constant.f);
  return {text, text[0] == '-' ? kPrefix : kAtom};
}

// `part` as an operand that must bind at least as tightly as `level`.
Part bound(const Part& part, int level) {
  return part.level >= level ? part : Part{concat("(", part.text, ")"), kAtom, part.nesting + 1};
}

class Printer {
 public:
  explicit Printer(const Graph& graph) : graph_(graph) {}

  std::string run() {
    const auto nodes = std::span(graph_.nodes).first(graph_.result + 1);
    std::vector<int> users(nodes.size());
    for (const Node& node : nodes) {
      for (const NodeId arg : node.operands()) {
        ++users[arg];
      }
    }
    std::string assignments;
    for (NodeId id = 0; id <= graph_.result; ++id) {
      Part part = part_of(nodes[id]);
      const std::size_t longest = users[id] > 1 ? kMaxRepeated : kMaxInline;
      if (id < graph_.result && (part.text.size() > longest || part.nesting > kMaxInlineNesting)) {
        const std::string name = fresh_name();
        assignments += concat(name, " := ", part.text, ", ");
        part = {.text = name, .named = true};
      }
      parts_.push_back(std::move(part));
    }
    const std::string& result = parts_.back().text;
    return assignments.empty() ? result : concat("(", assignments, result, ")[-1]");
  }

 private:
  std::string fresh_name() {
    for (;;) {
      std::string name = concat("t", names_tried_++);
      if (std::ranges::find(graph_.names, name) == graph_.names.end()) {
        return name;
      }
    }
  }

  bool is_promotion(NodeId id) const {
    const Node& node = graph_.nodes[id];
    return node.op == Op::cast && graph_.nodes[node.args[0]].type < node.type;
  }

  // Whether parsing would put the cast that is operand `i` back by itself.
  bool cast_is_implied(const Node& node, int i) const {
    if (!is_promotion(node.args[i]) || parts_[node.args[i]].named || node.table >= 0) {
      return false;
    }
    if (node.op == Op::div || (node.op >= Op::exp && node.op <= Op::cos)) {
      return true;
    }
    // The other of the last two operands then has to show the type.
    return node.arg_count >= 2 && !is_promotion(node.args[2 * node.arg_count - 3 - i]);
  }

  const Part& operand(const Node& node, int i) const {
    const NodeId id = node.args[i];
    return parts_[cast_is_implied(node, i) ? graph_.nodes[id].args[0] : id];
  }

  Part list_part(std::string_view head, const Node& node, std::string_view brackets) const {
    Part part{std::string(head)};
    for (int i = 0; i < node.arg_count; ++i) {
      const Part& item = operand(node, i);
      part.text += concat(i == 0 ? brackets.substr(0, 1) : ", ", item.text);
      part.nesting = std::max(part.nesting, item.nesting + 1);
    }
    part.text += node.arg_count > 0 ? brackets.substr(1) : "";
    return part;
  }

  // `q >= kv` and `x > 0` read better than the forms that are stored.
  bool reads_better_reversed(const Node& node) const {
    const Node& x = graph_.nodes[node.args[0]];
    const Node& y = graph_.nodes[node.args[1]];
    return (node.op == Op::less || node.op == Op::less_equal) &&
           (x.op == Op::constant || ((x.uses & kUsesQ) == 0 && (y.uses & kUsesQ) != 0));
  }

  Part infix_part(const Node& node, const Syntax& syntax) const {
    int left_level = syntax.level;
    int right_level = syntax.level + 1;
    if (syntax.level == kCompare) {
      left_level = right_level = kShift;
    } else if (syntax.level == kPower) {
      left_level = kAtom;
      right_level = kPrefix;
    }
    const Part x = bound(operand(node, 0), left_level);
    const Part y = bound(operand(node, 1), right_level);
    const int nesting = std::max(x.nesting, y.nesting + 1);
    if (reads_better_reversed(node)) {
      return {concat(y.text, node.op == Op::less ? " > " : " >= ", x.text), kCompare, nesting};
    }
    return {concat(x.text, " ", syntax.text, " ", y.text), syntax.level, nesting};
  }

  Part part_of(const Node& node) const {
    if (node.op == Op::constant) {
      return constant_part(node);
    }
    if (node.table >= 0) {
      return list_part(graph_.names[node.table], node, "[]");
    }
    if (node.op == Op::cast) {
      return list_part(node.type == Type::int64 ? "int" : "float", node, "()");
    }
    const Syntax& syntax = *std::ranges::find(kSyntax, node.op, &Syntax::op);
    if (syntax.level == kAtom) {
      return list_part(syntax.text, node, "()");
    }
    if (syntax.level == kPrefix) {
      const Part x = bound(operand(node, 0), kPrefix);
      return {concat(syntax.text, x.text), kPrefix, x.nesting + 1};
    }
    return infix_part(node, syntax);
  }

  const Graph& graph_;
  std::vector<Part> parts_;
  int names_tried_ = 0;
};

}  // namespace

std::string print(const Graph& graph) { return Printer(graph).run(); }

}  // namespace flexattn::expr
