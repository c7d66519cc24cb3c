#include "python/describer.h"

#include <algorithm>
#include <bit>

#include "python/torch_views.h"

namespace flexattn::python {
namespace {

// Of a description, in objects. It also ends the walk through a function that calls itself.
constexpr std::size_t kMostParts = 512;
constexpr std::size_t kMostCodes = 4096;

std::unordered_set<const PyObject*> addresses(nb::handle objects) {
  std::unordered_set<const PyObject*> found;
  for (const nb::handle object : objects) {
    found.insert(object.ptr());
  }
  return found;
}

// The fields of a `_purity._Uses`, which is what code does with a value from outside.
class Uses {
 public:
  explicit Uses(nb::handle fields) : fields_(fields.ptr()) {}

  // Pairs of a name and its Uses.
  nb::handle attributes() const { return PyTuple_GET_ITEM(fields_, 0); }
  bool bare() const { return PyTuple_GET_ITEM(fields_, 1) == Py_True; }
  bool pure() const { return PyTuple_GET_ITEM(fields_, 2) == Py_True; }

 private:
  PyObject* fields_;
};

std::span<PyObject* const> items_of(nb::handle sequence) {
  return {PySequence_Fast_ITEMS(sequence.ptr()),
          static_cast<std::size_t>(PySequence_Fast_GET_SIZE(sequence.ptr()))};
}

// A failure only means that there is no description.
nb::object or_nothing(PyObject* result) {
  if (result == nullptr) {
    PyErr_Clear();
  }
  return nb::steal(result);
}

nb::handle entry(nb::handle dictionary, nb::handle name) {
  return dictionary.is_valid() && PyDict_Check(dictionary.ptr())
             ? PyDict_GetItem(dictionary.ptr(), name.ptr())
             : nullptr;
}

nb::handle member(nb::handle object, nb::handle name) {
  return _PyType_Lookup(Py_TYPE(object.ptr()), name.ptr());
}

}  // namespace

// Each function returns false on any doubt.
class Describer::Walk {
 public:
  Walk(Describer& rules, Description& description) : rules_(rules), description_(description) {
    pending_.reserve(32);
  }

  bool run(nb::handle root) {
    push(root);
    for (std::size_t next = 0; next < pending_.size(); ++next) {
      if (pending_.size() > kMostParts || !visit(pending_[next].ptr())) {
        return false;
      }
    }
    return true;
  }

 private:
  // What follows in the text.
  enum Kind : std::int64_t {
    kConstant,
    kInteger,
    kFloat,
    kText,
    kDevice,
    kFunction,
    kTensor,
    kSequence,
    kDictionary,
    kPartial,
    kCallable,
    kWhole,
    kAttributes,
    kProperty,
  };

  void add(Kind kind, std::int64_t word) { description_.add(word << 8 | kind); }
  void push(nb::handle part) { pending_.push_back(nb::borrow(part.is_valid() ? part : Py_None)); }

  bool visit(nb::handle value) {
    PyObject* const object = value.ptr();
    if (object == Py_None || PyBool_Check(object) || rules_.constants_.contains(object)) {
      add(kConstant, 0);
      description_.add(value);
      return true;
    }
    if (PyFunction_Check(object)) {
      return function(value, {});
    }
    if (PyLong_CheckExact(object)) {
      int overflow = 0;
      const std::int64_t number = PyLong_AsLongLongAndOverflow(object, &overflow);
      add(kInteger, 0);
      description_.add(number);
      return overflow == 0;
    }
    if (PyFloat_CheckExact(object)) {
      add(kFloat, 0);
      description_.add(std::bit_cast<std::int64_t>(PyFloat_AS_DOUBLE(object)));
      return true;
    }
    if (is_plain_tensor(value)) {
      return tensor(value);
    }
    if (PyTuple_CheckExact(object) || PyList_CheckExact(object) ||
        value.type().is(rules_.size_type_)) {
      return sequence(value);
    }
    if (PyMethod_Check(object)) {
      return function(PyMethod_GET_FUNCTION(object), PyMethod_GET_SELF(object));
    }
    if (PyDict_CheckExact(object)) {
      return dictionary(value);
    }
    if (PyUnicode_CheckExact(object)) {
      return text(kText, value);
    }
    if (value.type().is(rules_.device_type_)) {
      return text(kDevice, nb::str(value));
    }
    if (value.type().is(rules_.partial_type_)) {
      add(kPartial, 0);
      for (const char* name : {"func", "args", "keywords"}) {
        push(nb::getattr(value, name));
      }
      return !hides_a_name(value);
    }
    const nb::object method = rules_.method_of_call_(value);
    add(kCallable, 0);
    push(method);
    return !method.is_none();
  }

