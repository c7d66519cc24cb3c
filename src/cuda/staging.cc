#include "cuda/staging.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "cuda/backward.h"
#include "cuda/device.h"
#include "cuda/driver.h"
#include "cuda/tensor_maps.h"
#include "plan/status.h"

namespace flexattn::cuda {
namespace {

using plan::Problem;
using plan::Request;
using plan::Rows;

// Slots that no row fills hold this, which is NaN in every float dtype, so a stray read shows.
constexpr std::byte kUnset{0xFF};

void copy_row(std::byte* to, std::int64_t to_stride, const std::byte* from,
              std::int64_t from_stride, std::int64_t count, DType dtype) {
  const auto size = static_cast<std::int64_t>(size_of(dtype));
  const std::int64_t piece = to_stride == 1 && from_stride == 1 ? count : 1;
  for (std::int64_t i = 0; i < count; i += piece) {
    std::memcpy(to + i * to_stride * size, from + i * from_stride * size, piece * size);
  }
}

// A row-major copy of one tensor, on the host and on the GPU.
class Mirror {
 public:
  enum class Side : std::uint8_t { queries, keys };

  Mirror(const Problem& host, const Problem& staged, Side side, const Rows& rows, std::int64_t dim,
         void* stream)
      : host_(host), staged_(staged), side_(side), source_(rows), dim_(dim), stream_(stream) {
    const bool keys = side == Side::keys;
    const bool paged = keys && host.page_size > 0;
    std::int64_t outer = host.ragged ? 1 : std::ssize(host.requests);
    if (paged) {
      outer = pages_reached(staged);
    } else if (keys && rows.request_step == 0) {
      outer = std::min<std::int64_t>(outer, 1);
    }
    const std::int64_t tokens = keys ? key_tokens(host) : query_tokens(host);
    const bool packed = host.ragged && !paged;
    const std::int64_t heads = keys ? host.kv_heads : host.heads;
    copy_ = Tensor::empty(rows.dtype, rows.data == nullptr ? Dims{0, 0, 0, 0}
                                      : packed             ? Dims{tokens, heads, dim}
                                                           : Dims{outer, heads, tokens, dim});
    rows_ = Rows::of(copy_, packed);
    std::ranges::fill(bytes(), kUnset);
    device_ = Buffer::temporary(staged.device.index, bytes().size(), stream);
  }

  Rows upload() const {
    for_each_row([&](std::byte* source, std::byte* copy) {
      copy_row(copy, 1, source, source_.dim_stride, dim_, source_.dtype);
    });
    cuda::upload(device_.data(), bytes(), stream_);
    return on_device();
  }

  Rows unwritten() const {
    if (device_.size() > 0) {
      FLEXATTN_CUDA(cuMemsetD8Async, address_of(device_.data()), static_cast<unsigned char>(kUnset),
                    device_.size(), stream_of(stream_));
    }
    return on_device();
  }

  void download() const { cuda::download(bytes(), device_.data(), stream_); }

  void scatter() const {
    for_each_row([&](std::byte* source, std::byte* copy) {
      copy_row(source, source_.dim_stride, copy, 1, dim_, source_.dtype);
    });
  }

 private:
  std::span<std::byte> bytes() const {
    return {rows_.data, copy_.numel() * size_of(copy_.dtype())};
  }

  Rows on_device() const {
    Rows rows = rows_;
    rows.data = device_.data();
    return rows;
  }

  // Visits only the rows that the call uses: the others may not be readable.
  template <class Visit>
  void for_each_row(const Visit& visit) const {
    const bool keys = side_ == Side::keys;
    for (std::int64_t b = 0; b < std::ssize(host_.requests) && copy_.numel() > 0; ++b) {
      const Request& request = host_.requests[b];
      const Span tokens = keys && request.q_len > 0 ? Span{request.first_key, request.kv_len}
                                                    : Span{0, request.q_len};
      for (std::int64_t head = 0; head < copy_.size(1); ++head) {
        for (std::int64_t token = tokens.begin; token < tokens.end; ++token) {
          if (keys) {
            visit(host_.key_row(source_, b, head, token), staged_.key_row(rows_, b, head, token));
          } else {
            visit(host_.query_row(source_, b, head, token),
                  staged_.query_row(rows_, b, head, token));
          }
        }
      }
    }
  }

