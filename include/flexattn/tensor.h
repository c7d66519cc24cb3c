#pragma once

#include <array>
#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "flexattn/dtype.h"
#include "flexattn/export.h"

namespace flexattn {

/// The most dimensions that a Tensor has.
inline constexpr int kMaxRank = 8;

/// Up to kMaxRank sizes, strides or indices. It never allocates.
class FLEXATTN_API Dims {
 public:
  Dims() = default;
  Dims(std::span<const std::int64_t> values);
  Dims(std::initializer_list<std::int64_t> values) : Dims(std::span(values)) {}
  Dims(const std::vector<std::int64_t>& values) : Dims(std::span(values)) {}

  ///@{
  /// As in std::vector.
  int size() const { return size_; }
  bool empty() const { return size_ == 0; }
  std::int64_t operator[](int i) const { return values_[i]; }
  std::int64_t& operator[](int i) { return values_[i]; }
  const std::int64_t* begin() const { return values_.data(); }
  const std::int64_t* end() const { return values_.data() + size_; }
  void push_back(std::int64_t value);

  bool operator==(const Dims&) const = default;
  ///@}

 private:
  std::array<std::int64_t, kMaxRank> values_{};
  int size_ = 0;
};

/// For example "[2, 8, 100, 64]".
FLEXATTN_API std::string to_string(const Dims& dims);

/// The kinds of memory that a Tensor can view.
enum class DeviceType {
  cpu,   ///< The host's.
  cuda,  ///< An NVIDIA GPU's.
};

/// Where a tensor's memory lies.
struct Device {
  DeviceType type = DeviceType::cpu;  ///< On the host or on a GPU.
  int index = -1;                     ///< Which GPU. -1 is the current one.

  /// Whether the type and the index agree.
  bool operator==(const Device&) const = default;
};

FLEXATTN_API std::string to_string(Device device);

/// What a Tensor needs to know beside its pointer, dtype and sizes. Set the fields by name.
struct ViewOptions {
  Dims strides = {};                       ///< In elements, of any sign. Empty means row-major.
  Device device = {};                      ///< The default is the host.
  std::shared_ptr<const void> owner = {};  ///< Kept alive by every copy of the view.
};

/// A strided view of memory. Copying it copies no elements and allocates nothing, and memory that
/// it does not own is never freed. A view of const memory is refused as an output.
///
/// Dimension numbers may be negative, counting from the end.
///
/// Sizes and strides of q8_0 and q4_0 count values too. Their last dimension is contiguous, and its
/// size and the other strides are multiples of 32.
class FLEXATTN_API Tensor {
 public:
  /// No tensor: what an unset option holds.
  Tensor() = default;

  /// Views `data`, which must be aligned to the element size.
  Tensor(void* data, DType dtype, const Dims& sizes, ViewOptions options = {});
  Tensor(const void* data, DType dtype, const Dims& sizes, ViewOptions options = {});

  template <Element T>
  Tensor(T* data, const Dims& sizes, ViewOptions options = {})
      : Tensor(data, dtype_of<T>(), sizes, std::move(options)) {}

  /// One-dimensional views. They borrow the elements, so the container must outlive them.
  template <Element T, std::size_t N>
  Tensor(std::span<T, N> values) : Tensor(values.data(), {std::ssize(values)}) {}
  template <Element T>
  Tensor(std::vector<T>& values) : Tensor(std::span(values)) {}
  template <Element T>
  Tensor(const std::vector<T>& values) : Tensor(std::span(values)) {}

  /// Takes the vector over.
  template <Element T>
  Tensor(std::vector<T>&& values) {
    auto owner = std::make_shared<std::vector<T>>(std::move(values));
    *this = Tensor(owner->data(), {std::ssize(*owner)}, {.owner = owner});
  }

  /// A new row-major host tensor, aligned to 64 bytes, that owns its memory.
  static Tensor empty(DType dtype, const Dims& sizes);
  /// The same, filled with zeros.
  static Tensor zeros(DType dtype, const Dims& sizes);

  /// False for the default, which is no tensor.
  bool defined() const { return defined_; }
  /// The type of its elements.
  DType dtype() const { return dtype_; }
  /// Where its memory lies.
  Device device() const { return device_; }
  /// The number of dimensions.
  int rank() const { return sizes_.size(); }
  ///@{
  /// The sizes and strides, in elements: all of them, or those of one dimension.
  const Dims& sizes() const { return sizes_; }
  const Dims& strides() const { return strides_; }
  std::int64_t size(int dim) const { return sizes_[wrap_dim(dim)]; }
  std::int64_t stride(int dim) const { return strides_[wrap_dim(dim)]; }
  ///@}
  /// The product of the sizes.
  std::int64_t numel() const;
  /// Whether the elements lie in row-major order, with no gaps.
  bool is_contiguous() const;
  /// False for a view of const memory.
  bool writable() const { return writable_; }
  /// What keeps the memory alive. It is null if the memory is borrowed.
  const std::shared_ptr<const void>& owner() const { return owner_; }

  /// The address of the element whose indices are all 0.
  const void* data() const { return data_; }
  /// The same for writing. It throws if the view is not writable.
  void* mutable_data() const;

  /// The first element. `T` must match the dtype, and be const unless the view is writable.
  template <Element T>
  T* data_as() const {
    return static_cast<T*>(checked_data(dtype_of<T>(), !std::is_const_v<T>));
  }

  /// A view of every `step`th index in [begin, end) of one dimension.
  Tensor slice(int dim, std::int64_t begin, std::int64_t end, std::int64_t step = 1) const;
  /// A view of one index of a dimension, without that dimension.
  Tensor select(int dim, std::int64_t index) const;
  /// A view in which two dimensions have changed places.
  Tensor transpose(int dim0, int dim1) const;
  /// A view with a new dimension of size 1.
  Tensor unsqueeze(int dim) const;
  /// Repeats dimensions of size 1, and adds leading ones.
  Tensor expand(const Dims& sizes) const;
  /// The same elements in row-major order under other sizes. Throws if that would need a copy.
  Tensor view(const Dims& sizes) const;

  /// A new row-major host tensor with the same values. Floats round to nearest even; conversion
  /// to an integer type truncates and saturates. q8_0 and q4_0 are quantized as ggml does it. A
  /// large tensor is converted on the default threads.
  Tensor to(DType dtype) const;
  /// Overwrites this view with `source`, which has the same sizes, converting as `to` does.
  void copy_from(const Tensor& source) const;

  ///@{
  /// One element of a host tensor, bounds-checked. Meant for set-up and checks, not for loops.
  double get(const Dims& index) const;
  void set(const Dims& index, double value) const;
  ///@}

 private:
  int wrap_dim(int dim) const;
  void* checked_data(DType dtype, bool for_writing) const;

  void* data_ = nullptr;
  Dims sizes_;
  Dims strides_;
  std::shared_ptr<const void> owner_;
  Device device_;
  DType dtype_ = DType::f32;
  bool defined_ = false;
  bool writable_ = false;
};

}  // namespace flexattn
