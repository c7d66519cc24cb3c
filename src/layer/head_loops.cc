#include "layer/head_loops.h"

#include "templates/simd/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "layer/head_loops.cc"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include <hwy/highway.h>

#include "templates/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {
namespace {

static_assert(kLanes <= layer::kRowPadding);

void load_head(const layer::StoredRow& from, float* to) {
  with_element(from.dtype, [&]<class T>(T*) FLEXATTN_INLINE {
    const Row<const T> row{reinterpret_cast<const T*>(from.data), from.stride, from.size};
    for (std::int64_t at = 0; at < row.size; at += kLanes) {
      store(row.floats(at), to + at);
    }
  });
}

void store_head(const float* from, const layer::StoredRow& to) {
  with_element(to.dtype, [&]<class T>(T*) FLEXATTN_INLINE {
    const Row<T> row{reinterpret_cast<T*>(to.data), to.stride, to.size};
    for (std::int64_t at = 0; at < row.size; at += kLanes) {
      row.write(at, load(from + at));
    }
  });
}

float sum_squares(const float* x, std::int64_t size) {
  Floats sum = hn::Zero(kF32);
  std::int64_t at = 0;
  for (; at + kLanes <= size; at += kLanes) {
    const Floats value = load(x + at);
    sum = hn::MulAdd(value, value, sum);
  }
  const Floats tail = hn::IfThenElseZero(hn::FirstN(kF32, size - at), load(x + at));
  return hn::GetLane(hn::SumOfLanes(kF32, hn::MulAdd(tail, tail, sum)));
}

void scale_head(const float* x, float factor, const float* weight, std::int64_t size, float* to) {
  for (std::int64_t at = 0; at < size; at += kLanes) {
    store(hn::Mul(hn::Mul(load(x + at), splat(factor)), load(weight + at)), to + at);
  }
}

// Each loop overwrites what the one before it wrote past its part, so none needs a tail.
void rotate_head(const float* x, const layer::Turns& turns, std::int64_t size, float* to) {
  const auto [cos, sin, pairs, interleaved] = turns;
  if (interleaved) {
    for (std::int64_t at = 0; at < 2 * pairs; at += kLanes) {
      const Floats value = load(x + at);
      store(hn::MulAdd(hn::Reverse2(kF32, value), load(sin + at), hn::Mul(value, load(cos + at))),
            to + at);
    }
  } else {
    const float* second = x + pairs;
    for (std::int64_t at = 0; at < pairs; at += kLanes) {
      store(hn::NegMulAdd(load(second + at), load(sin + at), hn::Mul(load(x + at), load(cos + at))),
            to + at);
    }
    for (std::int64_t at = 0; at < pairs; at += kLanes) {
      store(hn::MulAdd(load(x + at), load(sin + at), hn::Mul(load(second + at), load(cos + at))),
            to + pairs + at);
    }
  }
  for (std::int64_t at = 2 * pairs; at < size; at += kLanes) {
    store(load(x + at), to + at);
  }
}

constexpr layer::HeadLoops kHeadLoops{load_head, store_head, sum_squares, scale_head, rotate_head};

}  // namespace
}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flexattn::layer {
const HeadLoops& head_loops(Isa isa) {
  using namespace cpu;
  return *FLEXATTN_FOR_ISA(isa, kHeadLoops);
}
}  // namespace flexattn::layer
#endif
