#include "support/guarded.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <numeric>

#include "core/check.h"
#include "core/math.h"
#include "core/overlap.h"

namespace flexattn::test {
namespace {

constexpr int kPoison = 0xFF;

std::int64_t bytes_of(DType dtype) { return static_cast<std::int64_t>(size_of(dtype)); }

std::shared_ptr<std::byte> map_pages(std::int64_t bytes, int protection) {
  void* pages =
      mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(pages != MAP_FAILED, "could not map ", bytes, " bytes");
  return {static_cast<std::byte*>(pages), [bytes](std::byte* base) { munmap(base, bytes); }};
}

Dims strides_for(const Dims& sizes, Layout layout) {
  const int last = sizes.size() - 1;
  Dims order = sizes;  // The dimensions from the outermost in memory to the innermost.
  std::iota(&order[0], &order[0] + sizes.size(), 0);
  if (layout == Layout::token_major && last >= 2) {
    std::swap(order[1], order[2]);
  } else if (layout == Layout::transposed && last >= 1) {
    std::swap(order[last - 1], order[last]);
  }
  Dims strides = sizes;
  std::int64_t stride = layout == Layout::strided ? 2 : 1;
  for (int at = last; at >= 0; --at) {
    const auto dim = static_cast<int>(order[at]);
    const bool negative = layout == Layout::reversed || (layout == Layout::backwards && at < last);
    strides[dim] = negative ? -stride : stride;
    stride *= std::max<std::int64_t>(sizes[dim], 1);
    stride += layout == Layout::padded && at == last ? 3 : 0;
  }
  return strides;
}

}  // namespace

Tensor poisoned(DType dtype, const Dims& sizes, Layout layout) {
  const Dims strides = strides_for(sizes, layout);
  std::int64_t extent = bytes_of(dtype);
  std::int64_t first = 0;  // How far the first element lies above the lowest.
  for (int dim = 0; dim < sizes.size(); ++dim) {
    const std::int64_t reach = (sizes[dim] - 1) * std::abs(strides[dim]) * bytes_of(dtype);
    extent += reach;
    first += strides[dim] < 0 ? reach : 0;
  }
  if (std::ranges::count(sizes, 0) > 0) {
    extent = first = 0;
  }

  // Wide enough that a whole tile's overrun still lands in it.
  const std::int64_t page = sysconf(_SC_PAGESIZE);
  const std::int64_t guard = round_up(std::int64_t{1} << 18, page);
  const std::int64_t usable = round_up(extent, page);
  const auto pages = map_pages(guard + usable + guard, PROT_NONE);
  std::byte* begin = pages.get() + guard;
  require(usable == 0 || mprotect(begin, usable, PROT_READ | PROT_WRITE) == 0,
          "could not unprotect pages");
  std::memset(begin, kPoison, usable);
  const bool at_start = layout == Layout::after_guard || layout == Layout::reversed;
  return {begin + (at_start ? 0 : usable - extent) + first,
          dtype,
          sizes,
          {.strides = strides, .owner = pages}};
}

void poison(const Tensor& tensor) {
  const std::int64_t all_set = -1;
  tensor.copy_from(Tensor(&all_set, tensor.dtype(), {}).expand(tensor.sizes()));
}

bool is_poisoned(const Tensor& tensor) {
  if (tensor.numel() == 0) {
    return true;
  }
  const Span range = address_range(tensor);
  const auto* lowest = static_cast<const std::uint8_t*>(tensor.data()) +
                       (range.begin - reinterpret_cast<std::intptr_t>(tensor.data()));
  return std::count(lowest, lowest + range.size(), kPoison) == range.size();
}

Tensor guarded_copy(const Tensor& values, DType dtype, Layout layout) {
  Tensor copy = poisoned(dtype, values.sizes(), layout);
  copy.copy_from(values);
  return copy;
}

Tensor sparse_zeros(DType dtype, const Dims& sizes) {
  const std::int64_t bytes =
      std::accumulate(sizes.begin(), sizes.end(), bytes_of(dtype), std::multiplies());
  const auto pages = map_pages(bytes, PROT_READ | PROT_WRITE);
  return {pages.get(), dtype, sizes, {.owner = pages}};
}

}  // namespace flexattn::test
