// The caller's thread pool, and what this machine can run.

#include <algorithm>

#include "capi/convert.h"

using namespace flexattn;
using namespace flexattn::capi;

namespace {

class CallbackPool : public ThreadPool {
 public:
  CallbackPool(int threads, flexattn_run_function function, void* user)
      : threads_(threads), function_(function), user_(user) {}

  int threads() const override { return threads_; }
  void run(int count, Task task, void* context) override { function_(user_, count, task, context); }

 private:
  int threads_;
  flexattn_run_function function_;
  void* user_;
};

}  // namespace

flexattn_status flexattn_pool_create(int32_t threads, flexattn_run_function run, void* user,
                                     flexattn_pool** pool, flexattn_error* error) {
  return create(pool, error, [&] {
    require(threads > 0, "a pool needs at least 1 thread, but has ", threads);
    require(run != nullptr, "run is NULL");
    return std::make_shared<CallbackPool>(threads, run, user);
  });
}

void flexattn_pool_free(flexattn_pool* pool) { delete pool; }

const char* flexattn_version() { return FLEXATTN_VERSION; }

flexattn_status flexattn_get_system_info(flexattn_system_info* info, flexattn_error* error) {
  return call(error, [&] {
    const SystemInfo system = system_info();
    flexattn_system_info result{};
    result.threads = system.threads;
    for (const BackendInfo& backend : system.backends) {
      result.backends |= backend.available ? 1U << static_cast<int>(backend.backend) : 0;
    }
    for (const Isa isa : system.isas) {
      result.best_isa = result.isas == 0 ? number_of(isa) : result.best_isa;
      result.isas |= 1U << number_of(isa);
    }
    for (const GemmProvider provider : system.gemm_providers) {
      const auto number = static_cast<std::uint32_t>(provider);
      result.best_gemm = result.gemm_providers == 0 ? number : result.best_gemm;
      result.gemm_providers |= 1U << number;
    }
    write(info, "info", result);
  });
}

flexattn_status flexattn_backend_detail(uint32_t backend, char** text, flexattn_error* error) {
  return give(text, error, [&] {
    require(backend != 0, "backend is 0, which names none");
    const Backend wanted = to_backend(backend);
    const std::vector<BackendInfo> backends = system_info().backends;
    const auto found = std::ranges::find(backends, wanted, &BackendInfo::backend);
    return new_string(found != backends.end() ? found->detail : "not in this build");
  });
}

void flexattn_use_openmp_threads(int32_t use) { flexattn::use_openmp_threads(use != 0); }
