// From a row's running sums to its outputs, or to its slot in a merge of split keys.

#if defined(FLEXATTN_FINISH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_FINISH_INL_H
#undef FLEXATTN_FINISH_INL_H
#else
#define FLEXATTN_FINISH_INL_H
#endif

#include <cmath>

#include "cpu/context.h"
#include "templates/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

// One query's attention over some keys, before the division. Scores are in the softmax's units.
struct RowState {
  const float* weighted;  // The sum of weight * value, padded to whole vectors.
  float shift;            // The score whose weight is 1.
  float sum;              // Of the weights. 0 if the query sees nothing.
  float largest;
};

inline void write_output(const Context& context, const Query& query, RowState state) {
  const plan::Arguments& arguments = context.arguments;
  const auto row = [&](const plan::Rows& rows) FLEXATTN_INLINE {
    return context.problem.query_row(rows, query.request, query.head, query.token);
  };
  state.shift *= context.softmax_scale;
  state.largest *= context.softmax_scale;
  float shift = state.shift;
  float sum = state.sum;
  float factor = sum == 0 ? 0 : 1 / sum;
  if (arguments.sinks.data != nullptr) {
    const auto sink =
        static_cast<float>(load_double(row(arguments.sinks), arguments.sinks.dtype, 0));
    if (sum == 0) {
      shift = sink;
      sum = 1;
    } else {
      shift = std::max(shift, sink);
      const float kept = std::exp(state.shift - shift);
      sum = sum * kept + std::exp(sink - shift);
      factor = kept / sum;
    }
  }
  if (arguments.lse.data != nullptr) {
    *reinterpret_cast<float*>(row(arguments.lse)) = sum == 0 ? -kInfinity : shift + std::log(sum);
  }
  if (arguments.max_scores.data != nullptr) {
    *reinterpret_cast<float*>(row(arguments.max_scores)) =
        std::isnan(state.sum) ? kNan : state.largest;
  }
  // An empty row's sums are not used: they hold NaN if a value that only others see is infinite.
  const auto seen = hn::FirstN(kF32, state.sum == 0 ? 0 : kLanes);
  with_element(arguments.out.dtype, [&]<class T>(T*) FLEXATTN_INLINE {
    const Row<T> out{reinterpret_cast<T*>(row(arguments.out)), arguments.out.dim_stride,
                     context.problem.v_dim};
    for (std::int64_t d = 0; d < out.size; d += kLanes) {
      out.write(d, hn::IfThenElseZero(seen, hn::Mul(load(state.weighted + d), splat(factor))));
    }
  });
}

inline float* partial_slot(const Context& context, const plan::Merge& merge, std::int64_t part,
                           std::int64_t row) {
  return context.partials +
         (context.part_slots[merge.first_part + part] + row) * partial_floats(context.problem);
}

inline void finish_row(const Context& context, const plan::WorkItem& item, const Query& query,
                       RowState state) {
  if (query.merge < 0) {
    write_output(context, query, state);
    return;
  }
  const plan::Merge& merge = context.merges[query.merge];
  const std::int64_t q_len = context.problem.requests[query.request].q_len;
  float* slot = partial_slot(context, merge, item.part,
                             (query.head - merge.heads.begin) * q_len + query.token);
  const std::int64_t floats = padded_v_dim(context.problem);
  const std::int64_t whole = round_down(context.problem.v_dim, kLanes);
  for (std::int64_t d = 0; d < whole; d += kLanes) {
    store(load(state.weighted + d), slot + d);
  }
  if (whole < floats) {
    std::fill(
        std::copy(state.weighted + whole, state.weighted + context.problem.v_dim, slot + whole),
        slot + floats, 0.0F);
  }
  slot[floats] = state.shift;
  slot[floats + 1] = state.sum;
  slot[floats + 2] = state.largest;
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
