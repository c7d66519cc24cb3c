// The engine on Arm's dot product of bytes, for integer decode.

#include "templates/simd/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/engines/sdot.cc"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include "cpu/engines/integer_decode-inl.h"

#if HWY_TARGET == HWY_NEON
HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {
namespace {

// A 16-bit number is two signed bytes, its digits, and each has its own sum.
struct ByteDot {
  static constexpr int kSums = 2;
  static constexpr int kKeys = 4;

  // Highway's target is plain Armv8, so the instruction is assembly.
  static HWY_INLINE Ints multiply_add(Ints a, Ints b, Ints sum) {
    asm(".arch armv8.2-a+crypto+dotprod+bf16\n sdot %0.4s, %1.16b, %2.16b"
        : "+w"(sum.raw)
        : "w"(a.raw), "w"(b.raw));
    return sum;
  }

  static HWY_INLINE Ints total(const Ints (&sums)[2]) {
    return hn::Add(hn::ShiftLeft<8>(sums[0]), sums[1]);
  }

  static HWY_INLINE Ints round(Floats values) { return hn::NearestInt(values); }

  // The upper digits of four numbers, then their lower ones.
  static HWY_INLINE Halves arrange(Halves numbers) {
    const int8x8_t upper = vreinterpret_s8_s16(vrshr_n_s16(numbers.raw, 8));
    return Halves(vreinterpret_s16_s8(vuzp1_s8(upper, vreinterpret_s8_s16(numbers.raw))));
  }

  static HWY_INLINE Floats in_query_order(Floats values) { return values; }

  template <int kBits, int kHalf, int kWord>
  static HWY_INLINE Ints operand(Ints quads) {
    return kBits == 8 ? quads : nibbles<kHalf>(vreinterpretq_u8_s32(quads.raw), 0);
  }

  template <int kBits, bool kHalf>
  static HWY_INLINE void columns(const std::byte* const* starts, std::int64_t offset, int chunk,
                                 Ints (&to)[2]) {
    const auto zipped = [&](int first) FLEXATTN_INLINE {
      const auto bytes = [&](int key) FLEXATTN_INLINE {
        using Word = std::conditional_t<kBits == 8, std::uint64_t, std::uint32_t>;
        const uint8x8_t low = vcreate_u8(load_as<Word>(starts[key] + offset, chunk));
        return vcombine_u8(low, vdup_n_u8(0));
      };
      return vreinterpretq_u16_u8(vzip1q_u8(bytes(first), bytes(first + 1)));
    };
    const uint8x16_t first = vreinterpretq_u8_u16(vzip1q_u16(zipped(0), zipped(2)));
    if constexpr (kBits == 8) {
      to[0] = Ints(vreinterpretq_s32_u8(first));
      to[1] = Ints(vreinterpretq_s32_u16(vzip2q_u16(zipped(0), zipped(2))));
    } else {
      to[0] = nibbles<0>(first, 8);
      to[1] = nibbles<1>(first, 8);
    }
  }

  static void restore_order(float* /*totals*/, std::int64_t /*size*/) {}

 private:
  template <int kHalf>
  static HWY_INLINE Ints nibbles(uint8x16_t bytes, std::uint8_t offset) {
    const uint8x16_t codes = kHalf == 0 ? vandq_u8(bytes, vdupq_n_u8(15)) : vshrq_n_u8(bytes, 4);
    return Ints(vreinterpretq_s32_u8(vsubq_u8(codes, vdupq_n_u8(offset))));
  }
};

constexpr Engine kEngine = integer_engine_of<ByteDot>("sdot");

}  // namespace

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace flexattn::cpu {
const Engine* sdot_engine(Isa /*isa*/) { return FLEXATTN_FOR_NEON(kEngine); }
}  // namespace flexattn::cpu
#endif
