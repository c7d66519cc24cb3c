#include "capi/convert.h"

#include <algorithm>
#include <limits>

#include "cache/stamp.h"
#include "core/access.h"
#include "expr/graph.h"

namespace flexattn::capi {
namespace {

static_assert(FLEXATTN_MAX_RANK == kMaxRank);
static_assert(static_cast<int>(DType::q4_0) + 1 == FLEXATTN_Q4_0);
static_assert(static_cast<int>(Isa::neon_bf16) + 1 == FLEXATTN_ISA_NEON_BF16);
static_assert(static_cast<int>(Backend::cuda) == FLEXATTN_BACKEND_CUDA);
static_assert(static_cast<int>(GemmProvider::onednn) == FLEXATTN_GEMM_ONEDNN);
static_assert(static_cast<int>(CudaKernel::hopper) == FLEXATTN_CUDA_HOPPER);

std::uint32_t at_most(std::uint32_t number, std::uint32_t last, const char* name) {
  require(number <= last, name, " is ", number, ", but must be 0 to ", last);
  return number;
}

Dims to_dims(const std::int64_t* values, std::uint32_t rank) {
  if (rank > kMaxRank) {
    fail(ErrorCode::limit_exceeded, "the rank is ", rank, ", past the limit of ", kMaxRank);
  }
  return array(values, rank, "sizes");
}

Device to_device(const flexattn_tensor& tensor) {
  if (at_most(tensor.device, FLEXATTN_DEVICE_CUDA, "the device") == FLEXATTN_DEVICE_CPU) {
    return {};
  }
  require(tensor.device_index >= -1, "the device index is ", tensor.device_index);
  return {DeviceType::cuda, tensor.device_index};
}

Tensor view_of(const flexattn_tensor& tensor) {
  const DType dtype = to_dtype(tensor.dtype, "the dtype");
  const Dims sizes = to_dims(tensor.sizes, tensor.rank);
  const Dims strides = to_dims(tensor.strides, tensor.rank);
  const std::uint64_t step = cache::step_in(tensor.flags);
  check_flags(tensor.flags, FLEXATTN_STRIDED | FLEXATTN_READ_ONLY | cache::stamp_for(step),
              "flags");
  const bool strided = (tensor.flags & FLEXATTN_STRIDED) != 0;
  require(strided || std::ranges::count(strides, 0) == strides.size(), "the strides are ", strides,
          ", but flags lacks FLEXATTN_STRIDED");
  ViewOptions options{.strides = strided ? strides : Dims{},
                      .device = to_device(tensor),
                      .owner = value_or_none(tensor.owner, "the owner")};
  if ((tensor.flags & FLEXATTN_READ_ONLY) != 0) {
    return cache::stamped({static_cast<const void*>(tensor.data), dtype, sizes, std::move(options)},
                          step);
  }
  return {tensor.data, dtype, sizes, std::move(options)};
}

}  // namespace

std::vector<Captured> captures_by_name(const ScoreMod& mod) {
  std::vector<Captured> captures = mod.captures();
  for (std::size_t i = 0, count = captures.size(); i < count; ++i) {
    const Captured& given = detail::Access::graph(mod)->captures[i];
    if (!given.name().empty() && given.name() != captures[i].name()) {
      captures.push_back(given);
    }
  }
  return captures;
}

DType to_dtype(std::uint64_t number, const char* name) {
  constexpr std::uint64_t kLast = FLEXATTN_Q4_0;
  require(number >= 1 && number <= kLast, name, " is ", number, ", but must be 1 to ", kLast);
  return static_cast<DType>(number - 1);
}

Backend to_backend(std::uint32_t number) {
  return static_cast<Backend>(at_most(number, FLEXATTN_BACKEND_CUDA, "backend"));
}

Tensor to_tensor(const flexattn_tensor& tensor, const char* name) {
  if (tensor.data == nullptr && tensor.dtype == 0 && tensor.rank == 0) {
    return {};
  }
  try {
    return view_of(tensor);
  } catch (const Error& error) {
    fail(error.code(), name, ": ", error.what());
  }
}

Tensor required(const flexattn_tensor* tensor, const char* name) {
  Tensor result = to_tensor(deref(tensor, name), name);
  require(result.defined(), name, " is not defined");
  return result;
}

Tensor optional(const flexattn_tensor* tensor, const char* name) {
  return tensor != nullptr ? to_tensor(deref(tensor, name), name) : Tensor();
}

flexattn_tensor borrowed(const Tensor& tensor) {
  flexattn_tensor view{};
  if (!tensor.defined()) {
    return view;
  }
  view.data = const_cast<void*>(tensor.data());
  view.dtype = number_of(tensor.dtype());
  view.rank = tensor.rank();
  std::ranges::copy(tensor.sizes(), view.sizes);
  std::ranges::copy(tensor.strides(), view.strides);
  view.flags = FLEXATTN_STRIDED | (tensor.writable() ? 0 : FLEXATTN_READ_ONLY);
  view.flags |= cache::stamp_for(cache::step_of(tensor));
  if (tensor.device().type == DeviceType::cuda) {
    view.device = FLEXATTN_DEVICE_CUDA;
    view.device_index = tensor.device().index;
  }
  return view;
}

flexattn_tensor owned(const Tensor& tensor) {
  flexattn_tensor view = borrowed(tensor);
  if (tensor.owner().use_count() > 0) {
    view.owner = new flexattn_owner{tensor.owner()};
  }
  return view;
}

Execution to_execution(const flexattn_execution* execution) {
  const flexattn_execution given = read_optional(execution, "execution");
  require(given.threads >= 0, "the thread count is negative: ", given.threads);
  if (given.threads > std::numeric_limits<int>::max()) {
    fail(ErrorCode::limit_exceeded, "the thread count ", given.threads, " is past the limit");
  }
  Execution result{
      .threads = static_cast<int>(given.threads),
      .pool = value_or_none(given.pool, "pool").get(),
      .backend = to_backend(given.backend),
      .gemm = static_cast<GemmProvider>(at_most(given.gemm, FLEXATTN_GEMM_ONEDNN, "gemm")),
      .cuda_kernel =
          static_cast<CudaKernel>(at_most(given.cuda_kernel, FLEXATTN_CUDA_HOPPER, "cuda_kernel")),
      .stream = given.stream};
  if (at_most(given.max_isa, FLEXATTN_ISA_NEON_BF16, "max_isa") != 0) {
    result.max_isa = static_cast<Isa>(given.max_isa - 1);
  }
  return result;
}

KeyValues to_key_values(const flexattn_key_values* kv, const char* name) {
  const flexattn_key_values given = read(kv, name);
  return {to_tensor(given.k, "k"), to_tensor(given.v, "v"), to_tensor(given.k_scales, "k_scales"),
          to_tensor(given.v_scales, "v_scales")};
}

RaggedBatch to_batch(const flexattn_ragged_batch* batch) {
  const flexattn_ragged_batch given = read(batch, "batch");
  return {.q_starts = to_tensor(given.q_starts, "q_starts"),
          .kv_starts = to_tensor(given.kv_starts, "kv_starts"),
          .kv_lens = to_tensor(given.kv_lens, "kv_lens"),
          .page_table = to_tensor(given.page_table, "page_table"),
          .window = unless_zero(given.window),
          .parents = to_tensor(given.parents, "parents"),
          .positions = to_tensor(given.positions, "positions"),
          .share_prefixes = boolean(given.share_prefixes, "share_prefixes"),
          .first_tokens = given.first_tokens,
          .first_positions = to_tensor(given.first_positions, "first_positions"),
          .skipped_pages = to_tensor(given.skipped_pages, "skipped_pages")};
}

}  // namespace flexattn::capi

