#include "cuda/codegen.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>
#include <utility>

#include "core/check.h"
#include "core/scalar.h"
#include "cuda/mod_fields.h"
#include "cuda/precision.h"
#include "expr/operations.h"
#include "expr/scalar_ops.h"

namespace flexattn::cuda {
namespace {

using expr::Graph;
using expr::Node;
using expr::NodeId;
using expr::Op;
using expr::Type;
using Kind = TableField::Kind;

// In the order of DType.
constexpr std::array<const char*, 13> kElementTypes = {
    "float", "BFloat16", "Float16",       "double",         "Boolean",  "signed char", "short",
    "int",   "i64",      "unsigned char", "unsigned short", "unsigned", "Float8"};

const char* element_type(const expr::Table& table) {
  return kElementTypes.at(static_cast<std::size_t>(table.dtype));
}

const char* integer_type(bool wide) { return wide ? "i64" : "int"; }

// Writes one statement per node, and one more for each that can fault. Operands are always put in
// variables first, because each may add a field, and a call's arguments have no order.
class Writer {
 public:
  Writer(const ModDescription& mod, const Precision& precision, ModFields& fields)
      : mod_(mod), graph_(*mod.graph), precision_(precision), fields_(fields) {
    for (NodeId id = 0; id < std::ssize(precision.needed); ++id) {
      write(id);
    }
    const std::string result = operand(graph_.result, false);
    const std::string derived = mod.derivative != nullptr ? derivatives(*mod.derivative) : "";
    body_ += concat("    return {", result, ", ", fault(graph_.result), derived, "};\n");
  }

  const std::string& body() const { return body_; }
  bool can_fault() const { return !faults_[graph_.result].empty(); }

 private:
  std::string define(const char* type, const std::string& expression) {
    std::string name = concat("v", variables_++);
    body_ += concat("    ", type, " const ", name, " = ", expression, ";\n");
    return name;
  }

  // An integer is widened if `wide`, which it must be if its node is.
  std::string operand(NodeId id, bool wide) {
    const Node& node = graph_.nodes[id];
    if (node.op != Op::constant) {
      return node.type == Type::int64 && wide && !precision_.wide[id]
                 ? concat("i64{", values_[id], "}")
                 : values_[id];
    }
    if (node.type == Type::boolean) {
      return node.constant.i != 0 ? "true" : "false";
    }
    if (node.type == Type::float64) {
      return fields_.constant(node.constant.f);
    }
    return node.type == Type::int64 ? fields_.integer(node.constant.i, wide)
                                    : fields_.constant(static_cast<float>(node.constant.f));
  }

  std::string fault(NodeId id) const { return faults_[id].empty() ? "0" : faults_[id]; }

  void add_fault(NodeId id, const std::string& status) {
    if (!status.empty()) {
      faults_[id] =
          define("int", faults_[id].empty() ? status
                                            : concat("greatest(", faults_[id], ", ", status, ")"));
    }
  }

  void write(NodeId id) {
    constexpr std::array<const char*, 6> kLeaves = {"score", "b", "h", "q", "kv", ""};
    const Node& node = graph_.nodes[id];
    faults_.emplace_back();
    if (!precision_.needed[id]) {
      values_.emplace_back();
      return;
    }
    if (node.op <= Op::constant) {
      values_.emplace_back(kLeaves.at(static_cast<std::size_t>(node.op)));
      return;
    }
    if (id <= graph_.result) {
      inherit_faults(id);
    }
    const std::array<const char*, 5> types = {"bool", integer_type(precision_.wide[id]), "float",
                                              "[[maybe_unused]] const char*", "double"};
    values_.push_back(define(types.at(static_cast<std::size_t>(node.type)), expression(id)));
  }

  // A fault counts only where its value is used, as in expr/fault.cc.
  void inherit_faults(NodeId id) {
    const Node& node = graph_.nodes[id];
    if (std::ranges::all_of(node.operands(), [&](NodeId arg) { return faults_[arg].empty(); })) {
      return;
    }
    if (node.op == Op::where) {
      add_fault(id, faults_[node.args[0]]);
      add_fault(id, concat(operand(node.args[0], false), " ? ", fault(node.args[1]), " : ",
                           fault(node.args[2])));
      return;
    }
    for (const NodeId arg : node.operands()) {
      add_fault(id, faults_[arg]);
    }
    if (node.type == Type::boolean && (node.op == Op::bit_and || node.op == Op::bit_or)) {
      const auto decides = [&](NodeId side) {
        return concat("((", fault(side), " == 0) & ", node.op == Op::bit_and ? "!" : "",
                      operand(side, false), ")");
      };
      faults_[id] = define("int", concat("(", decides(node.args[0]), " | ", decides(node.args[1]),
                                         ") ? 0 : ", faults_[id]));
    }
  }

