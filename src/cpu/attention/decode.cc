// The kernel for a few rows, whose speed is that of reading the keys and values once. Scores are
// [row][key], and the next keys are fetched during the arithmetic.

#include "core/isa.h"
#include "cpu/attention/kernels.h"
#include "cpu/attention/key_stream.h"
#include "cpu/attention/value_filter.h"
#include "cpu/engines/amx_registers.h"
#include "plan/schedule.h"

#include "templates/simd/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/decode.cc"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include <hwy/highway.h>

#include "cpu/attention/finish-inl.h"
#include "cpu/attention/stream_kernels-inl.h"
#include "templates/simd/softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {
namespace {

// The keys that stay in L1 while all the rows, and all the passes along a value, go over them.
constexpr std::int64_t kKeyBlock = 32;

// Likewise, the columns of a whole tile of values.
constexpr std::int64_t kValueSlice = std::int64_t{2} * kChunk;

// The vectors that the softmax takes together.
constexpr int kWeighed = 4;

// Memory would idle during the work between the micro-kernels, so that gives the prefetcher turns
// too: this many in a tile, beside those of the softmax.
constexpr int kSpareTurns = 6;

// Runs one item, or several joined ones: each is a panel here.
class Decoder {
 public:
  Decoder(const StreamKernels& kernels, const Context& context, Items items, const Scratch& scratch,
          ValueFilter* filter)
      : kernels_(kernels),
        context_(context),
        items_(items),
        scratch_(scratch),
        filter_(filter),
        value_stride_(filter != nullptr ? 1 : context.arguments.v.dim_stride),
        panels_(start_joined(context, items, scratch)),
        rows_(panels_.front().panel.rows),
        qk_size_(round_up(context.problem.qk_dim, kChunk)),
        v_size_(round_up(context.problem.v_dim, kChunk)) {}

  bool run(Items next) {
    for (std::size_t index = 0; index < panels_.size(); ++index) {
      kernels_.pack_queries(context_, panels_[index], &units_[index * rows_]);
      std::fill_n(panels_[index].weighted, rows_ * v_size_, 0);
    }
    while (next_tile(context_, items_.front(), panels_, scratch_.mods, tile_)) {
      if (panels_.size() == 1) {
        attend_alone(next);
      } else {
        attend_joined(next);
      }
    }
    if (filter_ == nullptr && !has_finite_sums()) {
      return false;
    }
    for (std::size_t index = 0; index < panels_.size(); ++index) {
      finish(index);
    }
    ahead_.finish();
    return true;
  }

 private:
  // A value that is not finite spoils its column in all of a panel's rows, so the first one tells.
  bool has_finite_sums() const {
    Floats total = hn::Zero(kF32);
    for (const PanelState& state : panels_) {
      for (std::int64_t d = 0; d < v_size_; d += kChunk) {
        total =
            hn::Add(total, hn::Add(load(state.weighted + d), load(state.weighted + d + kLanes)));
      }
    }
    return std::isfinite(hn::GetLane(hn::SumOfLanes(kF32, total)));
  }

  void attend_alone(Items next) {
    ahead_.turn();
    stream(0).queue_next(tile_, next, queue_);
    const std::int64_t weighing = rows_ * (1 + ceil_div(tile_.seen.size(), kWeighed * kLanes));
    fetch_queue(turns(tile_.seen, qk_size_ + v_size_) + weighing + kSpareTurns);
    ahead_.turn();
    multiply(Side::keys, 0, tile_.seen);
    weigh(0);
    multiply(Side::values, 0, tile_.seen);
    ahead_.turn();
  }

  void fetch_queue(std::int64_t turns) {
    ahead_.finish();
    ahead_ = Ahead(queue_, turns);
  }

  // A tile of all the heads would not stay in L2, so only the next block is fetched.
  void attend_joined(Items next) {
    const std::int64_t heads = std::ssize(panels_);
    for (const Side side : {Side::keys, Side::values}) {
      for (Span block = first_block(tile_.seen); !block.empty();) {
        const Span after = first_block({block.end, tile_.seen.end});
        queue_joined(side, after, next);
        fetch_queue(heads * turns(block, side == Side::keys ? qk_size_ : v_size_));
        for (std::int64_t index = 0; index < heads; ++index) {
          if (side == Side::values && block.begin == tile_.seen.begin) {
            weigh(index);
          }
          multiply(side, index, block);
        }
        block = after;
      }
    }
  }

