// Times Eigen's matrix product, for linear_peers.py. Eigen cannot keep a packed weight.
//
//   eigen_linear FOLDER SECONDS COPIES ROWS OUT_FEATURES IN_FEATURES DTYPE THREADING
//
// FOLDER holds x, and weight as [out_features, in_features]. THREADING is "whole" for Eigen's own,
// which leaves a single row to one thread, or "split" for a share of the output features each.

#include <omp.h>

#include <Eigen/Core>

#include "program.h"

namespace {

template <class Scalar>
void time_product(const peers::Job& job) {
  using Matrix = Eigen::Matrix<Scalar, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  const Eigen::Index m = std::stoll(job.arguments.at(0));
  const Eigen::Index n = std::stoll(job.arguments.at(1));
  const Eigen::Index k = std::stoll(job.arguments.at(2));
  const bool split = job.arguments.at(4) == "split";
  const auto load = [&](const std::string& name, Eigen::Index rows) {
    Matrix loaded(rows, k);
    job.read(name, loaded.data(), loaded.size() * sizeof(Scalar));
    return loaded;
  };
  const Matrix x = load("x", m);
  const std::vector<Matrix> weights(job.copies, load("weight", n));
  Matrix out(m, n);

  const auto multiply = [&](const Matrix& weight, Eigen::Index begin, Eigen::Index end) {
    out.middleCols(begin, end - begin).noalias() =
        x * weight.middleRows(begin, end - begin).transpose();
  };
  job.time(
      [&](int copy) {
        if (!split) {
          multiply(weights[copy], 0, n);
          return;
        }
#pragma omp parallel
        multiply(weights[copy], n * omp_get_thread_num() / omp_get_num_threads(),
                 n * (omp_get_thread_num() + 1) / omp_get_num_threads());
      },
      out.data(), out.size() * sizeof(Scalar));
}

void time_linear(const peers::Job& job) {
  const std::string& dtype = job.arguments.at(3);
  if (dtype == "f32") {
    time_product<float>(job);
  } else if (dtype == "bf16") {
    time_product<Eigen::bfloat16>(job);
  } else {
    throw peers::Unsupported("it has no such product");
  }
}

}  // namespace

int main(int argc, char** argv) {
  return peers::run_program(
      argc, argv, {EIGEN_WORLD_VERSION, EIGEN_MAJOR_VERSION, EIGEN_MINOR_VERSION}, time_linear);
}
