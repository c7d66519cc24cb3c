#pragma once

// How large some rows of Q, K or V are.

#include "flexattn/execution.h"
#include "templates/simd/row_list.h"

namespace flexattn::cpu {

struct RowNorms {
  double largest = 0;  // At least every row's Euclidean length. Infinite if a row holds a NaN.
  double least_dot = 0;
  double greatest_dot = 0;
};

struct RowSizes {
  // `with` is null, or a row for the dot products, padded with zeros to a multiple of kMostLanes.
  RowNorms (*norms)(const RowList& rows, const float* with);
  // The largest magnitude of an element. Infinite if one is NaN.
  float (*largest)(const RowList& rows);
};

const RowSizes& row_sizes(Isa isa);

}  // namespace flexattn::cpu
