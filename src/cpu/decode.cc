// The kernel for a few rows, whose speed is that of reading the keys and values once. Scores are
// [row][key], and the next tile is fetched during the arithmetic.

#include "cpu/kernels.h"
#include "cpu/key_stream.h"

#include "templates/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/decode.cc"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include <hwy/highway.h>

#include "cpu/finish-inl.h"
#include "templates/softmax-inl.h"
#include "templates/stream-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {
namespace {

static_assert(kValueBlock <= KeyRows::kPadding);

constexpr int kScorePitch = kTileKeys + kMostLanes;

// Rows go through the micro-kernels this many at a time, against keys that are still in L1.
constexpr int kRowGroup = HWY_TARGET == HWY_EMU128 ? 2 : 4;
// The vectors that the softmax takes together.
constexpr int kWeighed = 4;
// The sums that a micro-kernel keeps in registers.
constexpr int kSums = HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_NEON ? 16
                      : HWY_TARGET == HWY_AVX2                         ? 12
                                                                       : 8;

template <class T, Products kProducts>
class Decoder {
 public:
  Decoder(const Context& context, const plan::WorkItem& item, const Scratch& scratch)
      : context_(context),
        item_(item),
        scratch_(scratch),
        stream_(context, item),
        state_(start_panels(context, item, kPanelLanes, scratch).front()),
        rows_(state_.panel.rows),
        qk_size_(round_up(context.problem.qk_dim, kChunk)),
        v_size_(round_up(context.problem.v_dim, kChunk)),
        query_pitch_(kProducts == Products::floats ? qk_size_ : qk_size_ / 2) {}

  void run(const plan::WorkItem* next) {
    pack_queries();
    std::fill_n(state_.weighted, rows_ * v_size_, 0);
    const std::int64_t work = ceil_div(rows_, kRowGroup) * kTileKeys * (qk_size_ + v_size_);
    for (KeyTile tile; next_tile(context_, item_, {&state_, 1}, scratch_.mods, tile);) {
      Prefetcher ahead = stream_.prefetch(tile, next, work);

      locate(Side::keys, tile);
      for (const Span keys : state_.mask.segments()) {
        multiply_keys(keys, ahead);
        modify_scores(tile.first, keys);
      }
      locate(Side::values, tile);
      if (context_.problem.dtype == DType::bf16) {
        weigh<true>(tile.seen);
      } else {
        weigh<false>(tile.seen);
      }
      for (const Span keys : state_.mask.segments()) {
        multiply_values(keys, ahead);
      }
    }
    finish();
  }

 private:
  float* scores(int row) const { return scratch_.scores + std::ptrdiff_t{row} * kScorePitch; }

  template <class Body>
  HWY_INLINE void for_each_row_group(const Body& body) const {
    for (int row = 0; row < rows_; row += kRowGroup) {
      with_constant<kRowGroup>(std::min(rows_ - row, kRowGroup),
                               [&](auto count) FLEXATTN_INLINE { body(row, count); });
    }
  }

  void pack_queries() {
    const plan::Rows& q = context_.arguments.q;
    for (int index = 0; index < rows_; ++index) {
      const Query& query = state_.panel.queries[index];
      const std::byte* start =
          context_.problem.query_row(q, query.request, query.head, query.token);
      float* packed = state_.queries + index * query_pitch_;
      with_element(q.dtype, [&]<class Q>(Q*) FLEXATTN_INLINE {
        const Row<const Q> row{reinterpret_cast<const Q*>(start), q.dim_stride,
                               context_.problem.qk_dim};
        if constexpr (kProducts == Products::integers) {
          units_[index] = to_fixed_point(row, qk_size_, reinterpret_cast<std::int16_t*>(packed));
        } else if constexpr (kProducts == Products::bf16_pairs && std::is_same_v<Q, T>) {
          gather_padded(row.data, row.stride, row.size, reinterpret_cast<Q*>(packed), qk_size_);
        } else {
          for (std::int64_t at = 0; at < qk_size_; at += kChunk) {
            const Floats low = row.floats(at);
            const Floats high = row.floats(at + kLanes);
            store(kSplitsByParity<T> ? hn::ConcatEven(kF32, high, low) : low, packed + at);
            store(kSplitsByParity<T> ? hn::ConcatOdd(kF32, high, low) : high, packed + at + kLanes);
          }
        }
      });
    }
  }

