// The plugin's face to ggml: an accelerator that works in the CPU's buffers, and takes attention.

#include <ggml-backend-impl.h>

#include <atomic>
#include <cstdio>
#include <exception>
#include <memory>
#include <mutex>
#include <set>
#include <string_view>

#include "core/check.h"
#include "ggml/runner.h"

static_assert(GGML_BACKEND_API_VERSION == 3, "this plugin is for version 3 of ggml's backend API");

namespace flexattn::ggml {
namespace {

constexpr const char* kName = "flexattn";

// When llama.cpp makes a context, it tries out some graphs, and turns flash attention and kv_rows
// off if they land on any device but the layer's. So the plugin declines them. It knows them by
// their place in the order of calls: after the making of a backend and the look-up of its
// set_n_threads, and before that backend's first use.
enum class Phase : std::uint8_t { made, probed, used };
using SharedPhase = std::shared_ptr<std::atomic<Phase>>;
thread_local SharedPhase newest_phase;

struct Backend {
  explicit Backend(Settings settings) : runner(std::move(settings)) {}

  ggml_backend face{};
  Runner runner;
  int threads = 0;
  SharedPhase phase = std::make_shared<std::atomic<Phase>>(Phase::made);
};

Backend& use(ggml_backend_t face) {
  Backend& backend = *static_cast<Backend*>(face->context);
  backend.phase->store(Phase::used, std::memory_order_relaxed);
  return backend;
}

// Straight to the terminal, since some of the host's tools drop ggml's log.
void say(const char* text) { static_cast<void>(std::fprintf(stderr, "%s: %s\n", kName, text)); }

// Returns whether `body` ran to its end. No exception may reach the host.
template <class Body>
bool succeeds(const Body& body) {
  try {
    body();
    return true;
  } catch (const std::exception& error) {
    say(error.what());
    return false;
  }
}

void report_once(const ggml_tensor& op, const char* reason) {
  static std::mutex mutex;
  static std::set<std::string> said;
  const std::string text = reason == nullptr ? concat("takes ", describe(op))
                                             : concat("declines ", describe(op), ", as ", reason);
  const std::scoped_lock lock(mutex);
  if (said.insert(text).second) {
    say(text.c_str());
  }
}

bool computes_nothing(const ggml_tensor& op) {
  return op.op == GGML_OP_NONE || op.op == GGML_OP_VIEW || op.op == GGML_OP_RESHAPE ||
         op.op == GGML_OP_PERMUTE || op.op == GGML_OP_TRANSPOSE;
}

bool is_unfused_attention(const ggml_tensor& op) {
  return op.op == GGML_OP_SOFT_MAX && op.src[1] != nullptr;
}

// With a user's mod it also takes the attention that it cannot compute, in order to fail: the host
// would silently leave the mod out.
bool supports_op(ggml_backend_dev_t /*device*/, const ggml_tensor* op) {
  if (op->op != GGML_OP_FLASH_ATTN_EXT) {
    return computes_nothing(*op) || (is_unfused_attention(*op) && has_user_mods());
  }
  if (newest_phase != nullptr && *newest_phase == Phase::probed) {
    return false;
  }
  const char* reason = reason_to_decline(*op);
  if (reports()) {
    succeeds([&] { report_once(*op, reason); });
  }
  return reason == nullptr || has_user_mods();
}

void compute(Backend& backend, const ggml_tensor& op) {
  if (op.op == GGML_OP_FLASH_ATTN_EXT) {
    if (const char* reason = reason_to_decline(op)) {
      fail(ErrorCode::unsupported, "cannot run ", describe(op), " with a mod, as ", reason);
    }
    return backend.runner.run(Node(op), backend.threads);
  }
  require(!is_unfused_attention(op), "a mod needs flash attention, which is off");
  require(computes_nothing(op), "cannot compute ", ggml_op_name(op.op));
}

ggml_status graph_compute(ggml_backend_t face, ggml_cgraph* graph) {
  Backend& backend = use(face);
  const auto compute_all = [&] {
    for (int index = 0; index < ggml_graph_n_nodes(graph); ++index) {
      const ggml_tensor& op = *ggml_graph_node(graph, index);
      if ((op.flags & GGML_TENSOR_FLAG_COMPUTE) != 0) {
        compute(backend, op);
      }
    }
  };
  return succeeds(compute_all) ? GGML_STATUS_SUCCESS : GGML_STATUS_FAILED;
}

// Null, which stops the host, if a setting is wrong.
ggml_backend_t init_backend(ggml_backend_dev_t device, const char* /*parameters*/) {
  static ggml_guid guid = {0x6D, 0x1F, 0xA4, 0x52, 0x9B, 0x07, 0x4E, 0xC3,
                           0x8A, 0x35, 0xF0, 0x7C, 0x21, 0xD9, 0x64, 0xBE};
  ggml_backend_t face = nullptr;
  succeeds([&] {
    require(
        !has_user_mods() || (ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_GPU) == nullptr &&
                             ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_IGPU) == nullptr),
        "a mod would miss the layers on a GPU: use a build of llama.cpp for the CPU alone");
    auto backend = std::make_unique<Backend>(Settings::read());
    backend->face.guid = &guid;
    backend->face.device = device;
    backend->face.context = backend.get();
    ggml_backend_i& calls = backend->face.iface;
    calls.get_name = [](ggml_backend_t) { return kName; };
    calls.free = [](ggml_backend_t own) { delete &use(own); };
    calls.synchronize = [](ggml_backend_t own) { use(own); };
    calls.graph_compute = graph_compute;
    newest_phase = backend->phase;
    face = &backend.release()->face;
  });
  return face;
}

