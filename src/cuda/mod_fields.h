#pragma once

// The fields of a generated mod's struct. Each function adds one, or finds it, and returns the
// expression that reads it.

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "cuda/codegen.h"

namespace flexattn::cuda {

// 0 for a dimension with one element, whose stride may be anything.
std::int64_t byte_stride(const expr::Table& table, int dim);

class ModFields {
 public:
  // Each use of a constant has its own field, so that two which happen to be equal change nothing.
  std::string constant(float value) { return add_constant("float", &value, 4); }
  std::string constant(double value) { return add_constant("double", &value, 8); }
  std::string constant(std::int32_t value) { return add_constant("int", &value, 4); }
  std::string constant(std::uint32_t value) { return add_constant("unsigned", &value, 4); }
  std::string constant(std::int64_t value) { return add_constant("mod_ops::i64", &value, 8); }
  std::string constant(std::uint64_t value) { return add_constant("mod_ops::u64", &value, 8); }
  std::string integer(std::int64_t value, bool wide) {
    return wide ? constant(value) : constant(static_cast<std::int32_t>(value));
  }

  std::string table(TableField::Kind kind, std::int32_t table, int dim);

  // Fills in `code`'s bytes. Returns the declarations, with `constants()`, whose result the
  // constants' expressions know as `c`.
  std::string finish(ModCode& code) const;

 private:
  std::string add_constant(const char* type, const void* value, std::size_t size);

  std::string constant_declarations_;
  std::vector<std::byte> constants_;
  std::string table_declarations_;
  std::vector<TableField> table_fields_;  // Their offsets count from the first of them.
  std::size_t table_bytes_ = 0;
  std::map<std::tuple<TableField::Kind, std::int32_t, int>, std::string> table_names_;
};

}  // namespace flexattn::cuda
