#include "flexattn/merge.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <limits>

#include "core/check.h"
#include "core/convert.h"
#include "core/math.h"
#include "core/scalar.h"
#include "core/threads.h"
#include "plan/checks.h"

namespace flexattn {
namespace {

constexpr float kEmpty = -std::numeric_limits<float>::infinity();
// A row is summed on the stack, this many columns at a time.
constexpr std::int64_t kColumns = 512;
// A work item reads about this many elements. Fewer would not pay for waking a thread.
constexpr std::int64_t kItemElements = std::int64_t{1} << 16;

void check_host_tensor(Named named, DType dtype, const Dims& sizes) {
  check_on_host(named);
  plan::check_tensor(named, dtype, sizes, named.tensor.device());
}

void check_merge(std::span<const AttentionState> parts, const Tensor& out,
                 const MergeOptions& options) {
  check_rank({"out", out}, out.rank() == 3 ? 3 : 4,
             "[batch, heads, q_len, dim] or [tokens, heads, dim]");
  require(is_compute_dtype(out.dtype()), "out must be f32, bf16 or f16, but is ", out.dtype());
  check_on_host({"out", out});
  const Dims rows(std::span(out.sizes().begin(), out.sizes().end() - 1));
  if (options.lse.defined()) {
    check_host_tensor({"lse", options.lse}, DType::f32, rows);
  }
  if (options.sinks.defined()) {
    check_floats({"sinks", options.sinks}, {out.size(1)});
  }
  check_outputs({{"out", out}, {"lse", options.lse}}, {{"sinks", options.sinks}});

  for (std::size_t index = 0; index < parts.size(); ++index) {
    const auto check_input = [&](const char* field, const Tensor& input, const Dims& sizes,
                                 Named in_place, Named other) {
      std::array<char, 40> name{};
      std::snprintf(name.data(), name.size(), "parts[%zu].%s", index, field);
      const Named named{name.data(), input};
      check_host_tensor(named, DType::f32, sizes);
      check_outputs({other}, {named});
      if (!same_view(in_place.tensor, input)) {
        check_outputs({in_place}, {named});
      }
    };
    check_input("out", parts[index].out, out.sizes(), {"out", out}, {"lse", options.lse});
    check_input("lse", parts[index].lse, rows, {"lse", options.lse}, {"out", out});
  }
}

// With a stride of 1, the loop vectorizes.
void add_weighted(float weight, const float* values, std::int64_t stride, std::span<float> sums) {
  if (stride == 1) {
    for (std::int64_t i = 0; i < std::ssize(sums); ++i) {
      sums[i] += weight * values[i];
    }
  } else {
    for (std::int64_t i = 0; i < std::ssize(sums); ++i) {
      sums[i] += weight * values[i * stride];
    }
  }
}

// Divides `sums` in place.
void store_quotients(const Converters& convert, std::span<float> sums, float total,
                     const Tensor& out, std::int64_t offset) {
  for (float& sum : sums) {
    sum /= total;
  }
  const auto bytes = static_cast<std::int64_t>(size_of(out.dtype()));
  convert.convert(
      {sums.data()},
      {static_cast<std::byte*>(out.mutable_data()) + offset * bytes, out.dtype(), out.stride(-1)},
      std::ssize(sums));
}

// In the ragged form `outer` is the token, and `query` is 0.
struct Row {
  std::int64_t outer = 0;
  std::int64_t head = 0;
  std::int64_t query = 0;

  std::int64_t offset(const Tensor& tensor) const {
    const Dims& strides = tensor.strides();
    return outer * strides[0] + head * strides[1] + (query > 0 ? query * strides[2] : 0);
  }
};

// Each element is written after the last read of its place, which makes merging in place safe.
void merge_row(const Converters& convert, std::span<const AttentionState> parts, const Tensor& out,
               const MergeOptions& options, const Row& row) {
  const auto lse_of = [&](const AttentionState& part) {
    return load_as<float>(part.lse.data(), row.offset(part.lse));
  };
  const Tensor& sinks = options.sinks;
  const float sink =
      sinks.defined()
          ? static_cast<float>(load_double(sinks.data(), sinks.dtype(), row.head * sinks.stride(0)))
          : kEmpty;
  float top = sink;
  for (const AttentionState& part : parts) {
    const float lse = lse_of(part);
    top = lse > top || std::isnan(lse) ? lse : top;
  }

  const std::int64_t dim = out.size(-1);
  float total = 1;
  // Without columns there is still one pass, for the total.
  for (std::int64_t begin = 0; begin == 0 || begin < dim; begin += kColumns) {
    const std::int64_t count = std::min(kColumns, dim - begin);
    std::array<float, kColumns> sums;
    std::fill_n(sums.begin(), count, 0.0F);
    total = sink == top ? 1 : std::exp(sink - top);
    for (const AttentionState& part : parts) {
      const float lse = lse_of(part);
      if (lse == kEmpty) {
        continue;
      }
      const float weight = std::exp(lse - top);
      const std::int64_t stride = part.out.strides()[out.rank() - 1];
      const std::int64_t offset = count > 0 ? row.offset(part.out) + begin * stride : 0;
      const float* values = static_cast<const float*>(part.out.data()) + offset;
      add_weighted(weight, values, stride, std::span(sums).first(count));
      total += weight;
    }
    if (count > 0) {
      store_quotients(convert, std::span(sums).first(count), total, out,
                      row.offset(out) + begin * out.stride(-1));
    }
  }
  if (options.lse.defined()) {
    options.lse.data_as<float>()[row.offset(options.lse)] = top + std::log(total);
  }
}

}  // namespace

void merge_states(std::span<const AttentionState> parts, const Tensor& out,
                  const MergeOptions& options) {
  guarded([&] {
    check_merge(parts, out, options);
    const int threads = thread_count(options.execution);
    if (out.numel() == 0 && options.lse.numel() == 0) {
      return;
    }
    const Converters& convert = converters();
    const std::int64_t heads = out.size(1);
    const std::int64_t queries = out.rank() == 4 ? out.size(2) : 1;
    const std::int64_t rows = out.size(0) * heads * queries;
    const std::int64_t item_rows =
        ceil_div(ceil_div(kItemElements, std::ssize(parts) + 1), out.size(-1) + 1);
    parallel_for(options.execution.pool, threads, ceil_div(rows, item_rows),
                 [&](std::int64_t item, int /*worker*/) {
                   const std::int64_t end = std::min(rows, (item + 1) * item_rows);
                   for (std::int64_t row = item * item_rows; row < end; ++row) {
                     merge_row(convert, parts, out, options,
                               {row / queries / heads, row / queries % heads, row % queries});
                   }
                 });
  });
}

}  // namespace flexattn
