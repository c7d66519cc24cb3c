#include "cache/storage.h"

#include <cstring>
#include <limits>
#include <memory>
#include <string_view>

#include "cache/rows.h"
#include "core/check.h"
#include "core/mapping.h"
#include "core/math.h"
#include "core/memory.h"
#include "core/scalar.h"

namespace flexattn::cache {
namespace {

constexpr std::int64_t kMaxSize = std::numeric_limits<std::int32_t>::max();
constexpr double kMaxBytes = 0x1p48;
constexpr std::size_t kHugePage = std::size_t{2} << 20;
// The first token makes a huge page resident in each of a layer's tensors: too much for a small
// cache.
constexpr std::size_t kLeastForHugePages = 16 * kHugePage;

void check_size(std::string_view name, std::int64_t size) {
  require(size > 0, name, " must be positive, but is ", size);
  if (size > kMaxSize) {
    fail(ErrorCode::limit_exceeded, name, " is ", size, ", past the limit of ", kMaxSize);
  }
}

// Checks the options, and returns each layer's group.
std::vector<int> check_options(const KvCacheOptions& options) {
  const std::int64_t v_dim = options.v_dim.value_or(options.qk_dim);
  check_size("kv_heads", options.kv_heads);
  check_size("qk_dim", options.qk_dim);
  check_size("v_dim", v_dim);
  check_size("page_size", options.page_size);
  require(!options.latent || v_dim <= options.qk_dim, "latent values are a slice of the keys, but ",
          "v_dim is ", v_dim, " and qk_dim is ", options.qk_dim);
  require(is_compute_dtype(options.dtype) || is_quantized(options.dtype),
          "a cache stores f32, bf16, f16, i8 or fp8_e4m3, not ", options.dtype);
  require(!options.groups.empty(), "a cache needs at least one group of layers");

  std::int64_t layers = 0;
  double layer_pages = 0;
  for (const LayerGroup& group : options.groups) {
    check_size("a group's number of layers", std::ssize(group.layers));
    check_size("a group's number of pages", group.pages);
    require(group.window.value_or(1) > 0, "a window must be positive, but one is ",
            group.window.value_or(1));
    layers += std::ssize(group.layers);
    layer_pages += static_cast<double>(group.layers.size()) * static_cast<double>(group.pages);
  }
  const std::int64_t row = options.qk_dim + (options.latent ? 0 : v_dim);
  const double bytes = layer_pages * static_cast<double>(options.kv_heads * options.page_size) *
                       static_cast<double>(row * size_of(options.dtype));
  if (bytes > kMaxBytes) {
    fail(ErrorCode::limit_exceeded, "a cache of ", bytes, " bytes is past the limit of 2^48");
  }

  std::vector<int> groups(layers, -1);
  for (int group = 0; group < std::ssize(options.groups); ++group) {
    for (const int layer : options.groups[group].layers) {
      require(layer >= 0 && layer < layers, "the groups have ", layers,
              " layers, which are numbered from 0, but one is layer ", layer);
      require(groups[layer] < 0, "layer ", layer, " is named twice");
      groups[layer] = group;
    }
  }
  return groups;
}

// A head's part of every page would fall in the same sets of L2 if pages were whole ways apart.
std::int64_t page_step(std::int64_t bytes) {
  constexpr std::int64_t kCacheWay = 64 << 10;
  return bytes + (bytes % kCacheWay == 0 ? std::int64_t{kCacheLine} : 0);
}

// Places the layers from `base` on and returns their size. With a null `base` it only counts.
std::size_t lay_out(const KvCacheOptions& options, const std::vector<int>& groups_of_layers,
                    std::byte* base, const std::shared_ptr<const void>& owner,
                    std::vector<KeyValues>& layers) {
  Arena arena(base);
  const std::int64_t v_dim = options.v_dim.value_or(options.qk_dim);
  for (const int group : groups_of_layers) {
    const Dims rows = {options.groups[group].pages, options.kv_heads, options.page_size};
    const auto take = [&](DType dtype, std::int64_t dim) {
      const auto element = static_cast<std::int64_t>(size_of(dtype));
      const std::int64_t step = page_step(rows[1] * rows[2] * dim * element);
      void* data = arena.take<std::byte>(rows[0] * step);
      const Dims strides = {step / element, rows[2] * dim, dim, 1};
      return base != nullptr ? Tensor(data, dtype, {rows[0], rows[1], rows[2], dim},
                                      {.strides = strides, .owner = owner})
                             : Tensor();
    };
    const auto take_scales = [&] {
      const Tensor scales = is_quantized(options.dtype) ? take(DType::f32, 1) : Tensor();
      return scales.defined() ? scales.select(3, 0) : scales;
    };
    KeyValues layer{.k = take(options.dtype, options.qk_dim), .k_scales = take_scales()};
    if (!options.latent) {
      layer.v = take(options.dtype, v_dim);
      layer.v_scales = take_scales();
    } else if (base != nullptr) {
      layer.v = layer.k.slice(3, 0, v_dim);
      layer.v_scales = layer.k_scales;
    }
    if (base != nullptr) {
      layers.push_back(layer);
    }
  }
  return arena.used();
}

std::byte* align_up(std::byte* address, std::size_t alignment) {
  return address + (alignment - reinterpret_cast<std::uintptr_t>(address) % alignment) % alignment;
}

// Each page of `paged` is row-major, and holds a row or a scale for each token and head.
void copy_rows(const Tensor& paged, std::int64_t from, std::int64_t to, std::int64_t count) {
  if (!paged.defined()) {
    return;
  }
  const std::int64_t heads = paged.size(1);
  const std::int64_t page_size = paged.size(2);
  const auto element = static_cast<std::int64_t>(size_of(paged.dtype()));
  const std::int64_t bytes = paged.stride(2) * element;
  const auto first_row = [&](std::int64_t slot) {
    return static_cast<std::byte*>(paged.mutable_data()) +
           slot / page_size * paged.stride(0) * element + slot % page_size * bytes;
  };
  const std::byte* source = first_row(from);
  std::byte* target = first_row(to);
  for (std::int64_t head = 0; head < heads; ++head) {
    std::memcpy(target + head * page_size * bytes, source + head * page_size * bytes,
                count * bytes);
  }
}

}  // namespace

std::size_t Storage::bytes_needed(const KvCacheOptions& options) {
  std::vector<KeyValues> none;
  return lay_out(options, check_options(options), nullptr, nullptr, none) + kCacheLine - 1;
}

Storage::Storage(const KvCacheOptions& options)
    : options_(options), groups_of_layers_(check_options(options)) {
  const std::size_t bytes = bytes_needed(options);
  if (options.memory.data() == nullptr) {
    const std::shared_ptr<std::byte> memory =
        map_memory(bytes, bytes >= kLeastForHugePages, "a cache");
    lay_out(options, groups_of_layers_, memory.get(), memory, layers_);
  } else {
    require(options.memory.size() >= bytes, "the cache needs ", bytes,
            " bytes, but its memory has ", options.memory.size());
    lay_out(options, groups_of_layers_, align_up(options.memory.data(), kCacheLine), nullptr,
            layers_);
  }
}

void Storage::copy(int group, std::int64_t from, std::int64_t to, std::int64_t count) {
  for (const int index : options_.groups[group].layers) {
    const KeyValues& layer = layers_[index];
    copy_rows(layer.k, from, to, count);
    copy_rows(layer.k_scales, from, to, count);
    if (!options_.latent) {
      copy_rows(layer.v, from, to, count);
      copy_rows(layer.v_scales, from, to, count);
    }
  }
}

}  // namespace flexattn::cache