  std::string expression(NodeId id) {
    const Node& node = graph_.nodes[id];
    switch (node.op) {
      case Op::row:
        return address(id);
      case Op::read: {
        const expr::Table& table = mod_.tables[node.table];
        const std::string at = address(id);
        return table.has_elements() ? concat("load<", element_type(table), ">(", at, ")") : "0";
      }
      case Op::dot:
        return dot(id);
      case Op::cast:
        return cast(id);
      case Op::where: {
        const std::string if_true = operand(node.args[1], precision_.wide[id]);
        const std::string if_false = operand(node.args[2], precision_.wide[id]);
        return concat(operand(node.args[0], false), " ? ", if_true, " : ", if_false);
      }
      default:
        break;
    }
    if (expr::is_floating(graph_.nodes[node.args[0]].type)) {
      return on_floats(id);
    }
    if (node.op == Op::bit_not && node.type == Type::boolean) {
      return call("!", id, false);
    }
    const Node& y = graph_.nodes[node.args[1]];
    const bool positive = y.op == Op::constant && y.constant.i > 0;
    if (expr::divides_integers(node.op, node.type) && positive) {
      return division_by_constant(id);
    }
    if (const std::optional<Op> test = expr::fault_test(node.op, node.type); test && !positive) {
      add_fault(id, concat(operand(node.args[1], precision_.wide[node.args[1]]), " ",
                           expr::operation(*test).cuda.integer, " 0 ? ",
                           plan::zero_divisor_status(mod_.kind), " : 0"));
    }
    const auto is_wide = [&](NodeId other) -> bool { return precision_.wide[other]; };
    return call(expr::operation(node.op).cuda.integer, id,
                is_wide(id) || std::ranges::any_of(node.operands(), is_wide));
  }

  std::string on_floats(NodeId id) {
    const Node& node = graph_.nodes[id];
    const expr::Operation& row = expr::operation(node.op);
    const Accuracy accuracy = precision_.accuracy[id];
    if (graph_.nodes[node.args[0]].type == Type::float64) {
      return call(row.cuda.float64, id, false);
    }
    if (accuracy == Accuracy::exact && row.approximated() && row.cuda.exact == nullptr) {
      return call(row.cuda.float64, id, false, "double");
    }
    if (accuracy <= Accuracy::precise && row.cuda.exact != nullptr) {
      return call(row.cuda.exact, id, false);
    }
    const Node& divisor = graph_.nodes[node.args[1]];
    const double size = std::abs(divisor.constant.f);
    if (node.op == Op::div && divisor.op == Op::constant && size >= 0x1p-126 && size <= 0x1p126) {
      const std::string x = operand(node.args[0], false);
      return concat(x, " * ", fields_.constant(static_cast<float>(1 / divisor.constant.f)));
    }
    const bool rough = accuracy == Accuracy::rough && row.cuda.rough != nullptr;
    return call(rough ? row.cuda.rough : row.cuda.float32, id, false);
  }

  std::string call(std::string_view function, NodeId id, bool wide, std::string_view as_type = {}) {
    const Node& node = graph_.nodes[id];
    const auto argument = [&](int i) {
      const std::string value = operand(node.args[i], wide);
      return as_type.empty() ? value : concat(as_type, "(", value, ")");
    };
    const std::string x = argument(0);
    if (node.arg_count == 1) {
      return concat(function, "(", x, ")");
    }
    const std::string y = argument(1);
    const bool is_operator = function.size() <= 2;
    return is_operator ? concat(x, " ", function, " ", y) : concat(function, "(", x, ", ", y, ")");
  }

