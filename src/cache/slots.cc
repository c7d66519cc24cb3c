#include "cache/slots.h"

#include <algorithm>
#include <cmath>
#include <string_view>
#include <vector>

#include "cache/stamp.h"
#include "core/check.h"
#include "core/convert.h"
#include "core/math.h"
#include "core/operands.h"
#include "core/scalar.h"
#include "core/threads.h"

namespace flexattn {
namespace cache {
namespace {

// Enough work to be worth waking a thread for.
constexpr std::int64_t kElementsPerTask = std::int64_t{1} << 16;

enum class Direction { into_pages, out_of_pages };

// The keys' or the values' part of a call. It is skipped if `dense` is not defined.
struct Side {
  Named pages;
  Named scales;
  Named dense;
  KeyOffsets offsets = {};

  // Whether all of a head's rows share one scale, which a write then reads and does not set.
  bool has_fixed_scales() const {
    const Tensor& all = scales.tensor;
    const auto repeats = [&](int dim) { return all.size(dim) == 1 || all.stride(dim) == 0; };
    return dense.tensor.defined() && all.defined() && pages.tensor.dtype() == DType::fp8_e4m3 &&
           all.size(0) * all.size(2) > 1 && repeats(0) && repeats(2);
  }
};

Side key_side(const KeyValues& pages, const Tensor& k) {
  return {{"pages.k", pages.k}, {"pages.k_scales", pages.k_scales}, {"k", k}};
}
Side value_side(const KeyValues& pages, const Tensor& v) {
  return {{"pages.v", pages.v}, {"pages.v_scales", pages.v_scales}, {"v", v}};
}

std::int64_t slot_at(const Tensor& slots, std::int64_t token) {
  return load_int(slots.data(), slots.dtype(), token * slots.strides()[0]);
}

void check_host(Named named, int rank, std::string_view layout) {
  check_rank(named, rank, layout);
  check_on_host(named);
}

// `keys` gives the numbers of pages, heads and tokens in a page.
void check_side(const Side& side, const Tensor& keys, std::int64_t tokens) {
  const Tensor& pages = side.pages.tensor;
  const Dims rows = {keys.size(0), keys.size(1), keys.size(2)};
  check_host(side.pages, 4, "[pages, kv_heads, page_size, dim]");
  check_sizes(side.pages, {rows[0], rows[1], rows[2], pages.size(3)});
  if (has_row_scales(pages.dtype())) {
    check_host(side.scales, 3, "[pages, kv_heads, page_size]");
    check_sizes(side.scales, rows);
    require(side.scales.tensor.dtype() == DType::f32, side.scales.name, " must be f32, not ",
            side.scales.tensor.dtype());
  } else {
    require(is_stored_dtype(pages.dtype()), side.pages.name, " must be ", kStoredDTypes, ", not ",
            pages.dtype());
    require(!side.scales.tensor.defined(), side.scales.name,
            " goes with i8 and fp8_e4m3 only, but ", side.pages.name, " is ", pages.dtype());
  }
  check_host(side.dense, 3, "[tokens, kv_heads, dim]");
  check_sizes(side.dense, {tokens, rows[1], pages.size(3)});
  require(is_compute_dtype(side.dense.tensor.dtype()), side.dense.name,
          " must be f32, bf16 or f16, not ", side.dense.tensor.dtype());
}

void check_call(const KeyValues& pages, const Tensor& slots, const Side& keys, const Side& values) {
  check_host(keys.pages, 4, "[pages, kv_heads, page_size, dim]");
  check_host({"slots", slots}, 1, "[tokens]");
  require(is_integer(slots.dtype()), "slots must hold integers, not ", slots.dtype());
  for (const Side* side : {&keys, &values}) {
    if (side->dense.tensor.defined()) {
      check_side(*side, pages.k, slots.size(0));
    }
  }
  const std::int64_t capacity = pages.k.size(0) * pages.k.size(2);
  for (std::int64_t token = 0, tokens = slots.size(0); token < tokens; ++token) {
    const std::int64_t slot = slot_at(slots, token);
    require(slot >= -1 && slot < capacity, "slots[", token, "] is ", slot, ", but the pages have ",
            capacity, " slots");
  }
}

// Whether writing `pages.k` also writes all of `pages.v`.
bool is_latent(const KeyValues& pages) {
  const Tensor& k = pages.k;
  const Tensor& v = pages.v;
  if (!v.defined()) {
    return true;
  }
  if (v.rank() != 4 || v.dtype() != k.dtype() || v.size(3) > k.size(3) || v.numel() == 0) {
    return false;
  }
  for (int dim = 0; dim < 4; ++dim) {
    if ((dim < 3 && v.size(dim) != k.size(dim)) ||
        (v.size(dim) > 1 && v.stride(dim) != k.stride(dim))) {
      return false;
    }
  }
  const std::int64_t offset =
      reinterpret_cast<std::intptr_t>(v.data()) - reinterpret_cast<std::intptr_t>(k.data());
  const std::int64_t unit = has_blocks(k.dtype()) ? kBlockValues : 1;
  const std::int64_t step = bytes_of(k.dtype(), k.stride(3) * unit);
  return offset == 0 || (step != 0 && offset % step == 0 && offset / step > 0 &&
                         offset / step * unit + v.size(3) <= k.size(3));
}

// The scales that a write sets. It checks those that it reads.
Named written_scales(const Side& side) {
  static const Tensor none;
  if (!side.has_fixed_scales()) {
    return side.scales;
  }
  const Tensor& scales = side.scales.tensor;
  for (std::int64_t head = 0; head < scales.size(1); ++head) {
    const auto scale = load_as<float>(scales.data(), head * scales.stride(1));
    require(std::isnormal(scale) && scale > 0, side.scales.name,
            " is shared by all tokens, so it must be positive and finite, but is ", scale);
  }
  return {side.scales.name, none};
}

void check_write(const KeyValues& pages, const Tensor& slots, const Tensor& k, const Tensor& v) {
  const Side keys = key_side(pages, k);
  const Side values = value_side(pages, v);
  check_on_host(keys.dense);
  check_host(keys.pages, 4, "[pages, kv_heads, page_size, dim]");
  if (is_latent(pages)) {
    require(!v.defined(), "v must be omitted: the pages are latent, and store keys alone");
    require(!pages.v_scales.defined() || (pages.v_scales.data() == pages.k_scales.data() &&
                                          pages.v_scales.strides() == pages.k_scales.strides()),
            "the pages are latent, so pages.v_scales must be pages.k_scales");
  } else {
    require(v.defined() || pages.v.numel() == 0, "v is not defined, but the pages are not latent");
  }
  check_call(pages, slots, keys, values);
  if (v.defined()) {
    check_outputs({keys.pages, written_scales(keys), values.pages, written_scales(values)},
                  {keys.dense, values.dense, {"slots", slots}});
  } else {
    check_outputs({keys.pages, written_scales(keys)}, {keys.dense, {"slots", slots}});
  }
}

void check_distinct(const Tensor& slots) {
  thread_local std::vector<std::int64_t> sorted;
  sorted.resize(slots.size(0));
  for (std::int64_t token = 0; token < std::ssize(sorted); ++token) {
    sorted[token] = slot_at(slots, token);
  }
  if (const auto twice = repeated_slot(sorted)) {
    fail(ErrorCode::invalid_argument, "slot ", *twice, " is written twice");
  }
}

void find_offsets(const LayerAccess& access, Side& keys, Side& values) {
  for (Side* side : {&keys, &values}) {
    if (side->dense.tensor.defined()) {
      side->offsets = access.offsets_of(side->pages.tensor);
    }
  }
}

Line row_at(const Tensor& tensor, std::int64_t offset) {
  auto* data = static_cast<std::byte*>(const_cast<void*>(tensor.data()));
  return {data + bytes_of(tensor.dtype(), offset), tensor.dtype(), tensor.stride(-1)};
}

Line dense_row(const Tensor& dense, std::int64_t token, std::int64_t head) {
  return row_at(dense, token * dense.strides()[0] + head * dense.strides()[1]);
}

void look_for_offsets(const Side& keys, const Tensor& slots) {
  const KeyOffsets& offsets = keys.offsets;
  const Tensor& dense = keys.dense.tensor;
  const Converters& convert = converters();
  for (std::int64_t token = 0; token < slots.size(0) && dense.size(2) == offsets.dim; ++token) {
    const std::int64_t slot = slot_at(slots, token);
    const std::int64_t page = slot / offsets.page_size;
    const std::int64_t place = slot % offsets.page_size;
    if (slot >= 0 &&
        may_be_origin(offsets.by_page[page].first_position - offsets.by_page[page].start + place)) {
      for (std::int64_t head = 0; head < dense.size(1); ++head) {
        look_for_offset(convert, dense_row(dense, token, head), offsets, {page, place, head});
      }
    }
  }
}

void copy_tokens(Direction direction, const Side& side, const Tensor& slots, Span tokens) {
  const Tensor& pages = side.pages.tensor;
  const Tensor& scales = side.scales.tensor;
  const Tensor& dense = side.dense.tensor;
  if (dense.numel() == 0) {
    return;
  }
  const Converters& convert = converters();
  const KeyOffsets& offsets = side.offsets;
  const bool writing = direction == Direction::into_pages;
  const bool fixed_scales = side.has_fixed_scales();
  auto* all_scales = static_cast<float*>(const_cast<void*>(scales.data()));
  const std::int64_t heads = pages.size(1);
  const std::int64_t page_size = pages.size(2);
  const std::int64_t dim = dense.size(2);
  for (std::int64_t token = tokens.begin; token < tokens.end; ++token) {
    const std::int64_t slot = slot_at(slots, token);
    if (slot < 0) {
      continue;
    }
    const std::int64_t page = slot / page_size;
    const std::int64_t place = slot % page_size;
    for (std::int64_t head = 0; head < heads; ++head) {
      const auto row_in = [&](const Tensor& paged) {
        return page * paged.strides()[0] + head * paged.strides()[1] + place * paged.strides()[2];
      };
      const Line own = dense_row(dense, token, head);
      const Line stored = row_at(pages, row_in(pages));
      const float* offset = nullptr;
      if (offsets.defined()) {
        // A write to some of a key's channels keeps the offset that the others have.
        std::uint8_t& mark = offsets.marks_of(page, head)[place];
        if (writing && dim == offsets.dim) {
          mark =
              static_cast<std::uint8_t>(choose_offset(convert, own, offsets, {page, place, head}));
        }
        offset = mark <= offsets.count(page, head) ? offsets.offset(page, head, mark) : nullptr;
      }
      if (!writing) {
        convert.load_row(stored, own, dim, scales.defined() ? all_scales[row_in(scales)] : 1,
                         offset);
      } else if (fixed_scales) {
        convert.quantize(own, stored, dim, all_scales[row_in(scales)]);
      } else if (const float scale = convert.store_row(own, stored, dim, offset);
                 scales.defined()) {
        all_scales[row_in(scales)] = scale;
      }
    }
  }
}

void copy_all(Direction direction, const Side& keys, const Side& values, const Tensor& slots,
              const Execution& execution) {
  const int threads = thread_count(execution);
  const std::int64_t tokens = slots.size(0);
  const auto copy = [&](Span some) {
    copy_tokens(direction, keys, slots, some);
    copy_tokens(direction, values, slots, some);
  };
  const std::int64_t elements = keys.dense.tensor.numel() + values.dense.tensor.numel();
  if (elements < 2 * kElementsPerTask) {
    copy({0, tokens});
    return;
  }
  const std::int64_t per_task = ceil_div(kElementsPerTask, elements / tokens);
  parallel_for(execution.pool, threads, ceil_div(tokens, per_task), [&](std::int64_t task, int) {
    copy({task * per_task, std::min((task + 1) * per_task, tokens)});
  });
}

void write_checked(LayerAccess& access, const KeyValues& pages, const Tensor& slots,
                   const Tensor& k, const Tensor& v, const Execution& execution) {
  Side keys = key_side(pages, k);
  Side values = value_side(pages, v);
  find_offsets(access, keys, values);
  thread_count(execution);  // A bad one is refused before anything changes.
  const auto copy = [&] {
    if (keys.offsets.defined() && access.may_add_offsets()) {
      look_for_offsets(keys, slots);
    }
    copy_all(Direction::into_pages, keys, values, slots, execution);
  };
  if (access.has_owners()) {
    access.write(pages, slots, copy);
  } else {
    copy();
  }
}

}  // namespace

std::optional<std::int64_t> repeated_slot(std::span<std::int64_t> slots) {
  if (!std::ranges::is_sorted(slots)) {
    std::ranges::sort(slots);
  }
  const auto twice = std::adjacent_find(std::ranges::lower_bound(slots, 0), slots.end());
  return twice != slots.end() ? std::optional(*twice) : std::nullopt;
}

void write_distinct_slots(LayerAccess& access, const KeyValues& pages, const Tensor& slots,
                          const Tensor& k, const Tensor& v, const Execution& execution) {
  check_write(pages, slots, k, v);
  write_checked(access, pages, slots, k, v, execution);
}

void read_slots(LayerAccess& access, const KeyValues& pages, const Tensor& slots, const Tensor& k,
                const Tensor& v, const Execution& execution) {
  Side keys = key_side(pages, k);
  Side values = value_side(pages, v);
  check_call(pages, slots, keys, values);
  find_offsets(access, keys, values);
  check_outputs({keys.dense, values.dense},
                {keys.pages, keys.scales, values.pages, values.scales, {"slots", slots}});
  if (access.has_owners()) {
    access.start_reading();
    for (std::int64_t token = 0; token < slots.size(0); ++token) {
      if (const std::int64_t slot = slot_at(slots, token); slot >= 0) {
        access.check_written({slot, slot + 1});
      }
    }
  }
  copy_all(Direction::out_of_pages, keys, values, slots, execution);
}

}  // namespace cache

void write_slots(const KeyValues& pages, const Tensor& slots, const Tensor& k, const Tensor& v,
                 const Execution& execution) {
  guarded([&] {
    cache::LayerAccess access(pages);
    access.check_step(cache::step_of(slots));
    cache::check_write(pages, slots, k, v);
    cache::check_distinct(slots);
    cache::write_checked(access, pages, slots, k, v, execution);
  });
}

void read_slots(const KeyValues& pages, const Tensor& slots, const Tensor& k, const Tensor& v,
                const Execution& execution) {
  guarded([&] {
    cache::LayerAccess access(pages);
    access.check_step(cache::step_of(slots));
    cache::read_slots(access, pages, slots, k, v, execution);
  });
}

}  // namespace flexattn
