// Reading the block types q8_0 and q4_0. Their rows are contiguous, and hold whole blocks.

#if defined(FLEXATTN_BLOCKS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_BLOCKS_INL_H
#undef FLEXATTN_BLOCKS_INL_H
#else
#define FLEXATTN_BLOCKS_INL_H
#endif

#include "core/blocks.h"
#include "templates/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

template <class T>
concept Blocked = std::is_same_v<T, Q8Block> || std::is_same_v<T, Q4Block>;

inline constexpr int kBlockVectors = kBlockValues / kLanes;

// Calls `body` with a null pointer to the type of any element or block that a cache may hold.
template <class Body>
HWY_INLINE void with_stored(DType dtype, const Body& body) {
  if (dtype == DType::i8) {
    body(static_cast<std::int8_t*>(nullptr));
  } else if (dtype == DType::fp8_e4m3) {
    body(static_cast<Fp8*>(nullptr));
  } else if (dtype == DType::q8_0) {
    body(static_cast<Q8Block*>(nullptr));
  } else if (dtype == DType::q4_0) {
    body(static_cast<Q4Block*>(nullptr));
  } else {
    with_element(dtype, body);
  }
}

// In every lane.
template <Blocked T>
HWY_INLINE Floats scale_of(const T& block) {
  return widen_f16(hn::Set(kU16, block.scale.bits));
}

// A vector of a block's codes, with their signs.
template <int kVector>
HWY_INLINE Floats widen_codes(const Q8Block& block) {
  return widen(block.codes.data() + kVector * kLanes);
}

template <int kVector>
HWY_INLINE Floats widen_codes(const Q4Block& block) {
  const hn::Rebind<std::uint8_t, hn::ScalableTag<float>> bytes;
  Ints codes = hn::PromoteTo(kI32, hn::LoadU(bytes, block.codes.data() + kVector * kLanes % 16));
  if constexpr (kVector * kLanes >= 16) {
    codes = hn::ShiftRight<4>(codes);
  }
#if HWY_TARGET == HWY_AVX3
  return Floats{_mm512_permutexvar_ps(codes.raw, hn::Iota(kF32, -8).raw)};  // It reads four bits.
#else
  return hn::ConvertTo(kF32, hn::Sub(hn::And(codes, splat_int(15)), splat_int(8)));
#endif
}

// Calls put(first element, vector) with a row's values, which float32 holds exactly.
template <Blocked T, class Put>
HWY_INLINE void widen_blocks(const T* row, std::int64_t size, const Put& put) {
  for (std::int64_t at = 0; at < size; at += kBlockValues, ++row) {
    const Floats scale = scale_of(*row);
    unroll<kBlockVectors>([&](auto i) FLEXATTN_INLINE {
      put(at + i * kLanes, hn::Mul(widen_codes<i>(*row), scale));
    });
  }
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
