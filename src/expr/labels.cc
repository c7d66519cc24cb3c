#include "expr/labels.h"

#include <algorithm>
#include <array>
#include <limits>
#include <tuple>
#include <utility>

#include "core/scalar.h"

namespace flexattn::expr {
namespace {

constexpr std::int32_t kAsBefore = -1;

std::int64_t row_size(const Table& table) { return table.sizes[table.sizes.size() - 1]; }

// A summarized table is row-major, without its broadcast dimensions.
std::int64_t count_rows(const Table& table) {
  std::int64_t rows = 1;
  for (int dim = 0; dim + 1 < table.sizes.size(); ++dim) {
    rows *= table.strides[dim] != 0 ? table.sizes[dim] : 1;
  }
  return rows;
}

bool can_number(const Table& table) {
  return table.summary != nullptr && table.labels == nullptr &&
         table.strides[table.sizes.size() - 1] == 1 &&
         row_size(table) < std::numeric_limits<std::int32_t>::max() / 2;
}

bool have_same_rows(const Table& x, const Table& y) {
  for (int dim = 0; dim + 1 < x.sizes.size(); ++dim) {
    if (x.sizes[dim] != y.sizes[dim] || (x.strides[dim] == 0) != (y.strides[dim] == 0)) {
      return false;
    }
  }
  return true;
}

// Calls visit(offset, label) for the first entry of each run of equal ones, while it returns true.
template <class Visit>
bool for_runs(const Table& table, std::int64_t row, const Visit& visit) {
  const auto scan = [&](auto load) {
    const Span offsets = Span{0, row_size(table)}.shifted(row * row_size(table));
    for (std::int64_t at = offsets.begin; at < offsets.end;) {
      const std::int64_t label = load(at);
      if (!visit(at, label)) {
        return false;
      }
      while (++at < offsets.end && load(at) == label) {
      }
    }
    return true;
  };
  const void* const data = table.data;
  return table.dtype == DType::i32
             ? scan([=](std::int64_t at) { return load_as<std::int32_t>(data, at); })
             : scan([&](std::int64_t at) { return load_int(data, table.dtype, at); });
}

bool ascends(const Table& table) {
  for (std::int64_t row = 0; row < count_rows(table); ++row) {
    std::int64_t last = std::numeric_limits<std::int64_t>::min();
    if (!for_runs(table, row, [&](std::int64_t /*at*/, std::int64_t label) {
          return std::exchange(last, label) <= label;
        })) {
      return false;
    }
  }
  return true;
}

}  // namespace

bool Labels::may_serve(const Graph& graph, const Node& node) {
  if (node.op != Op::equal && node.op != Op::not_equal) {
    return false;
  }
  const Node& x = graph.nodes[node.args[0]];
  const Node& y = graph.nodes[node.args[1]];
  return x.op == Op::read && y.op == Op::read && x.type == Type::int64 && x.arg_count > 0 &&
         x.arg_count == y.arg_count &&
         std::ranges::equal(x.operands().first(x.arg_count - 1),
                            y.operands().first(y.arg_count - 1));
}

void Labels::attach(const Graph& graph, std::span<Table> tables) {
  for (const Node& node : graph.nodes) {
    if (!may_serve(graph, node)) {
      continue;
    }
    const std::array pair = {graph.nodes[node.args[0]].table, graph.nodes[node.args[1]].table};
    const auto members = std::span(pair).first(pair[0] == pair[1] ? 1 : 2);
    if (can_number(tables[pair[0]]) && can_number(tables[pair[1]]) &&
        have_same_rows(tables[pair[0]], tables[pair[1]]) &&
        !std::ranges::all_of(members, [&](int index) { return ascends(tables[index]); })) {
      twins_.resize(std::max(twins_.size(), tables.size()));
      number(members, tables);
    }
  }
}

void Labels::number(std::span<const int> members, std::span<Table> tables) {
  const std::int64_t rows = count_rows(tables[members[0]]);
  for (const int index : members) {
    twins_[index].numbers.assign(rows * row_size(tables[index]), kAsBefore);
  }
  for (std::int64_t row = 0; row < rows; ++row) {
    number_row(members, tables, row);
  }
  for (const int index : members) {
    Twin& twin = twins_[index];
    std::int32_t last = 0;
    for (std::int32_t& number : twin.numbers) {
      last = number = number == kAsBefore ? last : number;
    }
    const std::int64_t count = std::ssize(twin.numbers);
    twin.extents.resize(TableSummary::storage_size(DType::i32, count));
    twin.summary = TableSummary(twin.numbers.data(), DType::i32, count, twin.extents.data());
    twin.table = {twin.numbers.data(), DType::i32, tables[index].sizes, tables[index].strides,
                  &twin.summary};
    tables[index].labels = &twin.table;
    tables[index].labelled_with = members[0];
  }
}

// A label's number is the place of its first run. The longer table's runs come first.
void Labels::number_row(std::span<const int> members, std::span<const Table> tables,
                        std::int64_t row) {
  runs_.clear();
  const bool swapped = row_size(tables[members.back()]) > row_size(tables[members.front()]);
  for (std::size_t i = 0; i < members.size(); ++i) {
    const int index = members[swapped ? 1 - i : i];
    for_runs(tables[index], row, [&](std::int64_t at, std::int64_t label) {
      runs_.push_back({label, &twins_[index].numbers[at], static_cast<std::int32_t>(runs_.size())});
      return true;
    });
  }
  std::ranges::sort(runs_, {}, [](const Run& run) { return std::tuple(run.label, run.order); });
  const Run* first = runs_.data();
  for (const Run& run : runs_) {
    first = run.label == first->label ? first : &run;
    *run.number = first->order;
  }
}

std::size_t Labels::bytes() const {
  std::size_t bytes = twins_.capacity() * sizeof(Twin) + runs_.capacity() * sizeof(Run);
  for (const Twin& twin : twins_) {
    bytes +=
        twin.numbers.capacity() * sizeof(std::int32_t) + twin.extents.capacity() * sizeof(Extent);
  }
  return bytes;
}

}  // namespace flexattn::expr
