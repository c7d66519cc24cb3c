#pragma once

// The library's dtypes as DLPack names them.

#include <nanobind/ndarray.h>

#include <algorithm>
#include <array>
#include <optional>

#include "flexattn/dtype.h"

namespace flexattn::python {

// By DType, up to the block types, which DLPack lacks.
inline constexpr auto kDlpackTypes = [] {
  using enum nanobind::dlpack::dtype_code;
  const auto type = [](nanobind::dlpack::dtype_code code, std::uint8_t bits) {
    return nanobind::dlpack::dtype{static_cast<std::uint8_t>(code), bits, 1};
  };
  return std::array{type(Float, 32),       type(Bfloat, 16), type(Float, 16), type(Float, 64),
                    type(Bool, 8),         type(Int, 8),     type(Int, 16),   type(Int, 32),
                    type(Int, 64),         type(UInt, 8),    type(UInt, 16),  type(UInt, 32),
                    type(Float8_E4M3FN, 8)};
}();
static_assert(kDlpackTypes.size() == static_cast<std::size_t>(DType::q8_0));

inline std::optional<DType> find_dtype(nanobind::dlpack::dtype type) {
  const auto* found = std::ranges::find(kDlpackTypes, type);
  if (found == kDlpackTypes.end()) {
    return {};
  }
  return static_cast<DType>(found - kDlpackTypes.begin());
}

}  // namespace flexattn::python