  // Queues `block`, or if that is empty the one that comes after this side of the tile.
  void queue_joined(Side side, Span block, Items next) {
    if (block.empty() && side == Side::keys) {
      side = Side::values;
      block = first_block(tile_.seen);
    }
    const std::int64_t heads = std::ssize(items_);
    if (!block.empty()) {
      stream(0).queue_rows(side, block.shifted(tile_.first), heads, queue_);
    } else if (!tile_.next.empty()) {
      stream(0).queue_rows(Side::keys, tile_.next.intersect({0, tile_.next.begin + kKeyBlock}),
                           heads, queue_);
    } else if (!next.empty()) {
      KeyStream(context_, next.front())
          .queue_first(Side::keys, {0, kKeyBlock}, std::ssize(next), queue_);
    }
  }

  static Span first_block(Span keys) {
    return keys.intersect({0, round_down(keys.begin, kKeyBlock) + kKeyBlock});
  }

  // The prefetcher's turns in one panel's products with rows of this size.
  std::int64_t turns(Span keys, std::int64_t size) const {
    const std::int64_t passes = kernels_.amx_keys != nullptr ? 1 : ceil_div(rows_, kRowGroup);
    return passes * keys.size() * size * kernels_.element_bytes / Ahead::kTurnBytes;
  }

  KeyStream stream(std::size_t index) const { return {context_, items_[index]}; }

  float* scores(std::size_t index) const { return scratch_.scores + index * rows_ * kScorePitch; }

  // scores = Q K^T, or weighted += weights V, for the keys of `part` that the panel sees.
  HWY_NOINLINE void multiply(Side side, std::size_t index, Span part) {
    const PanelState& state = panels_[index];
    const TileMask& mask = state.mask_owner->mask;
    part = mask.empty() ? Span{} : part.intersect(mask.hull());
    if (part.empty()) {
      return;
    }
    const bool is_k = side == Side::keys;
    if (is_k || filter_ == nullptr) {
      stream(index).locate(side, tile_.first, part, located_);
    }
    ahead_.turn();
    if (is_k) {
      stream(index).read_scales(side, tile_.first, part, located_);
      ahead_.turn();
    }
    if (kernels_.amx_keys != nullptr) {
      return multiply_on_amx(side, index, part);
    }
    // Blocks are for keys that several groups of rows read, for staging, and for precise sums.
    const bool whole = in_place(side) && (is_k ? rows_ <= kRowGroup : kernels_.weight_depth == 2);
    for (const Span segment : mask.segments()) {
      const Span keys = segment.intersect(part);
      for (Span block = whole ? keys : first_block(keys); !block.empty();
           block = first_block({block.end, keys.end})) {
        if (is_k) {
          multiply_keys(index, block);
        } else {
          multiply_values(index, block, whole ? kValueSlice : v_size_);
        }
      }
    }
  }

  HWY_INLINE void multiply_on_amx(Side side, std::size_t index, Span part) {
    const PanelState& state = panels_[index];
    AmxStreamBlock block{stored_rows(side, {0, part.end}),
                         part,
                         state.mask_owner->mask.pairs(),
                         rows_,
                         scores(index),
                         kScorePitch,
                         scratch_.keys};
    block.stored.scales = located_.scales.data();
    if (side == Side::keys) {
      kernels_.amx_keys(block, state.queries, ahead_);
    } else {
      kernels_.amx_values(block, state.weighted, ahead_);
    }
  }

  HWY_INLINE void multiply_keys(std::size_t index, Span block) {
    StreamBlock rows{operands(Side::keys, block), block.size(),
                     round_up(context_.problem.qk_dim, kGrain), scores(index) + block.begin,
                     &located_.scales[block.begin]};
    for (int row = 0; row < rows_; row += kRowGroup, rows.lines += kRowGroup * kScorePitch) {
      kernels_.keys[std::min(rows_ - row, kRowGroup) - 1](
          rows, panels_[index].queries + row * qk_size_ / kChunk * kernels_.query_words,
          &units_[index * rows_ + row], ahead_);
    }
  }

