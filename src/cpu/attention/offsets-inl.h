// Puts back what a cache took out of its keys (cache/key_offsets.h). A score gets the product of
// its query and its key's offset, before any mod sees it. Latent values get the offset itself.

#if defined(FLEXATTN_OFFSETS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_OFFSETS_INL_H
#undef FLEXATTN_OFFSETS_INL_H
#else
#define FLEXATTN_OFFSETS_INL_H
#endif

#include "core/convert.h"
#include "cpu/attention/key_stream.h"
#include "templates/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

class ItemOffsets {
 public:
  ItemOffsets(const Context& context, const plan::WorkItem& item)
      : context_(context),
        stream_(context, item),
        request_(item.request),
        kv_head_(item.heads.begin / context.problem.group()),
        in_keys_(count(context.arguments.k_offsets)),
        in_values_(count(context.arguments.v_offsets)) {}

  bool in_keys() const { return in_keys_ > 0; }
  bool in_values() const { return in_values_ > 0; }

  // Once for each panel. The members of a shared prefix agree in the offsets that it uses.
  HWY_NOINLINE void multiply_queries(PanelState& state) const {
    const cache::KeyOffsets& offsets = context_.arguments.k_offsets;
    const plan::Rows& q = context_.arguments.q;
    const std::int64_t dim = context_.problem.qk_dim;
    for (int mark = 1; mark <= in_keys_; ++mark) {
      const Row<const float> offset{offset_of(offsets, mark), 1, dim};
      state.offset_scores[mark - 1].fill(0);
      for (int row = 0; row < state.panel.rows; ++row) {
        const Query& query = state.panel.queries[row];
        const std::byte* start =
            context_.problem.query_row(q, query.request, query.head, query.token);
        with_element(q.dtype, [&]<class T>(T*) FLEXATTN_INLINE {
          const Row<const T> values{reinterpret_cast<const T*>(start), q.dim_stride, dim};
          Floats sum = hn::Zero(kF32);
          for (std::int64_t d = 0; d < dim; d += kLanes) {
            sum = hn::MulAdd(values.floats(d), offset.floats(d), sum);
          }
          state.offset_scores[mark - 1][row] = hn::GetLane(hn::SumOfLanes(kF32, sum));
        });
      }
    }
  }

  // Once for each tile, before scores are added to.
  void read_marks(std::int64_t first, Span keys) {
    stream_.read_marks(context_.arguments.k_offsets, first, keys, marks_.data());
  }

  // `scores` has a row for each key of the tile, with lanes from the panel's `first` query on.
  HWY_INLINE void add_to_rows(const PanelState& state, int first, int rows, Span keys,
                              float* scores, std::int64_t pitch) const {
    for_runs(keys, [&](Span run, int mark) FLEXATTN_INLINE {
      for (int lane = 0; lane < rows; lane += kLanes) {
        const Floats term = load(&state.offset_scores[mark - 1][first + lane]);
        for (std::int64_t key = run.begin; key < run.end; ++key) {
          store(hn::Add(load(scores + key * pitch + lane), term), scores + key * pitch + lane);
        }
      }
    });
  }

  // `lines` has one for each query, with the tile's keys as lanes.
  HWY_INLINE void add_to_lines(const PanelState& state, Span keys, float* lines,
                               std::int64_t pitch) const {
    for_runs(keys, [&](Span run, int mark) FLEXATTN_INLINE {
      for (int row = 0; row < state.panel.rows; ++row) {
        const float term = state.offset_scores[mark - 1][row];
        for (std::int64_t key = run.begin; key < run.end; ++key) {
          lines[row * pitch + key] += term;
        }
      }
    });
  }

  // Points located values at whole copies, as f32 in `room`.
  HWY_NOINLINE void restore_values(std::int64_t first, Span keys, TileRows& values, float* room) {
    const cache::KeyOffsets& offsets = context_.arguments.v_offsets;
    const Converters& convert = converters(context_.operands.isa);
    stream_.read_marks(offsets, first, keys, marks_.data());
    for (std::int64_t key = keys.begin; key < keys.end; ++key) {
      float* copy = room + key * values.size;
      convert.load_row({const_cast<std::byte*>(values.starts[key]), values.dtype, values.stride},
                       {copy}, values.size, has_row_scales(values.dtype) ? values.scales[key] : 1,
                       marks_[key] <= in_values_ ? offset_of(offsets, marks_[key]) : nullptr);
      values.starts[key] = reinterpret_cast<const std::byte*>(copy);
    }
    std::fill_n(&values.starts[keys.end], TileRows::kPadding, values.starts[keys.end - 1]);
    values.dtype = DType::f32;
    values.stride = 1;
  }

 private:
  int count(const cache::KeyOffsets& offsets) const {
    return plan::count_offsets(context_.problem, offsets, request_, kv_head_);
  }

  const float* offset_of(const cache::KeyOffsets& offsets, int mark) const {
    return offsets.offset(plan::last_page(context_.problem, request_), kv_head_, mark);
  }

  // Calls `body` with each run of keys that have the same offset, and its mark.
  template <class Body>
  HWY_INLINE void for_runs(Span keys, const Body& body) const {
    for (Span run{0, keys.begin}; run.end < keys.end;) {
      const std::uint8_t mark = marks_[run.end];
      const auto* end = std::find_if(&marks_[run.end], &marks_[keys.end],
                                     [&](std::uint8_t other) { return other != mark; });
      run = {run.end, end - marks_.data()};
      if (mark > 0 && mark <= in_keys_) {
        body(run, mark);
      }
    }
  }

  const Context& context_;
  KeyStream stream_;
  std::int64_t request_;
  std::int64_t kv_head_;
  int in_keys_;
  int in_values_;
  std::array<std::uint8_t, kTileKeys + TileRows::kPadding> marks_;
};

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
