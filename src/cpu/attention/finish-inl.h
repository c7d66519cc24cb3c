// From a row's running sums to its outputs, or to its slot in a merge of split keys.

#if defined(FLEXATTN_FINISH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_FINISH_INL_H
#undef FLEXATTN_FINISH_INL_H
#else
#define FLEXATTN_FINISH_INL_H
#endif

#include <cmath>

#include "cpu/attention/context.h"
#include "cpu/attention/panels.h"
#include "templates/simd/softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

// One query's attention over some keys, before the division. Scores are in the softmax's units.
struct RowState {
  const float* weighted;  // The sum of weight * value, padded to whole vectors.
  float shift;            // The score whose weight is 1.
  float sum;              // Of the weights. 0 if the query sees nothing.
  float largest;
  float lse_sum;  // As PanelState::lse_sums.
};

inline RowState row_state(const PanelState& state, int row, const float* weighted) {
  return {weighted, state.shift[row], state.sum[row], state.largest[row],
          static_cast<float>(state.lse_sums[row].sum)};
}

inline bool has_statistics(const plan::Arguments& arguments) {
  return arguments.sinks.data != nullptr || arguments.lse.data != nullptr ||
         arguments.max_scores.data != nullptr;
}

// Adds the sink, and writes the lse and the largest score. Returns the factor for `weighted`.
inline float write_statistics(const Context& context, const Query& query, const RowState& state) {
  const plan::Arguments& arguments = context.arguments;
  const auto row = [&](const plan::Rows& rows) FLEXATTN_INLINE {
    return context.problem.query_row(rows, query.request, query.head, query.token);
  };
  // The product is exact in float64, so a huge shift is not rounded before it meets the sink.
  const double shift = double{state.shift} * context.softmax_scale;
  ExpSum total{shift, state.lse_sum};
  float factor = state.sum == 0 ? 0 : 1 / state.sum;
  if (arguments.sinks.data != nullptr) {
    auto sink = static_cast<float>(load_double(row(arguments.sinks), arguments.sinks.dtype, 0));
    if (state.sum != 0) {
      sink = sink == kInfinity ? kNan : sink;  // As for any other logit.
      // Of the keys and the sink, the greater has the weight 1.
      const auto lead = static_cast<float>(shift - sink);
      const float lesser = std::exp(-std::abs(lead));
      factor = lead >= 0 ? 1 / (state.sum + lesser) : lesser / (state.sum * lesser + 1);
    }
    if (context.wants_lse()) {
      total.add(sink, 1);
    }
  }
  // Adding 0 turns -0 into +0. A zero's sign can depend on the rows that share a panel.
  if (context.wants_lse()) {
    *reinterpret_cast<float*>(row(arguments.lse)) = static_cast<float>(total.lse()) + 0.0F;
  }
  if (arguments.max_scores.data != nullptr) {
    *reinterpret_cast<float*>(row(arguments.max_scores)) =
        std::isnan(state.sum) ? kNan : state.largest * context.softmax_scale + 0.0F;
  }
  return factor * static_cast<float>(arguments.dropout.factor);
}

template <class T>
HWY_INLINE Row<T> output_row(const Context& context, const Query& query) {
  const plan::Rows& out = context.arguments.out;
  std::byte* row = context.problem.query_row(out, query.request, query.head, query.token);
  return {reinterpret_cast<T*>(row), out.dim_stride, context.problem.v_dim};
}

inline void write_output(const Context& context, const Query& query, const RowState& state) {
  const Floats factor = splat(write_statistics(context, query, state));
  const Floats sum = splat(state.sum);
  const float* weighted = state.weighted;
  with_element(context.arguments.out.dtype, [&]<class T>(T*) FLEXATTN_INLINE {
    const Row<T> out = output_row<T>(context, query);
    std::int64_t d = 0;
    for (const std::int64_t whole = out.stride == 1 ? out.size - kLanes : -1; d <= whole;
         d += kLanes) {
      narrow(normalize(weighted + d, sum, factor), out.data + d);
    }
    for (; d < out.size; d += kLanes) {
      out.write(d, normalize(weighted + d, sum, factor));
    }
  });
}

