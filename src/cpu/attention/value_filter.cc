#include "cpu/attention/value_filter.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <limits>

#include "cpu/attention/finite_copy.h"

namespace flexattn::cpu {
namespace {

constexpr float kInfinite = std::numeric_limits<float>::infinity();

// What a mark adds to a sum. The sum of two is that of their marks' union.
constexpr std::array<float, 4> kMarked = {0, kInfinite, -kInfinite,
                                          std::numeric_limits<float>::quiet_NaN()};

std::uint8_t mark_of(double value) { return (value <= 0 ? 0 : 1) | (value >= 0 ? 0 : 2); }

// Kernels multiply a quantized row's scale by up to this, and it must then still be finite.
float largest_code(DType dtype) { return dtype == DType::i8 ? 128 : 448; }

constexpr float kRoundsToInfiniteBf16 = 0x1.ffp127F;

}  // namespace

ValueFilter::ValueFilter(const Context& context, const plan::WorkItem& item, const Scratch& scratch)
    : convert_(converters(context.operands.isa)),
      scratch_(scratch),
      v_dim_(context.problem.v_dim),
      may_round_(context.operands.precision() == DType::bf16) {
  std::fill_n(scratch.row_marks, item.rows_at_once() * v_dim_, 0);
}

void ValueFilter::clean(Span keys, TileRows& values) {
  const bool scaled = has_row_scales(values.dtype);
  const std::int64_t row_bytes = bytes_of(values.dtype, v_dim_);
  const float limit = may_round_ && values.dtype == DType::f32 ? kRoundsToInfiniteBf16 : kInfinite;
  for (std::int64_t key = keys.begin; key < keys.end; ++key) {
    const std::byte* row = values.starts[key];
    std::byte* copy = scratch_.finite_values + key * row_bytes;
    const float scale = scaled ? values.scales[key] : 1;
    const bool bad_scale = !std::isfinite(scale * largest_code(values.dtype));
    // The row may lie where its copy goes.
    marked_[key] = bad_scale || !(convert_.largest_magnitude(
                                      {const_cast<std::byte*>(row), values.dtype, values.stride},
                                      v_dim_) < limit);
    for (std::int64_t d = 0, end = marked_[key] ? v_dim_ : 0; d < end; ++d) {
      const double value = load_double(row, values.dtype, d * values.stride) * scale;
      scratch_.key_marks[key * v_dim_ + d] =
          bad_scale || !(std::abs(value) < limit) ? mark_of(value) : 0;
    }
    copy_finite(row, values.dtype, v_dim_, values.stride, copy);
    for (std::int64_t d = 0; marked_[key] && limit < kInfinite && d < v_dim_; ++d) {
      if (scratch_.key_marks[key * v_dim_ + d] != 0) {
        store_double(copy, DType::f32, d, 0);
      }
    }
    values.starts[key] = copy;
    values.scales[key] = bad_scale ? 0 : scale;
  }
  values.stride = 1;
  std::fill_n(&values.starts[keys.end], TileRows::kPadding, values.starts[keys.end - 1]);
  std::fill_n(&values.scales[keys.end], TileRows::kPadding, values.scales[keys.end - 1]);
}

void ValueFilter::note_scores(const Panel& panel, Span keys, const float* scores,
                              std::int64_t key_step, std::int64_t query_step) const {
  for (std::int64_t key = keys.begin; key < keys.end; ++key) {
    for (int row = 0; marked_[key] && row < panel.rows; ++row) {
      if (scores[key * key_step + row * query_step] != -kInfinite) {
        std::uint8_t* marks = marks_of(panel.queries[row]);
        std::transform(marks, marks + v_dim_, scratch_.key_marks + key * v_dim_, marks,
                       std::bit_or());
      }
    }
  }
}

void ValueFilter::restore(const Query& query, float* sums, std::int64_t stride) const {
  const std::uint8_t* marks = marks_of(query);
  for (std::int64_t d = 0; d < v_dim_; ++d) {
    if (marks[d] != 0) {
      sums[d * stride] += kMarked[marks[d]];
    }
  }
}

}  // namespace flexattn::cpu
