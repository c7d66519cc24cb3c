#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <memory>
#include <string>

#include "flexattn/c_api.h"
#include "support/oracle.h"

namespace flexattn::test {

inline flexattn_error error;

// Spelled out, so that the tests do not share the library's arithmetic on these numbers.
inline std::uint32_t c_dtype(DType dtype) {
  constexpr std::pair<DType, std::uint32_t> kNumbers[] = {
      {DType::f32, FLEXATTN_F32},           {DType::bf16, FLEXATTN_BF16},
      {DType::f16, FLEXATTN_F16},           {DType::f64, FLEXATTN_F64},
      {DType::boolean, FLEXATTN_BOOL},      {DType::i8, FLEXATTN_I8},
      {DType::i16, FLEXATTN_I16},           {DType::i32, FLEXATTN_I32},
      {DType::i64, FLEXATTN_I64},           {DType::u8, FLEXATTN_U8},
      {DType::u16, FLEXATTN_U16},           {DType::u32, FLEXATTN_U32},
      {DType::fp8_e4m3, FLEXATTN_FP8_E4M3}, {DType::q8_0, FLEXATTN_Q8_0},
      {DType::q4_0, FLEXATTN_Q4_0}};
  return std::ranges::find(kNumbers, dtype, &std::pair<DType, std::uint32_t>::first)->second;
}

// A C view of a tensor, which also passes as a pointer to itself.
struct View : flexattn_tensor {
  explicit View(const Tensor& tensor) : flexattn_tensor{} {
    data = const_cast<void*>(tensor.data());
    dtype = c_dtype(tensor.dtype());
    rank = tensor.rank();
    flags = FLEXATTN_STRIDED;
    std::ranges::copy(tensor.sizes(), sizes);
    std::ranges::copy(tensor.strides(), strides);
  }
  operator const flexattn_tensor*() const { return this; }
};

template <class T>
T sized() {
  T value{};
  value.struct_size = sizeof(T);
  return value;
}

template <class T, void (*kFree)(T*)>
struct Handle {
  Handle() = default;
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() { kFree(pointer); }

  operator T*() const { return pointer; }
  // Frees it, and gives the place for a new one.
  T** reset() {
    kFree(pointer);
    pointer = nullptr;
    return &pointer;
  }

  T* pointer = nullptr;
};
using CText = Handle<char, flexattn_string_free>;
using CMaskMod = Handle<flexattn_mask_mod, flexattn_mask_mod_free>;
using CScoreMod = Handle<flexattn_score_mod, flexattn_score_mod_free>;
using CBlockMask = Handle<flexattn_block_mask, flexattn_block_mask_free>;
using CPlan = Handle<flexattn_plan, flexattn_plan_free>;

inline testing::AssertionResult gives(flexattn_status status, flexattn_status wanted,
                                      std::string_view text) {
  if (status == wanted &&
      (status == FLEXATTN_OK ||
       (error.status == status && std::string_view(error.message).find(text) != text.npos))) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << flexattn_status_name(status) << ": " << (status != FLEXATTN_OK ? error.message : "");
}

using Options = flexattn_attention_options;
inline constexpr Shape kShape{.batch = 2, .heads = 4, .kv_heads = 2, .q_len = 70, .kv_len = 150};

inline Options writing(const Outputs& outputs) {
  auto options = sized<Options>();
  options.lse = View(outputs.lse);
  options.max_scores = View(outputs.max_scores);
  return options;
}

inline flexattn_status attend(const Problem& p, const Outputs& outputs, const void* options,
                              flexattn_error* to) {
  return flexattn_attention(View(p.q), View(p.k), View(p.v), View(outputs.out),
                            static_cast<const Options*>(options), to);
}

}  // namespace flexattn::test

// Each adds the last argument, the error.
#define OK(function, ...) ASSERT_TRUE(gives(function(__VA_ARGS__, &error), FLEXATTN_OK, ""))
#define FAILS(status, text, function, ...) \
  EXPECT_TRUE(gives(function(__VA_ARGS__, &error), status, text))
#define INVALID(text, function, ...) FAILS(FLEXATTN_INVALID_ARGUMENT, text, function, __VA_ARGS__)
