#include "expr/table_summary.h"

#include <bit>
#include <cmath>
#include <functional>

#include "core/scalar.h"
#include "expr/table_lines.h"

namespace flexattn::expr {
namespace {

constexpr int kFanShift = 3;
constexpr std::int64_t kFan = 1 << kFanShift;
constexpr std::int64_t kLeafBytes = 64;
constexpr std::int64_t kMaxLeaves = 1 << 18;  // So there are at most 7 levels.
constexpr std::int64_t kMaxExactLines = 1024;
constexpr std::int64_t kNanKey = std::numeric_limits<std::int64_t>::max();

// Turns sign and magnitude into two's complement order, and back.
template <class T>
constexpr T reorder(T bits) {
  return static_cast<T>(bits ^
                        (bits >> std::numeric_limits<T>::digits & std::numeric_limits<T>::max()));
}

std::int64_t key_of(double value) {
  return std::isnan(value) ? kNanKey : reorder(std::bit_cast<std::int64_t>(value));
}

// `order` turns each element into what is compared.
template <class T, class Order = std::identity>
Extent scan_integers(const void* data, std::int64_t offset, std::int64_t stride, std::int64_t count,
                     Order order = {}) {
  T least = std::numeric_limits<T>::max();
  T greatest = std::numeric_limits<T>::min();
  const auto scan = [&](auto step) {
    for (std::int64_t i = 0; i < count; ++i) {
      const T value = order(load_as<T>(data, offset + i * step));
      least = std::min(least, value);
      greatest = std::max(greatest, value);
    }
  };
  if (stride == 1) {
    scan(std::integral_constant<std::int64_t, 1>{});  // Vectorizes.
  } else {
    scan(stride);
  }
  return {least, greatest};
}

Extent scan_one_by_one(const void* data, DType dtype, std::int64_t offset, std::int64_t stride,
                       std::int64_t count) {
  Extent extent;
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int64_t key = key_of(load_double(data, dtype, offset + i * stride));
    extent.add({key, key});
  }
  return extent;
}

// `T` is the signed integer of the floats' size. NaNs lie at either end of their bits' order.
template <class T>
Extent scan_floats(const void* data, DType dtype, std::int64_t offset, std::int64_t stride,
                   std::int64_t count) {
  const auto key_at = [&](std::int64_t ordered) {
    const std::array<T, sizeof(double)> bits{reorder(static_cast<T>(ordered))};  // Any dtype fits.
    return key_of(load_double(bits.data(), dtype, 0));
  };
  const Extent ends =
      scan_integers<T>(data, offset, stride, count, [](T bits) { return reorder(bits); });
  if (key_at(ends.min) != kNanKey) {
    return {key_at(ends.min), key_at(ends.max)};
  }
  return scan_one_by_one(data, dtype, offset, stride, count);
}

// For count > 0.
Extent scan_line(const void* data, DType dtype, std::int64_t offset, std::int64_t stride,
                 std::int64_t count) {
  switch (dtype) {
    case DType::boolean: {
      const Extent bytes = scan_integers<std::uint8_t>(data, offset, stride, count);
      return {std::min<std::int64_t>(bytes.min, 1), std::min<std::int64_t>(bytes.max, 1)};
    }
    case DType::i8:
      return scan_integers<std::int8_t>(data, offset, stride, count);
    case DType::u8:
      return scan_integers<std::uint8_t>(data, offset, stride, count);
    case DType::i16:
      return scan_integers<std::int16_t>(data, offset, stride, count);
    case DType::u16:
      return scan_integers<std::uint16_t>(data, offset, stride, count);
    case DType::i32:
      return scan_integers<std::int32_t>(data, offset, stride, count);
    case DType::u32:
      return scan_integers<std::uint32_t>(data, offset, stride, count);
    case DType::i64:
      return scan_integers<std::int64_t>(data, offset, stride, count);
    case DType::bf16:
    case DType::f16:
      return scan_floats<std::int16_t>(data, dtype, offset, stride, count);
    case DType::f32:
      return scan_floats<std::int32_t>(data, dtype, offset, stride, count);
    default:
      return scan_one_by_one(data, dtype, offset, stride, count);
  }
}

int leaf_shift(DType dtype, std::int64_t count) {
  const std::int64_t least =
      std::max(kLeafBytes / static_cast<std::int64_t>(size_of(dtype)), ceil_div(count, kMaxLeaves));
  return std::countr_zero(std::bit_ceil(static_cast<std::uint64_t>(least)));
}

Extent join(const Extent* extents, Span span) {
  Extent extent;
  for (std::int64_t i = span.begin; i < span.end; ++i) {
    extent.add(extents[i]);
  }
  return extent;
}

// The groups of 2^shift items that lie wholly inside `span`.
Span whole_groups(Span span, int shift) {
  return {(span.begin + (std::int64_t{1} << shift) - 1) >> shift, span.end >> shift};
}

}  // namespace

