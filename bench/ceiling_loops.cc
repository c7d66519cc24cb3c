#include "bench/ceiling_loops.h"

#include "core/check.h"
#include "core/isa.h"
#include "core/memory.h"
#include "cpu/engines/registers.h"
#include "templates/simd/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bench/ceiling_loops.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace flexattn::bench::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

using Words = hn::ScalableTag<std::uint32_t>;

// Enough independent chains to cover latency times pipes on any core, with registers to spare for
// the two operands.
constexpr int kAccumulators = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 24 : 14;

#if HWY_TARGET == HWY_EMU128 || HWY_TARGET == HWY_SCALAR
// Compilers turn Highway's emulation into scalar code as they please; this type stays a vector.
using Vector = float __attribute__((vector_size(16)));

// Multiply and add are two instructions here, so `a * b + sum` would have its product moved out of
// the loop.
HWY_INLINE Vector multiply_add(Vector sum, Vector a, Vector b) { return sum * a + b; }
#else
using Vector = hn::Vec<hn::ScalableTag<float>>;

HWY_INLINE Vector multiply_add(Vector sum, Vector a, Vector b) { return hn::MulAdd(a, b, sum); }
#endif

#if HWY_TARGET == HWY_AVX3
HWY_INLINE Vector bf16_dot(Vector sum, Vector a, Vector b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  return sum;
}
#endif

// The optimiser must assume that this reads and changes the memory.
HWY_INLINE void escape(void* memory) { asm volatile("" : : "r"(memory) : "memory"); }

template <Vector (*kStep)(Vector, Vector, Vector), int kFlopsPerLane>
double compute(std::int64_t rounds) {
  constexpr int kLanes = sizeof(Vector) / sizeof(float);
  float halves[kLanes];
  for (float& half : halves) {
    half = 0.5F;
  }
  Vector memory[kAccumulators + 2];
  for (Vector& vector : memory) {
    hwy::CopyBytes<sizeof(Vector)>(halves, &vector);
  }
  escape(memory);

  const Vector a = memory[kAccumulators];
  const Vector b = memory[kAccumulators + 1];
  Vector sums[kAccumulators];
#pragma GCC unroll 24
  for (int i = 0; i < kAccumulators; ++i) {
    sums[i] = memory[i];
  }
#pragma GCC unroll 2
  for (std::int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
    for (Vector& sum : sums) {
      sum = kStep(sum, a, b);
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < kAccumulators; ++i) {
    memory[i] = sums[i];
  }
  escape(memory);
  return static_cast<double>(rounds * kAccumulators * kLanes * kFlopsPerLane);
}

#if HWY_TARGET == HWY_AVX3
// A round of the vector loops takes about as long as one product of tiles. The operands are not
// zeros, which take less power.
double compute_on_amx(std::int64_t rounds) {
  const cpu::HeldRegisters registers(&cpu::kAmxRegisters);
  alignas(kCacheLine) std::uint16_t halves[16 * 32];
  for (std::uint16_t& half : halves) {
    half = 0x3F00;
  }
  asm volatile(".irp tile, 4, 5, 6, 7\n tileloadd (%0,%1), %%tmm\\tile\n .endr"
               :
               : "r"(halves), "r"(std::int64_t{64})
               : "memory");
  for (std::int64_t round = 0; round < rounds; round += 4) {
    asm volatile(
        "tdpbf16ps %tmm6, %tmm4, %tmm0\n tdpbf16ps %tmm7, %tmm4, %tmm1\n"
        "tdpbf16ps %tmm6, %tmm5, %tmm2\n tdpbf16ps %tmm7, %tmm5, %tmm3");
  }
  return static_cast<double>(rounds * 2 * 16 * 16 * 32);
}
#endif

constexpr std::int64_t kLineWords = kCacheLine / sizeof(std::uint32_t);

HWY_INLINE hn::Vec<Words> read_line(const std::uint32_t* line) {
  const Words d;
  auto bits = hn::Load(d, line);
  for (std::size_t i = hn::Lanes(d); i < kLineWords; i += hn::Lanes(d)) {
    bits = hn::Xor(bits, hn::Load(d, line + i));
  }
  return bits;
}

template <int kStreams, int kPrefetchLines>
std::uint32_t read(const std::uint32_t* words, std::int64_t lines) {
  const Words d;
  auto bits = hn::Zero(d);
  // An odd length keeps the streams in different cache sets.
  const std::int64_t length = lines < kStreams ? 0 : (lines / kStreams - 1) | 1;
  for (std::int64_t line = 0; line < length; ++line) {
    const std::int64_t ahead = HWY_MIN(line + kPrefetchLines, length - 1);
    for (int stream = 0; stream < kStreams; ++stream) {
      if constexpr (kPrefetchLines > 0) {
        __builtin_prefetch(words + (stream * length + ahead) * kLineWords);
      }
      bits = hn::Xor(bits, read_line(words + (stream * length + line) * kLineWords));
    }
  }
  for (std::int64_t line = kStreams * length; line < lines; ++line) {
    bits = hn::Xor(bits, read_line(words + line * kLineWords));
  }

  alignas(kCacheLine) std::uint32_t lanes[kLineWords] = {};
  hn::Store(bits, d, lanes);
  std::uint32_t result = 0;
  for (const std::uint32_t lane : lanes) {
    result ^= lane;
  }
  return result;
}

constexpr Loops kLoops{
    .f32 = compute<multiply_add, 2>,
#if HWY_TARGET == HWY_AVX3
    .bf16 = compute<bf16_dot, 4>,
    .amx = compute_on_amx,
#else
    .bf16 = nullptr,
    .amx = nullptr,
#endif
    .reads = {read<1, 0>, read<2, 0>, read<4, 0>, read<8, 0>, read<1, 32>, read<2, 32>, read<4, 16>,
              read<8, 8>},
};

}  // namespace flexattn::bench::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flexattn::bench {
namespace {

const Loops& loops_for(Isa isa) {
  const Loops* loops = FLEXATTN_FOR_ISA(isa, kLoops);
  if (loops == nullptr) {
    fail(ErrorCode::unsupported, "this build has no ceiling for ", isa);
  }
  return *loops;
}

}  // namespace

std::vector<ComputeLoop> compute_loops(Isa isa, DType dtype) {
  const Loops& loops = loops_for(isa);
  if (cpu::multiplies_bf16(isa) && dtype == DType::bf16) {
    return {loops.f32, loops.bf16};
  }
  return {loops.f32};
}

std::vector<ComputeLoop> amx_loops(Isa isa, DType dtype) {
  if (isa == Isa::amx && dtype == DType::bf16) {
    return {loops_for(isa).amx};
  }
  return {};
}

std::span<const ReadLoop> read_loops(Isa isa) { return loops_for(isa).reads; }

}  // namespace flexattn::bench
#endif
