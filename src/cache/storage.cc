#include "cache/storage.h"

#include <algorithm>
#include <array>
#include <functional>
#include <limits>
#include <memory>
#include <string_view>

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
  const DType v_dtype = options.v_dtype.value_or(options.dtype);
  for (const auto& [dtype, dim] :
       {std::pair(options.dtype, options.qk_dim), std::pair(v_dtype, v_dim)}) {
    require(is_stored_dtype(dtype), "a cache stores ", kStoredDTypes, ", not ", dtype);
    require(!has_blocks(dtype) || dim % kBlockValues == 0, "a cache of ", dtype,
            " needs a head size that is a multiple of 32, not ", dim);
  }
  require(!options.latent || v_dtype == options.dtype, "latent values are a slice of the ",
          options.dtype, " keys, so v_dtype cannot be ", v_dtype);
  require(!options.groups.empty(), "a cache needs at least one group of layers");

  std::int64_t layers = 0;
  double layer_pages = 0;
  for (const LayerGroup& group : options.groups) {
    check_size("a group's number of layers", std::ssize(group.layers));
    check_size("a group's number of pages", group.pages);
    require(group.window.value_or(1) > 0, "a window must be positive, but one is ",
            group.window.value_or(1));
    require(group.first_tokens >= 0 && group.first_tokens <= kMaxSize,
            "first_tokens must be from 0 to ", kMaxSize, ", but is ", group.first_tokens);
    layers += std::ssize(group.layers);
    layer_pages += static_cast<double>(group.layers.size()) * static_cast<double>(group.pages);
  }
  const std::int64_t row =
      bytes_of(options.dtype, options.qk_dim) + (options.latent ? 0 : bytes_of(v_dtype, v_dim));
  const double bytes = layer_pages * static_cast<double>(options.kv_heads * options.page_size) *
                       static_cast<double>(row);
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
// Where heads come first, the same goes for a page's part of every head.
std::int64_t outer_step(DType dtype, std::int64_t elements) {
  constexpr std::int64_t kCacheWay = 64 << 10;
  if (bytes_of(dtype, elements) % kCacheWay != 0) {
    return elements;
  }
  return elements + (has_blocks(dtype) ? kBlockValues * kBlockValues
                                       : std::int64_t{kCacheLine} / bytes_of(dtype, 1));
}