  const Problem& host_;
  const Problem& staged_;
  Side side_;
  Rows source_;
  std::int64_t dim_;
  void* stream_;
  Tensor copy_;
  Rows rows_;
  Buffer device_;
};

Buffer upload_sinks(const Problem& staged, Rows& sinks, void* stream) {
  if (sinks.data == nullptr) {
    return {};
  }
  const auto size = static_cast<std::int64_t>(size_of(sinks.dtype));
  std::vector<std::byte> copy(staged.heads * size);
  copy_row(copy.data(), 1, sinks.data, sinks.head_step / size, staged.heads, sinks.dtype);
  Buffer buffer = Buffer::temporary(staged.device.index, copy.size(), stream);
  upload(buffer.data(), copy, stream);
  sinks.data = buffer.data();
  sinks.head_step = size;
  return buffer;
}

// A run's status, cleared on the GPU.
class Status {
 public:
  Status(int device, void* stream)
      : word_(Buffer::temporary(device, sizeof(std::int32_t), stream)), stream_(stream) {
    clear_word(address(), stream);
  }

  std::int32_t* address() const { return reinterpret_cast<std::int32_t*>(word_.data()); }

  // Waits for the run, and throws if a mod faulted.
  void check(const Problem& host) const {
    std::int32_t found = 0;
    download(std::as_writable_bytes(std::span(&found, 1)), address(), stream_);
    plan::check_status(host, found);
  }

 private:
  Buffer word_;
  void* stream_;
};

// A row-major copy of the gradient of a table, or of the sinks.
struct ParameterMirror {
  Tensor target;
  Tensor copy;
  Buffer device;

