#include "python/mod_cache.h"

#include <algorithm>
#include <bit>
#include <map>
#include <vector>

#include "core/access.h"
#include "expr/term.h"
#include "expr/widen.h"

namespace flexattn::python {
namespace {

constexpr std::size_t kMaxTerms = 256;
constexpr int kMaxDepth = 48;  // Fingerprints recurse, on stacks that may be small.
constexpr std::size_t kMaxEntries = 128;

bool same_table(const Captured& x, const Captured& y) { return x == y && x.name() == y.name(); }

// All that an expression's graph depends on: everything but its tables' memory.
struct Fingerprint {
  // The term's number, or -1 if the expression is too large to be worth remembering.
  std::int64_t add(const expr::Term& term) {
    if (const auto known = std::ranges::find(terms, &term); known != terms.end()) {
      return known - terms.begin();
    }
    if (terms.size() == kMaxTerms || term.depth > kMaxDepth) {
      return -1;
    }
    const std::int64_t number = std::ssize(terms);
    terms.push_back(&term);
    words.insert(
        words.end(),
        {static_cast<std::int64_t>(term.op), static_cast<std::int64_t>(term.type), term.constant.i,
         std::bit_cast<std::int64_t>(term.constant.f), std::ssize(term.args)});
    if (term.table) {
      add(*term.table);
    }
    for (const Expr& arg : term.args) {
      // Says whether the operand's own words follow, or only its number.
      words.push_back(std::ranges::count(terms, &expr::term_of(arg)));
      const std::int64_t operand = add(expr::term_of(arg));
      if (operand < 0) {
        return -1;
      }
      words.push_back(operand);
    }
    return number;
  }

  void add(const Captured& table) {
    const Tensor& values = table.values();
    words.insert(words.end(), {std::ranges::find(reads, table) - reads.begin(),
                               static_cast<std::int64_t>(values.dtype()), values.rank(),
                               std::ssize(table.name())});
    words.insert(words.end(), values.sizes().begin(), values.sizes().end());
    words.insert(words.end(), table.name().begin(), table.name().end());
    reads.push_back(table);
  }

  std::vector<std::int64_t> words;
  std::vector<const expr::Term*> terms;
  std::vector<Captured> reads;  // The table of each read.
};

struct Entry {
  expr::Graph graph;               // Without its captures, which would keep arrays alive.
  std::vector<std::size_t> reads;  // For each capture, an index into Fingerprint::reads.
};

}  // namespace

template <class Mod>
Mod mod_of(const Expr& result) {
  // Never destroyed, since a daemon thread may outlive the statics.
  static auto& entries = *new std::map<std::vector<std::int64_t>, Entry>();

  Fingerprint print;
  const bool small = print.add(expr::term_of(result)) >= 0;
  if (const auto found = entries.find(print.words); small && found != entries.end()) {
    expr::Graph graph = found->second.graph;
    for (const std::size_t read : found->second.reads) {
      graph.captures.push_back(print.reads[read]);
    }
    Mod mod;
    detail::Access::graph(mod) = std::is_same_v<Mod, ScoreMod>
                                     ? expr::with_source(std::move(graph), result)
                                     : std::make_shared<const expr::Graph>(std::move(graph));
    return mod;
  }

  Mod mod([&](const auto&...) { return result; });
  if (small) {
    Entry entry = {.graph = *detail::Access::graph(mod), .reads = {}};
    for (const Captured& table : entry.graph.captures) {
      const auto read = std::ranges::find_if(
          print.reads, [&](const Captured& other) { return same_table(table, other); });
      entry.reads.push_back(read - print.reads.begin());
    }
    entry.graph.captures.clear();
    if (entries.size() == kMaxEntries) {
      entries.clear();
    }
    entries.emplace(std::move(print.words), std::move(entry));
  }
  return mod;
}

template MaskMod mod_of(const Expr& result);
template ScoreMod mod_of(const Expr& result);

}  // namespace flexattn::python
