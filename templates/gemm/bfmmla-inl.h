// The GEMM micro-kernel on Arm's BFMMLA, which adds a 2 x 4 times a 4 x 2 matrix of bf16 to 2 x 2
// sums. Highway's target is plain Armv8, so this is inline assembly, which callers run only for
// Isa::neon_bf16. Its sums round to odd, and subnormals count as zero.
//
// Both operands are quads: four bf16 that are neighbours along k. A vector has those of two rows or
// lanes, and a step along k has eight of them in four vectors. The kernel has no edges.

#if defined(FLEXATTN_BFMMLA_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_BFMMLA_INL_H
#undef FLEXATTN_BFMMLA_INL_H
#else
#define FLEXATTN_BFMMLA_INL_H
#endif

#include "templates/gemm/gemm-inl.h"

#if HWY_TARGET == HWY_NEON
HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

inline constexpr int kQuadDepth = 4;
// 8 x 8 sums take 16 registers, and a step's operands 8 more: 16 multiplications for 4 paired
// loads.
inline constexpr int kQuadRows = 8;
inline constexpr std::int64_t kQuadStepWords = 2 * kQuadRows;

// Eight bf16, rounded to nearest even: those of `low`, then those of `high`.
HWY_INLINE Floats concat_as_quads(Floats low, Floats high) {
  Floats result;
  asm(".arch armv8.2-a+crypto+dotprod+bf16\n bfcvtn %0.4h, %1.4s\n bfcvtn2 %0.8h, %2.4s"
      : "=&w"(result.raw)
      : "w"(low.raw), "w"(high.raw));
  return result;
}

// The lower or upper halves of two vectors, side by side.
template <int kHalf>
HWY_INLINE Floats join_halves(Floats first, Floats second) {
  return kHalf == 0 ? hn::ConcatLowerLower(kF32, second, first)
                    : hn::ConcatUpperUpper(kF32, second, first);
}

// Four vectors, each for one value of k, as the quads of their lanes.
HWY_INLINE void store_as_quads(const Floats (&along_k)[kQuadDepth], float* first, float* second) {
  const uint16x8_t low = vreinterpretq_u16_f32(concat_as_quads(along_k[0], along_k[1]).raw);
  const uint16x8_t high = vreinterpretq_u16_f32(concat_as_quads(along_k[2], along_k[3]).raw);
  const uint16x8_t even = vzip1q_u16(low, high);
  const uint16x8_t odd = vzip2q_u16(low, high);
  store(Floats(vreinterpretq_f32_u16(vzip1q_u16(even, odd))), first);
  store(Floats(vreinterpretq_f32_u16(vzip2q_u16(even, odd))), second);
}

class QuadSums {
 public:
  HWY_INLINE QuadSums() { squares_.clear(); }

  // The operands move by so many words in a step.
  HWY_INLINE void multiply(const float* a, std::int64_t a_step, const float* b, std::int64_t b_step,
                           std::int64_t steps) {
    for (; steps > 0; --steps, a += a_step, b += b_step) {
      Floats rows[kPairs];
      Floats lanes[kPairs];
      unroll<kPairs>([&](auto i) FLEXATTN_INLINE {
        rows[i] = load(a + i * kLanes);
        lanes[i] = load(b + i * kLanes);
      });
      squares_.each([&](int row, int lane, Floats& sum) FLEXATTN_INLINE {
        asm(".arch armv8.2-a+crypto+dotprod+bf16\n bfmmla %0.4s, %1.8h, %2.8h"
            : "+w"(sum.raw)
            : "w"(rows[row].raw), "w"(lanes[lane].raw));
      });
    }
  }

  // The same sums as rows of whole vectors.
  HWY_INLINE void to_rows(Sums<kQuadRows, 2>& rows) const {
    unroll<2 * kPairs>([&](auto i) FLEXATTN_INLINE {
      const Floats* two = &squares_.at[i / 2][i % 2 * 2];
      rows.at[i / 2 * 2][i % 2] = join_halves<0>(two[0], two[1]);
      rows.at[i / 2 * 2 + 1][i % 2] = join_halves<1>(two[0], two[1]);
    });
  }

 private:
  static constexpr int kPairs = kQuadRows / 2;

  Sums<kPairs, kPairs> squares_;
};

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