  std::span<std::byte> bytes() const {
    return {static_cast<std::byte*>(copy.mutable_data()), device.size()};
  }
};

// The rows of dK and dV, as if each were a key that is read.
Problem with_every_key(const Problem& host, std::int64_t dense_keys) {
  Problem all;
  all.kv_heads = host.kv_heads;
  all.ragged = host.ragged;
  for (const Request& request : host.requests) {
    all.requests.push_back(
        {.q_len = 1, .kv_len = std::max(request.kv_len, dense_keys), .kv_begin = request.kv_begin});
  }
  return all;
}

}  // namespace

void stage_problem(const Problem& host, int device, Problem& staged) {
  staged = {.dtype = host.dtype,
            .k_dtype = host.k_dtype,
            .v_dtype = host.v_dtype,
            .dropout = host.dropout,
            .device = {DeviceType::cuda, device},
            .heads = host.heads,
            .kv_heads = host.kv_heads,
            .qk_dim = host.qk_dim,
            .v_dim = host.v_dim,
            .requests = host.requests,
            .kv_offset = host.kv_offset,
            .head_offset = host.head_offset,
            .selection = {},
            .ragged = host.ragged,
            .page_size = host.page_size,
            .pages = host.pages,
            .placement = {},
            .following = {},
            .window = host.window,
            .trees = host.trees,
            .new_tokens = host.new_tokens,
            .prefixes = host.prefixes,
            .prefix_members = host.prefix_members,
            .score_mod = host.score_mod,
            .mask_mod = host.mask_mod,
            .block_mask = host.block_mask,
            .mask_snapshot = {}};
  if (const expr::Graph* mask = host.mask_graph(); mask != nullptr && host.blocks() == nullptr) {
    const std::shared_ptr<const expr::Snapshot> borrowed(std::shared_ptr<void>(),
                                                         &host.mask_snapshot);
    staged.mask_snapshot = expr::Snapshot(borrowed, *mask, *mask);
  }
  // Only the pages in use are copied.
  std::vector<std::int64_t> used = host.pages;
  std::ranges::sort(used);
  used.erase(std::ranges::unique(used).begin(), used.end());
  for (std::int64_t& page : staged.pages) {
    page = std::ranges::lower_bound(used, page) - used.begin();
  }
}

void run_staged(const Problem& host, const Problem& staged, const plan::Executor& kernels,
                const plan::Arguments& arguments) {
  void* const stream = arguments.stream;
  const int device = staged.device.index;
  const auto queries = [&](const Rows& rows, std::int64_t dim) {
    return Mirror(host, staged, Mirror::Side::queries, rows, dim, stream);
  };
  const auto keys = [&](const Rows& rows, std::int64_t dim) {
    return Mirror(host, staged, Mirror::Side::keys, rows, dim, stream);
  };
  const Mirror q = queries(arguments.q, host.qk_dim);
  const Mirror k = keys(arguments.k, host.qk_dim);
  const Mirror v = keys(arguments.v, host.v_dim);
  const Mirror k_scales = keys(arguments.k_scales, 1);
  const Mirror v_scales = keys(arguments.v_scales, 1);
  const Mirror out = queries(arguments.out, host.v_dim);
  const Mirror lse = queries(arguments.lse, 1);
  const Mirror max_scores = queries(arguments.max_scores, 1);
  const Buffer workspace = Buffer::temporary(device, kernels.workspace_bytes(), stream);
  const Status status(device, stream);

  plan::Arguments copies = arguments;
  copies.q = q.upload();
  copies.k = k.upload();
  copies.v = v.upload();
  copies.k_scales = k_scales.upload();
  copies.v_scales = v_scales.upload();
  copies.out = out.unwritten();
  copies.lse = lse.unwritten();
  copies.max_scores = max_scores.unwritten();
  const Buffer sinks = upload_sinks(staged, copies.sinks, stream);
  copies.status = status.address();
  kernels.run(copies, workspace.data());

  status.check(host);
  // Nothing is written until nothing can fail.
  for (const Mirror* result : {&out, &lse, &max_scores}) {
    result->download();
  }
  for (const Mirror* result : {&out, &lse, &max_scores}) {
    result->scatter();
  }
}

void run_staged_backward(const Problem& host, const Problem& staged, const plan::Backward& call,
                         CudaKernel wanted) {
  void* const stream = call.forward.stream;
  const int device = staged.device.index;
  Problem every_key = with_every_key(host, call.goal.dense_keys);
  every_key.device = staged.device;
  plan::Backward copies = call;
  std::vector<Mirror> inputs;
  std::vector<Mirror> results;
  const auto input = [&](Rows& rows, Mirror::Side side, std::int64_t dim) {
    rows = inputs.emplace_back(host, staged, side, rows, dim, stream).upload();
  };
  input(copies.forward.q, Mirror::Side::queries, host.qk_dim);
  input(copies.forward.k, Mirror::Side::keys, host.qk_dim);
  input(copies.forward.v, Mirror::Side::keys, host.v_dim);
  input(copies.forward.out, Mirror::Side::queries, host.v_dim);
  input(copies.forward.lse, Mirror::Side::queries, 1);
  input(copies.d_out, Mirror::Side::queries, host.v_dim);
  input(copies.d_lse, Mirror::Side::queries, 1);
  const Buffer sinks = upload_sinks(staged, copies.forward.sinks, stream);
  copies.d_q =
      results.emplace_back(host, staged, Mirror::Side::queries, call.d_q, host.qk_dim, stream)
          .unwritten();
  for (const auto& [rows, dim] : {std::pair(&copies.d_k, host.qk_dim), {&copies.d_v, host.v_dim}}) {
    *rows = results.emplace_back(every_key, every_key, Mirror::Side::keys, *rows, dim, stream)
                .unwritten();
  }

  std::vector<ParameterMirror> parameters;
  const auto parameter = [&](const Tensor& target) {
    parameters.push_back(
        {target, Tensor::empty(target.dtype(), target.sizes()),
         Buffer::temporary(device, target.numel() * size_of(target.dtype()), stream)});
    return Tensor(static_cast<void*>(parameters.back().device.data()), target.dtype(),
                  target.sizes(), {.device = staged.device});
  };
  std::vector<Tensor> d_tables(call.d_tables.begin(), call.d_tables.end());
  copies.d_tables = d_tables;
  for (Tensor& gradient : d_tables) {
    gradient = gradient.defined() && gradient.numel() > 0 ? parameter(gradient) : Tensor();
  }
  if (const Rows& rows = call.d_sinks; rows.data != nullptr) {
    const Dims strides = {0, rows.head_step / static_cast<std::int64_t>(size_of(rows.dtype)), 0};
    copies.d_sinks = Rows::of(parameter(Tensor(static_cast<void*>(rows.data), rows.dtype,
                                               {1, host.heads, 1}, {.strides = strides})),
                              false);
  }

  const Status status(device, stream);
  copies.forward.status = status.address();
  run_backward(staged, copies, wanted);

  status.check(host);
  for (const ParameterMirror& mirror : parameters) {
    download(mirror.bytes(), mirror.device.data(), stream);
  }
  std::ranges::for_each(results, &Mirror::download);
  std::ranges::for_each(results, &Mirror::scatter);
  for (const ParameterMirror& mirror : parameters) {
    mirror.target.copy_from(mirror.copy);
  }
}

}  // namespace flexattn::cuda
