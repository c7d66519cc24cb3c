// The element conversions here have no branches, so that compilers vectorize the loops over them.
// They give the same bits as those of core/scalar.h, NaN payloads aside.

#include "cache/rows.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include "core/scalar.h"

namespace flexattn::cache {
namespace {

using Bits = std::uint32_t;

constexpr Bits kSign = 0x80000000;
constexpr Bits kInfinity = 0x7F800000;
constexpr Bits kQuietNan = 0x7FC00000;

Bits bits_of(float value) { return std::bit_cast<Bits>(value); }
float float_of(Bits bits) { return std::bit_cast<float>(bits); }

// For numbers without a sign bit. Baseline x86-64 has signed vector comparisons only.
bool below(Bits a, Bits b) { return static_cast<std::int32_t>(a) < static_cast<std::int32_t>(b); }

// Given `?:`, GCC moves float operations into its arms, and then will not vectorize them.
Bits choose(bool first, Bits a, Bits b) {
  const Bits mask = Bits{0} - static_cast<Bits>(first);
  return (a & mask) | (b & ~mask);
}

// Rounds to nearest even.
Bits drop_bits(Bits bits, int count) {
  return (bits + (Bits{1} << (count - 1)) - 1 + ((bits >> count) & 1)) >> count;
}

// The finite magnitudes of a format with a narrower exponent than float32's.
template <int kMantissa, int kBias>
struct Magnitudes {
  static constexpr int kDropped = 23 - kMantissa;
  static constexpr Bits kRebias = Bits{127 - kBias} << 23;
  static constexpr Bits kLeastNormal = kRebias + (Bits{1} << 23);
  // The float whose last place is the format's least subnormal: adding it rounds to those.
  static constexpr Bits kRounder = kLeastNormal + (Bits{kDropped} << 23);

