// Stored rows as operands of the native dot product. bf16 holds every i8 and fp8 value exactly, and
// the byte permutes of AVX512_VBMI look them up.

#if defined(FLEXATTN_PAIR_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_PAIR_ROWS_INL_H
#undef FLEXATTN_PAIR_ROWS_INL_H
#else
#define FLEXATTN_PAIR_ROWS_INL_H
#endif

#include <array>

#include "templates/simd/native_bf16-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

// What the operands must be multiplied by. With it in a row's scale, a weight times that scale
// stays a normal bf16 for about as long as its products do.
template <class T>
inline constexpr float kPairedUnit = std::is_same_v<T, std::int8_t> ? 64 : kWidenedUnit<T>;

inline float paired_unit(DType dtype) {
  return dtype == DType::i8 ? kPairedUnit<std::int8_t> : kPairedUnit<Fp8>;
}

#if FLEXATTN_HAS_NATIVE_BF16
struct alignas(Floats) ByteTable {
  std::array<std::uint8_t, 2 * sizeof(Floats)> bytes;
};

// One byte of the bf16 of each 7-bit magnitude.
template <class T>
constexpr ByteTable bf16_bytes(int byte) {
  ByteTable table{};
  for (int code = 0; code < 128; ++code) {
    auto value = static_cast<float>(code);
    if constexpr (std::is_same_v<T, Fp8>) {
      const int steps = code < 8 ? code : (8 + code % 8) << (code / 8 - 1);
      value = 0x1p-9F * static_cast<float>(steps);
    }
    const bool nan = std::is_same_v<T, Fp8> && code == 127;
    const auto bits = nan ? 0x7FC00000U : std::bit_cast<std::uint32_t>(value / kPairedUnit<T>);
    table.bytes[code] = bits >> (16 + 8 * byte);
  }
  return table;
}

// Byte i is byte index[i] % 128 of `low` and `high`.
HWY_INLINE __m512i permute_bytes(__m512i index, __m512i low, __m512i high) {
  asm("vpermi2b %2, %1, %0" : "+v"(index) : "v"(low), "v"(high));
  return index;
}

template <class T, int kByte>
HWY_INLINE __m512i look_up(__m512i magnitudes) {
  static constexpr ByteTable kTable = bf16_bytes<T>(kByte);
  return permute_bytes(magnitudes, _mm512_load_si512(kTable.bytes.data()),
                       _mm512_load_si512(&kTable.bytes[sizeof(Floats)]));
}

// Of every 16 codes, the first 8 go to `first` and the others to `second`.
template <class T>
HWY_INLINE void codes_as_bf16(__m512i codes, Floats& first, Floats& second) {
  constexpr bool kInteger = std::is_same_v<T, std::int8_t>;
  constexpr int kFirstOrBothOthers = 0xF8;
  const __m512i magnitudes = kInteger ? _mm512_abs_epi8(codes) : codes;
  const __m512i low = look_up<T, 0>(magnitudes);
  __m512i high = look_up<T, 1>(magnitudes);
  if constexpr (kInteger) {
    // 128 has no entry. The difference is its byte, and at most that of any other magnitude.
    high = _mm512_max_epu8(high, _mm512_subs_epu8(magnitudes, _mm512_set1_epi8(128 - 0x40)));
  }
  high = _mm512_ternarylogic_epi32(high, codes, _mm512_set1_epi8(-128), kFirstOrBothOthers);
  first = as_floats(Ints{_mm512_unpacklo_epi8(low, high)});
  second = as_floats(Ints{_mm512_unpackhi_epi8(low, high)});
}

// The lowest kBytes of a vector, below zeros.
template <int kBytes>
HWY_INLINE __m512i load_bytes(const void* from) {
  if constexpr (kBytes == 16) {
    return _mm512_zextsi128_si512(_mm_loadu_si128(static_cast<const __m128i*>(from)));
  } else if constexpr (kBytes == 32) {
    return _mm512_zextsi256_si512(_mm256_loadu_si256(static_cast<const __m256i*>(from)));
  } else {
    return _mm512_loadu_si512(from);
  }
}

// The first kCount elements of two rows, a row to a vector.
template <int kCount, class T>
HWY_INLINE void load_rows(const T* a, const T* b, Floats& first, Floats& second) {
  const __m512i x = load_bytes<kCount * sizeof(T)>(a);
  const __m512i y = load_bytes<kCount * sizeof(T)>(b);
  if constexpr (Quantized<T>) {
    const __m512i by_turns = _mm512_setr_epi64(0, 8, 1, 9, 2, 10, 3, 11);
    codes_as_bf16<T>(_mm512_permutex2var_epi64(x, by_turns, y), first, second);
  } else {
    first = in_order(as_floats(Ints{x}));
    second = in_order(as_floats(Ints{y}));
  }
}

// 32 elements as bf16. Floats are rounded, and 8-bit codes are exact, in kPairedUnit.
template <class T>
HWY_INLINE Floats load_as_bf16(const T* from) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return load(reinterpret_cast<const float*>(from));
  } else if constexpr (std::is_same_v<T, Fp8>) {
    Floats first;
    Floats second;
    load_rows<2 * kLanes>(from, from, first, second);
    return first;
  } else if constexpr (Quantized<T>) {
    const Floats unit = splat(1 / kPairedUnit<T>);
    return concat_as_bf16(hn::Mul(widen(from), unit), hn::Mul(widen(from + kLanes), unit));
  } else {
    return concat_as_bf16(widen(from), widen(from + kLanes));
  }
}

// Two rows again, with a column to a lane. Of every 8 columns, the first 4 go to `first`.
template <int kCount, class T>
HWY_INLINE void load_columns(const T* a, const T* b, Floats& first, Floats& second) {
  const __m512i x = load_bytes<kCount * sizeof(T)>(a);
  const __m512i y = load_bytes<kCount * sizeof(T)>(b);
  if constexpr (Quantized<T>) {
    const Ints by_turns = hn::Add(hn::Mul(hn::Iota(kI32, 0), splat_int(0x02020202)),
                                  splat_int(0x41014000));  // 0, 64, 1, 65, and so on.
    codes_as_bf16<T>(permute_bytes(by_turns.raw, x, y), first, second);
  } else {
    const __m512i held = as_ints(in_order(as_floats(Ints{y}))).raw;
    first = as_floats(Ints{_mm512_unpacklo_epi16(x, held)});
    second = as_floats(Ints{_mm512_unpackhi_epi16(x, held)});
  }
}

// Puts the lanes of load_columns in the order of their columns.
HWY_INLINE void sort_columns(Floats& first, Floats& second) {
  const __m512i x = as_ints(first).raw;
  const __m512i y = as_ints(second).raw;
  first =
      as_floats(Ints{_mm512_permutex2var_epi64(x, _mm512_setr_epi64(0, 1, 8, 9, 2, 3, 10, 11), y)});
  second = as_floats(
      Ints{_mm512_permutex2var_epi64(x, _mm512_setr_epi64(4, 5, 12, 13, 6, 7, 14, 15), y)});
}

#endif

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
