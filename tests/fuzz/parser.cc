// Text goes to both parsers. Every reader of a graph that parses must agree with its evaluation.

#include <optional>

#include "core/check.h"
#include "expr/operations.h"
#include "expr/probe.h"
#include "expr/ranges.h"
#include "expr/snapshot.h"
#include "flexattn/attention.h"
#include "fuzz/target.h"
#include "support/indices.h"
#include "support/random.h"

namespace flexattn::fuzz {
namespace {

using test::Random;

const std::vector<Captured>& tables() {
  static const std::vector<Captured> made = [] {
    Random random(1);
    const auto table = [&](const char* name, DType dtype, const Dims& sizes, double spread) {
      const Tensor values = Tensor::zeros(dtype, sizes);
      test::for_each_index(sizes, [&](const Dims& at) { values.set(at, spread * random.bell()); });
      return Captured(values, name);
    };
    std::vector<std::int32_t> documents(48);
    for (int i = 0; i < std::ssize(documents); ++i) {
      documents[i] = i / 7;
    }
    constexpr float kInf = std::numeric_limits<float>::infinity();
    return std::vector<Captured>{
        Captured(std::move(documents), "doc"),
        Captured(std::vector<std::int64_t>{test::kMin, -1, 0, 64, 1LL << 31, test::kMax}, "big"),
        Captured(std::vector<float>{-kInf, -0.0F, 1e-45F, 3e38F, kInf, std::nanf("")}, "odd"),
        table("idx", DType::i8, {48}, 9),
        table("on", DType::boolean, {48, 48}, 1),
        table("w", DType::bf16, {3, 48}, 2),
        table("d", DType::f64, {48}, 1e3),
        table("one", DType::f16, {}, 1),
        table("none", DType::u8, {0}, 1)};
  }();
  return made;
}

// Mutations of text mostly break its syntax or types. These build an expression of the type that
// `$` (boolean), `#` (integer) or `@` (float) stands for.
const std::vector<std::string>& rules(char type, bool leaf) {
  static const std::vector<std::string> all[] = {
      split_words("(q>=kv) True False on[q,kv] (doc[q]==doc[kv]) (q-kv<5) on[b,h]"),
      split_words("q kv q kv b h 0 1 2 3 -1 7 63 64 (q-kv) doc[q] doc[kv] idx[q] idx[kv] big[q%6] "
                  "big[kv%6] 2147483647 -2147483648 16777217 9223372036854775807"),
      split_words("score float(q) float(kv) 0.0 -0.0 0.5 1.0 -1.0 2.0 0.1 88.8 1e30 1e-40 inf -inf "
                  "nan one w[h,kv] d[q] d[kv] odd[q%6] odd[kv%6] dot(w[b],w[h])"),
      split_words("(#<#) (#<=#) (#==#) (#!=#) (#>#) (@<@) (@<=@) (@==@) (@!=@) (#<@) ($&$) ($|$) "
                  "($^$) (~$) ($==$) bool(#) bool(@) where($,$,$) on[#,#] (#<#<=#)"),
      split_words("(#+#) (#-#) (#*#) (#//#) (#%#) (#**#) (#&#) (#|#) (#^#) (#<<#) (#>>#) (-#) (~#) "
                  "abs(#) min(#,#) max(#,#) clamp(#,#,#) where($,#,#) int(@) int($) doc[#] idx[#] "
                  "big[#] none[#] doc[#%48]"),
      split_words("(@+@) (@-@) (@*@) (@/@) (@//@) (@%@) (@**@) (@**#) (#/#) (@*#) (-@) abs(@) "
                  "min(@,@) max(@,@) where($,@,@) floor(@) exp(@) exp2(@) log(@) log2(@) sqrt(@) "
                  "tanh(@) sigmoid(@) sin(@) cos(@) float(#) float($) w[#,#] d[#] odd[#] "
                  "dot(w[#],w[#]) double(@) float32(@) stop_gradient(@)")};
  return all[std::string_view("$#@").find(type) + (leaf ? 0 : 3)];
}

void derive(char type, int depth, Choices& choices, std::string& text) {
  const bool leaf = depth == 0 || choices.empty() || choices.one_in(4);
  const std::vector<std::string>& options = rules(type, leaf);
  for (const char c : options[choices.byte() % options.size()]) {
    if (c == '$' || c == '#' || c == '@') {
      derive(c, depth - 1, choices, text);
    } else {
      text += c;
    }
  }
}

// An input that starts with a type's mark holds the choices of a derivation. Any other is text.
std::string text_of(std::string_view input) {
  if (!input.starts_with('$') && !input.starts_with('@')) {
    return std::string(input);
  }
  Choices choices(input.substr(1));
  std::string text;
  derive(input[0], 6, choices, text);
  return text;
}

template <class Mod>
std::optional<Mod> parse(const std::string& text, std::string_view operation) {
  std::optional<Mod> mod;
  try {
    mod = Mod::parse(text, tables());
  } catch (const Error& error) {
    expect(error.code() == ErrorCode::bad_expression || error.code() == ErrorCode::limit_exceeded,
           "a parser's error has the wrong code:", error.what());
    expect_readable(error.what());
  }
  count(operation, mod.has_value());
  if (mod) {
    const std::string printed = to_string(*mod);
    try {
      expect(test::round_trips(*mod), "another graph comes of", printed);
    } catch (const Error& error) {
      report(error.what(), printed);
    }
  }
  return mod;
}

// The graph's result at each position of a box, in row-major order.
struct Truth {
  Dims sizes;
  std::vector<expr::Value> results = {};
  bool faults = false;