  HWY_INLINE void multiply_values(std::size_t index, Span block, std::int64_t slice) {
    StreamBlock rows{operands(Side::values, block), block.size(),
                     round_up(context_.problem.v_dim, kGrain), nullptr, nullptr};
    for (std::int64_t at = 0; at < rows.size; at += slice) {
      rows.lines = scores(index) + (block.begin >> (kernels_.weight_depth - 1));
      for (int row = 0; row < rows_; row += kRowGroup, rows.lines += kRowGroup * kScorePitch) {
        kernels_.values[std::min(rows_ - row, kRowGroup) - 1](
            rows, {at, std::min(at + slice, rows.size)}, panels_[index].weighted + row * v_size_,
            ahead_);
      }
    }
  }

  HWY_INLINE RowList<std::byte> stored_rows(Side side, Span block) const {
    const bool is_k = side == Side::keys;
    return {&located_.starts[block.begin], block.size(),
            is_k ? context_.problem.qk_dim : context_.problem.v_dim,
            is_k ? context_.arguments.k.dim_stride : value_stride_};
  }

  // Rows that are strided, end within a grain or must change their type are staged first.
  HWY_INLINE bool in_place(Side side) const {
    const RowList<std::byte> rows = stored_rows(side, {});
    return rows.stride == 1 && rows.size % kGrain == 0 && !kernels_.always_stages;
  }

  HWY_INLINE const std::byte* const* operands(Side side, Span block) {
    if (in_place(side)) {
      return &located_.starts[block.begin];
    }
    float* room = side == Side::keys ? scratch_.keys : scratch_.values;
    kernels_.stage(stored_rows(side, block), reinterpret_cast<std::byte*>(room), staged_.data());
    return staged_.data();
  }

  // The score mod, then the mask.
  void modify_scores(const PanelState& state, float* lines, Span keys) {
    const TileMask& mask = state.mask_owner->mask;
    if (context_.rewrites_scores) {
      context_.rewrite_scores(
          {state.panel, keys.shifted(tile_.first), {lines + keys.begin, kScorePitch, 1}, true},
          mask.hides() ? &mask.visible[keys.begin] : nullptr, scratch_.mods);
    }
    const Span hiding = keys.intersect(mask.hiding);
    for (std::int64_t key = hiding.begin; key < hiding.end; ++key) {
      for (std::uint64_t hidden = all_rows(state.panel) & ~mask.visible[key]; hidden != 0;
           hidden &= hidden - 1) {
        lines[std::countr_zero(hidden) * kScorePitch + key] = -kInfinity;
      }
    }
  }

  // Scores become weights, in which the values' scales are folded. Vectors lie on the tile's grid,
  // so that the order of the sums does not depend on which keys were skipped.
  HWY_NOINLINE void weigh(std::size_t index) {
    PanelState& state = panels_[index];
    const TileMask& mask = state.mask_owner->mask;
    if (mask.empty()) {
      return;
    }
    for (const Span keys : mask.segments()) {
      modify_scores(state, scores(index), keys);
    }
    constexpr int kStride = kWeighed * kLanes;
    const Span whole{round_down(mask.hull().begin, kStride), round_up(mask.hull().end, kStride)};
    for (int row = 0; row < rows_; ++row) {
      ahead_.turn();
      float* line = scores(index) + row * kScorePitch;
      std::int64_t done = whole.begin;
      for (const Span keys : mask.segments()) {
        std::fill(line + done, line + keys.begin, -kInfinity);
        done = keys.end;
      }
      std::fill(line + done, line + whole.end, -kInfinity);
      const Floats largest = largest_of(line, whole, splat(state.largest[row]));
      if (!hn::AllTrue(kF32, hn::Eq(largest, splat(state.largest[row])))) {
        raise_shift(state, row, max_of_lanes(largest));
      }
    }
    stream(index).read_scales(Side::values, tile_.first, mask.hull(), located_);
    if (filter_ != nullptr) {
      filter_values(index);
    }
    with_exponential(context_.problem.dtype, context_.wants_lse(), [&](auto kind) FLEXATTN_INLINE {
      exponentiate<kind>(state, scores(index), whole);
    });
  }

