#include "ggml/node.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <span>
#include <string_view>

#include "core/check.h"

namespace flexattn::ggml {
namespace {

// The places in ggml_tensor::src and ggml_tensor::op_params. The last two parameters ask for
// float32 sums, which they always are, and bound the keys that a query sees.
enum Input : std::uint8_t { kQ, kK, kV, kMask, kSinks, kRows, kKnownInputs };
enum Parameter : std::uint8_t {
  kScale,
  kMaxBias,
  kSoftCap,
  kPrecision,
  kMostKeys,
  kKnownParameters
};

float parameter(const ggml_tensor& op, Parameter which) {
  return std::bit_cast<float>(op.op_params[which]);
}

std::optional<DType> stored_dtype(ggml_type type) {
  switch (type) {
    case GGML_TYPE_F32:
      return DType::f32;
    case GGML_TYPE_F16:
      return DType::f16;
    case GGML_TYPE_BF16:
      return DType::bf16;
    case GGML_TYPE_Q8_0:
      return DType::q8_0;
    case GGML_TYPE_Q4_0:
      return DType::q4_0;
    default:
      return {};
  }
}

// Whether it has elements, in contiguous rows that lie a whole number of elements or blocks apart.
bool has_rows(const ggml_tensor* tensor) {
  const std::size_t unit = ggml_type_size(tensor->type);
  return !ggml_is_empty(tensor) && tensor->nb[0] == unit &&
         std::ranges::all_of(tensor->nb, [&](std::size_t bytes) { return bytes % unit == 0; });
}

// ggml lists dimensions from the innermost, and counts strides in bytes.
Tensor view_of(const ggml_tensor* tensor) {
  if (tensor == nullptr) {
    return {};
  }
  const auto unit = static_cast<std::int64_t>(ggml_type_size(tensor->type));
  const std::int64_t values = ggml_blck_size(tensor->type);
  const auto stride = [&](int dim) {
    return static_cast<std::int64_t>(tensor->nb[dim]) / unit * values;
  };
  return {tensor->data,
          stored_dtype(tensor->type).value_or(DType::i32),
          {tensor->ne[3], tensor->ne[2], tensor->ne[1], tensor->ne[0]},
          {.strides = {stride(3), stride(2), stride(1), 1}}};
}

bool shapes_fit(const ggml_tensor& op) {
  const std::int64_t* q = op.src[kQ]->ne;
  const std::int64_t* k = op.src[kK]->ne;
  const std::int64_t* v = op.src[kV]->ne;
  const ggml_tensor* mask = op.src[kMask];
  const ggml_tensor* rows = op.src[kRows];
  const std::int64_t keys = rows != nullptr ? rows->ne[0] : k[1];
  return q[0] == k[0] && std::equal(k + 1, k + 4, v + 1) && q[2] % k[2] == 0 &&
         (k[3] == 1 || (k[3] == q[3] && rows == nullptr)) &&
         std::ranges::equal(op.ne, std::array{v[0], q[2], q[1], q[3]}) &&
         (mask == nullptr || (mask->ne[0] == keys && mask->ne[1] >= q[1] &&
                              q[2] % mask->ne[2] == 0 && q[3] % mask->ne[3] == 0)) &&
         (rows == nullptr || (mask != nullptr && ggml_is_matrix(rows) && rows->ne[1] == q[3])) &&
         (op.src[kSinks] == nullptr ||
          (ggml_is_vector(op.src[kSinks]) && op.src[kSinks]->ne[0] == q[2]));
}

}  // namespace

Node::Node(const ggml_tensor& op)
    : q(view_of(op.src[kQ])),
      k(view_of(op.src[kK])),
      v(view_of(op.src[kV])),
      out(view_of(&op).transpose(1, 2)),
      scale(parameter(op, kScale)),
      max_bias(parameter(op, kMaxBias)),
      soft_cap(parameter(op, kSoftCap)),
      renumbers_heads(std::string_view(op.name).starts_with("msa_fattn")) {
  if (op.src[kMask] != nullptr) {
    mask = view_of(op.src[kMask]).slice(2, 0, q.size(2));
  }
  if (op.src[kSinks] != nullptr) {
    sinks = Tensor(op.src[kSinks]->data, DType::f32, {q.size(1)});
  }
  if (op.src[kRows] != nullptr) {
    kv_rows = view_of(op.src[kRows]).select(0, 0).select(0, 0);
  }
}

const char* reason_to_decline(const ggml_tensor& op) {
  const std::span inputs(op.src);
  const auto is_set = [](auto value) { return static_cast<bool>(value); };
  if (std::ranges::any_of(inputs.subspan(kKnownInputs), is_set) ||
      !std::ranges::all_of(inputs.first(kMask), is_set)) {
    return "it has inputs that this plugin does not know";
  }
  if (std::ranges::any_of(std::span(op.op_params).subspan(kKnownParameters), is_set)) {
    return "it has parameters that this plugin does not know";
  }
  if (!stored_dtype(inputs[kK]->type) || !stored_dtype(inputs[kV]->type)) {
    return "its keys and values are not f32, f16, bf16, q8_0 or q4_0";
  }
  const auto is = [&](Input input, ggml_type type) {
    return inputs[input] == nullptr || inputs[input]->type == type;
  };
  if (op.type != GGML_TYPE_F32 || !is(kQ, GGML_TYPE_F32) || !is(kMask, GGML_TYPE_F16) ||
      !is(kSinks, GGML_TYPE_F32) || !is(kRows, GGML_TYPE_I32)) {
    return "its queries, mask, sinks, rows or result have an unusual type";
  }
  if (!has_rows(&op) || !std::ranges::all_of(inputs, [](const ggml_tensor* input) {
        return input == nullptr || has_rows(input);
      })) {
    return "a tensor is empty, or its rows are not contiguous";
  }
  return shapes_fit(op) ? nullptr : "its tensors' shapes go together in an unusual way";
}

std::string describe(const ggml_tensor& op) {
  const auto side = [&](Input input) {
    const ggml_tensor* tensor = op.src[input];
    return tensor == nullptr
               ? std::string("none")
               : concat(tensor->ne[2], " x ", tensor->ne[0], " ", ggml_type_name(tensor->type));
  };
  return concat("attention with queries ", side(kQ), ", keys ", side(kK), ", values ", side(kV),
                parameter(op, kMaxBias) > 0 ? ", ALiBi" : "",
                parameter(op, kSoftCap) != 0 ? ", a soft cap" : "",
                op.src[kSinks] != nullptr ? ", sinks" : "",
                op.src[kRows] != nullptr ? ", kv_rows" : "");
}

}  // namespace flexattn::ggml
