// Decode's two products on the micro-kernels of stream-inl.h, for any stored type.

#if defined(FLEXATTN_VECTOR_DECODE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_VECTOR_DECODE_INL_H
#undef FLEXATTN_VECTOR_DECODE_INL_H
#else
#define FLEXATTN_VECTOR_DECODE_INL_H
#endif

#include "cpu/engines/decoders.h"
#include "templates/gemm/stream_pack-inl.h"
#include "templates/simd/pack-inl.h"
#include "templates/simd/softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

// Calls `body` with the part's keys in each segment: `whole`, or cut into blocks.
template <class Body>
HWY_INLINE void for_blocks(const DecodePart& part, bool whole, const Body& body) {
  for (const Span segment : part.mask.segments()) {
    const Span keys = segment.intersect(part.keys);
    for (Span block = whole ? keys : first_block(keys); !block.empty();
         block = first_block({block.end, keys.end})) {
      body(block);
    }
  }
}

// Calls body(first row, rows as a constant) for each group of a part's rows.
template <class Body>
HWY_INLINE void for_row_groups(const DecodePart& part, const Body& body) {
  for (int row = 0; row < part.rows; row += kRowGroup) {
    with_constant<kRowGroup>(std::min(part.rows - row, kRowGroup),
                             [&](auto rows) FLEXATTN_INLINE { body(row, rows); });
  }
}

// A block's rows of T, as rows of Operand. Those that are strided, end within a grain or must
// change their type are staged first.
template <class T, class Operand, int kRowGrain = kGrain>
class BlockRows {
 public:
  HWY_INLINE explicit BlockRows(const DecodePart& part)
      : part_(part),
        in_place_(std::is_same_v<T, Operand> && part.stored.stride == 1 &&
                  part.stored.size % kRowGrain == 0) {}

  HWY_INLINE bool in_place() const { return in_place_; }

  HWY_INLINE const std::byte* const* starts(Span block) {
    return in_place_ ? &part_.stored.starts[block.begin] : stage({part_.stored.list(block)});
  }

 private:
  HWY_NOINLINE const std::byte* const* stage(const RowsOf<T> rows) {
    auto* to = reinterpret_cast<Operand*>(part_.room);
    const std::int64_t pitch = round_up(rows.size, std::max(kChunk, kRowGrain));
    for (std::int64_t index = 0, done = 0; index < rows.count; ++index, to += pitch) {
      if constexpr (std::is_same_v<T, Operand>) {
        using Bits = hwy::UnsignedFromSize<sizeof(T)>;
        if (rows.stride != 1 && index % kLanes == 0 && index + kLanes <= rows.count &&
            stage_columns(rows.part({index, index + kLanes}), reinterpret_cast<Bits*>(to), pitch)) {
          done = index + kLanes;
        }
      }
      if (index >= done) {
        stage_row(rows[index], to);
      }
      staged_[index] = reinterpret_cast<const std::byte*>(to);
    }
    std::fill_n(&staged_[rows.count], TileRows::kPadding, staged_[rows.count - 1]);
    return staged_.data();
  }

  const DecodePart& part_;
  bool in_place_;
  std::array<const std::byte*, kKeyBlock + TileRows::kPadding> staged_;
};

// Widening fp8 takes two steps, and staging makes the first. Blocks are widened as they are staged.
template <class T, StreamProducts kProducts>
using OperandOf = std::conditional_t<std::is_same_v<T, Fp8> && kProducts == StreamProducts::floats,
                                     Float16, std::conditional_t<Blocked<T>, float, T>>;

template <class T, StreamProducts kProducts>
void pack_stream_queries(const RowList& queries, float* to, float* /*units*/) {
  constexpr int kWords = query_words(kProducts);
  for (std::int64_t index = 0; index < queries.count; ++index) {
    const std::int64_t first = round_down(index, kRowGroup);
    float* own = to + (first * ceil_div(queries.size, kChunk) + index - first) * kWords;
    const std::int64_t step = std::min<std::int64_t>(queries.count - first, kRowGroup) * kWords;
    with_element(queries.dtype, [&]<class Q>(Q*) FLEXATTN_INLINE {
      pack_query<T, kProducts>(RowsOf<Q>{queries}[index], own, step);
    });
  }
}

// Blocks are for keys that several groups of rows read, and for staging.
template <class T, StreamProducts kProducts>
void decode_keys(const DecodePart& part, const float* queries, const float* /*units*/) {
  using Operand = OperandOf<T, kProducts>;
  BlockRows<T, Operand> stored(part);
  const std::int64_t row_words = ceil_div(part.stored.size, kChunk) * query_words(kProducts);
  for_blocks(part, stored.in_place() && part.rows <= kRowGroup, [&](Span keys) FLEXATTN_INLINE {
    StreamBlock block{stored.starts(keys), keys.size(), round_up(part.stored.size, kGrain), nullptr,
                      &part.stored.scales[keys.begin]};
    for_row_groups(part, [&](int row, auto rows) FLEXATTN_INLINE {
      block.lines = part.lines + row * kScorePitch + keys.begin;
      stream_keys<std::conditional_t<Quantized<T>, T, Operand>, Operand, kProducts, rows,
                  kScorePitch>(block, queries + row * row_words, part.ahead);
    });
  });
}

