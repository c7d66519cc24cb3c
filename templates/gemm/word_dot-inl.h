// x86's Dot for integer-inl.h: a lane is two 16-bit numbers. With kFused it is VNNI's one
// instruction, and otherwise a multiplication and an addition.

#if defined(FLEXATTN_WORD_DOT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_WORD_DOT_INL_H
#undef FLEXATTN_WORD_DOT_INL_H
#else
#define FLEXATTN_WORD_DOT_INL_H
#endif

#include "templates/gemm/integer-inl.h"

#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

template <bool kFused>
struct WordDot {
  static constexpr int kSums = 1;
  static constexpr int kKeys = 2;
  static constexpr hn::ScalableTag<std::int16_t> kI16{};
  static constexpr hn::ScalableTag<std::uint16_t> kWords{};
  static constexpr hn::ScalableTag<std::uint8_t> kBytes{};

  static HWY_INLINE Ints multiply_add(Ints a, Ints b, Ints sum) {
    if constexpr (kFused) {
      asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    } else {
      Ints products;
      asm volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
                   : "+v"(sum.raw), "=&v"(products.raw)
                   : "v"(a.raw), "v"(b.raw));
    }
    return sum;
  }

  // Given a vector of another lane type, GCC copies it for each use in assembly.
  static HWY_INLINE Ints held(Ints codes) {
    asm("" : "+v"(codes.raw));
    return codes;
  }

  static HWY_INLINE Ints total(const Ints (&sums)[1]) { return sums[0]; }
  static HWY_INLINE Ints round(Floats values) {
    Ints result;
    asm("vcvtps2dq %1, %0" : "=v"(result.raw) : "v"(values.raw));
    return result;
  }
  static HWY_INLINE Halves arrange(Halves numbers) { return numbers; }

  // The first word multiplies the even codes, and the second the odd ones.
  static HWY_INLINE Floats in_query_order(Floats values) {
#if HWY_TARGET == HWY_AVX3
    return Floats{_mm512_permute_ps(values.raw, _MM_SHUFFLE(3, 1, 2, 0))};
#else
    return Floats{_mm256_permute_ps(values.raw, _MM_SHUFFLE(3, 1, 2, 0))};
#endif
  }

  // Of 4-bit codes, those in the lower or upper halves of the bytes, without their offset.
  template <int kBits, int kHalf, int kWord>
  static HWY_INLINE Ints operand(Ints quads) {
    if constexpr (kBits == 8) {
      const auto words = hn::BitCast(kI16, quads);
      return held(as_ints(hn::ShiftRight<8>(kWord == 0 ? hn::ShiftLeft<8>(words) : words)));
    } else {
      constexpr int kShift = 8 * kWord + 4 * kHalf;
      auto words = hn::BitCast(kWords, quads);
      if constexpr (kShift > 0) {
        words = hn::ShiftRight<kShift>(words);
      }
      return held(as_ints(kShift == 12 ? words : hn::And(words, hn::Set(kWords, 15))));
    }
  }

  // Of every eight 8-bit codes, the first four go to the first vector. Of a vector's worth of bytes
  // of 4-bit codes, the lower halves do.
  template <int kBits, bool kHalf>
  static HWY_INLINE void columns(const std::byte* const* starts, std::int64_t offset, int chunk,
                                 Ints (&to)[2]) {
    if constexpr (kBits == 8) {
      const auto words = [&](int key) FLEXATTN_INLINE {
        const hn::Rebind<std::int8_t, decltype(kI16)> bytes;
        return hn::PromoteTo(kI16, load_lanes<kHalf>(bytes, starts[key] + offset + chunk * kChunk));
      };
      to[0] = as_ints(hn::InterleaveLower(kI16, words(0), words(1)));
      to[1] = as_ints(hn::InterleaveUpper(kI16, words(0), words(1)));
    } else {
      const auto codes = [&](int key) FLEXATTN_INLINE {
        return hn::LoadDup128(kBytes, reinterpret_cast<const std::uint8_t*>(starts[key] + offset));
      };
      // A lane gets one byte of each key, in the lower halves of its two words.
      const auto lanes = hn::Iota(kU32, chunk * kLanes);
      const auto first = hn::BitCast(kBytes, hn::Or(lanes, hn::Set(kU32, 0x80808000)));
      const auto second =
          hn::BitCast(kBytes, hn::Or(hn::ShiftLeft<16>(lanes), hn::Set(kU32, 0x80008080)));
      const auto eight = hn::Set(kI16, 8);
      const auto fifteen = hn::Set(kI16, 15);
#if HWY_TARGET == HWY_AVX3
      const hn::Vec<decltype(kI16)> both{
          _mm512_mask_shuffle_epi8(_mm512_shuffle_epi8(codes(0).raw, first.raw), 0x4444444444444444,
                                   codes(1).raw, second.raw)};
#else
      const auto both = hn::BitCast(kI16, hn::Or(hn::TableLookupBytesOr0(codes(0), first),
                                                 hn::TableLookupBytesOr0(codes(1), second)));
#endif
      to[0] = as_ints(hn::Sub(hn::And(both, fifteen), eight));
      to[1] = as_ints(hn::Sub(hn::ShiftRight<4>(both), eight));
    }
    to[0] = held(to[0]);
    to[1] = held(to[1]);
  }

  static void restore_order(float* totals, std::int64_t size) {
    for (std::int64_t at = 0; at < size; at += kChunk) {
      float fours[2][kLanes / 4][4];
      std::memcpy(fours, totals + at, sizeof(fours));
      for (int i = 0; i < kChunk / 4; ++i) {
        std::memcpy(totals + at + 4 * i, fours[i % 2][i / 2], sizeof(fours[0][0]));
      }
    }
  }
};

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
