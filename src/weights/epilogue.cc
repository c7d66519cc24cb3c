// What follows a linear layer's GEMM: scales, bias and residual, and one rounding.

#include "weights/product.h"

#include "templates/simd/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "weights/epilogue.cc"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include <hwy/highway.h>

#include "templates/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {
namespace {

// The columns that are finished at a time.
constexpr std::int64_t kPiece = 64;

// Writes `count` elements from `at` on, of which `values(i)` gives a vector from number i on.
template <class T, class Values>
HWY_INLINE void write_piece(const Line& line, std::int64_t at, std::int64_t count,
                            const Values& values) {
  T* const start = static_cast<T*>(line.data) + at * line.stride;
  const bool whole = line.stride == 1 && count == kPiece;
  T spare[kPiece];
  T* const to = whole ? start : spare;
  for (std::int64_t i = 0; i < kPiece; i += kLanes) {
    narrow(values(i), to + i);
  }
  for (std::int64_t i = 0; !whole && i < count; ++i) {
    start[i * line.stride] = spare[i];
  }
}

// The columns from `at` on of finish's rectangle.
template <class T>
HWY_NOINLINE void finish_piece(const Converters& convert, const weights::Product& product,
                               const weights::Totals& totals, std::int64_t at) {
  const std::int64_t size = std::min(kPiece, totals.columns.end - at);
  const auto read = [&](const Line& from, float* to) FLEXATTN_INLINE {
    convert.convert(from, {to}, size);
    std::fill(to + size, to + kPiece, 0);
  };
  const bool scaled = totals.scales != nullptr;
  const bool biased = product.bias.defined();
  const bool added = product.residual.defined();
  float scales[kPiece];
  float bias[kPiece];
  float residual[kPiece];
  float spare[kPiece];
  if (scaled) {
    read({const_cast<float*>(totals.scales + at)}, scales);
  }
  if (biased) {
    read(product.bias.row(0, at), bias);
  }
  for (std::int64_t row = totals.rows.begin; row < totals.rows.end; ++row) {
    const Row<const float> all{totals.sums + (row - totals.rows.begin) * totals.pitch, 1,
                               totals.columns.size()};
    const float* sums = all.read(at - totals.columns.begin, spare);
    if (added) {
      read(product.residual.row(row, at), residual);
    }
    write_piece<T>(product.out.row(row), at, size, [&](std::int64_t i) FLEXATTN_INLINE {
      Floats value = load(sums + i);
      value = scaled ? hn::Mul(value, load(scales + i)) : value;
      value = biased ? hn::Add(value, load(bias + i)) : value;
      return added ? hn::Add(value, load(residual + i)) : value;
    });
  }
}

void finish_totals(const Converters& convert, const weights::Product& product,
                   const weights::Totals& totals) {
  for (std::int64_t at = totals.columns.begin; at < totals.columns.end; at += kPiece) {
    with_element(product.out.dtype(), [&]<class T>(T*) FLEXATTN_INLINE {
      finish_piece<T>(convert, product, totals, at);
    });
  }
}

}  // namespace

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flexattn::weights {
void finish(Isa isa, const Product& product, const Totals& totals) {
  // Highway's dispatch names the targets' namespaces without their parent.
  using namespace cpu;  // NOLINT(google-build-using-namespace)
  FLEXATTN_FOR_ISA(isa, finish_totals)(converters(isa), product, totals);
}
}  // namespace flexattn::weights
#endif