double float_of_key(std::int64_t key) { return std::bit_cast<double>(reorder(key)); }

std::int64_t TableSummary::storage_size(DType dtype, std::int64_t count) {
  std::int64_t total = 1;
  for (std::int64_t size = ceil_div(count, std::int64_t{1} << leaf_shift(dtype, count)); size > 1;
       size = ceil_div(size, kFan)) {
    total += size;
  }
  return total;
}

TableSummary::TableSummary(const void* data, DType dtype, std::int64_t count, Extent* storage)
    : data_(data), dtype_(dtype), leaf_shift_(leaf_shift(dtype, count)) {
  const std::int64_t leaf = std::int64_t{1} << leaf_shift_;
  std::int64_t size = ceil_div(count, leaf);
  for (std::int64_t i = 0; i < size; ++i) {
    storage[i] = scan_line(data, dtype, i * leaf, 1, std::min(leaf, count - i * leaf));
  }
  levels_[level_count_++] = storage;
  while (size > 1) {
    Extent* const parents = storage + size;
    for (std::int64_t i = 0; i * kFan < size; ++i) {
      parents[i] = join(storage, {i * kFan, std::min(size, (i + 1) * kFan)});
    }
    storage = parents;
    size = ceil_div(size, kFan);
    levels_[level_count_++] = storage;
  }
}

Extent TableSummary::query(Span offsets) const {
  Span span = whole_groups(offsets, leaf_shift_);
  if (span.empty()) {
    return scan_line(data_, dtype_, offsets.begin, 1, offsets.size());
  }
  Extent extent;
  for (const Span edge : {Span{offsets.begin, span.begin << leaf_shift_},
                          Span{span.end << leaf_shift_, offsets.end}}) {
    if (!edge.empty()) {
      extent.add(scan_line(data_, dtype_, edge.begin, 1, edge.size()));
    }
  }
  for (int level = 0;; ++level) {
    const Span parents = whole_groups(span, kFanShift);
    if (parents.empty()) {
      extent.add(join(levels_[level], span));
      return extent;
    }
    extent.add(join(levels_[level], {span.begin, parents.begin * kFan}));
    extent.add(join(levels_[level], {parents.end * kFan, span.end}));
    span = parents;
  }
}

std::optional<Extent> extent_of(const Table& table, std::span<const Span> box,
                                std::int64_t scan_limit) {
  const TableLines lines(table, box);
  const TableSummary* const summary = table.summary;
  const bool queried = summary != nullptr && lines.stride() == 1;
  if (summary == nullptr && lines.count() * lines.length() > scan_limit) {
    return std::nullopt;
  }
  if (summary != nullptr && lines.count() * (queried ? 1 : lines.length()) > kMaxExactLines) {
    return summary->query({lines.first(), lines.last() + 1});
  }

  // Once the extent is this wide, no further line can change it.
  const Extent widest = summary != nullptr              ? summary->whole()
                        : table.dtype == DType::boolean ? Extent{0, 1}
                                                        : Extent{};
  Extent extent;
  lines.for_each([&](std::int64_t offset) {
    extent.add(queried
                   ? summary->query({offset, offset + lines.length()})
                   : scan_line(table.data, table.dtype, offset, lines.stride(), lines.length()));
    return extent != widest;
  });
  return extent;
}

}  // namespace flexattn::expr
