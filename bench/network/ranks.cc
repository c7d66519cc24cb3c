// Times sharded decode and prefill, and prints a line of JSON for each. run.py starts it.

#include <fstream>
#include <iostream>
#include <string>
#include <vector>

#include "bench/stopwatch.h"
#include "flexattn/flexattn.h"
#include "flexattn/mpi.h"

namespace fa = flexattn;

namespace {

constexpr std::int64_t kHeads = 8;
constexpr std::int64_t kKvHeads = 2;
constexpr std::int64_t kDim = 128;
constexpr std::int64_t kShard = 4096;

// What this rank's namespace has sent, headers and acknowledgements included.
std::int64_t bytes_on_the_wire() {
  std::int64_t bytes = 0;
  std::ifstream("/sys/class/net/wire/statistics/tx_bytes") >> bytes;
  return bytes;
}

fa::Tensor rows(std::int64_t heads, std::int64_t length) {
  return fa::Tensor::zeros(fa::DType::bf16, {1, heads, length, kDim});
}

template <class Call>
void report(const char* name, int rank, int repeats, std::int64_t modelled_bytes,
            const Call& call) {
  const fa::mpi::Counters counters = call();
  std::vector<double> seconds(5);
  const std::int64_t before = bytes_on_the_wire();
  for (double& each : seconds) {
    MPI_Barrier(MPI_COMM_WORLD);
    const fa::bench::Stopwatch watch;
    for (int repeat = 0; repeat < repeats; ++repeat) {
      call();
    }
    each = watch.seconds() / repeats;
  }
  if (rank == 1) {  // Of two, it is the one whose keys are all needed.
    std::cout << R"({"name": ")" << name << R"(", "seconds": )" << fa::bench::median(seconds)
              << R"(, "modelled": )" << modelled_bytes << R"(, "counted": )" << counters.bytes_sent
              << R"(, "wire": )" << (bytes_on_the_wire() - before) / std::ssize(seconds) / repeats
              << "}\n";
  }
}

void measure(const char* name, bool progress_thread) {
  fa::mpi::Group group(MPI_COMM_WORLD, {.piece_length = 1024, .progress_thread = progress_thread});
  const int ranks = group.size();
  const std::int64_t length = kShard * ranks;
  const fa::mpi::Ranges held = fa::mpi::zigzag(length, group.rank(), ranks);
  const fa::Tensor kv = rows(kKvHeads, kShard);
  const fa::Tensor q = rows(kHeads, kShard);
  const fa::Tensor out = rows(kHeads, kShard);
  fa::AttentionOptions options{.mask_mod = fa::masks::causal(), .execution = {.threads = 1}};
  report(name, group.rank(), 1, length * kKvHeads * 2 * kDim * 2 * (ranks - 1) / ranks,
         [&] { return group.prefill(q, kv, kv, out, {held, held}, options); });
  if (progress_thread) {
    options.q_offset = length - 1;
    report("decode", group.rank(), 20, kHeads * (ranks - 1) * (16 + kDim * (4 + 2)) / ranks, [&] {
      return group.decode(q.slice(2, 0, 1), kv, kv, out.slice(2, 0, 1), held, options);
    });
  }
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): an error ends the job.
  int level = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
  measure("prefill", true);
  measure("prefill, polled", false);
  MPI_Finalize();
}
