#include "expr/snapshot.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <numeric>
#include <utility>

#include "core/blocks.h"
#include "core/check.h"
#include "core/memory.h"
#include "core/scalar.h"
#include "expr/evaluate.h"
#include "expr/table_lines.h"

namespace flexattn::expr {
namespace {

// A copy gets the kernels' own types only while that cannot waste much memory.
constexpr std::int64_t kMaxWidenedElements = std::int64_t{1} << 22;
// Summarizing a table costs about as much as scanning it this often.
constexpr double kScansPerSummary = 4;

std::array<Span, kMaxRank> whole_box(const Table& table) {
  std::array<Span, kMaxRank> box;
  for (int dim = 0; dim < table.sizes.size(); ++dim) {
    box[dim] = {0, table.sizes[dim]};
  }
  return box;
}

bool fits_i32(const Table& table) {
  if (table.dtype != DType::i64 && table.dtype != DType::u32) {
    return true;
  }
  const Extent extent = extent_of(table, whole_box(table), std::numeric_limits<std::int64_t>::max())
                            .value_or(Extent{});
  return std::in_range<std::int32_t>(extent.min) && std::in_range<std::int32_t>(extent.max);
}

// For a table of `count` > 0 elements that is packed.
DType packed_dtype(const Table& table, std::int64_t count) {
  if (table.dtype == DType::boolean || table.dtype == DType::f64 ||
      (size_of(table.dtype) < size_of(DType::i32) && count > kMaxWidenedElements)) {
    return table.dtype;
  }
  if (is_float(table.dtype)) {
    return DType::f32;
  }
  return fits_i32(table) ? DType::i32 : table.dtype;
}

// The offsets from a table's lowest element to its highest.
Span offsets_of(const Table& table) {
  Span offsets{0, 1};
  for (int dim = 0; dim < table.sizes.size(); ++dim) {
    const std::int64_t reach = (table.sizes[dim] - 1) * table.strides[dim];
    (reach < 0 ? offsets.begin : offsets.end) += reach;
  }
  return offsets;
}

// Whether the elements overlap and leave no gap, as in a Toeplitz matrix that views one row.
bool overlaps_densely(const Table& table) {
  std::array<int, kMaxRank> order;
  const std::span dims = std::span(order).first(table.sizes.size());
  std::iota(dims.begin(), dims.end(), 0);
  std::ranges::partial_sort(dims, dims.end(), {},
                            [&](int dim) { return std::abs(table.strides[dim]); });
  std::int64_t covered = 1;
  bool overlaps = false;
  for (const int dim : dims) {
    const std::int64_t stride = table.sizes[dim] > 1 ? std::abs(table.strides[dim]) : 0;
    if (stride > covered) {
      return false;
    }
    overlaps = overlaps || (stride > 0 && stride < covered);
    covered += (table.sizes[dim] - 1) * stride;
  }
  return overlaps;
}

Table copy_as_laid_out(Table table, std::byte* to) {
  const Span offsets = offsets_of(table);
  const std::int64_t before = bytes_of(table.dtype, -offsets.begin);
  std::memcpy(to, static_cast<const std::byte*>(table.data) - before,
              bytes_of(table.dtype, offsets.size()));
  table.data = to + before;
  return table;
}

void copy_line(const Table& from, std::int64_t offset, const TableLines& lines, DType dtype,
               std::byte* to) {
  const std::int64_t count = lines.length();
  const std::int64_t stride = lines.stride();
  const void* const data = from.data;
  const auto convert = [=](auto load) {
    for (std::int64_t i = 0; i < count; ++i) {
      const auto value = load(offset + i * stride);
      std::memcpy(to + i * std::int64_t{sizeof(value)}, &value, sizeof(value));
    }
  };
  const DType source = from.dtype;
  if (source == dtype) {
    const std::int64_t size = bytes_of(dtype, 1);
    const std::int64_t piece = stride == 1 ? count : 1;
    for (std::int64_t i = 0; i < count; i += piece) {
      std::memcpy(to + i * size, static_cast<const std::byte*>(data) + (offset + i * stride) * size,
                  piece * size);
    }
  } else if (dtype == DType::f32) {
    convert([=](std::int64_t at) { return static_cast<float>(load_double(data, source, at)); });
  } else if (source == DType::i64) {
    convert([=](std::int64_t at) {
      return static_cast<std::int32_t>(load_as<std::int64_t>(data, at));
    });
  } else {
    convert([=](std::int64_t at) { return static_cast<std::int32_t>(load_int(data, source, at)); });
  }
}

Table pack(const Table& from, DType dtype, std::byte* to) {
  Table copy{to, dtype, from.sizes, from.strides};
  std::int64_t stride = 1;
  for (int dim = from.sizes.size() - 1; dim >= 0; --dim) {
    if (from.strides[dim] != 0) {
      copy.strides[dim] = stride;
      stride *= from.sizes[dim];
    }
  }
  const TableLines lines(from, whole_box(from));
  lines.for_each([&](std::int64_t offset) {
    copy_line(from, offset, lines, dtype, to);
    to += bytes_of(dtype, lines.length());
    return true;
  });
  return copy;
}

}  // namespace

Snapshot::Snapshot(const std::shared_ptr<const Snapshot>& source, const Graph& source_graph,
                   const Graph& graph) {
  for (const Captured& captured : graph.captures) {
    const auto found = std::ranges::find(source_graph.captures, captured);
    require(found != source_graph.captures.end(), "the snapshot has no table '", captured.name(),
            "'");
    tables_.push_back(source->tables_[found - source_graph.captures.begin()]);
  }
  // Only the owner of the memory is kept, so that slices of slices form no chain.
  source_ = source->source_ != nullptr ? source->source_ : source;
  live_ = source->live_;
}

void Snapshot::borrow(const Graph& graph) {
  *this = Snapshot();
  live_ = true;
  tables_ = live_tables(graph);
}

Snapshot::Entry Snapshot::entry_for(const Table& table, std::optional<double> reads) {
  using Kept = Entry::Kept;
  if (!table.has_elements()) {
    return {};
  }
  const TableLines lines(table, whole_box(table));
  const std::int64_t count = lines.count() * lines.length();
  if (reads && *reads < kScansPerSummary * static_cast<double>(count)) {
    return {};
  }
  if (reads && lines.count() == 1 && lines.stride() == 1) {
    return {Kept::viewed, table.dtype, count, true, {}};
  }
  if (overlaps_densely(table)) {
    return {Kept::as_laid_out, table.dtype, offsets_of(table).size(), false, {}};
  }
  return {Kept::packed, packed_dtype(table, count), count, true, {}};
}

void Snapshot::fill(const Graph& graph, std::optional<double> reads) {
  using Kept = Entry::Kept;
  const auto count = static_cast<std::int32_t>(graph.captures.size());
  tables_.clear();
  source_.reset();
  live_ = false;
  tables_.reserve(count);
  entries_.assign(count, {});

  const auto lay_out = [](const Entry& entry, Arena& arena) {
    std::byte* const copy =
        arena.take<std::byte>(entry.kept != Kept::viewed ? bytes_of(entry.dtype, entry.count) : 0);
    return std::pair(
        copy, arena.take<Extent>(
                  entry.summarized ? TableSummary::storage_size(entry.dtype, entry.count) : 0));
  };

  Arena needed;
  for (std::int32_t index = 0; index < count; ++index) {
    const Tensor& values = graph.captures[index].values();
    if (values.device().type != DeviceType::cpu) {
      fail(ErrorCode::unsupported, "a mask's tables must be on the host, but '", graph.names[index],
           "' is on ", values.device());
    }
    entries_[index] = entry_for(Table::of(values), reads);
    lay_out(entries_[index], needed);
  }
  if (needed.used() > 0 && (memory_ == nullptr || needed.used() > capacity_)) {
    memory_.reset();
    memory_ = allocate(needed.used());
    capacity_ = needed.used();
  }

  Arena arena(memory_.get());
  for (std::int32_t index = 0; index < count; ++index) {
    Entry& entry = entries_[index];
    const auto [copy, extents] = lay_out(entry, arena);
    Table table = Table::of(graph.captures[index].values());
    if (entry.kept == Kept::packed) {
      table = pack(table, entry.dtype, copy);
    } else if (entry.kept == Kept::as_laid_out) {
      table = copy_as_laid_out(table, copy);
    }
    if (entry.summarized) {
      entry.summary = TableSummary(table.data, table.dtype, entry.count, extents);
      table.summary = &entry.summary;
    }
    tables_.push_back(table);
  }
  labels_.attach(graph, tables_);
}

std::size_t Snapshot::bytes() const {
  return sizeof(Snapshot) + labels_.bytes() + tables_.capacity() * sizeof(Table) +
         entries_.capacity() * sizeof(Entry) + (memory_ != nullptr ? capacity_ : 0) +
         (source_ != nullptr ? source_->bytes() : 0);
}

}  // namespace flexattn::expr
