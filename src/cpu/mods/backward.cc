#include "cpu/mods/backward.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "expr/evaluate.h"

namespace flexattn::cpu {
namespace {

constexpr std::int64_t kTileValues = kTileKeys * kMostPanelRows;

// How many different values a tile of `rows` queries has for the program's result, summed
// over its segments.
std::int64_t count_values(const ModProgram& program, std::int64_t rows, std::int64_t segments = 1) {
  const std::array<std::int64_t, kPhases> counts = {segments, segments * rows, kTileKeys,
                                                    segments * rows + kTileKeys, rows * kTileKeys};
  return counts[static_cast<int>(program.steps().back().phase)];
}

// sums[i] = the products of the pairs whose entry is `entries`' i-th.
void sum_by_entry(const IntegerTile& entries, const ModTile& tile, const float* products,
                  float* __restrict sums) {
  const int queries = tile.panel.rows;
  const auto keys = static_cast<int>(tile.keys.size());
  const std::int64_t pitch = tile.scores.row_step;
  if (entries.key_step == 0 && entries.query_step == 0) {
    std::array<float, kMostPanelRows> columns{};
    sum_by_entry({.key_step = 0, .query_step = 1}, tile, products, columns.data());
    sums[0] = std::accumulate(columns.begin(), columns.begin() + queries, 0.0F);
    return;
  }
  // Along a diagonal, the next key's loads would straddle this one's stores and stall on them.
  constexpr int kStride = 16;
  for (int residue = 0; residue < kStride; ++residue) {
    for (int key = residue; key < keys; key += kStride) {
      const float* row = products + key * pitch;
      float* to = sums + entries.index(key, 0);
      if (entries.query_step == 0) {
        *to = std::accumulate(row, row + queries, 0.0F);
        continue;
      }
      for (int query = 0; query < queries; ++query) {
        to[query] += row[query];
      }
    }
  }
}

}  // namespace

ModBackward::Scratch::Scratch(Arena& arena, const CompiledBackward& mod)
    : programs(arena.take<std::byte>(mod.program_bytes_)),
      factors(arena.take<float>(kTileValues + kMostLanes)),
      entries{arena.take<std::int64_t>(kTileValues), arena.take<std::int64_t>(kTileValues)},
      sums(arena.take<float>(mod.most_sums_)),
      partners(arena.take<float>(mod.most_sums_)) {}

ModBackward::ModBackward(const CompiledBackward& compiled, const ModInputs& inputs,
                         const expr::Box& box, std::int64_t scan_limit,
                         std::span<expr::Range> ranges)
    : compiled_(compiled), inputs_(inputs) {
  inputs_.graph = &compiled.graph();
  inputs_.ranges = ranges;
  expr::analyze(compiled.graph(), inputs.tables, box, scan_limit, ranges);
}

CompiledBackward::CompiledBackward(const expr::Derivative& derivative,
                                   std::span<const std::int32_t> learned, const ModLoops& loops)
    : graph_(derivative.graph) {
  const std::vector<expr::Table> tables = expr::live_tables(graph_);
  std::vector<std::int64_t> first_entries(tables.size());
  for (const std::int32_t table : learned) {
    first_entries[table] = entries_;
    entries_ += graph_.captures[table].values().numel();
  }
  const auto programs = [&](expr::NodeId root) { return compile(root, tables, loops); };
  slope_ = programs(derivative.slope);
  for (const expr::TableTerm& source : derivative.terms) {
    Term term{
        source, programs(source.entry), programs(source.factor), {}, first_entries[source.table]};
    std::int64_t values = count_values(term.entry.layouts[0], kMostPanelRows);
    if (source.partner >= 0) {
      const Dims& sizes = tables[source.table].sizes;
      term.width = sizes[sizes.size() - 1];
      term.partner_entry = programs(source.partner_entry);
      values = std::max(values, count_values(term.partner_entry.layouts[0], kMostPanelRows));
    }
    most_sums_ = std::max(most_sums_, values * term.width);
    terms_.push_back(std::move(term));
  }
}

CompiledBackward::Programs CompiledBackward::compile(expr::NodeId root,
                                                     std::span<const expr::Table> tables,
                                                     const ModLoops& loops) {
  const expr::Node& node = graph_.nodes[root];
  Programs programs{{}, expr::is_one(node), (node.uses & expr::kUsesScore) != 0};
  reads_scores_ = reads_scores_ || programs.reads_score;
  for (const bool consecutive : {false, true}) {
    ModProgram& program = programs.layouts[consecutive];
    program.compile(graph_, tables, root, consecutive ? Layout::consecutive : Layout::scattered,
                    loops);
    program_bytes_ = std::max(program_bytes_, program.scratch_bytes());
  }
  return programs;
}

std::int64_t CompiledBackward::notes_per_tile(std::int64_t rows, bool consecutive,
                                              std::int64_t segments) const {
  std::int64_t notes = 0;
  for (const Term& term : terms_) {
    notes += count_values(term.entry.layouts[consecutive], rows, segments) * term.width;
  }
  return notes;
}

ModRunner ModBackward::runner(const Programs& programs, const ModTile& tile,
                              const Scratch& scratch) const {
  return {programs.layouts[tile.panel.consecutive], inputs_, tile, scratch.programs};
}

// A hidden pair's factor may be anything, so its zero is selected and not multiplied.
void ModBackward::multiply(const Programs& factor, const ModTile& tile, const float* gradients,
                           float* products, const Scratch& scratch) const {
  const std::int64_t count = tile.keys.size() * tile.scores.row_step;
  float* factors = scratch.factors;
  if (factor.reads_score) {
    std::copy_n(static_cast<const float*>(tile.scores.data), count, factors);
  }
  ModTile rewritten = tile;
  rewritten.scores.data = factors;
  runner(factor, rewritten, scratch).rewrite_scores();
  for (std::int64_t i = 0; i < count; ++i) {
    const float gradient = gradients[i];
    const auto product = std::bit_cast<std::uint32_t>(gradient * factors[i]);
    products[i] = std::bit_cast<float>(product & (gradient != 0 ? ~0U : 0U));
  }
}

void ModBackward::load_partners(const Term& term, const IntegerTile& entries, float* rows) const {
  for (const std::int64_t entry : entries.values) {
    const expr::TableRow row = expr::row_at(inputs_.tables[term.source.partner], entry);
    for (std::int64_t d = 0; d < row.size; ++d) {
      *rows++ = static_cast<float>(row[d]);
    }
  }
}

// Pairs that share an entry because of the way that it varies are summed first: all of a tile for
// a slope per head, and its diagonals for a relative position.
void ModBackward::note(const Term& term, const ModTile& tile, const float* products,
                       const Scratch& scratch, Notes& notes) const {
  const IntegerTile entries = runner(term.entry, tile, scratch).to_integers(scratch.entries[0]);
  const std::int64_t width = term.width;
  std::fill_n(scratch.sums, std::ssize(entries.values) * width, 0);
  if (term.source.partner < 0) {
    sum_by_entry(entries, tile, products, scratch.sums);
  } else {
    const IntegerTile others =
        runner(term.partner_entry, tile, scratch).to_integers(scratch.entries[1]);
    load_partners(term, others, scratch.partners);
    for (int key = 0; key < tile.keys.size(); ++key) {
      for (int query = 0; query < tile.panel.rows; ++query) {
        const float product = products[key * tile.scores.row_step + query];
        const float* partner = scratch.partners + others.index(key, query) * width;
        float* sums = scratch.sums + entries.index(key, query) * width;
        for (std::int64_t d = 0, end = product != 0 ? width : 0; d < end; ++d) {
          sums[d] += product * partner[d];
        }
      }
    }
  }
  const float* sums = scratch.sums;
  for (const std::int64_t entry : entries.values) {
    for (std::int64_t d = 0; d < width; ++d) {
      notes.add(term.first_entry + entry * width + d, *sums++);
    }
  }
}

void ModBackward::apply(const ModTile& tile, float* gradients, const Scratch& scratch,
                        Notes& notes) const {
  for (const Term& term : compiled_.terms_) {
    if (!term.factor.one) {
      multiply(term.factor, tile, gradients, scratch.factors, scratch);
    }
    note(term, tile, term.factor.one ? gradients : scratch.factors, scratch, notes);
  }
  if (!compiled_.slope_.one) {
    multiply(compiled_.slope_, tile, gradients, gradients, scratch);
  }
}

}  // namespace flexattn::cpu