// Blocks are for staging, and for precise sums. Without them, a slice of the columns stays in L1.
template <class T, StreamProducts kProducts>
void decode_values(const DecodePart& part, float* totals) {
  using Operand = OperandOf<T, kProducts>;
  constexpr int kDepth = weight_depth(kProducts);
  BlockRows<T, Operand> stored(part);
  const bool whole = stored.in_place() && kDepth == 2;
  const std::int64_t pitch = round_up(part.stored.size, kChunk);
  const std::int64_t slice = whole ? 2 * kChunk : pitch;
  for_blocks(part, whole, [&](Span keys) FLEXATTN_INLINE {
    StreamBlock block{stored.starts(keys), keys.size(), round_up(part.stored.size, kGrain), nullptr,
                      nullptr};
    for (std::int64_t at = 0; at < block.size; at += slice) {
      for_row_groups(part, [&](int row, auto rows) FLEXATTN_INLINE {
        block.lines = part.lines + row * kScorePitch + keys.begin / kDepth;
        stream_values<Operand, kDepth, rows, kScorePitch>(
            block, {at, std::min(at + slice, block.size)}, totals + row * pitch, part.ahead);
      });
    }
  });
}

// With kDepth = 2 the weights become bf16, at the start of their line.
template <int kDepth>
HWY_INLINE void store_weights(const Floats (&weights)[kWeighed], float* line, std::int64_t key) {
  if constexpr (kDepth == 1) {
    unroll<kWeighed>([&](auto i) FLEXATTN_INLINE { store(weights[i], line + key + i * kLanes); });
  } else {
#if FLEXATTN_HAS_NATIVE_BF16
    unroll<kWeighed / 2>([&](auto i) FLEXATTN_INLINE {
      store(concat_as_bf16(weights[2 * i], weights[2 * i + 1]), line + key / 2 + i * kLanes);
    });
#endif
  }
}

template <int kDepth>
void weigh_lines(const DecodePart& part, const Weighing& weighing, float unit) {
  const Span keys = part.keys;
  const float* scales = part.stored.scales.data();
  Prefetcher& ahead = part.ahead;
  with_exponential(weighing.kind, [&](auto kind) FLEXATTN_INLINE {
    float* line = part.lines;
    for (int row = 0; row < part.rows; ++row, line += kScorePitch) {
      const Weigher weigher(splat(weighing.shifts[row]), weighing.scale);
      Floats sum = hn::Zero(kF32);
      Floats fine_sum = sum;
      for (std::int64_t key = keys.begin; key < keys.end; key += std::int64_t{kWeighed} * kLanes) {
        ahead.turn();
        Floats weights[kWeighed];
        unroll<kWeighed>([&](auto i)
                             FLEXATTN_INLINE { weights[i] = load(line + key + i * kLanes); });
        weigher.weigh<kind>(weights, &fine_sum);
        unroll<kWeighed>([&](auto i) FLEXATTN_INLINE {
          sum = hn::Add(sum, weights[i]);
          if (unit != 0) {
            weights[i] = hn::Mul(weights[i], hn::Mul(load(scales + key + i * kLanes), splat(unit)));
          }
        });
        store_weights<kDepth>(weights, line, key);
      }
      const float total = hn::GetLane(hn::SumOfLanes(kF32, sum));
      weighing.sums[row] = total;
      weighing.fine_sums[row] =
          kind == Exponential::both ? hn::GetLane(hn::SumOfLanes(kF32, fine_sum)) : total;
    }
  });
}

template <class T, StreamProducts kProducts>
inline constexpr DecoderTraits kStreamTraits{kSizes.most_decode_rows,
                                             8 * sizeof(OperandOf<T, kProducts>), kRowGroup};

template <class T, StreamProducts kProducts = StreamProducts::floats>
inline constexpr KeyDecoder kStreamKeys{kStreamTraits<T, kProducts>,
                                        pack_stream_queries<OperandOf<T, kProducts>, kProducts>,
                                        decode_keys<T, kProducts>};

template <class T, StreamProducts kProducts = StreamProducts::floats>
inline constexpr ValueDecoder kStreamValues{
    kStreamTraits<T, kProducts>, Quantized<T> ? kStoredUnit<T, kProducts> : 0,
    weigh_lines<weight_depth(kProducts)>, decode_values<T, kProducts>, restore_order<T, kProducts>};

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
