#include "python/torch_views.h"

#include <algorithm>
#include <array>

#include "core/user_pool.h"
#include "python/dlpack_types.h"

namespace flexattn::python {
namespace {

// DLPack's DLPackExchangeAPI.
struct Exchange {
  std::uint32_t major;
  std::uint32_t minor;
  const void* earlier;
  void (*allocate)();
  void (*export_managed)();
  void (*import_managed)();
  int (*view)(void* object, nb::dlpack::dltensor* view);
};

struct Torch {
  nb::handle tensor;
  nb::handle parameter;
  const Exchange* exchange = nullptr;  // Null if this PyTorch has none.
  nb::handle get_num_threads;
  nb::handle is_grad_enabled;
  nb::handle is_inference_mode_enabled;
  std::array<nb::handle, 3> is_recording;
  std::array<nb::handle, 2> is_changing;
  nb::handle forward_ad;
};

// Guarded by the GIL, which an import may release: a guarded static could deadlock.
const Torch& torch() {
  static constinit Torch found;
  if (!found.tensor.is_valid()) {
    const nb::module_ module = nb::module_::import_("torch");
    nb::object tensor = module.attr("Tensor");
    const nb::object table = nb::getattr(tensor, "__dlpack_c_exchange_api__", nb::none());
    if (PyCapsule_IsValid(table.ptr(), "dlpack_exchange_api") != 0) {
      const auto* exchange =
          static_cast<const Exchange*>(PyCapsule_GetPointer(table.ptr(), "dlpack_exchange_api"));
      found.exchange = exchange->major == 1 && exchange->view != nullptr ? exchange : nullptr;
    }
    const auto function = [&](const char* name) {
      return nb::getattr(module.attr("_C"), name).release();
    };
    found.get_num_threads = function("get_num_threads");
    found.is_grad_enabled = function("is_grad_enabled");
    found.is_inference_mode_enabled = function("is_inference_mode_enabled");
    found.is_recording = {function("_len_torch_dispatch_stack"), function("_is_tracing"),
                          function("_are_functorch_transforms_active")};
    found.is_changing = {function("_is_torch_function_mode_enabled"),
                         function("_is_any_autocast_enabled")};
    found.forward_ad = nb::module_::import_("torch.autograd.forward_ad").release();
    found.parameter = nb::getattr(module.attr("nn"), "Parameter").release();
    found.tensor = tensor.release();
  }
  return found;
}

nb::object checked(PyObject* result) {
  if (result == nullptr) {
    throw nb::python_error();
  }
  return nb::steal(result);
}

nb::object call_method(nb::handle object, nb::handle name) {
  return checked(PyObject_CallMethodNoArgs(object.ptr(), name.ptr()));
}

bool is_negated(nb::handle tensor) {
  static const nb::handle is_neg = interned("is_neg");
  return call_method(tensor, is_neg).ptr() != Py_False;
}

bool says_yes(nb::handle function) {
  return PyObject_IsTrue(checked(PyObject_CallNoArgs(function.ptr())).ptr()) != 0;
}

}  // namespace

nb::handle interned(const char* text) { return PyUnicode_InternFromString(text); }

bool is_plain_tensor(nb::handle object) {
  return object.type().is(torch().tensor) || object.type().is(torch().parameter);
}

bool requires_grad(nb::handle tensor) {
  static const nb::handle name = interned("requires_grad");
  return nb::getattr(tensor, name).ptr() == Py_True;
}

bool is_grad_enabled() { return says_yes(torch().is_grad_enabled); }
bool is_inference_mode_enabled() { return says_yes(torch().is_inference_mode_enabled); }

int torch_threads() {
  return std::min(nb::cast<int>(checked(PyObject_CallNoArgs(torch().get_num_threads.ptr()))),
                  kMaxThreads);
}

bool operators_are_recorded() {
  static const nb::handle level = interned("_current_level");
  return std::ranges::any_of(torch().is_recording, says_yes) ||
         nb::cast<int>(nb::getattr(torch().forward_ad, level)) >= 0;
}

bool operators_are_watched() {
  return operators_are_recorded() || std::ranges::any_of(torch().is_changing, says_yes);
}

nb::tuple tuple_of(const Dims& dims) {
  auto tuple = nb::borrow<nb::tuple>(checked(PyTuple_New(dims.size())));
  for (int dim = 0; dim < dims.size(); ++dim) {
    PyTuple_SET_ITEM(tuple.ptr(), dim, nb::int_(dims[dim]).release().ptr());
  }
  return tuple;
}

nb::object new_empty(nb::handle tensor, const Dims& sizes) {
  static const nb::handle name = interned("new_empty");
  // PyTorch reads separate sizes sooner than a tuple of them.
  return checked(PyObject_Call(nb::getattr(tensor, name).ptr(), tuple_of(sizes).ptr(), nullptr));
}

bool TorchView::read(nb::handle tensor) {
  nb::dlpack::dltensor source;
  if (torch().exchange == nullptr || torch().exchange->view(tensor.ptr(), &source) != 0) {
    PyErr_Clear();
    return false;
  }
  const std::optional<DType> dtype = find_dtype(source.dtype);
  if (source.device.device_type != nb::device::cpu::value || !dtype || source.ndim > kMaxRank) {
    return false;
  }
  dtype_ = *dtype;
  data_ = static_cast<std::byte*>(source.data) + source.byte_offset;
  sizes_ = Dims(std::span(source.shape, source.ndim));
  strides_ = Dims(std::span(source.strides, source.ndim));
  return true;
}

TorchView::TorchView(nb::handle tensor) {
  static const nb::handle untyped_storage = interned("untyped_storage");
  static const nb::handle storage_offset = interned("storage_offset");
  if (!is_plain_tensor(tensor) || !read(tensor) || (data_ == nullptr && !bytes().empty())) {
    return;
  }
  storage_ = call_method(tensor, untyped_storage);
  const auto offset = nb::cast<std::size_t>(call_method(tensor, storage_offset));
  storage_bytes_ = bytes().empty() ? 0 : offset * size_of(dtype_) + bytes().size();
  defined_ = fits_its_storage() && !is_negated(tensor);
}

bool TorchView::fits_its_storage() const {
  static const nb::handle nbytes = interned("nbytes");
  return storage_bytes_ <= nb::cast<std::size_t>(call_method(storage_, nbytes));
}

TorchView TorchView::unchecked(nb::handle tensor) {
  TorchView view;
  view.defined_ = is_plain_tensor(tensor) && view.read(tensor);
  return view;
}

std::span<const std::byte> TorchView::bytes() const {
  std::int64_t last = 0;
  for (int dim = 0; dim < sizes_.size(); ++dim) {
    if (sizes_[dim] == 0) {
      return {};
    }
    last += (sizes_[dim] - 1) * strides_[dim];
  }
  return {static_cast<const std::byte*>(data_), (last + 1) * size_of(dtype_)};
}

Tensor TorchView::borrowed() const { return {data_, dtype_, sizes_, {.strides = strides_}}; }

WeakTorchView::WeakTorchView(TorchView view, nb::handle on_freed)
    : view_(std::move(view)), storage_(view_.storage_, on_freed) {
  view_.storage_.reset();
}

bool WeakTorchView::confirm(TorchView& now, nb::handle tensor) const {
  if (view_.data_ != now.data_ || view_.dtype_ != now.dtype_ || view_.sizes_ != now.sizes_ ||
      view_.strides_ != now.strides_) {
    return false;
  }
  now.storage_ = checked(PyObject_CallNoArgs(storage_.ptr()));
  now.storage_bytes_ = view_.storage_bytes_;
  return !now.storage_.is_none() && now.fits_its_storage() && !is_negated(tensor);
}

}  // namespace flexattn::python