  std::string cast(NodeId id) {
    const NodeId source = graph_.nodes[id].args[0];
    const std::string x = operand(source, precision_.wide[source]);
    if (graph_.nodes[id].type == Type::int64 && expr::is_floating(graph_.nodes[source].type)) {
      return concat("to_integer<", integer_type(precision_.wide[id]), ">(", x, ")");
    }
    if (graph_.nodes[source].type == Type::float64 && !graph_.nodes[id].exact) {
      return concat("within_float32(", x, ")");
    }
    // The definition rounds twice, which shows past 2^53.
    return graph_.nodes[id].exact && precision_.wide[source] ? concat("double(", x, ")") : x;
  }

  // Of integers, by a positive one.
  std::string division_by_constant(NodeId id) {
    const Node& node = graph_.nodes[id];
    const bool wide = precision_.wide[id];
    const std::string x = operand(node.args[0], wide);
    const Node& divisor = graph_.nodes[node.args[1]];
    const auto d = static_cast<std::uint64_t>(divisor.constant.i);
    const auto shift = static_cast<std::int32_t>(std::bit_width(d - 1));
    const __uint128_t multiplier = ((__uint128_t{1} << ((wide ? 63 : 31) + shift)) + d - 1) / d;
    const std::string factor = wide ? fields_.constant(static_cast<std::uint64_t>(multiplier))
                                    : fields_.constant(static_cast<std::uint32_t>(multiplier));
    std::string quotient =
        concat("divide_by(", x, ", ", factor, ", ", fields_.constant(shift), ")");
    return node.op == Op::floor_div
               ? quotient
               : concat("sub(", x, ", mul(", quotient, ", ", operand(node.args[1], wide), "))");
  }

  // Of a read or a row. The indices that change least often come first, so that their sum is
  // shared, and the last takes one multiply-add.
  std::string address(NodeId id) {
    const Node& node = graph_.nodes[id];
    const expr::Table& table = mod_.tables[node.table];
    const auto pace = [&](int dim) {
      const std::uint8_t uses = graph_.nodes[node.args[dim]].uses;
      return (uses & expr::kUsesScore) != 0 ? 0xFF : uses & (expr::kUsesQ | expr::kUsesKv);
    };
    std::vector<int> dims(node.arg_count);
    std::iota(dims.begin(), dims.end(), 0);
    std::ranges::stable_sort(dims, {}, pace);

    std::string sum = table.has_elements() ? fields_.table(Kind::data, node.table, 0) : "nullptr";
    for (const int dim : dims) {
      const bool wide =
          precision_.wide[node.args[dim]] || !std::in_range<std::int32_t>(table.sizes[dim]);
      const std::string index = operand(node.args[dim], wide);
      const std::string arguments =
          concat("(", index, ", ", fields_.integer(table.sizes[dim], wide), ")");
      add_fault(id, concat("out_of_range", arguments, " ? ",
                           plan::table_status(mod_.kind, node.table), " : 0"));
      if (table.has_elements()) {
        const bool small =
            dim == dims.back() && std::in_range<std::int32_t>(byte_stride(table, dim));
        sum += concat(" + i64{clamp_index", arguments, "} * ",
                      fields_.table(small ? Kind::stride32 : Kind::stride64, node.table, dim));
      }
    }
    return sum;
  }

  std::string dot(NodeId id) {
    const Node& node = graph_.nodes[id];
    std::string types;
    std::string rows;
    std::int64_t length = 0;
    const bool exact = node.exact || node.type == Type::float64;
    for (const NodeId row : node.operands()) {
      const std::int32_t index = graph_.nodes[row].table;
      const expr::Table& table = mod_.tables[index];
      if (!table.has_elements()) {
        return "0";
      }
      const int last = table.sizes.size() - 1;
      length = table.sizes[last];
      types += concat(types.empty() ? "" : ", ", element_type(table));
      rows += concat(values_[row], ", ", fields_.table(Kind::stride64, index, last), ", ");
    }
    return concat(exact ? "exact_dot<" : "dot<", types, ">(", rows, fields_.constant(length), ")");
  }

  // The rest of a mod_ops::Derived.
  std::string derivatives(const expr::Derivative& derivative) {
    const std::vector<std::int64_t> offsets = gradient_offsets(derivative);
    std::string text = concat(", ", operand(derivative.slope, false), ", {");
    for (const expr::TableTerm& term : derivative.terms) {
      text += concat("{", operand(term.factor, false), ", ");
      text += concat(fields_.constant(offsets[term.table]), " + ");
      text += operand(term.entry, true);
      text += term.partner >= 0 ? partner(term) : "";
      text += "}, ";
    }
    return text + "}";
  }

