#pragma once

// What the parts of the extension share. flexattn/_core.pyi describes what they define.

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <span>
#include <string_view>
#include <type_traits>
#include <vector>

#include "core/check.h"
#include "flexattn/attention.h"
#include "flexattn/kv_cache.h"
#include "flexattn/linear.h"
#include "python/gil.h"

namespace flexattn::python {

namespace nb = nanobind;

using ReleaseGil = nb::call_guard<WithoutGil>;

void bind_tensors(nb::module_& module);
void bind_mods(nb::module_& module);
void bind_attention(nb::module_& module);
void bind_cache(nb::module_& module);
void bind_weights(nb::module_& module);
void bind_layer(nb::module_& module);
void bind_norm(nb::module_& module);
void bind_projection(nb::module_& module);
void bind_step_attention(nb::module_& module);
void bind_describer(nb::module_& module);
void bind_repeats(nb::module_& module);
void bind_room(nb::module_& module);
void bind_digest(nb::module_& module);

// Views an array, and keeps it alive. None is no tensor. `name` is for errors.
Tensor to_tensor(nb::handle array, std::string_view name);

// The memory of a contiguous, writable tensor. Empty if there is no tensor.
std::span<std::byte> bytes_of(const Tensor& tensor, std::string_view name);

// The last value of each enumeration that Python spells as its `to_string`.
constexpr DType last_value(DType /*any*/) { return DType::q4_0; }
constexpr Products last_value(Products /*any*/) { return Products::int8; }
constexpr Backend last_value(Backend /*any*/) { return Backend::cuda; }
constexpr Isa last_value(Isa /*any*/) { return Isa::neon_bf16; }
constexpr GemmProvider last_value(GemmProvider /*any*/) { return GemmProvider::onednn; }
constexpr CudaKernel last_value(CudaKernel /*any*/) { return CudaKernel::hopper; }

template <class Enum>
Enum parse_enum(std::string_view text, std::string_view name) {
  std::string known;
  for (int i = 0; i <= static_cast<int>(last_value(Enum{})); ++i) {
    if (to_string(static_cast<Enum>(i)) == text) {
      return static_cast<Enum>(i);
    }
    known += concat(i > 0 ? ", " : "", static_cast<Enum>(i));
  }
  fail(ErrorCode::invalid_argument, name, " is '", text, "', which is not one of ", known);
}

// Fills an options struct from a dictionary. A field that is missing or None is left as it is.
class Fields {
 public:
  explicit Fields(const nb::dict& fields) : fields_(fields) {}

  template <class T>
  Fields& read(const char* name, T& field) {
    if (const nb::handle value = find(name)) {
      convert(value, name, field);
    }
    return *this;
  }
  Fields& read(Execution& execution);
  Fields& read_threads(int& threads);

  // Raises a TypeError if the dictionary has a key that was not asked for.
  void finish() const;

 private:
  nb::handle find(const char* name);
  [[noreturn]] static void refuse(nb::handle value, const char* name);

  template <class T>
  static void convert(nb::handle value, const char* name, std::optional<T>& field) {
    convert(value, name, field.emplace());
  }

  template <class T>
  static void convert(nb::handle value, const char* name, T& field) {
    if constexpr (std::is_same_v<T, Tensor>) {
      field = to_tensor(value, name);
    } else if constexpr (std::is_same_v<T, void*>) {
      std::uintptr_t address = 0;
      convert(value, name, address);
      field = reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
    } else if constexpr (std::is_enum_v<T>) {
      std::string text;
      convert(value, name, text);
      field = parse_enum<T>(text, name);
    } else if (!nb::try_cast(value, field)) {
      refuse(value, name);
    }
  }

  const nb::dict& fields_;
  std::vector<std::string_view> asked_;
  std::size_t found_ = 0;
};

// Paths need not be UTF-8.
std::string path_of(const nb::bytes& path);
Execution to_execution(const nb::dict& fields);
AttentionOptions to_attention_options(const nb::dict& given);
FreezeOptions to_freeze_options(const nb::dict& fields);
KeyValues to_key_values(const nb::dict& fields);
RaggedBatch to_ragged_batch(const nb::dict& fields);

// The memory comes first so that it goes last.
struct Cache {
  Tensor memory;
  KvCache cache;
};

}  // namespace flexattn::python
