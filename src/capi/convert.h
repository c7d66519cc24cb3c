#pragma once

// The handles that several files use, and the C++ form of the C structs that they share.

#include <memory>
#include <optional>
#include <vector>

#include "capi/boundary.h"
#include "core/fork.h"
#include "flexattn/block_mask.h"
#include "flexattn/execution.h"
#include "flexattn/kv_cache.h"
#include "flexattn/mods.h"
#include "flexattn/ragged.h"
#include "flexattn/tensor.h"

namespace flexattn::capi {

// The mod's captures under their printed names, and then under their given names where those
// differ: text can index a table named `b`, but prints it as `b_table`.
std::vector<Captured> captures_by_name(const ScoreMod& mod);

}  // namespace flexattn::capi

struct flexattn_owner {
  std::shared_ptr<const void> value;
};
struct flexattn_pool {
  std::shared_ptr<flexattn::ThreadPool> value;
};
struct flexattn_mask_mod {
  flexattn::MaskMod value;
};
struct flexattn_score_mod {
  flexattn::ScoreMod value;
  // Its captures, named here once so that planning need not allocate. Plans share them.
  std::shared_ptr<const std::vector<flexattn::Captured>> captures =
      std::make_shared<const std::vector<flexattn::Captured>>(
          flexattn::capi::captures_by_name(value));
};
struct flexattn_block_mask {
  flexattn::BlockMask value;
};
struct flexattn_cache {
  flexattn::KvCache value;
  // Kept, so that a step allocates no more than in C++.
  std::vector<flexattn::Append> step = {};
  flexattn::SharedMutex step_mutex = {};
};

namespace flexattn::capi {

// The value of a handle that may be NULL.
template <class Handle>
auto value_or_none(const Handle* handle, const char* name) {
  return handle != nullptr ? deref(handle, name).value : decltype(handle->value){};
}

// Stores `get()`, which runs only if there is somewhere to store it.
template <class T, class Get>
flexattn_status give(T* result, flexattn_error* error, const Get& get) {
  return call(error, [&] {
    T& place = deref(result, "the result pointer");
    place = get();
  });
}

// The same for a new handle around `make()`.
template <class Handle, class Make>
flexattn_status create(Handle** result, flexattn_error* error, const Make& make) {
  return give(result, error, [&] { return new Handle{make()}; });
}

// An option for which zero means unset, unless it is `given`.
template <class T>
std::optional<T> unless_zero(T value, bool given = false) {
  return given || value != T{} ? std::optional(value) : std::nullopt;
}

// In C, zero is no dtype and no instruction set, so their numbers are one higher.
DType to_dtype(std::uint64_t number, const char* name);
inline std::uint32_t number_of(DType dtype) { return static_cast<std::uint32_t>(dtype) + 1; }
inline std::uint32_t number_of(Isa isa) { return static_cast<std::uint32_t>(isa) + 1; }
Backend to_backend(std::uint32_t number);

// A field, which may be all zero; an argument that must be a tensor; and one that may be NULL.
Tensor to_tensor(const flexattn_tensor& tensor, const char* name);
Tensor required(const flexattn_tensor* tensor, const char* name);
Tensor optional(const flexattn_tensor* tensor, const char* name);

flexattn_tensor borrowed(const Tensor& tensor);
// Allocates an owner, if the tensor has one.
flexattn_tensor owned(const Tensor& tensor);

Execution to_execution(const flexattn_execution* execution);
KeyValues to_key_values(const flexattn_key_values* kv, const char* name);
RaggedBatch to_batch(const flexattn_ragged_batch* batch);

}  // namespace flexattn::capi