  // What follows a row's number in its mod_ops::Term.
  std::string partner(const expr::TableTerm& term) {
    const Dims& sizes = mod_.tables[term.partner].sizes;
    const int last = sizes.size() - 1;
    const std::string length = fields_.constant(sizes[last]);
    std::string row = fields_.table(Kind::data, term.partner, 0);
    std::string rest = operand(term.partner_entry, true);
    for (int dim = last - 1; dim >= 0; --dim) {
      std::string index = rest;
      if (dim > 0) {
        const std::string size = fields_.constant(sizes[dim]);
        index += concat(" % ", size);
        rest += concat(" / ", size);
      }
      row += concat(" + ", index, " * ", fields_.table(Kind::stride64, term.partner, dim));
    }
    return concat(" * ", length, ", ", row, ", ", fields_.table(Kind::stride64, term.partner, last),
                  ", ", length);
  }

  const ModDescription& mod_;
  const Graph& graph_;
  const Precision& precision_;
  ModFields& fields_;
  std::string body_;
  int variables_ = 0;
  // Per node, its variable and its status's. The latter is empty if it cannot fault.
  std::vector<std::string> values_;
  std::vector<std::string> faults_;
};

std::string partner_loader(const ModDescription& mod) {
  std::string text =
      "  static __device__ __forceinline__ float load_partner(int term, const char* at) {\n";
  for (std::size_t index = 0; index < mod.derivative->terms.size(); ++index) {
    if (const std::int32_t partner = mod.derivative->terms[index].partner; partner >= 0) {
      text += concat("    using namespace mod_ops;\n    if (term == ", index, ") return load<",
                     element_type(mod.tables[partner]), ">(at);\n");
    }
  }
  return text + "    return 0;\n  }\n";
}

}  // namespace

std::vector<std::int64_t> gradient_offsets(const expr::Derivative& derivative) {
  std::vector<std::int64_t> offsets(derivative.graph.captures.size() + 1);
  for (const expr::TableTerm& term : derivative.terms) {
    offsets[term.table + 1] = derivative.graph.captures[term.table].values().numel();
  }
  std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
  return offsets;
}

ModCode generate(const ModDescription& mod) {
  const bool scores = mod.kind == ModKind::score;
  ModCode code;
  ModFields fields;
  std::string body = scores ? "    return {score, 0};\n" : "    return {true, 0};\n";
  Precision precision;
  bool can_fault = false;
  if (mod.graph != nullptr) {
    precision = choose_precision(mod);
    const Writer writer(mod, precision, fields);
    body = concat("    using namespace mod_ops;\n",
                  "    [[maybe_unused]] const Constants& c = constants();\n", writer.body());
    can_fault = writer.can_fault();
  }
  code.may_fault = can_fault && precision.may_fault;

  const auto flag = [](const char* name, bool value) {
    return concat("  static constexpr bool ", name, " = ", value ? "true" : "false", ";\n");
  };
  const char* const name = scores ? "ScoreMod" : "MaskMod";
  const char* const result = scores ? "float" : "bool";
  const char* const inlined = "  __device__ __forceinline__ ";
  const std::string parameters =
      concat(scores ? "(float score, " : "(", "Index b, Index h, Index q, Index kv) const {\n");
  const std::string evaluate =
      concat("    return evaluate(", scores ? "score, " : "", "b, h, q, kv)");
  code.text = concat("#include \"mod_ops.cuh\"\nstruct alignas(8) ", name,
                     " {\n  using Index = ", precision.wide_positions ? "long long" : "int", ";\n",
                     flag("kDefined", mod.graph != nullptr), fields.finish(code));
  std::string results = concat("Result<", result, ">");
  if (mod.derivative != nullptr) {
    results = concat("Derived<", mod.derivative->terms.size(), ">");
    code.text += partner_loader(mod);
  }
  code.text += concat(inlined, "mod_ops::", results, " evaluate", parameters, body, "  }\n");
  code.text += concat(inlined, result, " value", parameters, evaluate, ".value;\n  }\n");
  code.text += concat(inlined, "int fault", parameters, evaluate, ".fault;\n  }\n};\n");
  code.text += concat("static_assert(sizeof(", name, ") == ", code.fields.size(), ");\n");
  return code;
}

}  // namespace flexattn::cuda
