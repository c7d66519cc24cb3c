// Tensors in and out by DLPack.

#include <nanobind/ndarray.h>

#include <algorithm>
#include <array>

#include "core/access.h"
#include "core/blocks.h"
#include "cuda/backend.h"
#include "expr/graph.h"
#include "mask/block_mask_data.h"
#include "python/bindings.h"
#include "python/dlpack_types.h"
#include "python/torch_views.h"

namespace flexattn::python {
namespace {

// What DLPack's two kinds of capsule point to. nanobind's own import would hide whether the memory
// is read-only, and copy the sizes.
struct Unversioned {
  nb::dlpack::dltensor tensor;
  void* context;
  void (*deleter)(Unversioned*);
};

struct Versioned {
  std::uint32_t major;
  std::uint32_t minor;
  void* context;
  void (*deleter)(Versioned*);
  std::uint64_t flags;
  nb::dlpack::dltensor tensor;
};

constexpr std::uint64_t kReadOnly = 1;
constexpr std::uint64_t kIsCopy = 2;  // What is written to a copy would be lost.

Device device_of(nb::dlpack::device device) {
  switch (device.device_type) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value:
      return {};
    case nb::device::cuda::value:
      return {DeviceType::cuda, device.device_id};
    case nb::device::cuda_managed::value:  // Its id is always 0, and every GPU can use it.
      return {DeviceType::cuda, cuda::current_device()};
    default:
      fail(ErrorCode::unsupported, "DLPack's device type ", device.device_type,
           " is neither the host nor CUDA");
  }
}

DType dtype_of(nb::dlpack::dtype type) {
  const std::optional<DType> found = find_dtype(type);
  require(found.has_value(), "the library has no dtype of ", type.bits,
          " bits with DLPack's type code ", type.code);
  return *found;
}

// Takes the capsule's tensor over.
template <class Managed>
Tensor consume(nb::handle capsule, Managed* managed, const char* used_name, bool writable,
               std::optional<DType> stands_for) {
  PyCapsule_SetName(capsule.ptr(), used_name);
  ViewOptions options = {.owner = owner_of(managed, [](void* held) {
                           auto* self = static_cast<Managed*>(held);
                           if (self->deleter != nullptr) {
                             self->deleter(self);
                           }
                         })};
  const nb::dlpack::dltensor& source = managed->tensor;
  const auto rank = static_cast<std::size_t>(source.ndim);
  const Dims sizes(std::span(source.shape, rank));
  if (source.strides != nullptr) {
    options.strides = Dims(std::span(source.strides, rank));
  }
  options.device = device_of(source.device);
  const DType dtype = stands_for ? *stands_for : dtype_of(source.dtype);
  void* data = static_cast<std::byte*>(source.data) + source.byte_offset;
  return writable ? Tensor(data, dtype, sizes, std::move(options))
                  : Tensor(static_cast<const void*>(data), dtype, sizes, std::move(options));
}

Tensor from_capsule(nb::handle capsule, std::optional<DType> stands_for) {
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned") != 0) {
    auto* managed =
        static_cast<Versioned*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
    require(managed->major == 1, "DLPack version ", managed->major, " is not supported");
    const bool writable = (managed->flags & (kReadOnly | kIsCopy)) == 0;
    return consume(capsule, managed, "used_dltensor_versioned", writable, stands_for);
  }
  require(PyCapsule_IsValid(capsule.ptr(), "dltensor") != 0, "__dlpack__ gave no fresh capsule");
  auto* managed = static_cast<Unversioned*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
  return consume(capsule, managed, "used_dltensor", true, stands_for);
}

Tensor import_array(nb::handle array) {
  // Guarded by the GIL, which an import may release: a guarded static could deadlock.
  static PyObject* export_array = nullptr;
  if (export_array == nullptr) {
    export_array = nb::getattr(nb::module_::import_("flexattn._arrays"), "export").release().ptr();
  }
  const nb::object exported = nb::handle(export_array)(array);
  if (nb::isinstance<Tensor>(exported)) {
    return nb::cast<Tensor>(exported);
  }
  if (nb::isinstance<nb::tuple>(exported)) {
    const auto [capsule, dtype] = nb::cast<std::pair<nb::object, std::string>>(exported);
    return from_capsule(capsule, parse_enum<DType>(dtype, "dtype"));
  }
  return from_capsule(exported, std::nullopt);
}

std::pair<int, int> dlpack_device(const Tensor& tensor) {
  return tensor.device().type == DeviceType::cpu
             ? std::pair(+nb::device::cpu::value, 0)
             : std::pair(+nb::device::cuda::value, tensor.device().index);
}

// What other libraries see of a view: blocks are bytes to them.
Tensor for_export(const Tensor& tensor) {
  return has_blocks(tensor.dtype()) ? as_bytes(tensor) : tensor;
}

// An object with a __dlpack__ method.
template <class... ReadOnly>
nb::object exporter(const Tensor& tensor, nb::handle owner) {
  const std::vector<std::size_t> sizes(tensor.sizes().begin(), tensor.sizes().end());
  const auto [type, index] = dlpack_device(tensor);
  return nb::cast(nb::ndarray<nb::array_api, ReadOnly...>(
      const_cast<void*>(tensor.data()), sizes.size(), sizes.data(), owner, tensor.strides().begin(),
      kDlpackTypes[static_cast<std::size_t>(tensor.dtype())], type, index));
}