  bool text(Kind kind, nb::handle value) {
    Py_ssize_t size = 0;
    const char* const characters = PyUnicode_AsUTF8AndSize(value.ptr(), &size);
    if (characters == nullptr) {
      PyErr_Clear();
      return false;
    }
    add(kind, size);
    description_.text.append(characters, size);
    return true;
  }

  bool sequence(nb::handle value) {
    const std::span items = items_of(value);
    if (items.size() > kMostParts) {
      return false;
    }
    add(kSequence, std::ssize(items));
    description_.add(value.type());
    for (PyObject* const item : items) {
      push(item);
    }
    return true;
  }

  bool dictionary(nb::handle value) {
    const auto items = nb::borrow<nb::dict>(value);
    if (items.size() > kMostParts) {
      return false;
    }
    add(kDictionary, static_cast<std::int64_t>(items.size()));
    for (const auto& [key, item] : items) {
      push(key);
      push(item);
    }
    return true;
  }

  bool tensor(nb::handle value) {
    std::vector<nb::object>& tensors = description_.tensors;
    const auto known = std::ranges::find(tensors, value.ptr(), &nb::object::ptr);
    add(kTensor, known - tensors.begin());
    if (known == tensors.end()) {
      tensors.push_back(nb::borrow(value));
    }
    return !hides_a_name(value);
  }

  // Whether an attribute of the value's own could pass for a pure operation.
  bool hides_a_name(nb::handle value) const {
    const nb::object state = or_nothing(PyObject_GenericGetDict(value.ptr(), nullptr));
    if (!state.is_valid()) {
      return true;
    }
    for (const auto& item : nb::borrow<nb::dict>(state)) {
      if (PySet_Contains(rules_.pure_names_.ptr(), item.first.ptr()) != 0) {
        return true;
      }
    }
    return false;
  }

  // `owner` is a method's `self`, or null.
  bool function(nb::handle value, nb::handle owner) {
    PyObject* const object = value.ptr();
    if (!PyFunction_Check(object) || hides_a_name(value)) {
      return false;
    }
    const nb::object known = rules_.scanned(PyFunction_GET_CODE(object), owner.is_valid());
    if (known.is_none()) {
      return false;
    }
    add(kFunction, nb::cast<std::int64_t>(nb::handle(items_of(known)[0])));
    push(PyFunction_GET_DEFAULTS(object));
    push(PyFunction_GET_KW_DEFAULTS(object));
    for (PyObject* const pair : items_of(items_of(known)[1])) {
      PyObject* const root = items_of(pair)[0];
      nb::handle found = owner;
      if (PyUnicode_Check(root)) {
        found = entry(PyFunction_GET_GLOBALS(object), root);
        found = found.is_valid() ? found : entry(rules_.builtins_, root);
      } else if (root != Py_None) {
        found = PyCell_GET(items_of(PyFunction_GET_CLOSURE(object))[PyLong_AsSize_t(root)]);
      }
      if (!found.is_valid() || !follow(nb::borrow(found), Uses(items_of(pair)[1]))) {
        return false;
      }
    }
    return true;
  }

  // Goes on to the value, or if it is an object, to those of its attributes that are read.
  bool follow(nb::handle value, Uses uses) {
    const std::span attributes = items_of(uses.attributes());
    if (attributes.empty() || rules_.whole_types_.contains(value.type().ptr()) ||
        rules_.modules_.contains(value.ptr())) {
      add(kWhole, 0);
      push(value);
      return uses.pure();
    }
    add(kAttributes, 0);
    return !uses.bare() && std::ranges::all_of(attributes, [&](PyObject* pair) {
      return attribute(value, items_of(pair)[0], Uses(items_of(pair)[1]));
    });
  }

