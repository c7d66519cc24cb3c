// The kernel that adds up the partial results of split keys.

#include "cpu/attention/kernels.h"

#include "templates/simd/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/merge.cc"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include <hwy/highway.h>

#include "cpu/attention/finish-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {
namespace {

using plan::kMergeWidth;

template <int kTerms>
HWY_INLINE void add_weighted(const float* const* values, const float* factors, std::int64_t floats,
                             float* total) {
  const float* from[kTerms];
  Floats factor[kTerms];
  unroll<kTerms>([&](auto i) FLEXATTN_INLINE {
    from[i] = values[i];
    factor[i] = splat(factors[i]);
  });
  for (std::int64_t d = 0; d < floats; d += kLanes) {
    Floats sum = hn::Zero(kF32);
    unroll<kTerms>([&](auto i)
                       FLEXATTN_INLINE { sum = hn::MulAdd(load(from[i] + d), factor[i], sum); });
    store(sum, total + d);
  }
}

// Up to a vector's worth of rows, so that each child's weights take one exponential. Rows are
// `pitch` apart, and the rest of their RowState comes after `floats` values.
HWY_INLINE void add_rows(float* const* child, int children, int rows, std::int64_t floats,
                         std::int64_t pitch, float scale) {
  float weights[kMergeWidth][kLanes] = {};
  float shifts[kLanes];
  for (int row = 0; row < rows; ++row) {
    const std::int64_t at = row * pitch + floats;
    shifts[row] = -kInfinity;
    for (int i = 0; i < children; ++i) {
      shifts[row] = std::max(shifts[row], child[i][at]);
    }
    for (int i = 0; i < children; ++i) {
      weights[i][row] = child[i][at + 1] == 0 ? 0 : (child[i][at] - shifts[row]) * scale;
    }
  }
  for (int i = 0; i < children; ++i) {
    store(exp(load(weights[i])), weights[i]);
  }
  for (int row = 0; row < rows; ++row) {
    const float* values[kMergeWidth] = {};
    float factors[kMergeWidth] = {};
    int count = 0;
    float sum = 0;
    float lse_sum = 0;
    float largest = -kInfinity;
    for (int i = 0; i < children; ++i) {
      const float* part = child[i] + row * pitch;
      largest = std::max(largest, part[floats + 2]);
      if (part[floats + 1] != 0) {
        sum += weights[i][row] * part[floats + 1];
        lse_sum += weights[i][row] * part[floats + 3];
        factors[count] = weights[i][row];
        values[count++] = part;
      }
    }
    float* total = child[0] + row * pitch;
    if (count > 0) {
      with_constant<kMergeWidth>(count, [&](auto terms) FLEXATTN_INLINE {
        add_weighted<terms>(values, factors, floats, total);
      });
    }
    total[floats] = shifts[row];
    total[floats + 1] = sum;
    total[floats + 2] = largest;
    total[floats + 3] = lse_sum;
  }
}

}  // namespace

void merge_node(const Context& context, const plan::MergeNode& node) {
  const plan::Merge& merge = context.merges[node.merge];
  const std::int64_t floats = padded_v_dim(context.problem);
  const std::int64_t pitch = partial_floats(context.problem);
  const std::int64_t q_len = context.problem.requests[merge.request].q_len;
  for (std::int64_t first = node.rows.begin; node.children > 1 && first < node.rows.end;
       first += kLanes) {
    const auto rows = static_cast<int>(std::min<std::int64_t>(node.rows.end - first, kLanes));
    float* child[kMergeWidth] = {};
    for (int i = 0; i < node.children; ++i) {
      child[i] = partial_slot(context, merge, node.part + i * node.step, first);
    }
    add_rows(child, node.children, rows, floats, pitch, context.softmax_scale);
    for (std::int64_t row = first; node.parent < 0 && row < first + rows; ++row) {
      const float* total = child[0] + (row - first) * pitch;
      write_output(context,
                   {static_cast<std::int32_t>(merge.request), -1,
                    static_cast<std::int32_t>(merge.heads.begin + row / q_len),
                    static_cast<std::int32_t>(row % q_len), 0},
                   {total, total[floats], total[floats + 1], total[floats + 2], total[floats + 3]});
    }
  }
}

void write_slots(const Context& context, const plan::WorkItem& item, const float* slot) {
  const std::int64_t floats = padded_v_dim(context.problem);
  for (std::int64_t head = item.heads.begin; head < item.heads.end; ++head) {
    for (std::int64_t token = item.tokens.begin; token < item.tokens.end; ++token) {
      write_output(context,
                   {static_cast<std::int32_t>(item.request), -1, static_cast<std::int32_t>(head),
                    static_cast<std::int32_t>(token), 0},
                   {slot, slot[floats], slot[floats + 1], slot[floats + 2], slot[floats + 3]});
      slot += partial_floats(context.problem);
    }
  }
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flexattn::cpu {
RunNode merge_kernel(Isa isa) { return FLEXATTN_FOR_ISA(isa, merge_node); }
WriteSlots slot_writer(Isa isa) { return FLEXATTN_FOR_ISA(isa, write_slots); }
}  // namespace flexattn::cpu
#endif