  // Rows that are strided, or end within a chunk, are copied and padded first.
  void locate(Side side, const KeyTile& tile) {
    stream_.locate(side, tile, located_);
    const bool keys = side == Side::keys;
    const std::int64_t size = keys ? context_.problem.qk_dim : context_.problem.v_dim;
    const std::int64_t stride = (keys ? context_.arguments.k : context_.arguments.v).dim_stride;
    if (stride == 1 && size % kChunk == 0) {
      return;
    }
    const std::int64_t padded = keys ? qk_size_ : v_size_;
    T* copy = reinterpret_cast<T*>(keys ? scratch_.keys : scratch_.values);
    for (std::int64_t key = tile.seen.begin; key < tile.seen.end; ++key, copy += padded) {
      const T* row = reinterpret_cast<const T*>(located_.starts[key]);
      if (stride == 1) {
        std::fill_n(copy + padded - kChunk, kChunk, T{});
        std::copy_n(row, size, copy);
      } else {
        gather_padded(row, stride, size, copy, padded);
      }
      located_.starts[key] = reinterpret_cast<const std::byte*>(copy);
    }
    std::fill_n(&located_.starts[tile.seen.end], KeyRows::kPadding,
                located_.starts[tile.seen.end - 1]);
  }

  HWY_INLINE Floats dequantize(Floats values, std::int64_t key) const {
    if constexpr (Quantized<T>) {
      return hn::Mul(values, hn::Mul(load(&located_.scales[key]), splat(kWidenedUnit<T>)));
    } else {
      return values;
    }
  }

  // A vector of keys at a time: their products, then the sums across the lanes.
  HWY_NOINLINE void multiply_keys(Span keys, Prefetcher& ahead) {
    const float* queries = state_.queries;
    const std::int64_t pitch = query_pitch_;
    const std::int64_t size = qk_size_;
    HWY_ALIGN float products[kRowGroup][kLanes * kLanes];
    for (std::int64_t first = keys.begin; first < keys.end; first += kLanes) {
      for_each_row_group([&](int row, auto count) FLEXATTN_INLINE {
        constexpr int kRows = decltype(count)::value;
        constexpr int kKeys = kSums == 16 || kRows == 1 ? 4 : 2;

        for (int key = 0; key < kLanes; key += kKeys) {
          ahead.step(kKeys * size);
          Sums<kRows, kKeys> sums;
          dot_rows<T, kProducts>(sums, queries + row * pitch, pitch, &located_.starts[first + key],
                                 size);
          sums.each([&](int r, int k, Floats sum) FLEXATTN_INLINE {
            store(sum, &products[r][std::ptrdiff_t{key + k} * kLanes]);
          });
        }
        for (int r = 0; r < kRows; ++r) {
          Floats sum = dequantize(sum_each(products[r]), first);
          if constexpr (kProducts == Products::integers) {
            sum = hn::Mul(sum, splat(units_[row + r]));
          }
          store(sum, scores(row + r) + first);
        }
      });
    }
  }

  // The score mod, then the mask.
  void modify_scores(std::int64_t first_key, Span keys) {
    const TileMask& mask = state_.mask;
    if (context_.rewrites_scores) {
      context_.rewrite_scores(
          {state_.panel, keys.shifted(first_key), {scores(0) + keys.begin, kScorePitch, 1}, true},
          mask.hides ? &mask.visible[keys.begin] : nullptr, scratch_.mods);
    }
    for (std::int64_t key = keys.begin; mask.hides && key < keys.end; ++key) {
      for (std::uint64_t hidden = all_rows(state_.panel) & ~mask.visible[key]; hidden != 0;
           hidden &= hidden - 1) {
        scores(std::countr_zero(hidden))[key] = -kInfinity;
      }
    }
  }

