// The vector loops around the GEMM: converting, quantizing, and the epilogue.

#include "weights/lines.h"

#include "weights/product.h"

#include "templates/simd/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "weights/lines.cc"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include <hwy/highway.h>

#include "templates/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {
namespace {

using weights::Line;

// The loops below work on this many floats at a time.
constexpr std::int64_t kPiece = 64;

template <class T>
HWY_INLINE void widen_piece(const Line& line, std::int64_t at, std::int64_t count, float* to) {
  const T* from = static_cast<const T*>(line.data) + at * line.stride;
  T spare[kPiece];
  if (line.stride != 1 || count < kPiece) {
    gather_padded(from, line.stride, count, spare, kPiece);
    from = spare;
  }
  for (std::int64_t i = 0; i < kPiece; i += kLanes) {
    store(widen(from + i), to + i);
  }
}

// Reads the `count` elements from `at` on into kPiece floats, padded with zeros.
HWY_NOINLINE void read_piece(const Line& line, std::int64_t at, std::int64_t count, float* to) {
  if (is_compute_dtype(line.dtype)) {
    with_element(line.dtype,
                 [&]<class T>(T*) FLEXATTN_INLINE { widen_piece<T>(line, at, count, to); });
  } else if (line.dtype == DType::i8) {
    widen_piece<std::int8_t>(line, at, count, to);
  } else {
    for (std::int64_t i = 0; i < kPiece; ++i) {
      to[i] = i < count
                  ? static_cast<float>(load_double(line.data, line.dtype, (at + i) * line.stride))
                  : 0;
    }
  }
}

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
HWY_NOINLINE void finish_piece(const weights::Product& product, const weights::Totals& totals,
                               std::int64_t at) {
  const std::int64_t size = std::min(kPiece, totals.columns.end - at);
  const bool scaled = totals.scales != nullptr;
  const bool biased = product.bias.defined();
  const bool added = product.residual.defined();
  float scales[kPiece];
  float bias[kPiece];
  float residual[kPiece];
  float spare[kPiece];
  if (scaled) {
    read_piece({const_cast<float*>(totals.scales)}, at, size, scales);
  }
  if (biased) {
    read_piece(product.bias.row(0), at, size, bias);
  }
  for (std::int64_t row = totals.rows.begin; row < totals.rows.end; ++row) {
    const Row<const float> all{totals.sums + (row - totals.rows.begin) * totals.pitch, 1,
                               totals.columns.size()};
    const float* sums = all.read(at - totals.columns.begin, spare);
    if (added) {
      read_piece(product.residual.row(row), at, size, residual);
    }
    write_piece<T>(product.out.row(row), at, size, [&](std::int64_t i) FLEXATTN_INLINE {
      Floats value = load(sums + i);
      value = scaled ? hn::Mul(value, load(scales + i)) : value;
      value = biased ? hn::Add(value, load(bias + i)) : value;
      return added ? hn::Add(value, load(residual + i)) : value;
    });
  }
}

}  // namespace

void convert_line(const Line& from, std::int64_t count, DType dtype, void* to) {
  if (from.dtype == dtype && from.stride == 1) {
    std::memcpy(to, from.data, count * size_of(dtype));
  } else if (dtype == DType::i8) {
    gather_padded(static_cast<const std::int8_t*>(from.data), from.stride, count,
                  static_cast<std::int8_t*>(to), count);
  } else if (from.dtype == DType::f64) {
    // By way of float32 it would round twice.
    for (std::int64_t i = 0; i < count; ++i) {
      store_double(to, dtype, i, load_as<double>(from.data, i * from.stride));
    }
  } else {
    for (std::int64_t at = 0; at < count; at += kPiece) {
      const std::int64_t size = std::min(kPiece, count - at);
      if (dtype == DType::f32 && size == kPiece) {
        read_piece(from, at, size, static_cast<float*>(to) + at);
      } else {
        float piece[kPiece];
        read_piece(from, at, size, piece);
        with_element(dtype, [&]<class T>(T*) FLEXATTN_INLINE {
          write_piece<T>({to, dtype}, at, size,
                         [&](std::int64_t i) FLEXATTN_INLINE { return load(piece + i); });
        });
      }
    }
  }
}

float largest_in_line(const Line& line, std::int64_t count) {
  // As integers, magnitudes keep their order, and infinity and NaN come last.
  Ints largest = hn::Zero(kI32);
  for (std::int64_t at = 0; at < count; at += kPiece) {
    float piece[kPiece];
    read_piece(line, at, std::min(kPiece, count - at), piece);
    for (std::int64_t i = 0; i < kPiece; i += kLanes) {
      largest = hn::Max(largest, hn::And(as_ints(load(piece + i)), splat_int(0x7FFFFFFF)));
    }
  }
  const auto result = std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(kI32, largest)));
  return std::isfinite(result) ? result : std::numeric_limits<float>::quiet_NaN();
}

void quantize_line(const Line& from, std::int64_t count, float scale, std::int8_t* to) {
  const hn::Rebind<std::int8_t, hn::ScalableTag<float>> bytes;
  for (std::int64_t at = 0; at < count; at += kPiece) {
    const std::int64_t size = std::min(kPiece, count - at);
    float piece[kPiece];
    std::int8_t codes[kPiece];
    read_piece(from, at, size, piece);
    for (std::int64_t i = 0; i < kPiece; i += kLanes) {
      const Floats units =
          hn::Clamp(hn::Div(load(piece + i), splat(scale)), splat(-127), splat(127));
      hn::StoreU(hn::DemoteTo(bytes, hn::NearestInt(units)), bytes, codes + i);
    }
    std::copy_n(codes, size, to + at);
  }
}

void finish_totals(const weights::Product& product, const weights::Totals& totals) {
  for (std::int64_t at = totals.columns.begin; at < totals.columns.end; at += kPiece) {
    with_element(product.out.dtype(),
                 [&]<class T>(T*) FLEXATTN_INLINE { finish_piece<T>(product, totals, at); });
  }
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flexattn::weights {

// Highway's dispatch names the targets' namespaces without their parent.
using namespace cpu;  // NOLINT(google-build-using-namespace)

void convert(Isa isa, const Line& from, std::int64_t count, DType dtype, void* to) {
  FLEXATTN_FOR_ISA(isa, convert_line)(from, count, dtype, to);
}

float largest_magnitude(Isa isa, const Line& line, std::int64_t count) {
  return FLEXATTN_FOR_ISA(isa, largest_in_line)(line, count);
}

void quantize(Isa isa, const Line& from, std::int64_t count, float scale, std::int8_t* to) {
  FLEXATTN_FOR_ISA(isa, quantize_line)(from, count, scale, to);
}

void finish(Isa isa, const Product& product, const Totals& totals) {
  FLEXATTN_FOR_ISA(isa, finish_totals)(product, totals);
}

}  // namespace flexattn::weights
#endif
