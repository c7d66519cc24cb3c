#include "expr/print.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <limits>
#include <vector>

#include "core/check.h"
#include "expr/compile.h"
#include "expr/operations.h"
#include "expr/parse.h"
#include "expr/term.h"

namespace flexattn::expr {
namespace {

// A part gets a name of its own if it is shared and longer than kMaxRepeated, or is too long or too
// deeply nested to read. A level here costs the parser at most two.
constexpr std::size_t kMaxRepeated = 40;
constexpr std::size_t kMaxInline = 2000;
constexpr int kMaxInlineNesting = kMaxNesting / 3;

struct Part {
  std::string text;
  Level level = Level::atom;
  int nesting = 0;
  bool named = false;
};

// The shortest, which for a whole number may have neither a point nor an exponent.
std::string digits_of(Type type, double value) {
  if (type == Type::float64 && std::isfinite(value)) {
    return format_number(value);
  }
  std::array<char, 32> buffer{};
  char* end = std::to_chars(buffer.begin(), buffer.end(), static_cast<float>(value)).ptr;
  std::string text(buffer.data(), end);
  if (!std::isfinite(value)) {
    return text;
  }
  // Literals are read as float64 and then rounded, which can land on a neighbouring float32.
  double read_back = 0;
  std::from_chars(buffer.data(), end, read_back);
  return static_cast<float>(read_back) == value ? text : format_number(value);
}

std::string float_text(const Node& node) {
  const std::string text = digits_of(node.type, node.constant.f);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

std::string_view cast_name(Type type) {
  return type == Type::int64 ? "int" : (type == Type::float32 ? "float32" : "double");
}

Part constant_part(const Node& node) {
  if (node.type == Type::boolean) {
    return {node.constant.i != 0 ? "True" : "False"};
  }
  if (node.constant.i == std::numeric_limits<std::int64_t>::min()) {
    return {concat(node.constant.i + 1, " - 1"), Level::sum};
  }
  const std::string text = node.type == Type::int64 ? concat(node.constant.i) : float_text(node);
  return {text, text[0] == '-' ? Level::prefix : Level::atom};
}

// `part` as an operand that must bind at least as tightly as `level`.
Part bound(const Part& part, Level level) {
  return part.level >= level ? part
                             : Part{concat("(", part.text, ")"), Level::atom, part.nesting + 1};
}

// Whether text shows the width of its floats, or leaves them to the typing rules.
enum class Widths { implied, shown };

class Printer {
 public:
  Printer(const Graph& graph, Widths widths) : graph_(graph), widths_(widths) {}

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
    return node.op == Op::cast && !is_floating(graph_.nodes[node.args[0]].type);
  }

  // Whether parsing would put the cast that is operand `i` back by itself.
  bool cast_is_implied(const Node& node, int i) const {
    if (!is_promotion(node.args[i]) || parts_[node.args[i]].named || node.table >= 0) {
      return false;
    }
    if (widths_ == Widths::shown && is_floating(graph_.nodes[node.args[i]].type)) {
      return false;
    }
    if (operation(node.op).form.typing == typing::on_floats) {
      return true;
    }
    // The other of the last two operands then has to show the type.
    return node.arg_count >= 2 && !is_promotion(node.args[2 * node.arg_count - 3 - i]);
  }

  Part operand(const Node& node, int i) const {
    const NodeId id = node.args[i];
    // Of two literals, one has to show their width.
    if (widths_ == Widths::shown && node.op == Op::where && i == 1 && is_floating(node.type) &&
        graph_.nodes[id].op == Op::constant && graph_.nodes[node.args[2]].op == Op::constant) {
      return {concat(cast_name(node.type), "(", parts_[id].text, ")"), Level::atom, 2};
    }
    return parts_[cast_is_implied(node, i) ? graph_.nodes[id].args[0] : id];
  }

  Part list_part(std::string_view head, const Node& node, std::string_view brackets) const {
    Part part{std::string(head)};
    for (int i = 0; i < node.arg_count; ++i) {
      const Part item = operand(node, i);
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
    Level left_level = syntax.level;
    auto right_level = static_cast<Level>(static_cast<int>(syntax.level) + 1);
    if (syntax.level == Level::comparison) {
      left_level = right_level = Level::shift;
    } else if (syntax.level == Level::power) {
      left_level = Level::atom;
      right_level = Level::prefix;
    }
    const Part x = bound(operand(node, 0), left_level);
    const Part y = bound(operand(node, 1), right_level);
    const int nesting = std::max(x.nesting, y.nesting + 1);
    if (reads_better_reversed(node)) {
      return {concat(y.text, node.op == Op::less ? " > " : " >= ", x.text), Level::comparison,
              nesting};
    }
    return {concat(x.text, " ", syntax.symbol, " ", y.text), syntax.level, nesting};
  }

  Part part_of(const Node& node) const {
    if (node.op == Op::constant) {
      return constant_part(node);
    }
    if (node.table >= 0) {
      return list_part(graph_.names[node.table], node, "[]");
    }
    if (!is_operation(node.op)) {
      constexpr std::array<const char*, 5> kLeaves = {"score", "b", "h", "q", "kv"};
      return {kLeaves.at(static_cast<std::size_t>(node.op))};
    }
    if (node.op == Op::cast) {
      if (widths_ == Widths::shown || node.type == Type::int64) {
        return list_part(cast_name(node.type), node, "()");
      }
      return is_floating(graph_.nodes[node.args[0]].type) ? parts_[node.args[0]]
                                                          : list_part("float", node, "()");
    }
    // `**` gives a float if its exponent looks negative.
    if (widths_ == Widths::shown && node.op == Op::pow && node.type == Type::int64) {
      return list_part("int_pow", node, "()");
    }
    const Syntax& syntax = operation(node.op).form.syntax;
    if (syntax.symbol.empty()) {
      return list_part(syntax.function, node, "()");
    }
    if (syntax.level == Level::prefix) {
      const Part x = bound(operand(node, 0), Level::prefix);
      return {concat(syntax.symbol, x.text), Level::prefix, x.nesting + 1};
    }
    return infix_part(node, syntax);
  }

  const Graph& graph_;
  Widths widths_;
  std::vector<Part> parts_;
  int names_tried_ = 0;
};

bool parses_to(const Graph& graph, const std::string& text) {
  std::vector<Captured> captures;
  captures.reserve(graph.captures.size());
  for (std::size_t i = 0; i < graph.captures.size(); ++i) {
    captures.push_back(renamed(graph.captures[i], graph.names[i]));
  }
  try {
    const Type type = graph.nodes[graph.result].type;
    const Graph parsed = compile(parse(text, captures, type, Language::native));
    return std::ranges::equal(parsed.nodes, graph.nodes, same_node);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::out_of_memory) {
      throw;
    }
    return false;
  }
}

}  // namespace

// A float's width depends on all that is around it, so the parser is asked.
std::string print(const Graph& graph) {
  const std::string plain = Printer(graph, Widths::implied).run();
  const std::string full = Printer(graph, Widths::shown).run();
  return plain == full || parses_to(graph, plain) ? plain : full;
}

}  // namespace flexattn::expr