void set_n_threads(ggml_backend_t face, int threads) { use(face).threads = threads; }

void* get_proc_address(ggml_backend_reg_t /*registry*/, const char* name) {
  if (std::string_view(name) != "ggml_backend_set_n_threads") {
    return nullptr;
  }
  if (Phase made = Phase::made; newest_phase != nullptr) {
    newest_phase->compare_exchange_strong(made, Phase::probed);
  }
  return reinterpret_cast<void*>(set_n_threads);
}

ggml_backend_device make_device(ggml_backend_reg_t registry) {
  static constexpr const char* kDescription = "FlexAttention on the CPU";
  ggml_backend_device device{};
  device.reg = registry;
  ggml_backend_device_i& calls = device.iface;
  calls.get_name = [](ggml_backend_dev_t) { return kName; };
  calls.get_description = [](ggml_backend_dev_t) { return kDescription; };
  calls.get_memory = [](ggml_backend_dev_t, std::size_t* free, std::size_t* total) {
    *free = *total = 0;
  };
  calls.get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_ACCEL; };
  calls.get_props = [](ggml_backend_dev_t, ggml_backend_dev_props* properties) {
    *properties = {};
    properties->name = kName;
    properties->description = kDescription;
    properties->type = GGML_BACKEND_DEVICE_TYPE_ACCEL;
    properties->caps.mmap_support = true;
  };
  calls.init_backend = init_backend;
  calls.get_buffer_type = [](ggml_backend_dev_t) { return ggml_backend_cpu_buffer_type(); };
  calls.supports_op = supports_op;
  calls.supports_buft = [](ggml_backend_dev_t, ggml_backend_buffer_type_t type) {
    return ggml_backend_buft_is_host(type);
  };
  return device;
}

ggml_backend_reg make_registry() {
  ggml_backend_reg registry{};
  registry.api_version = GGML_BACKEND_API_VERSION;
  registry.iface.get_name = [](ggml_backend_reg_t) { return kName; };
  registry.iface.get_device_count = [](ggml_backend_reg_t) { return std::size_t{1}; };
  registry.iface.get_device = [](ggml_backend_reg_t own, std::size_t /*index*/) {
    static ggml_backend_device device = make_device(own);
    return &device;
  };
  registry.iface.get_proc_address = get_proc_address;
  return registry;
}

}  // namespace
}  // namespace flexattn::ggml

extern "C" [[gnu::visibility("default")]] ggml_backend_reg_t ggml_backend_init() {
  static ggml_backend_reg registry = flexattn::ggml::make_registry();
  return &registry;
}