  // Leaves the copies located for `multiply`.
  HWY_NOINLINE void filter_values(std::size_t index) {
    const Span keys = panels_[index].mask_owner->mask.hull();
    stream(index).locate(Side::values, tile_.first, keys, located_);
    filter_->clean(keys, located_);
    filter_->note_scores(panels_[index].panel, keys, scores(index), 1, kScorePitch);
  }

  template <Exponential kExp>
  HWY_INLINE void exponentiate(PanelState& state, float* line, Span keys) {
    const float unit = kernels_.value_unit;
    float fine_sums[kMostPanelRows];
    for (int row = 0; row < state.panel.rows; ++row, line += kScorePitch) {
      const Weigher weigher(splat(state.shift[row]), context_.softmax_scale);
      Floats sum = hn::Zero(kF32);
      Floats fine_sum = sum;
      for (std::int64_t key = keys.begin; key < keys.end; key += std::int64_t{kWeighed} * kLanes) {
        ahead_.turn();
        Floats weights[kWeighed];
        unroll<kWeighed>([&](auto i)
                             FLEXATTN_INLINE { weights[i] = load(line + key + i * kLanes); });
        weigher.weigh<kExp>(weights, &fine_sum);
        unroll<kWeighed>([&](auto i) FLEXATTN_INLINE {
          sum = hn::Add(sum, weights[i]);
          if (unit != 0) {
            const Floats scales = load(&located_.scales[key + i * kLanes]);
            weights[i] = hn::Mul(weights[i], hn::Mul(scales, splat(unit)));
          }
        });
        store_weights(weights, line, key);
      }
      const float total = hn::GetLane(hn::SumOfLanes(kF32, sum));
      state.sum[row] += total;
      fine_sums[row] =
          kExp == Exponential::both ? hn::GetLane(hn::SumOfLanes(kF32, fine_sum)) : total;
    }
    if (kExp != Exponential::coarse && context_.wants_lse()) {
      state.add_to_lse({0, state.panel.rows}, fine_sums, context_.softmax_scale);
    }
  }

  HWY_INLINE void store_weights(const Floats (&weights)[kWeighed], float* line,
                                std::int64_t key) const {
#if FLEXATTN_HAS_NATIVE_BF16
    if (kernels_.weight_depth == 2) {
      unroll<kWeighed / 2>([&](auto i) FLEXATTN_INLINE {
        store(concat_as_bf16(weights[2 * i], weights[2 * i + 1]), line + key / 2 + i * kLanes);
      });
      return;
    }
#endif
    unroll<kWeighed>([&](auto i) FLEXATTN_INLINE { store(weights[i], line + key + i * kLanes); });
  }

  static HWY_INLINE Floats largest_of(const float* line, Span keys, Floats largest) {
    for (std::int64_t key = keys.begin; key < keys.end; key += std::int64_t{kWeighed} * kLanes) {
      const auto at = [&](std::int64_t i) FLEXATTN_INLINE { return load(line + key + i * kLanes); };
      largest = hn::Max(largest, hn::Max(hn::Max(at(0), at(1)), hn::Max(at(2), at(3))));
    }
    return largest;
  }

  // What was summed so far shrinks with it.
  HWY_INLINE void raise_shift(PanelState& state, int row, Floats largest) const {
    const Floats before = splat(state.shift[row]);
    const Floats shift = next_shift(before, largest, context_.shift_slack);
    const Floats rescale = Weigher(shift, context_.softmax_scale).weight(before);
    state.largest[row] = hn::GetLane(largest);
    state.shift[row] = hn::GetLane(shift);
    state.sum[row] *= hn::GetLane(rescale);
    float* weighted = state.weighted + row * v_size_;
    for (std::int64_t d = 0; d < v_size_; d += kLanes) {
      store(hn::Mul(load(weighted + d), rescale), weighted + d);
    }
  }

