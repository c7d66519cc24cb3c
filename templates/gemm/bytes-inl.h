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

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