// Places the layers from `base` on and returns their size. With a null `base` it only counts.
std::size_t lay_out(const KvCacheOptions& options, const std::vector<int>& groups_of_layers,
                    bool by_head, std::byte* base, const std::shared_ptr<const void>& owner,
                    std::vector<KeyValues>& layers) {
  Arena arena(base);
  const std::int64_t v_dim = options.v_dim.value_or(options.qk_dim);
  const DType v_dtype = options.v_dtype.value_or(options.dtype);
  for (const int group : groups_of_layers) {
    const Dims rows = {options.groups[group].pages, options.kv_heads, options.page_size};
    const auto take = [&](DType dtype, std::int64_t dim) {
      const int outer = by_head ? 1 : 0;
      const std::int64_t step = outer_step(dtype, rows[1 - outer] * rows[2] * dim);
      void* data = arena.take<std::byte>(rows[outer] * bytes_of(dtype, step));
      Dims strides = {rows[2] * dim, rows[2] * dim, dim, 1};
      strides[outer] = step;
      return base != nullptr ? Tensor(data, dtype, {rows[0], rows[1], rows[2], dim},
                                      {.strides = strides, .owner = owner})
                             : Tensor();
    };
    const auto take_scales = [&](DType dtype) {
      const Tensor scales = has_row_scales(dtype) ? take(DType::f32, 1) : Tensor();
      return scales.defined() ? scales.select(3, 0) : scales;
    };
    KeyValues layer{.k = take(options.dtype, options.qk_dim),
                    .k_scales = take_scales(options.dtype)};
    if (!options.latent) {
      layer.v = take(v_dtype, v_dim);
      layer.v_scales = take_scales(v_dtype);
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

// One of a layer's tensors. A head's part of a page has a row or a scale for each token.
class PagedRows {
 public:
  explicit PagedRows(const Tensor& paged)
      : data_(static_cast<std::byte*>(paged.mutable_data())),
        heads_(paged.size(1)),
        page_size_(paged.size(2)),
        page_bytes_(bytes_of(paged.dtype(), paged.stride(0))),
        head_bytes_(bytes_of(paged.dtype(), paged.stride(1))),
        row_bytes_(bytes_of(paged.dtype(), paged.stride(2))) {}

  std::int64_t heads() const { return heads_; }
  // One head's rows for slots in one page.
  std::span<std::byte> of(std::int64_t head, Span slots) const {
    return {data_ + slots.begin / page_size_ * page_bytes_ + head * head_bytes_ +
                slots.begin % page_size_ * row_bytes_,
            static_cast<std::size_t>(slots.size() * row_bytes_)};
  }

 private:
  std::byte* data_;
  std::int64_t heads_;
  std::int64_t page_size_;
  std::int64_t page_bytes_;
  std::int64_t head_bytes_;
  std::int64_t row_bytes_;
};

// Null for those that the layer lacks, or that are views of another.
std::array<const Tensor*, 4> tensors_of(const KeyValues& layer, bool latent) {
  return {&layer.k, layer.k_scales.defined() ? &layer.k_scales : nullptr,
          latent ? nullptr : &layer.v,
          layer.v_scales.defined() && !latent ? &layer.v_scales : nullptr};
}

// A signalling NaN in bf16, and a NaN in f16 and, twice over, in f32. That makes a block's scale
// NaN too. Rows of 8-bit codes have no such value, so they become zeros and their scales are the
// blanks.
constexpr std::uint16_t kBlank = 0x7FA5;

std::span<std::uint16_t> halves_of(std::span<std::byte> bytes) {
  return {reinterpret_cast<std::uint16_t*>(bytes.data()), bytes.size() / 2};
}

std::span<std::uint8_t> marks_of(const KeyOffsets& offsets, std::int64_t head, Span slots) {
  return {offsets.marks_of(slots.begin / offsets.page_size, head) + slots.begin % offsets.page_size,
          static_cast<std::size_t>(slots.size())};
}

}  // namespace

std::size_t Storage::bytes_needed(const KvCacheOptions& options) {
  std::vector<KeyValues> none;
  return lay_out(options, check_options(options), false, nullptr, nullptr, none) + kCacheLine - 1;
}

Storage::Storage(const KvCacheOptions& options)
    : options_(options), groups_of_layers_(check_options(options)) {
  const std::size_t bytes = bytes_needed(options);
  std::shared_ptr<std::byte> own;
  std::byte* base = nullptr;
  if (options.memory.data() == nullptr) {
    const bool large = bytes >= kLeastForHugePages;
    nodes_ = large ? NodeSet::for_memory() : NodeSet();
    const std::size_t size =
        lay_out(options, groups_of_layers_, nodes_.spreads(), nullptr, nullptr, layers_);
    // If heads come first, the first token makes a huge page resident in each.
    const std::size_t heads = groups_of_layers_.size() * options.kv_heads;
    own =
        map_memory(size, nodes_.spreads() ? size / heads >= kLeastForHugePages : large, "a cache");
    base = own.get();
  } else {
    require(options.memory.size() >= bytes, "the cache needs ", bytes,
            " bytes, but its memory has ", options.memory.size());
    base = align_up(options.memory.data(), kCacheLine);
  }
  const std::size_t used =
      lay_out(options, groups_of_layers_, nodes_.spreads(), base, own, layers_);
  place_layers();
  addresses_ =
      Span{0, static_cast<std::int64_t>(used)}.shifted(reinterpret_cast<std::intptr_t>(base));

  if (options.center_keys && !is_compute_dtype(options.dtype) &&
      options.qk_dim <= kMostCenteredDim) {
    std::int64_t marks = 0;
    for (const int group : groups_of_layers_) {
      first_marks_.push_back(marks);
      marks += options.groups[group].pages * options.kv_heads * options.page_size;
    }
    marks_ = map_memory(marks, false, "a cache");
    for (const LayerGroup& group : options.groups) {
      page_offsets_.emplace_back(group.pages);
    }
  }
}

void Storage::place_layers() const {
  for (int layer = 0; nodes_.spreads() && layer < layers(); ++layer) {
    const Placement where = placement(group_of(layer));
    for (const Tensor* tensor : tensors_of(layers_[layer], options_.latent)) {
      const auto memory_of = [&](std::int64_t index) {
        const Span slots =
            Span{0, options_.page_size}.shifted(index % where.pages * options_.page_size);
        return PagedRows(*tensor).of(index / where.pages, slots);
      };
      for (int part = 0; tensor != nullptr && part < nodes_.size(); ++part) {
        if (const Span own{where.first_of(part), where.first_of(part + 1)}; !own.empty()) {
          const std::span<std::byte> last = memory_of(own.end - 1);
          place_memory({memory_of(own.begin).data(), last.data() + last.size()}, nodes_[part]);
        }
      }
    }
  }
}

void Storage::give_back(int group, Span pages) const {
  if (pages.empty() || options_.memory.data() != nullptr) {
    return;
  }
  const Span first = Span{0, options_.page_size}.shifted(pages.begin * options_.page_size);
  const Span last = first.shifted((pages.size() - 1) * options_.page_size);
  // If heads come first, each has a stretch of its own.
  const std::int64_t together = nodes_.spreads() ? 1 : options_.kv_heads;
  for (const int layer : options_.groups[group].layers) {
    for (const Tensor* tensor : tensors_of(layers_[layer], options_.latent)) {
      for (std::int64_t head = 0; tensor != nullptr && head < options_.kv_heads; head += together) {
        const PagedRows rows(*tensor);
        const std::span<std::byte> end = rows.of(head + together - 1, last);
        discard_memory({rows.of(head, first).data(), end.data() + end.size()});
      }
    }
  }
}

KeyOffsets Storage::key_offsets(int layer) const {
  if (!centers_keys()) {
    return {};
  }
  return {.by_page = page_offsets_[group_of(layer)].data(),
          .marks = reinterpret_cast<std::uint8_t*>(marks_.get()) + first_marks_[layer],
          .layer = layer,
          .heads = options_.kv_heads,
          .page_size = options_.page_size,
          .dim = options_.qk_dim};
}

void Storage::for_bytes(int layer, Span slots,
                        const std::function<void(std::span<std::byte>)>& visit) const {
  for (const Tensor* tensor : tensors_of(layers_[layer], options_.latent)) {
    for (std::int64_t head = 0; tensor != nullptr && head < options_.kv_heads; ++head) {
      visit(PagedRows(*tensor).of(head, slots));
    }
  }
  for (std::int64_t head = 0; centers_keys() && head < options_.kv_heads; ++head) {
    visit(std::as_writable_bytes(marks_of(key_offsets(layer), head, slots)));
  }
}

std::int64_t Storage::slot_bytes() const {
  std::int64_t bytes = 0;
  for_bytes(0, {0, 1}, [&](std::span<std::byte> run) { bytes += std::ssize(run); });
  return bytes;
}

int Storage::layer_at(const void* address) const {
  const auto after = std::ranges::upper_bound(layers_, address, std::less(),
                                              [](const KeyValues& each) { return each.k.data(); });
  return static_cast<int>(after - layers_.begin()) - 1;
}

void Storage::blank(int layer, Span slots) {
  for (std::int64_t head = 0; centers_keys() && !slots.empty() && head < options_.kv_heads;
       ++head) {
    std::ranges::fill(marks_of(key_offsets(layer), head, slots), 0);
  }
  for (const Tensor* tensor : tensors_of(layers_[layer], options_.latent)) {
    if (tensor == nullptr || slots.empty()) {
      continue;
    }
    const PagedRows rows(*tensor);
    for (std::int64_t head = 0; head < rows.heads(); ++head) {
      if (has_row_scales(tensor->dtype())) {
        std::ranges::fill(rows.of(head, slots), std::byte{0});
      } else {
        std::ranges::fill(halves_of(rows.of(head, slots)), kBlank);
      }
    }
  }
}

std::optional<std::int64_t> Storage::first_blank(int layer, Span slots) const {
  std::optional<std::int64_t> found;
  for (const Tensor* tensor : tensors_of(layers_[layer], options_.latent)) {
    if (tensor == nullptr || has_row_scales(tensor->dtype())) {
      continue;
    }
    const PagedRows rows(*tensor);
    for (std::int64_t head = 0; head < rows.heads() && !slots.empty(); ++head) {
      const std::span<const std::uint16_t> halves = halves_of(rows.of(head, slots));
      const std::size_t width = halves.size() / slots.size();
      for (std::int64_t i = 0; i < slots.size(); ++i) {
        if (std::ranges::all_of(halves.subspan(i * width, width),
                                [](std::uint16_t half) { return half == kBlank; })) {
          found = slots.end = slots.begin + i;
        }
      }
    }
  }
  return found;
}

void Storage::copy(int group, std::int64_t from, std::int64_t to, std::int64_t count) {
  for (const int layer : options_.groups[group].layers) {
    for (std::int64_t head = 0; centers_keys() && head < options_.kv_heads; ++head) {
      std::ranges::copy(marks_of(key_offsets(layer), head, {from, from + count}),
                        marks_of(key_offsets(layer), head, {to, to + count}).begin());
    }
    for (const Tensor* tensor : tensors_of(layers_[layer], options_.latent)) {
      if (tensor == nullptr) {
        continue;
      }
      const PagedRows rows(*tensor);
      for (std::int64_t head = 0; head < rows.heads(); ++head) {
        std::ranges::copy(rows.of(head, {from, from + count}),
                          rows.of(head, {to, to + count}).begin());
      }
    }
  }
}

}  // namespace flexattn::cache