// The outputs of up to a vector of a panel's rows, whose sums are transposed.
inline void write_outputs(const Context& context, const PanelState& state, int first) {
  const plan::Rows& out = context.arguments.out;
  const int count = std::min(state.panel.rows - first, kLanes);
  const bool statistics = has_statistics(context.arguments);
  float factors[kLanes];
  // As write_statistics rounds it.
  const Floats kept = splat(static_cast<float>(context.arguments.dropout.factor));
  store(hn::Mul(hn::Div(splat(1), load(&state.sum[first])), kept), factors);
  std::byte* starts[kLanes] = {};
  for (int i = 0; i < count; ++i) {
    const Query& query = state.panel.queries[first + i];
    starts[i] = context.problem.query_row(out, query.request, query.head, query.token);
    if (statistics) {
      factors[i] = write_statistics(context, query, row_state(state, first + i, nullptr));
    }
  }
  context.value_product.write_rows(
      state.weighted + first, &state.sum[first], factors,
      {starts, count, context.problem.v_dim, out.dim_stride, out.dtype});
}

inline float* partial_slot(const Context& context, const plan::Merge& merge, std::int64_t part,
                           std::int64_t row) {
  return context.partials +
         (context.part_slots[merge.first_part + part] + row) * partial_floats(context.problem);
}

inline void finish_row(const Context& context, const plan::WorkItem& item, const Query& query,
                       const RowState& state) {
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
  slot[floats + 3] = state.lse_sum;
}

// Adds up to a vector of a panel's rows, whose sums are `pitch` apart, to the slots that they have
// among `slots`.
inline void add_to_slots(const Context& context, const PanelState& state, int first,
                         const float* weighted, std::int64_t pitch,
                         std::span<const std::int32_t> rows, float* slots) {
  const std::int64_t floats = padded_v_dim(context.problem);
  const auto slot_of = [&](std::size_t i) FLEXATTN_INLINE {
    return slots + rows[i] * partial_floats(context.problem);
  };
  float before[kLanes] = {};
  for (std::size_t i = 0; i < rows.size(); ++i) {
    before[i] = slot_of(i)[floats];
  }
  const Floats own = load(&state.shift[first]);
  const Floats shift = hn::Max(load(before), own);
  const Weigher weigher(shift, context.softmax_scale);
  float shifts[kLanes];
  float kept[kLanes];
  float added[kLanes];
  store(shift, shifts);
  store(weigher.weight(load(before)), kept);
  store(weigher.weight(own), added);
  for (std::size_t i = 0; i < rows.size(); ++i, weighted += pitch) {
    const RowState part = row_state(state, first + static_cast<int>(i), weighted);
    if (part.sum == 0) {
      continue;
    }
    float* slot = slot_of(i);
    // What is not finite stays so, however small its share becomes.
    const auto times = [](Floats values, float factor) FLEXATTN_INLINE {
      return factor != 0 ? hn::Mul(values, splat(factor))
                         : hn::IfThenZeroElse(hn::IsFinite(values), values);
    };
    const float old_factor = kept[i];
    const float new_factor = added[i];
    const bool is_first = slot[floats + 1] == 0;
    for (std::int64_t d = 0; d < context.problem.v_dim; d += kLanes) {
      const Floats term = times(load(weighted + d), new_factor);
      store(is_first ? term : hn::Add(times(load(slot + d), old_factor), term), slot + d);
    }
    slot[floats] = shifts[i];
    slot[floats + 1] = slot[floats + 1] * kept[i] + part.sum * added[i];
    slot[floats + 2] = std::max(slot[floats + 2], part.largest);
    slot[floats + 3] = slot[floats + 3] * kept[i] + part.lse_sum * added[i];
  }
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
