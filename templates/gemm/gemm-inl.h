// The GEMM micro-kernel: sums[row][lane] += A[row][k] * B[k][lane], summed over k in order.
//
// A is the broadcast operand: 32-bit words, with any steps between rows and along k.
// B is the lane operand: each k is one contiguous run of lanes, in a Format's Stored type.
//
// The kernel has no edges. It reads all kRows rows of A and all kVectors vectors of B, so callers
// pad their buffers; what the padding holds reaches only the sums of padded rows and lanes. It
// keeps no state, and leaves the sums in registers for the caller's epilogue.

#if defined(FLEXATTN_GEMM_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_GEMM_INL_H
#undef FLEXATTN_GEMM_INL_H
#else
#define FLEXATTN_GEMM_INL_H
#endif

#include "templates/simd/exponential.h"
#include "templates/simd/native_bf16-inl.h"
#include "templates/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

// A Format says how one step along k is stored and multiplied:
//   Stored   the type of one lane of B
//   kDepth   the values of k in one step
//   kWords   the words of A in one step; load(b, word) gives the lanes that each one multiplies
template <class F>
concept Format = requires(const typename F::Stored* b, Floats v) {
  { F::kDepth + F::kWords } -> std::same_as<int>;
  { F::load(b, 0) } -> std::same_as<Floats>;
  { F::multiply_add(v, v, v) } -> std::same_as<Floats>;
};

// A is f32, and B is widened to f32 as it is loaded.
template <class T>
struct Widened {
  using Stored = T;
  static constexpr int kDepth = 1;
  static constexpr int kWords = 1;
  static constexpr ExpForm kExpForm = ExpForm::by_scaling;
  static HWY_INLINE Floats load(const T* b, int /*word*/) { return widen(b); }
  static HWY_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
    return add_product(a, b, sum);
  }
};
using F32 = Widened<float>;

#if FLEXATTN_HAS_NATIVE_BF16
// A and B are both pairs of bf16.
struct NativePairs {
  using Stored = Bf16Pair;
  static constexpr int kDepth = 2;
  static constexpr int kWords = 1;
  static constexpr ExpForm kExpForm = ExpForm::by_scaling_to_subnormals;
  static HWY_INLINE Floats load(const Bf16Pair* b, int /*word*/) {
    return hn::LoadU(kF32, reinterpret_cast<const float*>(b));
  }
  static HWY_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
    return dot_pairs(a, b, sum);
  }
  static HWY_INLINE Floats pack(Floats first, Floats second) { return make_pairs(first, second); }
  static HWY_INLINE Floats pack_weights(Floats first, Floats second) { return pack(first, second); }
};
#endif

inline constexpr int kPanelVectors = kSizes.panel_vectors;
inline constexpr int kPanelLanes = kPanelVectors * kLanes;

// The vectors of queries in a tile.
template <Format F>
inline constexpr int kQueryVectors = F::kDepth == 1 ? kSizes.f32_query_vectors : kPanelVectors;
template <Format F>
inline constexpr std::int64_t kQueryLanes = std::int64_t{kQueryVectors<F>} * kLanes;

constexpr int kernel_rows(int vectors) { return vectors <= kSizes.narrow_vectors ? 8 : 4; }

struct BroadcastOperand {
  const float* data;
  std::int64_t row_step;
  std::int64_t word_step;

  HWY_INLINE float word(int row) const { return data[row * row_step]; }
  HWY_INLINE void advance() { data += word_step; }
};

// The same for contiguous rows that lie anywhere.
template <int kRows>
struct ListedOperand {
  const std::byte* rows[kRows];
  std::int64_t at;

  HWY_INLINE ListedOperand(const std::byte* const* starts, std::int64_t first) : at(first) {
    unroll<kRows>([&](auto row) FLEXATTN_INLINE { rows[row] = starts[row]; });
  }
  HWY_INLINE float word(int row) const { return load_as<float>(rows[row], at); }
  HWY_INLINE void advance() { ++at; }
};

template <class Stored>
struct LaneOperand {
  const Stored* data;
  std::int64_t step;  // From one step along k to the next.
  std::int64_t vector_step = kLanes;
};

template <int kRows, int kVectors>
struct Sums {
  Floats at[kRows][kVectors];

  // An implicit constructor would lack the target attribute, and not compile for NEON.
  HWY_INLINE Sums() {}  // NOLINT(modernize-use-equals-default)

  // Calls body(row, vector, sum) for each.
  template <class Body>
  HWY_INLINE void each(const Body& body) {
    unroll<kRows>([&](auto row) FLEXATTN_INLINE {
      unroll<kVectors>([&](auto vector) FLEXATTN_INLINE { body(row, vector, at[row][vector]); });
    });
  }

  HWY_INLINE void clear() {
    each([](int, int, Floats& sum) FLEXATTN_INLINE { sum = hn::Zero(kF32); });
  }
};

template <Format F, int kRows, int kVectors, class A>
HWY_INLINE void multiply_step(Sums<kRows, kVectors>& sums, A& a,
                              LaneOperand<typename F::Stored>& b) {
  unroll<F::kWords>([&](auto word) FLEXATTN_INLINE {
    Floats lanes[kVectors];
    unroll<kVectors>([&](auto vector) FLEXATTN_INLINE {
      lanes[vector] = F::load(b.data + vector * b.vector_step, word);
    });
    unroll<kRows>([&](auto row) FLEXATTN_INLINE {
      const Floats value = splat(a.word(row));
      unroll<kVectors>([&](auto vector) FLEXATTN_INLINE {
        sums.at[row][vector] = F::multiply_add(value, lanes[vector], sums.at[row][vector]);
      });
    });
    a.advance();
  });
  b.data += b.step;
}

// Leaves the operands at the step after the last.
template <Format F, int kRows, int kVectors, class A>
HWY_INLINE void multiply_on(Sums<kRows, kVectors>& sums, A& a, LaneOperand<typename F::Stored>& b,
                            std::int64_t steps) {
  constexpr int kUnroll = kEmulated ? 1 : 4 / F::kWords;
  for (; steps >= kUnroll; steps -= kUnroll) {
    unroll<kUnroll>([&](auto) FLEXATTN_INLINE { multiply_step<F>(sums, a, b); });
  }
  for (; steps > 0; --steps) {
    multiply_step<F>(sums, a, b);
  }
}

template <Format F, int kRows, int kVectors>
HWY_INLINE void multiply(Sums<kRows, kVectors>& sums, BroadcastOperand a,
                         LaneOperand<typename F::Stored> b, std::int64_t steps) {
  multiply_on<F>(sums, a, b, steps);
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
