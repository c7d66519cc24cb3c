#include "cpu/attention/row_sizes.h"

#include <cmath>
#include <limits>

#include "templates/simd/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/row_sizes.cc"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include "templates/simd/pack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {
namespace {

// Calls `body` with the place and the values of each vector of a row.
template <class T, class Body>
HWY_INLINE void for_vectors(const RowsOf<T>& rows, std::int64_t index, const Body& body) {
  const Row<const T> row = rows[index];
  if constexpr (Blocked<T>) {
    widen_blocks(row.data, row.size, body);
  } else {
    std::int64_t at = 0;
    for (const std::int64_t whole = rows.in_place(kLanes); at < whole; at += kLanes) {
      body(at, rows.template dequantize<1>(index, widen(row.data + at)));
    }
    for (; at < row.size; at += kLanes) {
      body(at, rows.template dequantize<1>(index, row.floats(at)));
    }
  }
}

// As integers, magnitudes keep their order, and NaN is the greatest.
HWY_INLINE Ints magnitude_bits(Floats values) { return as_ints(hn::Abs(values)); }

HWY_INLINE float greatest(Ints magnitudes) {
  const auto value = std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(kI32, magnitudes)));
  return std::isnan(value) ? std::numeric_limits<float>::infinity() : value;
}

template <class T>
HWY_NOINLINE RowNorms norms_of(RowsOf<T> rows, const float* with) {
  Ints most = hn::Zero(kI32);
  float least_dot = std::numeric_limits<float>::infinity();
  float greatest_dot = -least_dot;
  for (std::int64_t index = 0; index < rows.count; ++index) {
    Floats squares = hn::Zero(kF32);
    Floats products = squares;
    for_vectors(rows, index, [&](std::int64_t at, Floats values) FLEXATTN_INLINE {
      squares = hn::MulAdd(values, values, squares);
      products = with != nullptr ? hn::MulAdd(values, load(with + at), products) : products;
    });
    most = hn::Max(most, magnitude_bits(hn::SumOfLanes(kF32, squares)));
    if (with != nullptr) {
      const float dot = hn::GetLane(hn::SumOfLanes(kF32, products));
      least_dot = std::min(least_dot, dot);
      greatest_dot = std::max(greatest_dot, dot);
    }
  }
  // Each square may have been rounded, or have underflowed.
  const auto size = static_cast<double>(rows.size);
  return {std::sqrt(greatest(most) * (1 + size * 0x1p-22) + size * 0x1p-126), least_dot,
          greatest_dot};
}

template <class T>
HWY_NOINLINE float largest_of(RowsOf<T> rows) {
  Ints most = hn::Zero(kI32);
  for (std::int64_t index = 0; index < rows.count; ++index) {
    for_vectors(rows, index, [&](std::int64_t /*at*/, Floats values) FLEXATTN_INLINE {
      most = hn::Max(most, magnitude_bits(values));
    });
  }
  return greatest(most);
}

RowNorms norms(const RowList& rows, const float* with) {
  RowNorms result;
  with_stored(rows.dtype,
              [&]<class T>(T*) FLEXATTN_INLINE { result = norms_of(RowsOf<T>{rows}, with); });
  return result;
}

float largest(const RowList& rows) {
  float result = 0;
  with_stored(rows.dtype,
              [&]<class T>(T*) FLEXATTN_INLINE { result = largest_of(RowsOf<T>{rows}); });
  return result;
}

constexpr RowSizes kRowSizes{norms, largest};

}  // namespace

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flexattn::cpu {
const RowSizes& row_sizes(Isa isa) { return *FLEXATTN_FOR_ISA(isa, kRowSizes); }
}  // namespace flexattn::cpu
#endif
