// The extension's entry point, its errors, and the reading of options.

#include <algorithm>

#include "core/threads.h"
#include "core/user_pool.h"
#include "io/printable.h"
#include "python/bindings.h"

namespace flexattn::python {
namespace {

void raise(ErrorCode code, const std::string& message) {
  const nb::object kind =
      nb::module_::import_("flexattn._errors").attr("BY_CODE")[nb::int_(static_cast<int>(code))];
  // A message may quote bytes of a file or a path.
  const nb::object text =
      nb::steal(PyUnicode_DecodeUTF8(message.data(), std::ssize(message), "backslashreplace"));
  if (text.is_valid()) {
    PyErr_SetObject(kind.ptr(), text.ptr());
  }
}

void translate(const std::exception_ptr& exception, void* /*payload*/) {
  try {
    std::rethrow_exception(exception);
  } catch (const Error& error) {
    raise(error.code(), error.what());
  }
}

// Once PyTorch is imported, calls share its OpenMP team. OpenMP's thread count belongs to each
// thread, and a new one gets that of torch.set_num_threads only when it asks PyTorch.
std::optional<int> follow_torch() {
  static nb::handle get_num_threads;
  if (!get_num_threads.is_valid()) {
    const nb::handle torch = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
    if (!torch.is_valid() || !nb::hasattr(torch, "get_num_threads")) {
      return {};
    }
    get_num_threads = nb::getattr(torch, "get_num_threads").release();
    set_default_threads(DefaultThreads::openmp_while_prompt);
  }
  return std::min(nb::cast<int>(get_num_threads()), kMaxThreads);
}

nb::dict describe_system() {
  const std::optional<int> threads = follow_torch();
  const SystemInfo info = system_info();
  const auto names = [](const auto& values) {
    nb::list list;
    for (const auto value : values) {
      list.append(to_string(value));
    }
    return list;
  };
  nb::dict backends;
  for (const BackendInfo& backend : info.backends) {
    nb::dict entry;
    entry["available"] = backend.available;
    entry["detail"] = backend.detail;
    backends[nb::cast(to_string(backend.backend))] = entry;
  }
  nb::dict result;
  result["version"] = info.version;
  result["isas"] = names(info.isas);
  result["threads"] = threads.value_or(info.threads);
  nb::list nodes;
  for (const NumaNode& node : info.nodes) {
    nb::dict entry;
    entry["id"] = node.id;
    entry["cpus"] = node.cpus;
    entry["takes_memory"] = node.takes_memory;
    nodes.append(entry);
  }
  result["nodes"] = nodes;
  result["backends"] = backends;
  result["gemm_providers"] = names(info.gemm_providers);
  return result;
}

}  // namespace

nb::handle Fields::find(const char* name) {
  if (found_ == fields_.size()) {
    return {};
  }
  asked_.emplace_back(name);
  const nb::handle value = PyDict_GetItemString(fields_.ptr(), name);
  found_ += value.is_valid() ? 1 : 0;
  return value.is_none() ? nb::handle() : value;
}

void Fields::refuse(nb::handle value, const char* name) {
  throw nb::type_error(concat(name, " cannot be the ", nb::inst_name(value).c_str(), " ",
                              io::quote(nb::str(value).c_str()))
                           .c_str());
}

Fields& Fields::read_threads(int& threads) {
  read("threads", threads);
  const int torch_threads = follow_torch().value_or(0);
  threads = threads != 0 ? threads : torch_threads;
  return *this;
}

Fields& Fields::read(Execution& execution) {
  return read_threads(execution.threads)
      .read("stream", execution.stream)
      .read("backend", execution.backend)
      .read("max_isa", execution.max_isa)
      .read("gemm", execution.gemm)
      .read("cuda_kernel", execution.cuda_kernel);
}

void Fields::finish() const {
  if (found_ == fields_.size()) {
    return;
  }
  std::string known;
  for (const std::string_view name : asked_) {
    known += concat(known.empty() ? "" : ", ", name);
  }
  for (const auto& item : fields_) {
    const nb::str key(item.first);
    if (std::ranges::find(asked_, std::string_view(key.c_str())) == asked_.end()) {
      throw nb::type_error(
          concat("unexpected option ", io::quote(key.c_str()), "; there are ", known).c_str());
    }
  }
}

Execution to_execution(const nb::dict& fields) {
  Execution execution;
  Fields(fields).read(execution).finish();
  return execution;
}

}  // namespace flexattn::python

// NOLINTNEXTLINE(performance-unnecessary-value-param): the macro's signature.
NB_MODULE(_core, module) {
  namespace python = flexattn::python;
  // Daemon threads and owners that outlive the interpreter would be reported.
  nanobind::set_leak_warnings(false);
  nanobind::register_exception_translator(python::translate);
  module.attr("__version__") = FLEXATTN_VERSION;
  module.def("system_info", python::describe_system,
             "The version, and this machine's instruction sets, threads, NUMA nodes and backends.");
  module.def("stop_releasing", python::stop_releasing);
  module.def("before_fork", python::before_fork).def("after_fork", python::after_fork);
  python::bind_tensors(module);
  python::bind_mods(module);
  python::bind_attention(module);
  python::bind_cache(module);
  python::bind_weights(module);
  python::bind_layer(module);
  python::bind_norm(module);
  python::bind_projection(module);
  python::bind_step_attention(module);
  python::bind_describer(module);
  python::bind_repeats(module);
  python::bind_room(module);
  python::bind_digest(module);
}