  void finish(std::size_t index) const {
    const PanelState& state = panels_[index];
    for (int row = 0; row < rows_; ++row) {
      float* weighted = state.weighted + row * v_size_;
      kernels_.restore_order(weighted, v_size_);
      if (filter_ != nullptr) {
        filter_->restore(state.panel.queries[row], weighted, 1);
      }
      finish_row(context_, items_[index], state.panel.queries[row],
                 row_state(state, row, weighted));
    }
  }

  const StreamKernels& kernels_;
  const Context& context_;
  const Items items_;
  const Scratch& scratch_;
  ValueFilter* const filter_;
  const std::int64_t value_stride_;
  const std::span<PanelState> panels_;
  const int rows_;  // Of each panel.
  const std::int64_t qk_size_;
  const std::int64_t v_size_;
  KeyTile tile_;
  FetchQueue& queue_ = *std::construct_at(scratch_.fetch_queue, prefers_unbroken_streams());
  Ahead ahead_{queue_, 1};
  KeyRows located_{};
  std::array<const std::byte*, kKeyBlock + kLanes> staged_;
  std::array<float, plan::kMostJoinedRows> units_;  // Of queries in fixed point.
};

bool decode(const Context& context, Items items, Items next, const Scratch& scratch,
            ValueFilter* filter) {
  return Decoder(widening_kernels(context.problem), context, items, scratch, filter).run(next);
}

#if FLEXATTN_HAS_NATIVE_BF16
// Up to two rows wait for memory either way, so they keep their weights in f32.
template <class T>
bool decode_native(const Context& context, Items items, Items next, const Scratch& scratch,
                   ValueFilter* filter) {
  const StreamKernels* kernels = &kKernels<T, StreamProducts::bf16_pairs>;
  if constexpr (!Quantized<T>) {
    if (items.front().rows() <= 2) {
      kernels = &kKernels<T, StreamProducts::bf16_pairs, StreamProducts::floats>;
    }
  }
  return Decoder(*kernels, context, items, scratch, filter).run(next);
}

// The cores that have AMX run vdpbf16ps at half the rate of f32 products, so few rows widen.
template <class T>
bool decode_on_amx(const Context& context, Items items, Items next, const Scratch& scratch,
                   ValueFilter* filter) {
  const std::int64_t rows = items.front().rows();
  if (rows <= (std::is_same_v<T, Fp8> ? 2 : kRowGroup)) {
    return decode(context, items, next, scratch, filter);
  }
  const AmxRegisters registers(true);
  return Decoder(rows <= kAmxRows ? kAmxKernels<T, 1> : kAmxKernels<T, 2>, context, items, scratch,
                 filter)
      .run(next);
}

template <class T>
const DecodeKernel& native_kernel(Isa isa) {
  static constexpr DecodeKernel kAmx{kAmxStreamRows, decode_on_amx<T>};
  static constexpr DecodeKernel kVectors{Quantized<T> ? 48 : 24, decode_native<T>};
  return isa == Isa::amx ? kAmx : kVectors;
}
#endif

}  // namespace

// With more rows the prefill kernel is faster, as they repay staging the tile. It has the native
// dot product only for keys of bf16.
const DecodeKernel& choose_decode([[maybe_unused]] Isa isa, [[maybe_unused]] bool native_bf16,
                                  [[maybe_unused]] DType stored) {
#if FLEXATTN_HAS_NATIVE_BF16
  if (native_bf16) {
    return stored == DType::i8         ? native_kernel<std::int8_t>(isa)
           : stored == DType::fp8_e4m3 ? native_kernel<Fp8>(isa)
                                       : native_kernel<BFloat16>(isa);
  }
#endif
  static constexpr DecodeKernel kWidening{kLanes == 16 ? 24 : std::min(16, kPanelLanes), decode};
  return kWidening;
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flexattn::cpu {
const DecodeKernel& decode_kernel(Isa isa, bool native_bf16, DType stored) {
  return FLEXATTN_FOR_ISA(isa, choose_decode)(isa, native_bf16, stored);
}
}  // namespace flexattn::cpu
#endif