  static Bits encode(Bits magnitude) {
    return choose(below(magnitude, kLeastNormal),
                  bits_of(float_of(magnitude) + float_of(kRounder)) - kRounder,
                  drop_bits(magnitude - kRebias, kDropped));
  }
  static Bits decode(Bits code) {
    return choose(below(code, Bits{1} << kMantissa),
                  bits_of(float_of(kRounder + code) - float_of(kRounder)),
                  (code << kDropped) + kRebias);
  }
};

struct F32 {
  using Stored = float;
  static float decode(float value) { return value; }
  static float encode(float value) { return value; }
};

struct Bf16 {
  using Stored = std::uint16_t;
  static float decode(Stored code) { return bf16_to_float(code); }
  static Stored encode(float value) {
    const Bits bits = bits_of(value);
    return static_cast<Stored>(
        choose(below(kInfinity, bits & ~kSign), (bits >> 16) | 0x40, drop_bits(bits, 16)));
  }
};

struct F16 {
  using Stored = std::uint16_t;
  using Finite = Magnitudes<10, 15>;
  static float decode(Stored stored) {
    const Bits code = stored & 0x7FFFU;
    return float_of(((stored & 0x8000U) << 16) | Finite::decode(code) |
                    choose(below(code, 0x7C00), 0, kInfinity));
  }
  static Stored encode(float value) {
    const Bits magnitude = bits_of(value) & ~kSign;
    const Bits beyond = choose(below(kInfinity, magnitude), 0x7E00, 0x7C00);
    return static_cast<Stored>(
        ((bits_of(value) & kSign) >> 16) |
        choose(below(magnitude, bits_of(65536.0F)), Finite::encode(magnitude), beyond));
  }
};

// The quantized formats encode only values that round to at most kLargest.
struct I8 {
  using Stored = std::int8_t;
  static constexpr float kLargest = 127;
  static float decode(Stored code) { return code; }
  static Stored encode(float value) { return static_cast<Stored>(bits_of(value + 0x1.8p23F)); }
};

struct Fp8 {
  using Stored = std::uint8_t;
  using Finite = Magnitudes<3, 7>;
  static constexpr float kLargest = 448;
  static float decode(Stored stored) {
    const Bits code = stored & 0x7FU;
    return float_of(((stored & 0x80U) << 24) | Finite::decode(code) |
                    choose(code == 0x7F, kQuietNan, 0));
  }
  static Stored encode(float value) {
    return static_cast<Stored>(((bits_of(value) & kSign) >> 24) |
                               Finite::encode(bits_of(value) & ~kSign));
  }
};

template <class Format>
concept Quantized = requires { Format::kLargest; };

template <class From, class To, class Convert>
void convert_row(const RowCopy row, const Convert convert) {
  const auto* __restrict from = static_cast<const typename From::Stored*>(row.from);
  auto* __restrict to = static_cast<typename To::Stored*>(row.to);
  if (row.from_stride == 1 && row.to_stride == 1) {
    for (std::int64_t i = 0; i < row.count; ++i) {
      to[i] = convert(from[i]);
    }
  } else {
    for (std::int64_t i = 0; i < row.count; ++i) {
      to[i * row.to_stride] = convert(from[i * row.from_stride]);
    }
  }
}

// Magnitudes are in the order of their bits, with NaN above infinity, so a NaN is not lost.
template <class From>
float largest_magnitude(const RowCopy& row) {
  using Stored = typename From::Stored;
  using Int = std::conditional_t<sizeof(Stored) == 2, std::int16_t, std::int32_t>;
  const auto* from = static_cast<const Stored*>(row.from);
  const auto magnitude = [](Stored value) {
    return static_cast<Int>(std::bit_cast<Int>(value) & std::numeric_limits<Int>::max());
  };
  Int largest = 0;
  if (row.from_stride == 1) {
    for (std::int64_t i = 0; i < row.count; ++i) {
      largest = std::max(largest, magnitude(from[i]));
    }
  } else {
    for (std::int64_t i = 0; i < row.count; ++i) {
      largest = std::max(largest, magnitude(from[i * row.from_stride]));
    }
  }
  return From::decode(std::bit_cast<Stored>(largest));
}

template <class From, class To>
float quantize_row(const RowCopy& row) {
  const float largest = largest_magnitude<From>(row);
  if (largest == 0 || !std::isfinite(largest)) {
    convert_row<From, To>(row, [](auto) { return typename To::Stored{0}; });
    return largest == 0 ? 0 : std::numeric_limits<float>::quiet_NaN();
  }
  // A subnormal scale would be too coarse to keep the codes in range.
  float scale = std::max(largest / To::kLargest, std::numeric_limits<float>::min());
  if (std::isinf(scale * To::kLargest)) {
    scale = std::nextafter(scale, 0.0F);
  }
  convert_row<From, To>(row, [scale](auto x) { return To::encode(From::decode(x) / scale); });
  return scale;
}

template <class From, class To>
float copy_row(const RowCopy& row) {
  if constexpr (Quantized<To>) {
    return quantize_row<From, To>(row);
  } else if constexpr (Quantized<From>) {
    convert_row<From, To>(
        row, [scale = row.scale](auto x) { return To::encode(From::decode(x) * scale); });
  } else if constexpr (!std::is_same_v<From, To>) {
    convert_row<From, To>(row, [](auto x) { return To::encode(From::decode(x)); });
  } else if (row.from_stride == 1 && row.to_stride == 1) {
    std::memcpy(row.to, row.from, row.count * sizeof(typename To::Stored));
  } else {
    convert_row<From, To>(row, [](auto x) { return x; });
  }
  return 1;
}

template <class From>
RowCopier copier_from(DType to) {
  if constexpr (!Quantized<From>) {
    if (is_quantized(to)) {
      return to == DType::i8 ? copy_row<From, I8> : copy_row<From, Fp8>;
    }
  }
  if (to == DType::f32) {
    return copy_row<From, F32>;
  }
  return to == DType::bf16 ? copy_row<From, Bf16> : copy_row<From, F16>;
}

}  // namespace

RowCopier row_copier(DType from, DType to) {
  switch (from) {
    case DType::f32:
      return copier_from<F32>(to);
    case DType::bf16:
      return copier_from<Bf16>(to);
    case DType::f16:
      return copier_from<F16>(to);
    case DType::i8:
      return copier_from<I8>(to);
    default:
      return copier_from<Fp8>(to);
  }
}

}  // namespace flexattn::cache