  // Scores become weights, in which the values' scales are folded. Vectors lie on the tile's grid,
  // so that the order of the sums does not depend on which keys were skipped.
  template <bool kCoarse>
  HWY_NOINLINE void weigh(Span seen) {
    constexpr int kStride = kWeighed * kLanes;
    const Span whole{round_down(seen.begin, kStride), round_up(seen.end, kStride)};
    for (int row = 0; row < rows_; ++row) {
      float* line = scores(row);
      std::int64_t done = whole.begin;
      for (const Span keys : state_.mask.segments()) {
        std::fill(line + done, line + keys.begin, -kInfinity);
        done = keys.end;
      }
      std::fill(line + done, line + whole.end, -kInfinity);

      const Floats before = splat(state_.shift[row]);
      Floats largest = splat(state_.largest[row]);
      for (std::int64_t key = whole.begin; key < whole.end; key += kStride) {
        unroll<kWeighed>([&](auto i) FLEXATTN_INLINE {
          largest = hn::Max(largest, load(line + key + i * kLanes));
        });
      }
      largest = max_of_lanes(largest);
      const Floats shift = next_shift(before, largest, context_.shift_slack);
      const Weigher weigher(shift, context_.softmax_scale);
      Floats sum = hn::Zero(kF32);
      for (std::int64_t key = whole.begin; key < whole.end; key += kStride) {
        Floats weights[kWeighed];
        unroll<kWeighed>([&](auto i)
                             FLEXATTN_INLINE { weights[i] = load(line + key + i * kLanes); });
        weigher.weigh<kCoarse>(weights);
        unroll<kWeighed>([&](auto i) FLEXATTN_INLINE {
          sum = hn::Add(sum, weights[i]);
          store(dequantize(weights[i], key + i * kLanes), line + key + i * kLanes);
        });
      }
      const Floats rescale = weigher.weight<false>(before);
      state_.largest[row] = hn::GetLane(largest);
      state_.shift[row] = hn::GetLane(shift);
      state_.sum[row] =
          state_.sum[row] * hn::GetLane(rescale) + hn::GetLane(hn::SumOfLanes(kF32, sum));
      float* weighted = state_.weighted + row * v_size_;
      for (std::int64_t d = 0; d < v_size_ && hn::GetLane(rescale) != 1; d += kLanes) {
        store(hn::Mul(load(weighted + d), rescale), weighted + d);
      }
    }
  }

  // One pass over a block of keys, for kVectors vectors from half kHalf of the chunk at `at` on.
  template <int kRows, int kVectors, int kHalf>
  HWY_INLINE void add_values(int row, Span keys, std::int64_t at, Prefetcher& ahead) {
    Sums<kRows, kVectors> sums;
    sums.clear();
    const float* weights = scores(row);
    const auto add = [&](std::int64_t key) FLEXATTN_INLINE {
      if constexpr (kHalf == 0) {
        __builtin_prefetch(reinterpret_cast<const T*>(located_.starts[key + kValueBlock]) + at);
      }
      add_weighted_row<T, kHalf>(sums, weights + key, kScorePitch,
                                 reinterpret_cast<const T*>(located_.starts[key]) + at);
    };
    std::int64_t key = keys.begin;
    for (; key + kKeyGroup <= keys.end; key += kKeyGroup) {
      ahead.step(kKeyGroup * kVectors * kLanes);
#pragma GCC unroll 2
      for (int i = 0; i < kKeyGroup; ++i) {
        add(key + i);
      }
    }
    for (; key < keys.end; ++key) {
      add(key);
    }
    float* weighted = state_.weighted + row * v_size_ + at + kHalf * kLanes;
    sums.each([&, pitch = v_size_](int r, int vector, Floats sum) FLEXATTN_INLINE {
      float* total = weighted + r * pitch + vector * kLanes;
      store(hn::Add(load(total), sum), total);
    });
  }

