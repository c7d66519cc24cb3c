// The engine for Products::int8: both of prefill's products on 8-bit codes.

#include "templates/simd/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/engines/bytes.cc"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include "cpu/engines/byte_packers-inl.h"
#include "cpu/engines/vector_prefill-inl.h"

#if FLEXATTN_HAS_BYTE_PRODUCTS
HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {
namespace {

// For panels of kPanel vectors, as the engine that takes the other tiles has them.
template <int kPanel>
struct ByteKernels {
  static constexpr std::int64_t kPitch = std::int64_t{kPanel} * kLanes;

  static std::int64_t query_words(const Operands& operands) {
    return ByteQueries<float>::rows(operands.qk_dim) * kPitch;
  }

  static void pack_queries(const RowList& queries, const StagedTile& tile, float* to) {
    pack_byte_queries(queries, tile, to, kPitch);
  }

  static void multiply_centre(const PanelPart& part) {
    const ByteRoom room(part.tile);
    const std::int64_t size = in_vectors(part.tile.operands.qk_dim);
    const float* exact = ByteQueries(part.queries, size, kPitch).exact;
    with_constant<kPanel>(part.vectors, [&](auto vectors) FLEXATTN_INLINE {
      Sums<4, vectors> sums;
      sums.clear();
      for (std::int64_t d = 0; d < size; d += 4) {
        sums.each([&](int row, int v, Floats& sum) FLEXATTN_INLINE {
          sum = add_product(splat(room.centre[d + row]),
                            load(exact + (d + row) * kPitch + v * kLanes), sum);
        });
      }
      unroll<vectors>([&](auto v) FLEXATTN_INLINE {
        store(hn::Add(hn::Add(sums.at[0][v], sums.at[1][v]), hn::Add(sums.at[2][v], sums.at[3][v])),
              room.per_lane + v * kLanes);
      });
    });
  }

  template <int kVectors>
  static HWY_NOINLINE void multiply_keys(const PanelPart& part, Span keys,
                                         const Epilogue& epilogue) {
    constexpr int kRows = byte_rows(kVectors);
    const PacedKernel<KeysByQueries, kVectors, kRows> kernel(part.ahead);
    const ByteRoom room(part.tile);
    const std::int64_t quads = in_vectors(part.tile.operands.qk_dim) / 4;
    const ByteQueries queries(part.queries, 4 * quads, kPitch);
    float* scores = part.scores + keys.begin * kPitch;
    for (std::int64_t key = keys.begin; key < keys.end; key += kRows, scores += kRows * kPitch) {
      const std::int64_t lane = key & (kLanes - 1);
      Sums<kRows, kVectors> sums;
      sums.each([&](int /*row*/, int v, Floats& sum)
                    FLEXATTN_INLINE { sum = load(queries.starts + v * kLanes); });
      kernel.multiply(sums, BroadcastOperand{room.keys + (key - lane) * quads + lane, 1, kLanes},
                      {queries.codes, kPitch}, quads);
      sums.each([&](int row, int v, Floats& sum) FLEXATTN_INLINE {
        sum = hn::MulAdd(hn::Mul(float_of_sum(sum), splat(room.key_scales[key + row])),
                         load(queries.scales + v * kLanes), load(room.per_lane + v * kLanes));
      });
      store_scores<kPitch>(sums, epilogue, key - keys.begin, scores);
    }
  }

  static void finish_scores(const PanelPart& part, Span keys, const Epilogue& epilogue) {
    with_constant<kPanel>(part.vectors, [&](auto vectors) FLEXATTN_INLINE {
      multiply_keys<vectors>(part, keys, epilogue);
    });
  }

  // Each weight takes its value's scale, and the largest of a query's becomes kLargestWeight.
  static HWY_INLINE void encode_weights(float* column, std::int64_t keys, float* to, float* scale,
                                        float unit) {
    for (std::int64_t key = keys; key < round_up(keys, 4); ++key) {
      store(hn::Zero(kF32), column + key * kPitch);
    }
    const Floats largest = column_max(column, kPitch, {0, keys}, splat(0x1p-40F));
    const Floats factor = hn::Div(splat(kLargestWeight), largest);
    for (std::int64_t key = 0; key < keys; key += 4, to += kPitch) {
      Floats weights[4];
      unroll<4>([&](auto i) FLEXATTN_INLINE { weights[i] = load(column + (key + i) * kPitch); });
      store(make_weight_quads(weights, factor, key), to);
    }
    store(hn::Mul(largest, splat(unit / kLargestWeight)), scale);
  }

  static void weigh(const PanelPart& part, const Weighing& weighing) {
    const ByteRoom room(part.tile);
    const Span keys = part.hull();
    for (int lane = 0; lane < part.vectors * kLanes; lane += kLanes) {
      const Weigher weigher(load(weighing.shifts + lane), weighing.scale);
      float* column = part.scores + lane;
      // They stay floats until their largest is known. Beside the scores' own error, the lse has
      // no use for a finer exponential.
      const Floats sum = weigh_column<F32, kPitch, Exponential::coarse, true>(
          column, keys, room.value_scales, weigher, hn::Zero(kF32), nullptr);
      store(sum, weighing.sums + lane);
      store(sum, weighing.fine_sums + lane);
      encode_weights(column, keys.end, room.weights + lane, room.per_lane + lane, *room.value_unit);
    }
  }

  template <int kVectors>
  static HWY_NOINLINE void multiply_values(const PanelPart& part, const float* rescales) {
    constexpr int kRows = byte_rows(kVectors);
    const PacedKernel<ValuesByWeights, kVectors, kRows> kernel(part.ahead);
    const ByteRoom room(part.tile);
    const std::int64_t quads = ceil_div(part.hull().end, 4);
    const std::int64_t v_dim = part.tile.operands.v_dim;
    float* totals = part.totals;
    for (std::int64_t d = 0; d < v_dim; d += kRows, totals += kRows * kPitch) {
      const std::int64_t column = d & (kStripWords - 1);
      Sums<kRows, kVectors> sums;
      sums.clear();
      kernel.multiply(
          sums, BroadcastOperand{room.values + (d - column) * kTileQuads + column, 1, kStripWords},
          {room.weights, kPitch}, quads);
      unroll<kVectors>([&](auto v) FLEXATTN_INLINE {
        const Floats rescale = load(rescales + v * kLanes);
        const Floats scale = load(room.per_lane + v * kLanes);
        unroll<kRows>([&](auto row) FLEXATTN_INLINE {
          accumulate(hn::Mul(float_of_sum(sums.at[row][v]), scale), rescale,
                     totals + row * kPitch + v * kLanes);
        });
      });
    }
  }

  static void add_values(const PanelPart& part, const float* rescales,
                         std::int64_t /*lost_offset*/) {
    with_constant<kPanel>(part.vectors, [&](auto vectors) FLEXATTN_INLINE {
      multiply_values<vectors>(part, rescales);
    });
  }
};

std::int64_t room_bytes(const Operands& operands) { return ByteRoom(Arena(), operands).bytes; }

bool stage(const StagedTile& tile) {
  const ByteRoom room(tile);
  return stage_byte_keys(tile.key_rows.list(tile.seen), room) &&
         stage_byte_values(tile.value_rows.list(tile.seen), room);
}

// Bytes multiply four times as fast as the f32 vectors of AVX-512 and NEON, and twice as fast as
// AVX2's or as pairs of bf16, which leaves less for making the codes.
constexpr bool gains_twice(bool beside_f32) { return HWY_TARGET == HWY_AVX2 || !beside_f32; }

template <int kPanel, class Kernels = ByteKernels<kPanel>>
constexpr ByteProducts kProducts{
    .least_rows = gains_twice(kPanel == kQueryVectors<F32>) ? 128 : 64,
    .least_keys = gains_twice(kPanel == kQueryVectors<F32>) ? 256 : 128,
    .query_words = Kernels::query_words,
    .room_bytes = room_bytes,
    .pack_queries = Kernels::pack_queries,
    .stage = stage,
    .step = {Kernels::multiply_centre, Kernels::finish_scores, Kernels::weigh,
             Kernels::add_values}};

const char* declines(const Operands& operands) {
  // The sums of 32 bits would overflow at 66,000.
  constexpr std::int64_t kMostDim = 1 << 14;
  const std::int64_t least_dim = gains_twice(operands.isa != Isa::avx512_bf16) ? 64 : 32;
  if (!operands.may_use_bytes) {
    return "the call did not ask for 8-bit products";
  }
  if (operands.provider == GemmProvider::onednn) {
    return "the call asked for oneDNN";
  }
  if (operands.isa == Isa::amx || operands.isa == Isa::neon_bf16) {
    return "this CPU's bf16 matrix unit multiplies as fast";
  }
  if (operands.qk_dim + operands.v_dim < 2 * least_dim || operands.qk_dim == 0) {
    return "the heads are too small to gain";
  }
  return operands.qk_dim > kMostDim ? "the heads are too large" : nullptr;
}

const ByteProducts* byte_products(const Operands& /*operands*/, std::int64_t panel_rows) {
  return panel_rows == kQueryLanes<F32> ? &kProducts<kQueryVectors<F32>>
         : panel_rows == kPanelLanes    ? &kProducts<kPanelVectors>
                                        : nullptr;
}

constexpr Engine kEngine{.name = "bytes", .declines = declines, .byte_products = byte_products};

}  // namespace

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
namespace flexattn::cpu {
const Engine* bytes_engine(Isa isa) {
  return for_isa<const Engine*>(isa, nullptr, HWY_CHOOSE_NEON(kEngine), HWY_CHOOSE_AVX2(kEngine),
                                HWY_CHOOSE_AVX3(kEngine));
}
}  // namespace flexattn::cpu
#endif
