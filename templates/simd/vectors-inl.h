// The vector types of one target, and moving stored elements in and out of them.

#if defined(FLEXATTN_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_VECTORS_INL_H
#undef FLEXATTN_VECTORS_INL_H
#else
#define FLEXATTN_VECTORS_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "core/scalar.h"
#include "templates/simd/block_sizes.h"
#include "templates/simd/elements.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::ScalableTag<float> kF32;
inline constexpr hn::ScalableTag<std::int32_t> kI32;
inline constexpr hn::ScalableTag<std::uint32_t> kU32;
inline constexpr hn::Rebind<std::uint16_t, hn::ScalableTag<float>> kU16;
using Floats = hn::Vec<hn::ScalableTag<float>>;
using Ints = hn::Vec<hn::ScalableTag<std::int32_t>>;
inline constexpr int kLanes = static_cast<int>(hn::MaxLanes(kF32));

#if HWY_TARGET == HWY_AVX3
inline constexpr BlockSizes kSizes = kAvx512Sizes;
#elif HWY_TARGET == HWY_AVX2
inline constexpr BlockSizes kSizes = kAvx2Sizes;
#elif HWY_TARGET == HWY_NEON
inline constexpr BlockSizes kSizes = kNeonSizes;
#else
inline constexpr BlockSizes kSizes = kPortableSizes;
#endif

// Emulated vectors take long to compile, so their loops stay small.
inline constexpr bool kEmulated = HWY_TARGET == HWY_EMU128;

HWY_INLINE Floats splat(float value) { return hn::Set(kF32, value); }
HWY_INLINE Ints splat_int(std::int32_t value) { return hn::Set(kI32, value); }
template <class V>
HWY_INLINE Floats as_floats(V bits) {
  return hn::BitCast(kF32, bits);
}
template <class V>
HWY_INLINE Ints as_ints(V bits) {
  return hn::BitCast(kI32, bits);
}
HWY_INLINE Floats load(const float* from) { return hn::LoadU(kF32, from); }
HWY_INLINE void store(Floats value, float* to) { hn::StoreU(value, kF32, to); }

// sum + a * b, for a micro-kernel's sums. Given the intrinsic, GCC on x86 loads an operand again
// for each use, puts dependent multiply-adds side by side, and moves sums about until one spills.
HWY_INLINE Floats add_product(Floats a, Floats b, Floats sum) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  return sum;
#else
  return hn::MulAdd(a, b, sum);
#endif
}

// Such values are computed in the order written, which keeps independent chains interleaved.
HWY_INLINE Floats in_order(Floats value) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  asm volatile("" : "+v"(value.raw));
#endif
  return value;
}

template <class Body, int... kIndex>
HWY_INLINE void unroll_over(const Body& body, std::integer_sequence<int, kIndex...> /*indices*/) {
  (body(std::integral_constant<int, kIndex>()), ...);
}

// Calls `body` with 0 to kCount - 1 as constants, so that arrays of vectors stay in registers.
template <int kCount, class Body>
HWY_INLINE void unroll(const Body& body) {
  unroll_over(body, std::make_integer_sequence<int, kCount>());
}

// Calls `body` with `count`, which is 1 to kMost, as a constant.
template <int kMost, class Body>
HWY_INLINE void with_constant(int count, const Body& body) {
  if (count == kMost || kMost == 1) {
    body(std::integral_constant<int, kMost>());
  } else if constexpr (kMost > 1) {
    with_constant<kMost - 1>(count, body);
  }
}

// Calls `body` with a null pointer to the element type of f32, bf16 or f16.
template <class Body>
HWY_INLINE void with_element(DType dtype, const Body& body) {
  if (dtype == DType::bf16) {
    body(static_cast<BFloat16*>(nullptr));
  } else if (dtype == DType::f16) {
    body(static_cast<Float16*>(nullptr));
  } else {
    body(static_cast<float*>(nullptr));
  }
}

// The types that have a scale for each row.
template <class T>
concept Quantized = std::is_same_v<T, std::int8_t> || std::is_same_v<T, Fp8>;

HWY_INLINE Ints load_halves(const void* from) {
  return as_ints(hn::PromoteTo(kU32, hn::LoadU(kU16, static_cast<const std::uint16_t*>(from))));
}

// widen reads kLanes elements as floats, exactly.
HWY_INLINE Floats widen(const float* from) { return load(from); }

HWY_INLINE Floats widen(const BFloat16* from) {
  return as_floats(hn::ShiftLeft<16>(load_halves(from)));
}