  HWY_NOINLINE void multiply_values(Span keys, Prefetcher& ahead) {
    for (std::int64_t first = round_down(keys.begin, kValueBlock); first < keys.end;
         first += kValueBlock) {
      const Span block = keys.intersect({first, first + kValueBlock});
      for_each_row_group([&](int row, auto count) FLEXATTN_INLINE {
        constexpr int kRows = decltype(count)::value;
        constexpr int kVectors = std::min(kSums / kRows, 4);
        constexpr std::int64_t kPair = std::int64_t{kVectors} * kChunk;
        std::int64_t at = 0;
        if constexpr (kVectors == 3) {
          for (; at + kPair <= v_size_; at += kPair) {
            add_values<kRows, 3, 0>(row, block, at, ahead);
            add_values<kRows, 3, 1>(row, block, at + kChunk, ahead);
          }
        } else if constexpr (kVectors == 4) {
          for (; at + kPair / 2 <= v_size_; at += kPair / 2) {
            add_values<kRows, 4, 0>(row, block, at, ahead);
          }
        }
        for (; at < v_size_; at += kChunk) {
          add_values<kRows, 2, 0>(row, block, at, ahead);
        }
      });
    }
  }

  void finish() {
    for (int row = 0; row < rows_; ++row) {
      float* weighted = state_.weighted + row * v_size_;
      for (std::int64_t at = 0; kSplitsByParity<T> && at < v_size_; at += kChunk) {
        hn::StoreInterleaved2(load(weighted + at), load(weighted + at + kLanes), kF32,
                              weighted + at);
      }
      finish_row(context_, item_, state_.panel.queries[row],
                 {weighted, state_.shift[row], state_.sum[row], state_.largest[row]});
    }
  }

  const Context& context_;
  const plan::WorkItem& item_;
  const Scratch& scratch_;
  const KeyStream stream_;
  PanelState& state_;
  const int rows_;
  const std::int64_t qk_size_;
  const std::int64_t v_size_;
  const std::int64_t query_pitch_;
  KeyRows located_{};
  std::array<float, kMostPanelRows> units_;  // Of queries in fixed point.
};

void decode(const Context& context, const plan::WorkItem& item, const plan::WorkItem* next,
            const Scratch& scratch) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  const plan::Problem& problem = context.problem;
  if (problem.kv_dtype == DType::i8 && problem.dtype == DType::bf16 &&
      problem.qk_dim <= kMostFixedPointSize) {
    Decoder<std::int8_t, Products::integers>(context, item, scratch).run(next);
    return;
  }
#endif
  with_stored(context.problem.kv_dtype, [&]<class T>(T*) FLEXATTN_INLINE {
    Decoder<T, Products::floats>(context, item, scratch).run(next);
  });
}

#if FLEXATTN_HAS_NATIVE_BF16
void decode_native(const Context& context, const plan::WorkItem& item, const plan::WorkItem* next,
                   const Scratch& scratch) {
  Decoder<BFloat16, Products::bf16_pairs>(context, item, scratch).run(next);
}
#endif

}  // namespace

// With more rows the prefill kernel is faster: at once if it has the native dot product for the
// values too, and otherwise when its rows repay staging the keys.
const DecodeKernel& choose_decode([[maybe_unused]] bool native_bf16) {
#if FLEXATTN_HAS_NATIVE_BF16
  static constexpr DecodeKernel kNative{8, decode_native};
  if (native_bf16) {
    return kNative;
  }
#endif
  static constexpr DecodeKernel kWidening{std::min(16, kPanelLanes), decode};
  return kWidening;
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flexattn::cpu {
const DecodeKernel& decode_kernel(Isa isa, bool native_bf16) {
  return FLEXATTN_FOR_ISA(isa, choose_decode)(native_bf16);
}
}  // namespace flexattn::cpu
#endif
