// The micro-kernel's Formats for 8-bit integers. A word holds four steps along k, and the sums are
// 32-bit integers, held in float vectors.
//
// x86 multiplies unsigned bytes by signed ones, so keys are stored with kKeyOffset added, which the
// caller takes out of the sums. Codes lie within +-kLargestCode, and weights up to kLargestWeight.

#if defined(FLEXATTN_BYTES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_BYTES_INL_H
#undef FLEXATTN_BYTES_INL_H
#else
#define FLEXATTN_BYTES_INL_H
#endif

#include <array>

#include "templates/gemm/gemm-inl.h"

#undef FLEXATTN_HAS_BYTE_PRODUCTS
#define FLEXATTN_HAS_BYTE_PRODUCTS \
  (HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_NEON)

#if FLEXATTN_HAS_BYTE_PRODUCTS
HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

#if HWY_TARGET == HWY_AVX3
inline constexpr int kLargestCode = 127;
inline constexpr int kKeyOffset = 128;
inline constexpr int kLargestWeight = 255;

constexpr int byte_rows(int vectors) { return kernel_rows(vectors); }

HWY_INLINE Floats dot_quads(Floats unsigned_bytes, Floats signed_bytes, Floats sum) {
  asm volatile("vpdpbusd %2, %1, %0"
               : "+v"(sum.raw)
               : "v"(unsigned_bytes.raw), "v"(signed_bytes.raw));
  return sum;
}
#elif HWY_TARGET == HWY_AVX2
// Two products must fit 16 bits: 2 x 181 x 90 does.
inline constexpr int kLargestCode = 90;
inline constexpr int kKeyOffset = 90;
inline constexpr int kLargestWeight = 181;

// A product and the ones take two registers. Few sums will do, as only an addition waits for each.
constexpr int byte_rows(int vectors) { return vectors == 3 ? 2 : 4; }

HWY_INLINE Floats dot_quads(Floats unsigned_bytes, Floats signed_bytes, Floats sum) {
  Floats products;
  asm volatile("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
               : "+x"(sum.raw), "=&x"(products.raw)
               : "x"(unsigned_bytes.raw), "x"(signed_bytes.raw), "x"(splat_int(0x10001).raw));
  return sum;
}
#else
// Both operands are signed.
inline constexpr int kLargestCode = 127;
inline constexpr int kKeyOffset = 0;
inline constexpr int kLargestWeight = 127;

constexpr int byte_rows(int /*vectors*/) { return 4; }

// Highway's target is plain Armv8, so the instruction is assembly.
HWY_INLINE Floats dot_quads(Floats a, Floats b, Floats sum) {
  asm(".arch armv8.2-a+crypto+dotprod+bf16\n sdot %0.4s, %1.16b, %2.16b"
      : "+w"(sum.raw)
      : "w"(a.raw), "w"(b.raw));
  return sum;
}
#endif

template <bool kUnsignedLanes>
struct Quads {
  using Stored = float;
  static constexpr int kDepth = 4;
  static constexpr int kWords = 1;
  static HWY_INLINE Floats load(const float* b, int /*word*/) { return hn::LoadU(kF32, b); }
  static HWY_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
    return kUnsignedLanes ? dot_quads(b, a, sum) : dot_quads(a, b, sum);
  }
};
using KeysByQueries = Quads<false>;
using ValuesByWeights = Quads<true>;

HWY_INLINE Floats float_of_sum(Floats sum) { return hn::ConvertTo(kF32, as_ints(sum)); }

// For make_quads: `value * factor` as the nearest whole number.
template <int kOffset, bool kSigned>
HWY_INLINE Ints to_code(Floats value, Floats factor) {
  return as_ints(hn::MulAdd(value, factor, splat(0x1p23F + (kSigned ? 128 : kOffset))));
}

// Packs four results of to_code, which leaves each in a low byte below the exponent of 2^23.
template <bool kSigned>
HWY_INLINE Floats make_quads(const Ints (&codes)[4]) {
  constexpr auto kUnwanted = static_cast<std::int32_t>(0x4B000000 ^ (kSigned ? 0x80808080 : 0));
  const Ints low = hn::Xor(hn::Xor(codes[0], splat_int(kUnwanted)), hn::ShiftLeft<8>(codes[1]));
  return as_floats(hn::Xor(hn::Xor(low, hn::ShiftLeft<16>(codes[2])), hn::ShiftLeft<24>(codes[3])));
}

// Rounding to nearest would lose all of a row's small weights together. So each key's weights get
// a fraction added and are rounded down, and any stretch of keys has these fractions evenly spread.
inline constexpr auto kDither = [] {
  std::array<float, 128> fractions{};
  for (std::size_t key = 0; key < fractions.size(); ++key) {
    fractions[key] = 0x1p15F + static_cast<float>(key * 79 % 128) / 128;
  }
  return fractions;
}();

// The codes of `weights * factor` for the four keys from `key` on. Beside 2^15, a whole part lies
// in the second byte.
HWY_INLINE Floats make_weight_quads(const Floats (&weights)[4], Floats factor, std::int64_t key) {
  const hn::ScalableTag<std::uint8_t> bytes;
  const auto code = [&](int i) FLEXATTN_INLINE {
    return as_ints(hn::MulAdd(weights[i], factor, splat(kDither[key + i])));
  };
  const auto blend = [&](std::uint32_t mask, Ints yes, Ints no) FLEXATTN_INLINE {
    return as_ints(hn::IfVecThenElse(hn::BitCast(bytes, hn::Set(kU32, mask)),
                                     hn::BitCast(bytes, yes), hn::BitCast(bytes, no)));
  };
  const Ints low = blend(0xFF, hn::ShiftRight<8>(code(0)), code(1));
  const Ints high = blend(0xFF0000, hn::ShiftLeft<8>(code(2)), hn::ShiftLeft<16>(code(3)));
  return as_floats(blend(0xFFFF, low, high));
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