HWY_INLINE Floats widen(const Float16* from) {
#if HWY_TARGET == HWY_EMU128
  // Highway's own emulation turns infinity and NaN into finite numbers.
  const Ints bits = load_halves(from);
  const Ints magnitude = hn::And(bits, splat_int(0x7FFF));
  const Ints shifted = hn::ShiftLeft<13>(magnitude);
  Ints result = as_ints(hn::Mul(as_floats(shifted), splat(0x1p112F)));
  result = hn::IfThenElse(hn::Gt(magnitude, splat_int(0x7BFF)),
                          hn::Or(shifted, splat_int(0x7F800000)), result);
  return as_floats(hn::Or(result, hn::ShiftLeft<16>(hn::Xor(bits, magnitude))));
#else
  const hn::Rebind<hwy::float16_t, hn::ScalableTag<float>> halves;
  return hn::PromoteTo(kF32, hn::LoadU(halves, reinterpret_cast<const hwy::float16_t*>(from)));
#endif
}

HWY_INLINE Floats widen(const std::int8_t* from) {
  const hn::Rebind<std::int8_t, hn::ScalableTag<float>> bytes;
  return hn::ConvertTo(kF32, hn::PromoteTo(kI32, hn::LoadU(bytes, from)));
}

// e4m3 codes as f16 of 2^-8 times their value, one for each lane of `halves`.
template <class D>
HWY_INLINE hn::Vec<D> fp8_as_f16(D halves, const Fp8* from) {
  const hn::Rebind<std::int8_t, D> bytes;
  const auto bits = hn::ShiftLeft<7>(
      hn::PromoteTo(halves, hn::LoadU(bytes, reinterpret_cast<const std::int8_t*>(from))));
  // The top exponent bit now repeats the sign. It must be set for NaN alone, the one code that
  // carries into it when raised by one.
  return hn::Xor(bits, hn::And(hn::Add(bits, hn::Set(halves, 0x80)), hn::Set(halves, 0x4000)));
}

template <class V>
HWY_INLINE Floats widen_f16(V bits) {
  Float16 halves[kLanes];
  hn::StoreU(hn::BitCast(kU16, bits), kU16, &halves[0].bits);
  return widen(halves);
}

// What widen's results must be multiplied by. Callers fold it into a row's scale.
template <class T>
inline constexpr float kWidenedUnit = std::is_same_v<T, Fp8> ? 256 : 1;

HWY_INLINE Floats widen(const Fp8* from) {
  return widen_f16(fp8_as_f16(hn::Rebind<std::int16_t, hn::ScalableTag<float>>(), from));
}

// All ones where true.
HWY_INLINE Floats widen(const Boolean* from) {
  const hn::Rebind<std::uint8_t, hn::ScalableTag<float>> bytes;
  const Ints values = hn::PromoteTo(kI32, hn::LoadU(bytes, &from->byte));
  return as_floats(hn::VecFromMask(kI32, hn::Gt(values, hn::Zero(kI32))));
}

// Rounds to nearest even. The result is in the upper half of each lane, above junk.
HWY_INLINE Ints round_to_bf16(Floats value) {
  const Ints bits = as_ints(value);
  const Ints odd = hn::And(hn::ShiftRight<16>(bits), splat_int(1));
  return hn::IfThenElse(hn::RebindMask(kI32, hn::IsNaN(value)), splat_int(0x7FC00000),
                        hn::Add(bits, hn::Add(odd, splat_int(0x7FFF))));
}

// narrow writes kLanes elements, rounding to nearest even.
HWY_INLINE void narrow(Floats value, float* to) { store(value, to); }

HWY_INLINE void narrow(Floats value, BFloat16* to) {
  const Ints halves = as_ints(hn::ShiftRight<16>(hn::BitCast(kU32, round_to_bf16(value))));
  hn::StoreU(hn::DemoteTo(kU16, halves), kU16, &to->bits);
}

HWY_INLINE void narrow(Floats value, Float16* to) {
#if HWY_TARGET == HWY_EMU128
  // Highway's own emulation truncates.
  for (int lane = 0; lane < kLanes; ++lane) {
    to[lane].bits = to_f16(hn::ExtractLane(value, lane));
  }
#else
  const hn::Rebind<hwy::float16_t, hn::ScalableTag<float>> halves;
  hn::StoreU(hn::DemoteTo(halves, value), halves, reinterpret_cast<hwy::float16_t*>(to));
#endif
}

// A row of a caller's tensor, which may be strided and is never touched past its end.
template <class T>
struct Row {
  using Element = std::remove_const_t<T>;

  T* data;
  std::int64_t stride;
  std::int64_t size;

  // The elements [at, at + kCount), contiguous and padded with zeros: in place if they already
  // are, and otherwise in `spare`.
  template <int kCount>
  HWY_INLINE const Element* read(std::int64_t at, Element (&spare)[kCount]) const {
    if (HWY_LIKELY(stride == 1 && at + kCount <= size)) {
      return data + at;
    }
    const std::int64_t count = std::clamp<std::int64_t>(size - at, 0, kCount);
#if HWY_TARGET == HWY_AVX3
    // A masked load does not touch the bytes that it leaves out. A row of 80 ends this way on AMX.
    if constexpr (sizeof(spare) <= sizeof(__m512i)) {
      if (stride == 1) {
        const __m512i end = _mm512_maskz_loadu_epi8((1ULL << count * sizeof(T)) - 1, data + at);
        std::memcpy(static_cast<void*>(spare), &end, sizeof(spare));
        return spare;
      }
    }
#endif
    gather_padded(data + at * stride, stride, count, spare, kCount);
    return spare;
  }

