#pragma once

// Views of PyTorch's tensors through DLPack's table of C functions, which runs no Python code.

#include <nanobind/ndarray.h>

#include <span>

#include "python/bindings.h"

namespace flexattn::python {

// A tensor of floats, integers or booleans on the host, all of which lies in its storage.
class TorchView {
 public:
  // It is not defined unless `tensor` is such a torch.Tensor or Parameter, and of no subclass.
  explicit TorchView(nb::handle tensor);
  // The same without a look at its storage, as for a tensor that PyTorch has just made.
  static TorchView unchecked(nb::handle tensor);

  bool defined() const { return defined_; }
  DType dtype() const { return dtype_; }
  const Dims& sizes() const { return sizes_; }
  const Dims& strides() const { return strides_; }
  // From the first element to the last.
  std::span<const std::byte> bytes() const;

  bool lies_in(nb::handle storage) const { return storage_.is(storage); }

  // It is valid for as long as this is.
  Tensor borrowed() const;

 private:
  friend class WeakTorchView;

  TorchView() = default;
  bool read(nb::handle tensor);
  bool fits_its_storage() const;

  void* data_ = nullptr;
  Dims sizes_;
  Dims strides_;
  std::size_t storage_bytes_ = 0;  // That it needs.
  DType dtype_ = DType::f32;
  bool defined_ = false;
  nb::object storage_;  // Another thread may give the tensor other memory.
};

// Remembers a view, and holds neither its tensor nor its storage. Only the storage has a weak
// reference, since torch.utils.swap_tensors refuses a tensor that has one.
class WeakTorchView {
 public:
  // `on_freed` is the callback of that reference.
  WeakTorchView(TorchView view, nb::handle on_freed);

  // Whether `now`, an unchecked view of `tensor`, is the same view of memory that is still there.
  // If so, `now` holds that memory.
  bool confirm(TorchView& now, nb::handle tensor) const;

 private:
  TorchView view_;
  nb::weakref storage_;
};

// Whether it is a torch.Tensor or Parameter, and of no subclass.
bool is_plain_tensor(nb::handle object);

bool requires_grad(nb::handle tensor);
bool is_grad_enabled();
bool is_inference_mode_enabled();
int torch_threads();

// Whether a dispatch mode, a tracer or a transform would miss work that is done without PyTorch's
// operators. Callers ask torch.compiler themselves.
bool operators_are_recorded();
// The same, or autocast or a function mode might change it.
bool operators_are_watched();

// `tensor.new_empty(sizes)`
nb::object new_empty(nb::handle tensor, const Dims& sizes);

nb::tuple tuple_of(const Dims& dims);

// An interned string that is never freed.
nb::handle interned(const char* text);

}  // namespace flexattn::python