using namespace flexattn;
using namespace flexattn::capi;

flexattn_status flexattn_owner_create(flexattn_release_function release, void* user,
                                      flexattn_owner** owner, flexattn_error* error) {
  struct Releaser {
    flexattn_release_function release = nullptr;
    void* user = nullptr;
    ~Releaser() {
      if (release != nullptr) {
        release(user);
      }
    }
  };
  return give(owner, error, [&] {
    require(release != nullptr, "release is NULL");
    const auto releaser = std::make_shared<Releaser>();
    auto* const handle = new flexattn_owner{releaser};
    // Only now that nothing can fail does the memory change hands.
    releaser->release = release;
    releaser->user = user;
    return handle;
  });
}

void flexattn_owner_free(flexattn_owner* owner) { delete owner; }

flexattn_status flexattn_tensor_zeros(uint32_t dtype, uint32_t rank, const int64_t* sizes,
                                      flexattn_tensor* tensor, flexattn_error* error) {
  return give(tensor, error,
              [&] { return owned(Tensor::zeros(to_dtype(dtype, "dtype"), to_dims(sizes, rank))); });
}

void flexattn_tensor_release(flexattn_tensor* tensor) {
  if (tensor != nullptr) {
    delete tensor->owner;
    *tensor = {};
  }
}

flexattn_status flexattn_tensor_copy(const flexattn_tensor* from, const flexattn_tensor* to,
                                     flexattn_error* error) {
  return call(error, [&] { required(to, "to").copy_from(required(from, "from")); });
}