  HWY_INLINE Floats floats(std::int64_t at) const {
    Element spare[kLanes];
    return widen(read(at, spare));
  }

  HWY_INLINE void write(std::int64_t at, Floats value) const {
    if (HWY_LIKELY(stride == 1 && at + kLanes <= size)) {
      narrow(value, data + at);
      return;
    }
    Element spare[kLanes];
    narrow(value, spare);
    copy_in(at, spare);
  }

  // Those of `values` that lie within the row, as the first must.
  template <int kCount>
  HWY_INLINE void copy_in(std::int64_t at, const Element (&values)[kCount]) const {
    const std::int64_t count = std::min<std::int64_t>(size - at, kCount);
    if (stride == 1 && count % (kCount / 2) == 0) {
      std::memcpy(data + at, values, sizeof(values) / 2);
      std::memcpy(data + at + count - kCount / 2, values + count - kCount / 2, sizeof(values) / 2);
      return;
    }
    for (std::int64_t i = 0; i < count; ++i) {
      data[(at + i) * stride] = values[i];
    }
  }
};

#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
// In each block of 128 bits, two lanes of `a` and then the same two of `b`.
HWY_INLINE Floats lower_pairs(Floats a, Floats b) {
  const hn::ScalableTag<double> pairs;
  return as_floats(hn::InterleaveLower(pairs, hn::BitCast(pairs, a), hn::BitCast(pairs, b)));
}

HWY_INLINE Floats upper_pairs(Floats a, Floats b) {
  const hn::ScalableTag<double> pairs;
  return as_floats(hn::InterleaveUpper(pairs, hn::BitCast(pairs, a), hn::BitCast(pairs, b)));
}

// Every other block of `a`, and then the same of `b`.
HWY_INLINE Floats even_blocks(Floats a, Floats b) {
#if HWY_TARGET == HWY_AVX2
  return hn::ConcatLowerLower(kF32, b, a);
#else
  return Floats{_mm512_shuffle_f32x4(a.raw, b.raw, 0x88)};
#endif
}

HWY_INLINE Floats odd_blocks(Floats a, Floats b) {
#if HWY_TARGET == HWY_AVX2
  return hn::ConcatUpperUpper(kF32, b, a);
#else
  return Floats{_mm512_shuffle_f32x4(a.raw, b.raw, 0xDD)};
#endif
}
#endif

// Transposes a square of 32-bit words.
HWY_INLINE void transpose(Floats (&rows)[kLanes]) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  // Squares of 4 x 4 are turned within blocks, where shuffles are cheapest. Then the blocks are.
  constexpr int kBlocks = kLanes / 4;
  Floats quads[4][kBlocks];
  unroll<2 * kBlocks>([&](auto i) FLEXATTN_INLINE {
    const auto zip = [&](int row) FLEXATTN_INLINE {
      return i % 2 == 0 ? hn::InterleaveLower(kF32, rows[row], rows[row + 1])
                        : hn::InterleaveUpper(kF32, rows[row], rows[row + 1]);
    };
    quads[i % 2 * 2][i / 2] = lower_pairs(zip(i / 2 * 4), zip(i / 2 * 4 + 2));
    quads[i % 2 * 2 + 1][i / 2] = upper_pairs(zip(i / 2 * 4), zip(i / 2 * 4 + 2));
  });
  unroll<4>([&](auto lane) FLEXATTN_INLINE {
    Floats(&blocks)[kBlocks] = quads[lane];
    unroll<kBlocks / 2>([&](auto /*round*/) FLEXATTN_INLINE {
      Floats next[kBlocks];
      unroll<kBlocks / 2>([&](auto i) FLEXATTN_INLINE {
        next[i] = even_blocks(blocks[2 * i], blocks[2 * i + 1]);
        next[i + kBlocks / 2] = odd_blocks(blocks[2 * i], blocks[2 * i + 1]);
      });
      unroll<kBlocks>([&](auto i) FLEXATTN_INLINE { blocks[i] = next[i]; });
    });
    unroll<kBlocks>([&](auto i) FLEXATTN_INLINE { rows[4 * i + lane] = blocks[i]; });
  });
#else
  // Each round rotates the bits of (row, lane) by one place.
  unroll<std::countr_zero(unsigned{kLanes})>([&](auto) FLEXATTN_INLINE {
    Floats next[kLanes];
    unroll<kLanes / 2>([&](auto i) FLEXATTN_INLINE {
      next[i] = hn::ConcatEven(kF32, rows[2 * i + 1], rows[2 * i]);
      next[i + kLanes / 2] = hn::ConcatOdd(kF32, rows[2 * i + 1], rows[2 * i]);
    });
    unroll<kLanes>([&](auto i) FLEXATTN_INLINE { rows[i] = next[i]; });
  });
#endif
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
