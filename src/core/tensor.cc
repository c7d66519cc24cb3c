#include "flexattn/tensor.h"

#include <algorithm>
#include <cstring>

#include "core/check.h"
#include "core/copy.h"
#include "core/mapping.h"
#include "core/memory.h"
#include "core/overlap.h"
#include "core/scalar.h"

namespace flexattn {
namespace {

// Element counts and extents stay below this, so that byte offsets cannot overflow.
constexpr double kMaxExtent = 0x1p56;

// Also checks the sizes.
Dims row_major_strides(const Dims& sizes) {
  Dims strides = sizes;
  std::int64_t stride = 1;
  for (int dim = sizes.size() - 1; dim >= 0; --dim) {
    require(sizes[dim] >= 0, "tensor sizes ", sizes, " are negative");
    if (static_cast<double>(stride) * static_cast<double>(sizes[dim]) > kMaxExtent) {
      fail(ErrorCode::limit_exceeded, "tensor sizes ", sizes, " are past 2^56 elements");
    }
    strides[dim] = stride;
    stride *= std::max<std::int64_t>(sizes[dim], 1);
  }
  return strides;
}

std::int64_t product(const Dims& sizes) {
  std::int64_t count = 1;
  for (const std::int64_t size : sizes) {
    count *= size;
  }
  return count;
}

void require_host(const Tensor& tensor) {
  require(tensor.defined(), "the tensor is not defined");
  require(tensor.device().type == DeviceType::cpu, "a host tensor is needed, but this one is on ",
          tensor.device());
}

std::int64_t offset_of(const Tensor& tensor, const Dims& index) {
  require_host(tensor);
  bool inside = index.size() == tensor.rank();
  std::int64_t offset = 0;
  for (int dim = 0; inside && dim < index.size(); ++dim) {
    inside = index[dim] >= 0 && index[dim] < tensor.sizes()[dim];
    offset += inside ? index[dim] * tensor.strides()[dim] : 0;
  }
  require(inside, "index ", index, " is outside a tensor of sizes ", tensor.sizes());
  return offset;
}

Tensor checked(Tensor view) {
  check_blocks(view);
  return view;
}

}  // namespace

Dims::Dims(std::span<const std::int64_t> values) {
  for (const std::int64_t value : values) {
    push_back(value);
  }
}

void Dims::push_back(std::int64_t value) {
  if (size_ == kMaxRank) {
    fail(ErrorCode::limit_exceeded, "a tensor has at most ", kMaxRank, " dimensions");
  }
  values_[size_++] = value;
}

std::string to_string(const Dims& dims) {
  return guarded([&] {
    std::string text = "[";
    for (int i = 0; i < dims.size(); ++i) {
      text += concat(i == 0 ? "" : ", ", dims[i]);
    }
    return text + "]";
  });
}

std::string to_string(Device device) {
  if (device.type == DeviceType::cpu) {
    return "cpu";
  }
  return device.index < 0 ? "cuda" : concat("cuda:", device.index);
}

Tensor::Tensor(void* data, DType dtype, const Dims& sizes, ViewOptions options)
    : data_(data),
      sizes_(sizes),
      strides_(row_major_strides(sizes)),
      owner_(std::move(options.owner)),
      device_(options.device),
      dtype_(dtype),
      defined_(true),
      writable_(true) {
  if (!options.strides.empty()) {
    require(options.strides.size() == rank(), "strides ", options.strides, " do not match sizes ",
            sizes);
    double extent = 0;
    for (int dim = 0; dim < rank(); ++dim) {
      extent += std::abs(static_cast<double>(options.strides[dim])) *
                static_cast<double>(std::max<std::int64_t>(sizes[dim], 1));
    }
    if (extent > kMaxExtent) {
      fail(ErrorCode::limit_exceeded, "sizes ", sizes, " with strides ", options.strides,
           " reach past 2^56 elements");
    }
    strides_ = options.strides;
  }
  require(data != nullptr || numel() == 0, "a tensor of sizes ", sizes, " has a null pointer");
  const std::size_t alignment = has_blocks(dtype) ? alignof(Q8Block) : size_of(dtype);
  require(reinterpret_cast<std::uintptr_t>(data) % alignment == 0, "a tensor of dtype ", dtype,
          " must be aligned to ", alignment, " bytes");
  check_blocks(*this);
}

Tensor::Tensor(const void* data, DType dtype, const Dims& sizes, ViewOptions options)
    : Tensor(const_cast<void*>(data), dtype, sizes, std::move(options)) {
  writable_ = false;
}

Tensor Tensor::empty(DType dtype, const Dims& sizes) {
  const Dims strides = row_major_strides(sizes);
  // From this size on, malloc maps fresh memory too. Kernels stream huge pages faster.
  constexpr std::int64_t kLeastMapped = std::int64_t{32} << 20;
  const std::int64_t bytes = bytes_of(dtype, product(sizes));
  const auto memory = bytes < kLeastMapped ? allocate(bytes) : map_memory(bytes, true, "a tensor");
  return {memory.get(), dtype, sizes, {.strides = strides, .owner = memory}};
}

Tensor Tensor::zeros(DType dtype, const Dims& sizes) {
  Tensor result = empty(dtype, sizes);
  std::memset(result.data_, 0, bytes_of(dtype, result.numel()));
  return result;
}

std::int64_t Tensor::numel() const { return defined_ ? product(sizes_) : 0; }

bool Tensor::is_contiguous() const {
  const Dims dense = row_major_strides(sizes_);
  for (int dim = 0; dim < rank(); ++dim) {
    if (sizes_[dim] > 1 && strides_[dim] != dense[dim]) {
      return numel() == 0;
    }
  }
  return true;
}

void* Tensor::mutable_data() const { return checked_data(dtype_, true); }

void* Tensor::checked_data(DType dtype, bool for_writing) const {
  require(defined_, "the tensor is not defined");
  require(dtype == dtype_, "the tensor holds ", dtype_, ", not ", dtype);
  require(writable_ || !for_writing, "the tensor is a view of const memory");
  return data_;
}

int Tensor::wrap_dim(int dim) const {
  require(dim >= -rank() && dim < rank(), "a tensor of sizes ", sizes_, " has no dimension ", dim);
  return dim < 0 ? dim + rank() : dim;
}

Tensor Tensor::slice(int dim, std::int64_t begin, std::int64_t end, std::int64_t step) const {
  dim = wrap_dim(dim);
  require(0 <= begin && begin <= end && end <= sizes_[dim] && step > 0, "cannot slice [", begin,
          ", ", end, ") with step ", step, " from dimension ", dim, " of sizes ", sizes_);
  require(!has_blocks(dtype_) || dim + 1 < rank() || begin % kBlockValues == 0, "a slice of ",
          dtype_, " must begin at a multiple of 32 in the last dimension, not at ", begin);
  Tensor result = *this;
  result.sizes_[dim] = ceil_div(end - begin, step);
  result.strides_[dim] *= result.sizes_[dim] > 1 ? step : 1;
  if (result.numel() > 0) {
    result.data_ = static_cast<char*>(data_) + bytes_of(dtype_, begin * strides_[dim]);
  }
  return checked(std::move(result));
}

Tensor Tensor::select(int dim, std::int64_t index) const {
  dim = wrap_dim(dim);
  require(index >= 0 && index < sizes_[dim], "cannot select ", index, " from dimension ", dim,
          " of sizes ", sizes_);
  Tensor result = slice(dim, index, index + 1);
  result.sizes_ = {};
  result.strides_ = {};
  for (int i = 0; i < rank(); ++i) {
    if (i != dim) {
      result.sizes_.push_back(sizes_[i]);
      result.strides_.push_back(strides_[i]);
    }
  }
  return checked(std::move(result));
}

Tensor Tensor::transpose(int dim0, int dim1) const {
  Tensor result = *this;
  std::swap(result.sizes_[wrap_dim(dim0)], result.sizes_[wrap_dim(dim1)]);
  std::swap(result.strides_[wrap_dim(dim0)], result.strides_[wrap_dim(dim1)]);
  return checked(std::move(result));
}

Tensor Tensor::unsqueeze(int dim) const {
  require(defined_, "the tensor is not defined");
  Tensor result = *this;
  result.sizes_.push_back(1);
  result.strides_.push_back(1);
  for (int i = rank(); i > result.wrap_dim(dim); --i) {
    std::swap(result.sizes_[i], result.sizes_[i - 1]);
    std::swap(result.strides_[i], result.strides_[i - 1]);
  }
  return checked(std::move(result));
}

Tensor Tensor::expand(const Dims& sizes) const {
  const int added = sizes.size() - rank();
  require(defined_ && added >= 0, "cannot expand sizes ", sizes_, " to ", sizes);
  Tensor result = *this;
  result.sizes_ = sizes;
  result.strides_ = row_major_strides(sizes);
  for (int dim = 0; dim < sizes.size(); ++dim) {
    const std::int64_t size = dim < added ? 1 : sizes_[dim - added];
    require(size == 1 || size == sizes[dim], "cannot expand sizes ", sizes_, " to ", sizes);
    result.strides_[dim] = size == 1 ? 0 : strides_[dim - added];
  }
  return checked(std::move(result));
}

Tensor Tensor::view(const Dims& sizes) const {
  Tensor result = *this;
  result.sizes_ = sizes;
  result.strides_ = row_major_strides(sizes);
  require(defined_ && result.numel() == numel(), "cannot view sizes ", sizes_, " as ", sizes);
  if (numel() == 0) {
    return checked(std::move(result));
  }
  // From the last dimension on, cut each new one out of an evenly strided run of old ones.
  int next = rank() - 1;
  std::int64_t run = 1;
  std::int64_t stride = 1;
  for (int dim = sizes.size() - 1; dim >= 0; --dim) {
    for (; run % sizes[dim] != 0; --next) {
      if (run == 1) {
        stride = strides_[next];
      }
      require(sizes_[next] == 1 || strides_[next] == stride * run, "sizes ", sizes_,
              " with strides ", strides_, " cannot be viewed as ", sizes, " without a copy");
      run *= sizes_[next];
    }
    result.strides_[dim] = stride;
    stride *= sizes[dim];
    run /= sizes[dim];
  }
  return checked(std::move(result));
}

Tensor Tensor::to(DType dtype) const {
  require_host(*this);
  Tensor result = empty(dtype, sizes_);
  result.copy_from(*this);
  return result;
}

void Tensor::copy_from(const Tensor& source) const {
  require_host(*this);
  require_host(source);
  require(writable_, "the tensor is a view of const memory");
  require(sizes_ == source.sizes_, "cannot copy sizes ", source.sizes_, " into ", sizes_);
  if (numel() == 0) {
    return;
  }
  require(is_contiguous() || !overlaps_itself(*this), "cannot copy into sizes ", sizes_,
          " with strides ", strides_, ", since those elements overlap");
  if (overlaps(*this, source)) {
    copy_from(source.to(source.dtype_));
  } else {
    copy_elements(source, *this);
  }
}

double Tensor::get(const Dims& index) const {
  return load_double(data_, dtype_, offset_of(*this, index));
}

void Tensor::set(const Dims& index, double value) const {
  store_double(mutable_data(), dtype_, offset_of(*this, index), value);
}

}  // namespace flexattn
