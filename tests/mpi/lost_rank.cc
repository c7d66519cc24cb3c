// Usage: lost_rank decode|prefill absent|stalls|dies
//
// The last rank never makes its call, or stops or dies in the middle of it. The others print their
// error and go on to MPI_Finalize, which must not wait for it.

#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <string_view>

#include "flexattn/flexattn.h"
#include "flexattn/mpi.h"

namespace fa = flexattn;

namespace {

struct FatalPool final : fa::ThreadPool {
  int threads() const override { return 1; }
  void run(int /*count*/, Task /*task*/, void* /*context*/) override {
    if (dies) {
      static_cast<void>(std::raise(SIGKILL));
    }
    pause();
  }

  bool dies = false;
};

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  const std::string_view call = argc == 3 ? argv[1] : "";
  const std::string_view fate = argc == 3 ? argv[2] : "";
  try {
    MPI_Barrier(MPI_COMM_WORLD);
    fa::mpi::Group group(MPI_COMM_WORLD, {.timeout_seconds = 1.5});
    const bool lost = group.rank() + 1 == group.size();
    if (lost && fate == "absent") {
      pause();
    }
    FatalPool pool;
    pool.dies = fate == "dies";
    const fa::AttentionOptions options{.execution = {.pool = lost ? &pool : nullptr}};
    const fa::Tensor x = fa::Tensor::zeros(fa::DType::f32, {1, 2, 64, 16});
    const fa::Tensor out = fa::Tensor::empty(fa::DType::f32, x.sizes());
    const fa::mpi::Ranges held = fa::mpi::zigzag(64L * group.size(), group.rank(), group.size());
    if (call == "decode") {
      group.decode(x, x, x, out, held, options);
    } else {
      group.prefill(x, x, x, out, {held, held}, options);
    }
  } catch (const fa::Error& error) {
    std::puts(error.what());
    static_cast<void>(std::fflush(stdout));
  }
  MPI_Finalize();
}