// The deleter of a view's owner, when the view has a guard of flexattn/_memory.py.
struct Guarded {
  void operator()(const void* /*owned*/) {
    guard.reset();
    memory.reset();
  }

  std::shared_ptr<const void> memory;
  std::shared_ptr<const void> guard;
};

Tensor guarded(const Tensor& view, nb::object guard) {
  const Guarded both = {view.owner(), owner_of(guard.release().ptr(), [](void* held) {
                          Py_DECREF(static_cast<PyObject*>(held));
                        })};
  ViewOptions options = {.strides = view.strides(),
                         .device = view.device(),
                         .owner = std::shared_ptr<const void>(both.guard.get(), both)};
  return view.writable()
             ? Tensor(view.mutable_data(), view.dtype(), view.sizes(), std::move(options))
             : Tensor(view.data(), view.dtype(), view.sizes(), std::move(options));
}

// The guards of the views that a tensor, mod or block mask reads. Anything else has none.
nb::list guards(nb::handle holder) {
  nb::list found;
  const auto add_view = [&](const Tensor& view) {
    if (const auto* owner = std::get_deleter<Guarded>(view.owner())) {
      found.append(nb::handle(static_cast<const PyObject*>(owner->guard.get())));
    }
  };
  const auto add_mod = [&](const auto& mod) {
    if (const auto& graph = detail::Access::graph(mod)) {
      for (const Captured& table : graph->captures) {
        add_view(table.values());
      }
    }
  };
  if (nb::isinstance<Tensor>(holder)) {
    add_view(nb::cast<const Tensor&>(holder));
  } else if (nb::isinstance<ScoreMod>(holder)) {
    add_mod(nb::cast<const ScoreMod&>(holder));
  } else if (nb::isinstance<MaskMod>(holder)) {
    add_mod(nb::cast<const MaskMod&>(holder));
  } else if (nb::isinstance<BlockMask>(holder)) {
    const auto& data = detail::Access::data(nb::cast<const BlockMask&>(holder));
    if (data && data->snapshot && data->snapshot->live()) {
      add_mod(data->mod);
    }
  }
  return found;
}

}  // namespace

Tensor to_tensor(nb::handle array, std::string_view name) {
  if (array.is_none()) {
    return {};
  }
  if (nb::isinstance<Tensor>(array)) {
    return nb::cast<Tensor>(array);
  }
  try {
    return import_array(array);
  } catch (const Error& error) {
    fail(error.code(), name, ": ", error.what());
  } catch (const nb::python_error& error) {
    const std::string message = concat(name, ": ", nb::str(error.value()).c_str());
    if (error.matches(PyExc_TypeError)) {
      throw nb::type_error(message.c_str());
    }
    require(!error.matches(PyExc_BufferError) && !error.matches(PyExc_ValueError) &&
                !error.matches(PyExc_RuntimeError),
            message);
    throw;
  }
}

std::span<std::byte> bytes_of(const Tensor& tensor, std::string_view name) {
  if (!tensor.defined()) {
    return {};
  }
  require(tensor.is_contiguous() && tensor.writable(), name, " must be contiguous and writable");
  return {static_cast<std::byte*>(tensor.mutable_data()), size_of(tensor.dtype(), tensor.numel())};
}

void bind_tensors(nb::module_& module) {
  module.def("guards", guards, nb::arg().none());
  nb::class_<Tensor>(module, "Tensor")
      .def(
          "__init__",
          [](Tensor* self, nb::handle array, std::string_view name) {
            new (self) Tensor(to_tensor(array, name));
          },
          nb::arg("array"), nb::arg("name") = "array")
      .def("guarded", guarded)
      .def("borrowed",
           [](const Tensor& self) {
             return Tensor(self.data(), self.dtype(), self.sizes(),
                           {.strides = self.strides(), .device = self.device()});
           })
      .def_static("empty",
                  [](std::string_view dtype, const std::vector<std::int64_t>& sizes) {
                    return Tensor::empty(parse_enum<DType>(dtype, "dtype"), sizes);
                  })
      .def("layout",
           [](const Tensor& self) {
             return nb::make_tuple(reinterpret_cast<std::uintptr_t>(self.data()),
                                   tuple_of(self.sizes()), tuple_of(self.strides()),
                                   self.writable());
           })
      .def("dtype", [](const Tensor& self) { return to_string(self.dtype()); })
      .def("device", dlpack_device)
      .def(
          "to",
          [](const Tensor& self, std::string_view dtype) {
            return self.to(parse_enum<DType>(dtype, "dtype"));
          },
          ReleaseGil())
      .def("as_blocks",
           [](const Tensor& self, std::string_view dtype) {
             return as_blocks(self, parse_enum<DType>(dtype, "dtype"));
           })
      .def("for_export", for_export)
      .def("exporter", [](nb::handle self) {
        const Tensor tensor = for_export(nb::cast<const Tensor&>(self));
        return tensor.writable() ? exporter<>(tensor, self) : exporter<nb::ro>(tensor, self);
      });
}

}  // namespace flexattn::python