  // It runs none of the user's code.
  bool attribute(nb::handle owner, nb::handle name, Uses uses) {
    static const nb::handle getattribute = interned("__getattribute__");
    nb::object value;
    if (PyModule_CheckExact(owner.ptr())) {
      value = nb::borrow(entry(PyModule_GetDict(owner.ptr()), name));
    } else if (!rules_.plain_lookups_.contains(member(owner, getattribute).ptr())) {
      return false;
    } else if (const nb::handle found = member(owner, name); !found.is_valid()) {
      value = own_attribute(owner, name);
    } else if (Py_IS_TYPE(found.ptr(), &PyProperty_Type)) {
      add(kProperty, 0);
      push(nb::steal(PyMethod_New(nb::getattr(found, "fget").ptr(), owner.ptr())));
      return uses.pure();
    } else if (Py_TYPE(found.ptr())->tp_descr_get == nullptr ||
               rules_.plain_descriptors_.contains(found.type().ptr())) {
      value = or_nothing(PyObject_GenericGetAttr(owner.ptr(), name.ptr()));
    }
    return value.is_valid() && follow(value, uses);
  }

  // One of an object's dictionary, or of those in which a torch.nn.Module keeps its parts.
  nb::object own_attribute(nb::handle owner, nb::handle name) const {
    static const nb::handle getattr = interned("__getattr__");
    static const nb::handle parts[] = {interned("_parameters"), interned("_buffers"),
                                       interned("_modules")};
    const nb::object state = or_nothing(PyObject_GenericGetDict(owner.ptr(), nullptr));
    nb::handle value = entry(state, name);
    if (!value.is_valid() && member(owner, getattr).is(rules_.module_getattr_)) {
      for (const nb::handle part : parts) {
        value = value.is_valid() ? value : entry(entry(state, part), name);
      }
    }
    return nb::borrow(value);
  }

  Describer& rules_;
  Description& description_;
  std::vector<nb::object> pending_;
};

Describer::Describer(nb::handle rules)
    : rules_(nb::borrow(rules)),
      scan_(rules.attr("scan")),
      method_of_call_(rules.attr("method_of_call")),
      pure_names_(rules.attr("pure_names")),
      module_getattr_(rules.attr("module_getattr")),
      builtins_(nb::module_::import_("builtins").attr("__dict__")),
      constants_(addresses(rules.attr("constants"))),
      modules_(addresses(rules.attr("modules"))),
      whole_types_(addresses(rules.attr("whole_types"))),
      plain_lookups_(addresses(rules.attr("plain_lookups"))),
      plain_descriptors_(addresses(rules.attr("plain_descriptors"))),
      size_type_(nb::module_::import_("torch").attr("Size")),
      device_type_(nb::module_::import_("torch").attr("device")),
      partial_type_(nb::module_::import_("functools").attr("partial")) {}

nb::object Describer::scanned(nb::handle code, bool is_method) {
  auto& codes = codes_[is_method ? 1 : 0];
  if (const auto found = codes.find(code.ptr()); found != codes.end()) {
    return found->second.second;
  }
  const nb::object held = nb::borrow(code);
  nb::object result = scan_(held, is_method);
  // Dropping a code may run Python, so that waits until the table is in order.
  std::remove_reference_t<decltype(codes)> dropped;
  if (codes.size() >= kMostCodes) {
    dropped.swap(codes);
  }
  return codes.try_emplace(held.ptr(), held, std::move(result)).first->second.second;
}

bool Describer::describe(nb::handle root, Description& description) {
  description.text.reserve(1024);
  return Walk(*this, description).run(root);
}

void bind_describer(nb::module_& module) {
  nb::class_<Describer>(module, "Describer")
      .def(nb::init<nb::handle>())
      .def("describe", [](Describer& self, nb::handle root) -> nb::object {
        Description description;
        if (!self.describe(root, description)) {
          return nb::none();
        }
        return nb::make_tuple(nb::bytes(description.text.data(), description.text.size()),
                              description.tensors);
      });
}

}  // namespace flexattn::python
