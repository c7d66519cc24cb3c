// Shards a prompt over the ranks, prefills it, and decodes one more token.
//
//   mpirun -n 2 build/tests/mpi/example_long_context

#include <flexattn/masks.h>
#include <flexattn/mpi.h>

#include <cstdio>

namespace fa = flexattn;

constexpr std::int64_t kLength = 1000;

// Queries and keys are zero and a value is its position, so a result is the mean visible position.
fa::Tensor values_at(const fa::mpi::Ranges& ranges) {
  std::vector<float> positions;
  for (const fa::mpi::Range& range : ranges) {
    for (std::int64_t position = range.begin; position < range.end; ++position) {
      positions.push_back(static_cast<float>(position));
    }
  }
  const std::int64_t rows = std::ssize(positions);
  return fa::Tensor(std::move(positions)).view({1, 1, rows, 1}).expand({1, 2, rows, 64});
}

void run() {
  fa::mpi::Group group(MPI_COMM_WORLD);
  const fa::mpi::Ranges mine = fa::mpi::zigzag(kLength, group.rank(), group.size());

  const fa::Tensor v = values_at(mine);
  const fa::Tensor k = fa::Tensor::zeros(fa::DType::f32, v.sizes());
  const fa::Tensor q = fa::Tensor::zeros(fa::DType::f32, {1, 8, v.size(2), 64});
  const fa::Tensor out = fa::Tensor::empty(fa::DType::f32, q.sizes());
  group.prefill(q, k, v, out, {.queries = mine, .keys = mine}, {.mask_mod = fa::masks::causal()});

  const fa::Tensor next_q = fa::Tensor::zeros(fa::DType::f32, {1, 8, 1, 64});
  const fa::Tensor next_out = fa::Tensor::empty(fa::DType::f32, next_q.sizes());
  group.decode(next_q, k, v, next_out, mine,
               {.mask_mod = fa::masks::sliding_window(601), .q_offset = kLength});

  // Rank 0 has the prompt's last query.
  if (group.rank() == 0) {
    // Prints: prefill 499.5, decode 699.5
    std::printf("prefill %.1f, decode %.1f\n", out.get({0, 0, out.size(2) - 1, 0}),
                next_out.get({0, 0, 0, 0}));
  }
}

int main(int argc, char** argv) {
  int level = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
  int status = 0;
  try {
    run();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    status = 1;
  }
  MPI_Finalize();
  return status;
}
