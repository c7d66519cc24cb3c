#include "cuda/tensor_maps.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <numeric>

#include "cuda/driver.h"

namespace flexattn::cuda {
namespace {

constexpr std::int64_t kVectorBytes = 16;
// A box starts where the swizzle does.
constexpr int kFewestBoxRows = 8;
constexpr std::int64_t kMostStride = (std::int64_t{1} << 40) - 1;
constexpr std::int64_t kMostCoordinate = std::numeric_limits<std::int32_t>::max() - 256;

static_assert(sizeof(CUtensorMap) == sizeof(kernel::TensorMap::opaque));
static_assert(static_cast<int>(kernel::Format::bf16) == static_cast<int>(DType::bf16) &&
              static_cast<int>(kernel::Format::f16) == static_cast<int>(DType::f16) &&
              static_cast<int>(kernel::Format::f64) == static_cast<int>(DType::f64) &&
              static_cast<int>(kernel::Format::fp8_e4m3) == static_cast<int>(DType::fp8_e4m3));

}  // namespace

kernel::View view_of(const plan::Rows& rows) {
  const std::int64_t steps = rows.request_step | rows.head_step | rows.token_step;
  return {.data = reinterpret_cast<char*>(rows.data),
          .request_step = rows.request_step,
          .head_step = rows.head_step,
          .token_step = rows.token_step,
          .dim_step = rows.dim_stride * static_cast<std::int64_t>(size_of(rows.dtype)),
          .format = static_cast<kernel::Format>(rows.dtype),
          .vectors = rows.dim_stride == 1 && steps % kVectorBytes == 0 &&
                     address_of(rows.data) % kVectorBytes == 0};
}

std::int64_t query_tokens(const plan::Problem& problem) {
  std::int64_t tokens = 0;
  for (const plan::Request& request : problem.requests) {
    tokens = std::max(tokens, request.q_begin + request.q_len);
  }
  return tokens;
}

std::int64_t key_tokens(const plan::Problem& problem) {
  if (problem.page_size > 0) {
    return problem.page_size;
  }
  std::int64_t tokens = 0;
  for (const plan::Request& request : problem.requests) {
    tokens = std::max(tokens, request.kv_begin + request.kv_len);
  }
  return tokens;
}

std::int64_t pages_reached(const plan::Problem& problem) {
  return problem.pages.empty() ? 0 : std::ranges::max(problem.pages) + 1;
}

TensorMapper::TensorMapper(const plan::Problem& problem, const KernelShape& shape)
    : queries_{std::ssize(problem.requests), problem.heads, query_tokens(problem),
               kernel::kSlabRows},
      keys_{std::ssize(problem.requests), problem.kv_heads, key_tokens(problem), shape.keys} {
  if (problem.page_size > 0) {
    keys_.outer = pages_reached(problem);
    keys_.box_rows = static_cast<int>(std::gcd(problem.page_size, shape.keys));
  }
}

kernel::TensorMaps TensorMapper::maps(const kernel::Launch& launch) const {
  return {map(launch.q, queries_, launch.qk_dim), map(launch.k, keys_, launch.qk_dim),
          map(launch.v, keys_, launch.v_dim)};
}

kernel::TensorMap TensorMapper::map(const kernel::View& view, const Extent& extent,
                                    std::int64_t dim) {
  const bool halves = view.format == kernel::Format::bf16 || view.format == kernel::Format::f16;
  if (!view.vectors || !halves || dim == 0 || extent.box_rows < kFewestBoxRows ||
      (view.token_step == 0 && extent.tokens > 1)) {
    return {};
  }
  std::array<cuuint64_t, 4> sizes = {static_cast<cuuint64_t>(dim)};
  std::array<cuuint64_t, 3> strides = {};
  std::size_t index = 0;
  for (const auto& [size, step] : {std::pair(extent.tokens, view.token_step),
                                   {extent.heads, view.head_step},
                                   {extent.outer, view.request_step}}) {
    if (size == 0 || size > kMostCoordinate || step < 0 || step > kMostStride) {
      return {};
    }
    strides[index] = step > 0 ? step : round_up(2 * dim, kVectorBytes);
    sizes[++index] = step > 0 ? size : 1;
  }
  const std::array<cuuint32_t, 4> box = {kernel::kPanelBytes / 2,
                                         static_cast<cuuint32_t>(extent.box_rows), 1, 1};
  const std::array<cuuint32_t, 4> every = {1, 1, 1, 1};
  CUtensorMap encoded;
  if (driver().cuTensorMapEncodeTiled(
          &encoded, CU_TENSOR_MAP_DATA_TYPE_UINT16, sizes.size(), view.data, sizes.data(),
          strides.data(), box.data(), every.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
          CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
    return {};
  }
  kernel::TensorMap map{.opaque = {},
                        .tokens = extent.tokens,
                        .box_rows = extent.box_rows,
                        .by_head = view.head_step > 0 ? 1 : 0,
                        .by_request = view.request_step > 0 ? 1 : 0};
  std::memcpy(map.opaque, &encoded, sizeof encoded);
  return map;
}

}  // namespace flexattn::cuda
