// The decode kernel's packers and micro-kernels, as a table for each stored type and kind of
// product.

#if defined(FLEXATTN_STREAM_KERNELS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_STREAM_KERNELS_INL_H
#undef FLEXATTN_STREAM_KERNELS_INL_H
#else
#define FLEXATTN_STREAM_KERNELS_INL_H
#endif

#include "cpu/attention/panels.h"
#include "templates/gemm/amx_stream-inl.h"
#include "templates/gemm/stream_pack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

// On Intel's cores this reads memory a sixth faster than fetching into L2.
using Ahead = Prefetcher<CacheLevel::l1>;

inline constexpr std::int64_t kScorePitch = kTileKeys + kMostLanes;

// What depends on the stored type.
struct StreamKernels {
  std::int64_t element_bytes;  // Of what the micro-kernels read.
  bool always_stages;
  std::int64_t query_words;
  int weight_depth;
  float value_unit;  // For the values' scales; 0 if they have none.
  void (*pack_queries)(const Context& context, const PanelState& state, float* units);
  void (*stage)(const RowList<std::byte>& rows, std::byte* to, const std::byte** starts);
  // For 1 to kRowGroup rows.
  std::array<void (*)(const StreamBlock&, const float*, const float*, Ahead&), kRowGroup> keys;
  std::array<void (*)(const StreamBlock&, Span, float*, Ahead&), kRowGroup> values;
  void (*restore_order)(float* sums, std::int64_t size);
  // If set, these take all rows at once, in place of `stage`, `keys` and `values`.
  void (*amx_keys)(const AmxStreamBlock&, const float*, Ahead&) = nullptr;
  void (*amx_values)(const AmxStreamBlock&, float*, Ahead&) = nullptr;
};

// Widening fp8 takes two steps, and staging makes the first.
template <class T, StreamProducts kProducts>
using OperandOf =
    std::conditional_t<std::is_same_v<T, Fp8> && kProducts == StreamProducts::floats, Float16, T>;

template <class T, StreamProducts kProducts>
void pack_queries(const Context& context, const PanelState& state, float* units) {
  constexpr int kWords = query_words(kProducts);
  const plan::Rows& q = context.arguments.q;
  const std::int64_t size = context.problem.qk_dim;
  const int rows = state.panel.rows;
  for (int index = 0; index < rows; ++index) {
    const Query& query = state.panel.queries[index];
    const std::byte* start = context.problem.query_row(q, query.request, query.head, query.token);
    const int first = index / kRowGroup * kRowGroup;
    float* to = state.queries + (first * ceil_div(size, kChunk) + index - first) * kWords;
    with_element(q.dtype, [&]<class Q>(Q*) FLEXATTN_INLINE {
      const Row<const Q> row{reinterpret_cast<const Q*>(start), q.dim_stride, size};
      units[index] = pack_query<T, kProducts>(row, to, std::min(rows - first, kRowGroup) * kWords);
    });
  }
}

template <class T, class Operand>
void stage(const RowList<std::byte>& rows, std::byte* to, const std::byte** starts) {
  const RowList<T> own{rows.starts, rows.count, rows.size, rows.stride};
  const std::int64_t pitch = round_up(own.size, kChunk) * std::int64_t{sizeof(Operand)};
  for (std::int64_t index = 0; index < own.count; ++index, to += pitch) {
    stage_row(own[index], reinterpret_cast<Operand*>(to));
    starts[index] = to;
  }
  std::fill_n(starts + own.count, kLanes, to - pitch);
}

// The products with the keys, and with the values.
template <class T, StreamProducts kProducts, StreamProducts kWeighted, int... kIndex>
constexpr StreamKernels make_kernels(std::integer_sequence<int, kIndex...> /*rows*/) {
  using Operand = OperandOf<T, kProducts>;
  constexpr int kDepth = weight_depth(kWeighted);
  return {sizeof(Operand),
          !std::is_same_v<T, Operand>,
          query_words(kProducts),
          kDepth,
          Quantized<T> ? kStoredUnit<T, kWeighted> : 0,
          pack_queries<Operand, kProducts>,
          stage<T, Operand>,
          {stream_keys<T, Operand, kProducts, kIndex + 1, kScorePitch, Ahead>...},
          {stream_values<Operand, kDepth, kIndex + 1, kScorePitch, Ahead>...},
          restore_order<T, kWeighted>};
}

template <class T, StreamProducts kProducts = StreamProducts::floats,
          StreamProducts kWeighted = kProducts>
inline constexpr StreamKernels kKernels =
    make_kernels<T, kProducts, kWeighted>(std::make_integer_sequence<int, kRowGroup>());

#if FLEXATTN_HAS_NATIVE_BF16
inline void pack_queries_for_amx(const Context& context, const PanelState& state,
                                 float* /*units*/) {
  const plan::Rows& q = context.arguments.q;
  std::array<const std::byte*, kAmxStreamRows> starts;
  locate_queries(context, state.panel, starts.data());
  pack_amx_queries({starts.data(), state.panel.rows, context.problem.qk_dim, q.dim_stride},
                   state.queries);
}

// For kTiles tiles of rows.
template <class T, int kTiles>
inline constexpr StreamKernels kAmxKernels = [] {
  StreamKernels kernels = kKernels<T, StreamProducts::bf16_pairs>;
  kernels.pack_queries = pack_queries_for_amx;
  kernels.amx_keys = amx_stream_keys<T, kTiles, kTileKeys, Ahead>;
  kernels.amx_values = amx_stream_values<T, kTiles, kTileKeys, Ahead>;
  return kernels;
}();
#endif

inline const StreamKernels& widening_kernels(const plan::Problem& problem) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  if (problem.k_dtype == DType::i8 && problem.dtype == DType::bf16 &&
      problem.qk_dim <= kMostFixedPointSize) {
    return kKernels<std::int8_t, StreamProducts::integers, StreamProducts::floats>;
  }
#endif
  const StreamKernels* kernels = nullptr;
  with_stored(problem.k_dtype, [&]<class T>(T*) FLEXATTN_INLINE { kernels = &kKernels<T>; });
  return *kernels;
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
