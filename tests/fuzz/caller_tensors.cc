// How a caller makes its tensors.

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "fuzz/caller.h"

namespace flexattn::fuzz {
namespace {

// A tensor with more elements than this repeats them, with strides of 0.
constexpr std::int64_t kMaxStored = 1 << 15;

constexpr std::uint32_t kPastTheDtypes = FLEXATTN_Q4_0 + 1;

// The bits of an element are (random & mask) | set: floats are in ±[0.5, 1), integers are small.
struct Format {
  std::size_t bytes;
  std::uint64_t mask;
  std::uint64_t set;
};

Format format_of(std::uint32_t dtype) {
  switch (dtype) {
    case FLEXATTN_F32:
      return {4, 0x807fffff, 0x3f000000};
    case FLEXATTN_BF16:
      return {2, 0x807f, 0x3f00};
    case FLEXATTN_F16:
      return {2, 0x83ff, 0x3800};
    case FLEXATTN_F64:
      return {8, 0x800fffffffffffff, 0x3fe0000000000000};
    case FLEXATTN_FP8_E4M3:
      return {1, 0x87, 0x30};
    case FLEXATTN_BOOL:
      return {1, 1, 0};
    case FLEXATTN_I8:
    case FLEXATTN_U8:
      return {1, 3, 0};
    case FLEXATTN_I16:
    case FLEXATTN_U16:
      return {2, 3, 0};
    case FLEXATTN_I32:
    case FLEXATTN_U32:
      return {4, 3, 0};
    default:
      return {8, 3, 0};
  }
}

bool has_elements(const Numbers& sizes) {
  return std::ranges::all_of(sizes, [](std::int64_t size) { return size > 0; });
}

}  // namespace

std::size_t element_bytes(std::uint32_t dtype) { return format_of(dtype).bytes; }

std::uint32_t Caller::float_dtype() { return between(FLEXATTN_F32, FLEXATTN_F16); }

flexattn_tensor Caller::tensor(std::uint32_t dtype, Numbers sizes, Use use) {
  return build(dtype, std::move(sizes), use, {});
}

flexattn_tensor Caller::integers(Numbers values, Numbers sizes) {
  if (!values.empty() && twist()) {
    std::int64_t& value = values[byte() % values.size()];
    value = one_in(2) ? hostile() : between(-2, 40);
  }
  if (sizes.empty()) {
    sizes = {std::ssize(values)};
  }
  return build(pick({FLEXATTN_I64, FLEXATTN_I32}), std::move(sizes), Use::input, values);
}

void Caller::spoil_shape(std::uint32_t& dtype, Numbers& sizes) {
  const int kind = sizes.empty() ? byte() % 2 : byte() % 5;
  const std::size_t dim = sizes.empty() ? 0 : byte() % sizes.size();
  if (kind == 0) {
    dtype = between(0, kPastTheDtypes);
  } else if (kind == 1) {
    sizes.resize(between(0, FLEXATTN_MAX_RANK), 1);
  } else if (kind == 2) {
    sizes[dim] = between(0, 4);
  } else {
    sizes[dim] = pick<std::int64_t>({-1, 1LL << 32, 1LL << 40, 1LL << 55, 1LL << 62});
    if (kind == 4) {
      sizes[byte() % sizes.size()] = 0;
    }
  }
}

// Row-major, or with another order of dimensions, gaps, or steps backwards.
Numbers Caller::lay_out(const Numbers& sizes) {
  const int rank = static_cast<int>(sizes.size());
  const int layout = byte();
  const bool plain = layout < 128 || rank == 0;
  std::vector<int> order(rank);
  for (int i = 0; i < rank; ++i) {
    order[i] = rank - 1 - i;
  }
  if (!plain) {
    std::swap(order[layout % 4 % rank], order[layout / 4 % 4 % rank]);
  }
  Numbers strides(rank);
  std::int64_t stride = !plain && layout >= 240 ? 2 : 1;
  for (const int dim : order) {
    if (sizes[dim] > kMaxStored / stride) {
      continue;
    }
    strides[dim] = !plain && (layout & 32) != 0 && dim == layout % rank ? -stride : stride;
    stride = stride * std::max<std::int64_t>(sizes[dim], 1) + (!plain && (layout & 16) != 0);
  }
  if (rank > 0 && twist()) {
    const int dim = byte() % rank;
    const bool reaches_nothing = sizes[dim] == 1 || !has_elements(sizes);
    strides[dim] = reaches_nothing ? hostile() : sizes[dim] <= kMaxStored ? between(-1, 2) : 0;
  }
  return strides;
}

// New memory or, at a twist, that of another tensor of the step.
void* Caller::place(std::size_t bytes, std::uint32_t dtype, Use use) {
  Format format = format_of(dtype);
  if (twist()) {
    const int choice = byte();
    int skipped = choice / 3 % 8;
    for (std::size_t i = buffers_.size(); choice % 3 == 0 && i-- > first_of_step_;) {
      Buffer& other = buffers_[i];
      if (other.holds_tensor && other.bytes >= bytes && skipped-- == 0) {
        other.use = std::max(other.use, use);
        return other.data;
      }
    }
    format = {format.bytes, choice % 3 == 1 ? ~std::uint64_t{0} : 0, 0};
  }
  auto* data = static_cast<char*>(copy(nullptr, bytes, use));
  buffers_.back().holds_tensor = true;
  for (std::size_t width = format.bytes * 8; width < 64; width *= 2) {
    format.mask |= format.mask << width;
    format.set |= format.set << width;
  }
  std::vector<std::uint64_t> words(bytes / 8 + 1);
  for (std::uint64_t& word : words) {
    word = (random_.next() & format.mask) | format.set;
  }
  return std::memcpy(data, words.data(), bytes);
}

void Caller::spoil_descriptor(flexattn_tensor& tensor) {
  switch (between(0, 8)) {
    case 0:
      tensor = {};
      break;
    case 1:
      tensor.data = nullptr;
      break;
    case 2:
      tensor.data = static_cast<char*>(tensor.data) + (element_bytes(tensor.dtype) > 1 ? 1 : 0);
      break;
    case 3:
      tensor.flags |= pick<std::uint64_t>({FLEXATTN_READ_ONLY, 4, 1ULL << 63});
      break;
    case 4:
      tensor.rank = pick({FLEXATTN_MAX_RANK + 1U, 1U << 31, ~0U});
      break;
    case 5:
      // No machine has this GPU.
      tensor.device = pick<std::uint32_t>({FLEXATTN_DEVICE_CUDA, FLEXATTN_DEVICE_CUDA, 2, ~0U});
      tensor.device_index = pick({1 << 20, -2});
      break;
    case 6:
      tensor.flags |= FLEXATTN_STRIDED;
      tensor.strides[0] = pick({std::int64_t{1} << 57, INT64_MAX, INT64_MIN});
      break;
    case 7:
      tensor.dtype = pick({0U, kPastTheDtypes, ~0U});
      break;
    default:
      tensor.flags = 0;
      tensor.strides[0] = 1;
  }
}

flexattn_tensor Caller::build(std::uint32_t dtype, Numbers sizes, Use use, const Numbers& values) {
  if (twist()) {
    spoil_shape(dtype, sizes);
  }
  const Numbers strides = lay_out(sizes);
  const auto bytes = static_cast<std::int64_t>(element_bytes(dtype));
  flexattn_tensor tensor{};
  tensor.dtype = dtype;
  tensor.rank = sizes.size();
  std::ranges::copy(sizes, tensor.sizes);

  // In elements, from the one at index 0.
  std::int64_t lowest = 0;
  std::int64_t highest = -1;
  bool row_major = has_elements(sizes);
  if (has_elements(sizes)) {
    highest = 0;
    for (std::size_t dim = sizes.size(); dim-- > 0;) {
      row_major = row_major && strides[dim] == highest + 1;
      (strides[dim] < 0 ? lowest : highest) += strides[dim] * (sizes[dim] - 1);
    }
  }
  if (!row_major) {
    std::ranges::copy(strides, tensor.strides);
    tensor.flags = FLEXATTN_STRIDED;
    has_strides_ = true;
  }
  auto* data = static_cast<char*>(place((highest - lowest + 1) * bytes, dtype, use));
  data -= lowest * bytes;
  tensor.data = data;
  for (std::int64_t i = 0; highest >= 0 && i < std::ssize(values); ++i) {
    std::int64_t offset = 0;
    for (std::int64_t dim = std::ssize(sizes), rest = i; dim-- > 0; rest /= sizes[dim]) {
      offset += rest % sizes[dim] * strides[dim];
    }
    std::memcpy(data + offset * bytes, &values[i], bytes);
  }

  const flexattn_release_function release = [](void* live) { --*static_cast<int*>(live); };
  if (random_.one_in(16)) {
    auto** owner = result<flexattn_owner*>();
    if (FLEXATTN_CALL(*this, owner_create, release, static_cast<void*>(&live_owners_), owner)) {
      tensor.owner = owners_.emplace_back(*owner);
      ++live_owners_;
    }
  }
  if (twist()) {
    spoil_descriptor(tensor);
  }
  return tensor;
}

}  // namespace flexattn::fuzz
