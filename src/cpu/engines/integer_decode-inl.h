// An engine that decodes i8, q8_0 and q4_0 in integers, for any Dot of integer-inl.h.

#if defined(FLEXATTN_INTEGER_DECODE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_INTEGER_DECODE_INL_H
#undef FLEXATTN_INTEGER_DECODE_INL_H
#else
#define FLEXATTN_INTEGER_DECODE_INL_H
#endif

#include "cpu/engines/vector_decode-inl.h"
#include "templates/gemm/integer-inl.h"

#if HWY_TARGET != HWY_EMU128
HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

template <class Dot, class T>
struct IntegerDecode {
  static_assert(kWeighedKeys == kKeyBlock && kIntegerKeys <= TileRows::kPadding);
  // Rows of blocks are never staged.
  using Rows = BlockRows<std::conditional_t<Blocked<T>, std::int8_t, T>, std::int8_t, kPieceBytes>;

  static void pack_queries(const RowList& queries, float* to, float* units) {
    with_element(queries.dtype, [&]<class Q>(Q*) FLEXATTN_INLINE {
      for (std::int64_t row = 0; row < queries.count; ++row) {
        const std::int64_t first = round_down(row, kRowGroup);
        units[row] =
            pack_integer_query<Dot, T>(RowsOf<Q>{queries}[row], row - first,
                                       std::min<std::int64_t>(queries.count - first, kRowGroup),
                                       to + first * round_up(queries.size, kBlockValues));
      }
    });
  }

  static void multiply(const DecodePart& part, const float* queries, const float* units) {
    Rows stored(part);
    const std::int64_t pitch = round_up(part.stored.size, kBlockValues);
    for_blocks(part, stored.in_place() && part.rows <= kRowGroup, [&](Span keys) FLEXATTN_INLINE {
      StreamBlock block{stored.starts(keys), keys.size(), round_up(part.stored.size, kPieceBytes),
                        nullptr, &part.stored.scales[keys.begin]};
      for_row_groups(part, [&](int row, auto rows) FLEXATTN_INLINE {
        block.lines = part.lines + row * kScorePitch + keys.begin;
        integer_keys<Dot, T, rows, kScorePitch>(block, queries + row * pitch, units + row,
                                                part.ahead);
      });
    });
  }

  static void add(const DecodePart& part, float* totals) {
    Rows stored(part);
    const std::int64_t pitch = round_up(part.stored.size, kChunk);
    for_blocks(part, false, [&](Span keys) FLEXATTN_INLINE {
      StreamBlock block{stored.starts(keys), keys.size(), round_up(part.stored.size, kGrain),
                        nullptr, nullptr};
      for_row_groups(part, [&](int row, auto rows) FLEXATTN_INLINE {
        block.lines = part.lines + row * kScorePitch + keys.begin;
        integer_values<Dot, T, rows, kScorePitch>(block, totals + row * pitch, part.ahead);
      });
    });
  }

  static void restore_order(float* totals, std::int64_t size) {
    if constexpr (kCodeBits<T> == 8) {
      Dot::restore_order(totals, size);
    }
  }

  static constexpr std::int64_t kMostRows = 32;
  static constexpr std::int64_t kMostRowsBesideBf16 = Blocked<T> ? 12 : 20;
  static constexpr int kPieceTurns = ceil_div(kIntegerKeys * kPieceBytes, Prefetcher::kTurnBytes);
  static constexpr KeyDecoder kKeys{
      {kMostRows, kCodeBits<T>* kPieceTurns* Prefetcher::kTurnBytes / (kIntegerKeys * kPieceBytes),
       kRowGroup, nullptr, kMostRowsBesideBf16},
      pack_queries,
      multiply};
  static constexpr ValueDecoder kValues{
      {kMostRows, 8 * Prefetcher::kTurnBytes / (kKeysInTurn * kChunk), kRowGroup, nullptr,
       kMostRowsBesideBf16},
      Blocked<T> ? 0 : 1,
      weigh_lines<1>,
      add,
      restore_order};
};

template <class Dot>
constexpr Engine integer_engine_of(std::string_view name) {
  using Codes = IntegerDecode<Dot, std::int8_t>;
  using Q8 = IntegerDecode<Dot, Q8Block>;
  using Q4 = IntegerDecode<Dot, Q4Block>;
  return {.name = name,
          .declines = reason_to_decline_16_bits,
          .key_decoder =
              [](const Operands& operands, std::int64_t /*rows*/) {
                return operands.keys == DType::i8     ? &Codes::kKeys
                       : operands.keys == DType::q8_0 ? &Q8::kKeys
                       : operands.keys == DType::q4_0 ? &Q4::kKeys
                                                      : nullptr;
              },
          .value_decoder =
              [](const Operands& operands, std::int64_t /*rows*/) {
                return operands.values == DType::i8     ? &Codes::kValues
                       : operands.values == DType::q8_0 ? &Q8::kValues
                       : operands.values == DType::q4_0 ? &Q4::kValues
                                                        : nullptr;
              }};
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
