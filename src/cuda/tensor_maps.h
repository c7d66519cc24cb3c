#pragma once

// Describes a run's tensors to the kernels, and to TMA.

#include "cuda/kernels.h"
#include "plan/problem.h"
#include "templates/cuda/launch.cuh"

namespace flexattn::cuda {

kernel::View view_of(const plan::Rows& rows);

// How far the problem reaches along the tokens of its queries, and of its keys or of one page.
std::int64_t query_tokens(const plan::Problem& problem);
std::int64_t key_tokens(const plan::Problem& problem);
// One more than the last page that it reads.
std::int64_t pages_reached(const plan::Problem& problem);

class TensorMapper {
 public:
  TensorMapper() = default;
  TensorMapper(const plan::Problem& problem, const KernelShape& shape);

  // A tensor that TMA cannot read gets no map.
  kernel::TensorMaps maps(const kernel::Launch& launch) const;
  // Of a tensor that has a row for each query.
  kernel::TensorMap query_map(const kernel::View& view, std::int64_t dim) const {
    return map(view, queries_, dim);
  }

 private:
  // As far as the problem reaches into a tensor.
  struct Extent {
    std::int64_t outer = 0;  // Requests or pages.
    std::int64_t heads = 0;
    std::int64_t tokens = 0;
    int box_rows = 0;
  };

  static kernel::TensorMap map(const kernel::View& view, const Extent& extent, std::int64_t dim);

  Extent queries_;
  Extent keys_;
};

}  // namespace flexattn::cuda
