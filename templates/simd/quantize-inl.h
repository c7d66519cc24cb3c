// Rounding floats to the codes of the quantized types.

#if defined(FLEXATTN_QUANTIZE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_QUANTIZE_INL_H
#undef FLEXATTN_QUANTIZE_INL_H
#else
#define FLEXATTN_QUANTIZE_INL_H
#endif

#include <limits>

#include "templates/simd/blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

inline constexpr hn::Rebind<std::uint8_t, hn::ScalableTag<float>> kU8;

// As integers, magnitudes keep their order, and infinity and NaN come last.
HWY_INLINE Ints magnitude_bits(Floats values) {
  return hn::And(as_ints(values), splat_int(0x7FFFFFFF));
}

// To the nearest even code. It saturates at 448.
HWY_INLINE void narrow(Floats values, Fp8* to) {
  const Floats magnitude = hn::Min(hn::Abs(values), splat(448));
  // The last place of 2^14 is the least subnormal, so adding it rounds to those.
  const Ints small = hn::Sub(as_ints(hn::Add(magnitude, splat(0x1p14F))), as_ints(splat(0x1p14F)));
  const Ints bits = hn::Sub(as_ints(magnitude), splat_int((127 - 7) << 23));
  const Ints odd = hn::And(hn::ShiftRight<20>(bits), splat_int(1));
  const Ints normal = hn::ShiftRight<20>(hn::Add(bits, hn::Add(odd, splat_int(0x7FFFF))));
  Ints codes =
      hn::IfThenElse(hn::RebindMask(kI32, hn::Lt(magnitude, splat(0x1p-6F))), small, normal);
  codes = hn::IfThenElse(hn::RebindMask(kI32, hn::IsNaN(values)), splat_int(0x7F), codes);
  codes = hn::Or(codes, hn::And(hn::ShiftRight<24>(as_ints(values)), splat_int(0x80)));
  hn::StoreU(hn::DemoteTo(kU8, codes), kU8, &to->bits);
}

HWY_INLINE void store_codes(Ints codes, std::int8_t* to) {
  const hn::RebindToSigned<decltype(kU8)> bytes;
  hn::StoreU(hn::DemoteTo(bytes, codes), bytes, to);
}

// To the nearest even code within +-127.
HWY_INLINE void narrow(Floats values, std::int8_t* to) {
  store_codes(hn::NearestInt(hn::Clamp(values, splat(-127), splat(127))), to);
}

// Sets a block's scale, and returns what its values are multiplied by. A scale that f16 cannot hold
// becomes NaN.
template <Blocked T>
HWY_INLINE Floats set_scale(float scale, T& block) {
  const bool fits = std::abs(scale) < 65520;
  Float16 rounded[kLanes];
  narrow(splat(fits ? scale : std::numeric_limits<float>::quiet_NaN()), rounded);
  block.scale = rounded[0];
  return splat(fits && std::abs(scale) > 0x1p-127F ? 1 / scale : 0);
}

HWY_INLINE float largest_in_block(const float* values) {
  Ints largest = magnitude_bits(load(values));
  unroll<kBlockVectors - 1>([&](auto i) FLEXATTN_INLINE {
    largest = hn::Max(largest, magnitude_bits(load(values + (i + 1) * kLanes)));
  });
  return hn::GetLane(as_floats(hn::MaxOfLanes(kI32, largest)));
}

// Both give the bytes that ggml's reference quantizers give.
HWY_INLINE void quantize_block(const float* values, Q8Block& block) {
  const float largest = largest_in_block(values);
  const Floats factor = set_scale(largest / 127, block);
  if (!std::isfinite(largest)) {
    block.codes = {};
    return;
  }
  unroll<kBlockVectors>([&](auto i) FLEXATTN_INLINE {
    // Ties go away from zero.
    const Floats units = hn::Mul(load(values + i * kLanes), factor);
    store_codes(hn::ConvertTo(kI32, hn::Add(units, hn::CopySign(splat(0x1.fffffep-2F), units))),
                block.codes.data() + i * kLanes);
  });
}

// The first value of the largest magnitude gets the code -8.
HWY_INLINE void quantize_block(const float* values, Q4Block& block) {
  const float largest = largest_in_block(values);
  if (!std::isfinite(largest)) {
    set_scale(largest, block);
    block.codes = {};
    return;
  }
  std::uint32_t places = 0;
  unroll<kBlockVectors>([&](auto i) FLEXATTN_INLINE {
    std::uint8_t bits[8] = {};
    hn::StoreMaskBits(kF32, hn::Eq(hn::Abs(load(values + i * kLanes)), splat(largest)), bits);
    places |= static_cast<std::uint32_t>(bits[0] | bits[1] << 8) << i * kLanes;
  });
  const Floats factor = set_scale((largest > 0 ? values[std::countr_zero(places)] : 0) / -8, block);
  const auto codes = [&](int at) FLEXATTN_INLINE {
    const Floats units = hn::Add(hn::Mul(load(values + at), factor), splat(8.5F));
    return hn::Min(hn::ConvertTo(kI32, units), splat_int(15));
  };
  for (int at = 0; at < 16; at += kLanes) {
    const Ints both = hn::Or(codes(at), hn::ShiftLeft<4>(codes(at + 16)));
    hn::StoreU(hn::DemoteTo(kU8, both), kU8, block.codes.data() + at);
  }
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
