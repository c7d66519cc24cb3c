#include "cuda/mod_fields.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/check.h"

namespace flexattn::cuda {
namespace {

using Kind = TableField::Kind;

std::size_t aligned(std::size_t offset, std::size_t size) {
  return (offset + size - 1) / size * size;
}

template <class T>
void store(std::byte* to, T value) {
  std::memcpy(to, static_cast<const void*>(&value), sizeof(value));
}

}  // namespace

std::string ModFields::add_constant(const char* type, const void* value, std::size_t size) {
  const std::size_t offset = aligned(constants_.size(), size);
  constants_.resize(offset + size);
  std::memcpy(&constants_[offset], value, size);
  constant_declarations_ += concat("    ", type, " at", offset, ";\n");
  return concat("c.at", offset);
}

std::string ModFields::table(Kind kind, std::int32_t table, int dim) {
  std::string& name = table_names_[{kind, table, dim}];
  if (name.empty()) {
    const std::size_t size = kind == Kind::stride32 ? 4 : 8;
    const std::size_t offset = aligned(table_bytes_, size);
    table_bytes_ = offset + size;
    table_fields_.push_back({kind, table, dim, offset});
    name = concat(kind == Kind::data ? "table" : "stride", offset);
    const char* const integer = kind == Kind::stride32 ? "int" : "mod_ops::i64";
    table_declarations_ +=
        concat("  ", kind == Kind::data ? "const char*" : integer, " ", name, ";\n");
  }
  return name;
}

std::string ModFields::finish(ModCode& code) const {
  const bool spills = constants_.size() > kMostInlineBytes;
  (spills ? code.spilled : code.fields) = constants_;
  // Even a struct without members has a size.
  const std::size_t first_table = aligned(std::max<std::size_t>(code.fields.size(), 1), 8);
  const std::size_t size = aligned(first_table + table_bytes_, 8);
  if (size > kMaxModBytes) {
    fail(ErrorCode::limit_exceeded, "a mod's tables take ", size,
         " bytes of a GPU kernel's parameters, past the limit of ", kMaxModBytes);
  }
  code.fields.resize(size);
  code.table_fields = table_fields_;
  for (TableField& field : code.table_fields) {
    field.offset += first_table;
  }
  return concat("  struct alignas(8) Constants {\n", constant_declarations_, "  };\n",
                spills ? "  const Constants* stored;\n" : "  Constants stored;\n",
                table_declarations_,
                "  __device__ __forceinline__ const Constants& constants() const { return ",
                spills ? "*" : "", "stored; }\n");
}

void ModCode::write(std::span<const expr::Table> tables, const void* spilled_copy,
                    std::byte* to) const {
  std::ranges::copy(fields, to);
  if (!spilled.empty()) {
    store(to, spilled_copy);
  }
  for (const TableField& field : table_fields) {
    const expr::Table& table = tables[field.table];
    if (field.kind == Kind::data) {
      store(to + field.offset, table.data);
      continue;
    }
    const std::int64_t stride = byte_stride(table, field.dim);
    if (field.kind == Kind::stride64) {
      store(to + field.offset, stride);
    } else if (std::in_range<std::int32_t>(stride)) {
      store(to + field.offset, static_cast<std::int32_t>(stride));
    } else {
      fail(ErrorCode::unsupported, "a bound table has a stride of ", stride,
           " bytes, which the plan's kernel holds in 32 bits: plan with that table instead");
    }
  }
}

std::int64_t byte_stride(const expr::Table& table, int dim) {
  return table.sizes[dim] > 1 ? table.strides[dim] * static_cast<std::int64_t>(size_of(table.dtype))
                              : 0;
}

}  // namespace flexattn::cuda