  bool visible(const Dims& at) const {
    return results[((at[0] * sizes[1] + at[1]) * sizes[2] + at[2]) * sizes[3] + at[3]].i != 0;
  }
};

// Also checks that each node lies in its range.
Truth evaluate(const expr::Graph& graph, const expr::Box& box, double score, Random& random) {
  expr::Snapshot snapshot;
  snapshot.take(graph);
  const std::vector<expr::Table> live = expr::live_tables(graph);
  std::vector<expr::Range> ranges(graph.nodes.size());
  expr::analyze(graph, random.one_in(2) ? snapshot.tables() : std::span(live), box,
                random.pick({0, 8, 4096}), ranges);

  Truth truth{{box.b.size(), box.h.size(), box.q.size(), box.kv.size()}};
  std::vector<expr::Value> values(graph.nodes.size());
  test::for_each_index(truth.sizes, [&](const Dims& i) {
    const expr::Position at{box.b.begin + i[0], box.h.begin + i[1], box.q.begin + i[2],
                            box.kv.begin + i[3]};
    expr::evaluate(graph, live, at, score, values);
    for (std::size_t id = 0; id < values.size(); ++id) {
      const auto [integer, real] = values[id];
      const expr::Range& range = ranges[id];
      const bool inside = !expr::is_floating(graph.nodes[id].type)
                              ? range.min <= integer && integer <= range.max
                          : std::isnan(real) ? range.maybe_nan
                                             : range.low <= real && real <= range.high;
      if (!inside && graph.nodes[id].type != expr::Type::row) {
        report("a value outside its range:",
               concat("node ", id, " (op ", static_cast<int>(graph.nodes[id].op), ") at ",
                      Dims{at.b, at.h, at.q, at.kv}, " is ", integer, " or ", real, ", outside [",
                      range.min, ", ", range.max, "] or [", range.low, ", ", range.high, "]"));
      }
    }
    truth.results.push_back(values[graph.result]);
    truth.faults = truth.faults || values[graph.fault].i != 0;
  });
  return truth;
}

// Whether `body` ends in a mod's fault. It may fail in no other way.
template <class Body>
bool faults(const Body& body) {
  try {
    body();
    return false;
  } catch (const Error& error) {
    expect(error.code() == ErrorCode::mod_fault, "an unexpected error:", error.what());
    expect_readable(error.what());
    return true;
  }
}

void check_block_mask(const MaskMod& mod, Random& random) {
  const Dims sizes{random.between(1, 2), random.between(1, 2), random.between(1, 9),
                   random.between(1, 9)};
  const Truth truth = evaluate(
      test::graph_of(mod), {{0, sizes[0]}, {0, sizes[1]}, {0, sizes[2]}, {0, sizes[3]}}, 0, random);
  const BlockMaskOptions options{.batch = sizes[0],
                                 .heads = sizes[1],
                                 .q_len = sizes[2],
                                 .kv_len = sizes[3],
                                 .q_block = random.between(1, 4),
                                 .kv_block = random.between(1, 4),
                                 .execution = {.threads = 1}};
  BlockMask mask;
  expect(faults([&] { mask = BlockMask::create(mod, options); }) == truth.faults,
         "a block mask and evaluation disagree on faults");
  count("a block mask", !truth.faults);
  if (truth.faults) {
    return;
  }
  test::for_each_index({sizes[0], sizes[1], mask.q_blocks(), mask.kv_blocks()}, [&](const Dims& i) {
    const std::int64_t q = i[2] * options.q_block;
    const std::int64_t kv = i[3] * options.kv_block;
    bool any = false;
    bool all = true;
    test::for_each_index(
        {std::min(options.q_block, sizes[2] - q), std::min(options.kv_block, sizes[3] - kv)},
        [&](const Dims& j) {
          const bool visible = truth.visible({i[0], i[1], q + j[0], kv + j[1]});
          any = any || visible;
          all = all && visible;
        });
    const BlockKind kind = all ? BlockKind::full : any ? BlockKind::partial : BlockKind::empty;
    expect(mask.block(i[0], i[1], i[2], i[3]) == kind, "a block is of the wrong kind");
  });
}

// Attention over the box, in which every score is 0 and V is the identity: the output is the
// weights. It is undefined after a fault.
Tensor weights(const expr::Box& box, AttentionOptions options) {
  const Tensor v = Tensor::zeros(DType::f32, {1, 1, box.kv.size(), box.kv.size()});
  for (std::int64_t i = 0; i < box.kv.size(); ++i) {
    v.set({0, 0, i, i}, 1);
  }
  const Tensor out = Tensor::empty(DType::f32, {1, 1, box.q.size(), box.kv.size()});
  options.q_offset = box.q.begin;
  options.kv_offset = box.kv.begin;
  options.head_offset = box.h.begin;
  options.execution.threads = 1;
  const Tensor q = Tensor::zeros(DType::f32, {1, 1, box.q.size(), 1});
  return faults([&] { attention(q, v.slice(3, 0, 1), v, out, options); }) ? Tensor() : out;
}

expr::Box random_box(Random& random) {
  const auto span = [&](std::int64_t longest) {
    const std::int64_t begin =
        random.pick<std::int64_t>({0, 0, 0, 3, 20, -4, (1 << 24) - 2, (1LL << 31) - 4, 1LL << 47});
    return Span{begin, begin + random.between(1, longest)};
  };
  const std::int64_t head = random.between(0, 2);
  return {{0, 1}, {head, head + 1}, span(random.pick({2, 6, 26})), span(9)};
}

void check_mask(const MaskMod& mod, Random& random) {
  check_block_mask(mod, random);
  const expr::Box box = random_box(random);
  const Truth truth = evaluate(test::graph_of(mod), box, 0, random);
  const Tensor out = weights(box, {.mask_mod = mod});
  expect(out.defined() != truth.faults, "a kernel and evaluation disagree on a mask's faults");
  count("attention with a mask", out.defined());
  if (out.defined()) {
    const float* weight = out.data_as<const float>();
    for (const expr::Value& visible : truth.results) {
      expect((*weight++ > 0) == (visible.i != 0), "a kernel and evaluation disagree on a key");
    }
  }
}

void check_score(const ScoreMod& mod, Random& random) {
  const expr::Graph& graph = test::graph_of(mod);
  const expr::Box box = random_box(random);
  const double score = random.pick({0.0, -1.5, 100.0, -0x1p127, test::kInf, test::kNan});
  const Truth truth = evaluate(graph, box, score, random);
  const bool worked = weights(box, {.score_mod = mod}).defined();
  count("attention with a score mod", worked);
  // What depends on the score is computed with approximations.
  expect(worked != truth.faults || (graph.nodes[graph.fault].uses & expr::kUsesScore) != 0,
         "a kernel and evaluation disagree on a score mod's faults");
}

void run(std::string_view input) {
  const std::string text = text_of(input);
  Random random(std::hash<std::string>()(text));
  if (const auto mod = parse<MaskMod>(text, "parsing a mask mod")) {
    check_mask(*mod, random);
  } else if (const auto score = parse<ScoreMod>(text, "parsing a score mod")) {
    check_score(*score, random);
  }
}

}  // namespace

Target parser_target() {
  Target target{
      "parser",
      run,
      {"(q >= kv) & (doc[q] == doc[kv])", "50 * tanh(score / 50)", "0 <= q - kv < 8 or not kv",
       "score + w[h][kv] * (kv_idx - q_idx)", "score if on[q, kv] else float('-inf')",
       "(t := q // 4, u := kv >> 2, (t == u) | (t ^ u > 0x1f))[-1]",
       "torch.clamp(score, min=-1_0.5e-1, max=2 ** 3).abs() + math.log(one)",
       "score + dot(w[b], w[h]) - idx[(q - kv) % 48] / 0b11 # a comment",
       "logical_and(kv != 0 and q % kv == 0, max(q, 0o7, big[-1]) > odd[b]) | True"},
      split_words("( ) [ ] , . := = ** // << >> <= >= == != & | ^ ~ + - * / % ' \" _ 0x 1e e- \n "
                  "and or not if else [-1] torch. math. score b h q kv q_idx kv_idx True False inf "
                  "nan clamp( min= max= 9223372036854775807 9223372036854775808 1e39 1e-46")};
  for (const expr::Form& form : expr::forms()) {
    if (!form.syntax.function.empty()) {
      target.words.push_back(concat(form.syntax.function, "("));
    }
  }
  for (const Captured& table : tables()) {
    target.words.push_back(table.name() + "[");
  }
  for (int i = 0; i < 40; ++i) {
    target.seeds.push_back(random_seed(i % 2 == 0 ? '$' : '@', 8 + i, i));
  }
  return target;
}

}  // namespace flexattn::fuzz
