// The micro-kernel's packers. Each reads rows of a caller's tensor through pointers, never past
// their ends, and writes 32-bit words: f32, or with kDepth = 2 pairs of bf16. As f32 a
// quantized row has its values, and as bf16 its codes, unless a packer says otherwise.

#if defined(FLEXATTN_PACK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_PACK_INL_H
#undef FLEXATTN_PACK_INL_H
#else
#define FLEXATTN_PACK_INL_H
#endif

#include "core/math.h"
#include "templates/simd/blocks-inl.h"
#include "templates/simd/pair_rows-inl.h"
#include "templates/simd/row_list.h"
#include "templates/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

// The same list, once its element type is known.
template <class T>
struct RowsOf : RowList {
  template <int kDepth>
  HWY_INLINE Floats dequantize(std::int64_t index, Floats stored) const {
    if constexpr (Quantized<T> && kDepth == 1) {
      return hn::Mul(stored, splat(scales[index] * kWidenedUnit<T>));
    } else {
      return stored;
    }
  }

  HWY_INLINE Row<const T> operator[](std::int64_t index) const {
    return {reinterpret_cast<const T*>(starts[index]), stride, size};
  }
};

#if !FLEXATTN_HAS_NATIVE_BF16
template <class T>
Floats load_as_bf16(const T* from) = delete;
#endif

template <int kDepth, class T>
HWY_INLINE Floats load_words(const T* from) {
  if constexpr (kDepth == 1) {
    return widen(from);
  } else {
    return load_as_bf16(from);
  }
}

// The words [at, at + kLanes) of a row.
template <int kDepth, class T>
HWY_INLINE Floats load_words(const Row<const T>& row, std::int64_t at) {
  T spare[kDepth * kLanes];
  return load_words<kDepth>(row.read(kDepth * at, spare));
}

// A lane operand whose lanes are the rows: to[word * pitch + row]. Lanes past the last row repeat
// it, up to a whole vector. `to` has room for the words rounded up to kLanes.
template <int kDepth, class T>
HWY_NOINLINE void pack_transposed(RowsOf<T> rows, float* to, std::int64_t pitch) {
  const std::int64_t words = ceil_div(rows.size, kDepth);
  const std::int64_t whole = rows.in_place(kDepth * kLanes) / kDepth;
  for (std::int64_t first = 0; first < rows.count; first += kLanes) {
    const T* starts[kLanes];
    unroll<kLanes>([&](auto i) FLEXATTN_INLINE {
      starts[i] = rows[std::min(first + i, rows.count - 1)].data;
    });
    for (std::int64_t word = 0; word < words; word += kLanes) {
      Floats square[kLanes];
      if (word < whole) {
        unroll<kLanes>([&](auto i) FLEXATTN_INLINE {
          square[i] = load_words<kDepth>(starts[i] + kDepth * word);
        });
      } else {
        Floats ragged[kLanes];
#pragma GCC unroll 1
        for (int i = 0; i < kLanes; ++i) {
          ragged[i] = load_words<kDepth>(Row<const T>{starts[i], rows.stride, rows.size}, word);
        }
        unroll<kLanes>([&](auto i) FLEXATTN_INLINE { square[i] = ragged[i]; });
      }
      transpose(square);
      unroll<kLanes>([&](auto i)
                         FLEXATTN_INLINE { store(square[i], to + (word + i) * pitch + first); });
    }
  }
}

// A broadcast operand with the same rows: to[row * pitch + word]. The pitch is a multiple of
// kLanes.
template <int kDepth, class T>
HWY_NOINLINE void pack_rows(RowsOf<T> rows, float* to, std::int64_t pitch) {
  const std::int64_t words = ceil_div(rows.size, kDepth);
  const std::int64_t whole = rows.in_place(2 * kDepth * kLanes) / kDepth;
  for (std::int64_t index = 0; index < rows.count; ++index, to += pitch) {
    const Row<const T> row = rows[index];
    std::int64_t word = 0;
    for (; word < whole; word += std::int64_t{2} * kLanes) {
      unroll<2>([&](auto i) FLEXATTN_INLINE {
        const std::int64_t at = word + i * kLanes;
        store(rows.template dequantize<kDepth>(index, load_words<kDepth>(row.data + kDepth * at)),
              to + at);
      });
    }
    for (; word < words; word += kLanes) {
      store(rows.template dequantize<kDepth>(index, load_words<kDepth>(row, word)), to + word);
    }
  }
}

template <int kDepth, Blocked T>
HWY_NOINLINE void pack_rows(RowsOf<T> rows, float* to, std::int64_t pitch) {
  for (std::int64_t index = 0; index < rows.count; ++index, to += pitch) {
    const T* row = rows[index].data;
    if constexpr (kDepth == 1) {
      widen_blocks(row, rows.size,
                   [&](std::int64_t at, Floats values) FLEXATTN_INLINE { store(values, to + at); });
    } else {
      for (std::int64_t block = 0; block < rows.size / kBlockValues; ++block) {
        store(concat_as_bf16(widen_codes<0>(row[block]), widen_codes<1>(row[block])),
              to + block * kLanes);
      }
    }
  }
}

// The width of a strip: one cache line, so that a kernel walking down it reads memory in order.
inline constexpr int kStripWords = 16;

// A broadcast operand that sums over the rows, cut into strips of columns:
// to[column / 16 * strip_step + row / kDepth * row_step + column % 16]. An odd last row is paired
// with 0. Pairs are written for whole pairs of strips.
template <int kDepth, class T>
  requires(!Blocked<T>)
HWY_NOINLINE void pack_strips(RowsOf<T> rows, float* to, std::int64_t strip_step,
                              std::int64_t row_step = kStripWords) {
  constexpr int kWidth = kDepth * kStripWords;
  const std::int64_t whole = rows.in_place(kWidth);
  for (std::int64_t index = 0; index < rows.count; index += kDepth, to += row_step) {
    const bool odd = index + kDepth > rows.count;
    const Row<const T> first = rows[index];
    const Row<const T> second = odd ? Row<const T>{first.data, 0, 0} : rows[index + kDepth - 1];
    float* strip = to;
    const auto put = [&](const T* low, const T* high) FLEXATTN_INLINE {
      if constexpr (kDepth == 1) {
        unroll<kStripWords / kLanes>([&](auto i) FLEXATTN_INLINE {
          store(rows.template dequantize<1>(index, widen(low + i * kLanes)), strip + i * kLanes);
        });
      } else {
        const Floats even = load_words<2>(low);
        const Floats next = load_words<2>(high);
        unroll<2>([&](auto half) FLEXATTN_INLINE {
          store(zip_halves(half, even, next), strip + half * strip_step);
        });
      }
      strip += kDepth * strip_step;
    };
    std::int64_t column = 0;
    for (; column < (odd ? 0 : whole); column += kWidth) {
      put(first.data + column, second.data + column);
    }
    for (; column < rows.size; column += kWidth) {
      T spare[2][kWidth];
      put(first.read(column, spare[0]), kDepth == 2 ? second.read(column, spare[1]) : nullptr);
    }
  }
}

// No one weight can hold a row's several scales, so pairs have the values, rounded.
template <int kDepth, Blocked T>
HWY_NOINLINE void pack_strips(RowsOf<T> rows, float* to, std::int64_t strip_step) {
  for (std::int64_t index = 0; index < rows.count; index += kDepth, to += kStripWords) {
    const T* first = rows[index].data;
    if constexpr (kDepth == 1) {
      widen_blocks(first, rows.size, [&](std::uint64_t at, Floats values) FLEXATTN_INLINE {
        store(values,
              to + static_cast<std::int64_t>(at / kStripWords) * strip_step + at % kStripWords);
      });
    } else {
      const bool odd = index + 1 == rows.count;
      const T* second = odd ? first : rows[index + 1].data;
      float* strip = to;
      for (std::int64_t block = 0; block < rows.size / kBlockValues; ++block) {
        const Floats first_scale = scale_of(first[block]);
        const Floats second_scale = odd ? hn::Zero(kF32) : scale_of(second[block]);
        unroll<2>([&](auto half) FLEXATTN_INLINE {
          store(make_pairs(hn::Mul(widen_codes<half>(first[block]), first_scale),
                           hn::Mul(widen_codes<half>(second[block]), second_scale)),
                strip);
          strip += strip_step;
        });
      }
    }
  }
}

// Copies kLanes rows whose elements lie side by side, as those of a `[dim, len]` tensor do, to rows
// of `pitch` elements that end in zeros. False if they do not lie so. Bits is an element's size.
template <class Bits>
HWY_NOINLINE bool stage_columns(const RowList& rows, Bits* to, std::int64_t pitch) {
  for (std::size_t index = 1; index < kLanes; ++index) {
    if (rows.starts[index] != rows.starts[index - 1] + sizeof(Bits)) {
      return false;
    }
  }
  constexpr int kInWord = sizeof(float) / sizeof(Bits);
  const auto* const first = reinterpret_cast<const Bits*>(rows.starts[0]);
  const std::int64_t size = rows.size;
  const std::int64_t stride = rows.stride;
  const auto column = [&](std::int64_t d) FLEXATTN_INLINE {
    const hn::Rebind<Bits, hn::ScalableTag<float>> narrow;
    if constexpr (kInWord == 1) {
      return d < size ? hn::LoadU(kU32, first + d * stride) : hn::Zero(kU32);
    } else {
      return d < size ? hn::PromoteTo(kU32, hn::LoadU(narrow, first + d * stride)) : hn::Zero(kU32);
    }
  };
  // Backwards, as the last piece may run on into the next row.
  for (std::int64_t at = round_up(pitch, kInWord * kLanes); (at -= kInWord * kLanes) >= 0;) {
    Floats square[kLanes];
    unroll<kLanes>([&](auto word) FLEXATTN_INLINE {
      auto bits = column(at + word * kInWord);
      unroll<kInWord - 1>([&](auto i) FLEXATTN_INLINE {
        bits =
            hn::Or(bits, hn::ShiftLeft<32 / kInWord*(i + 1)>(column(at + word * kInWord + i + 1)));
      });
      square[word] = as_floats(bits);
    });
    transpose(square);
    unroll<kLanes>([&](auto row) FLEXATTN_INLINE {
      store(square[row], reinterpret_cast<float*>(to + row * pitch + at));
    });
  }
  return true;
}

// Calls body(rows, first row, first column) for pieces that cover the rows. Those of a `[dim, len]`
// tensor are contiguous copies, which a packer reads far faster.
template <class T, class Body>
HWY_INLINE void for_straight_pieces(const RowsOf<T>& rows, const Body& body) {
  std::int64_t row = 0;
  if constexpr (!Blocked<T>) {
    constexpr std::int64_t kColumns = 64;
    using Bits = hwy::UnsignedFromSize<sizeof(T)>;
    HWY_ALIGN Bits copy[kLanes * kColumns];
    const std::byte* starts[kLanes];
    for (; rows.stride != 1 && row + kLanes <= rows.count; row += kLanes) {
      for (std::int64_t column = 0; column < rows.size; column += kColumns) {
        RowsOf<T> piece{rows.part({row, row + kLanes})};
        for (int i = 0; i < kLanes; ++i) {
          starts[i] = reinterpret_cast<const std::byte*>(piece[i].data + column * rows.stride);
        }
        piece.starts = starts;
        piece.size = std::min(rows.size - column, kColumns);
        if (stage_columns(piece, copy, kColumns)) {
          for (int i = 0; i < kLanes; ++i) {
            starts[i] = reinterpret_cast<const std::byte*>(copy + i * kColumns);
          }
          piece.stride = 1;
        }
        body(piece, row, column);
      }
    }
  }
  body(RowsOf<T>{rows.part({row, rows.count})}, row, 0);
}

// The inverse of pack_transposed for one vector of lanes: to[lane * to_pitch + word].
HWY_INLINE void unpack_transposed(const float* from, std::int64_t pitch, std::int64_t words,
                                  float* to, std::int64_t to_pitch) {
  for (std::int64_t word = 0; word < words; word += kLanes) {
    Floats square[kLanes];
    unroll<kLanes>([&](auto i) FLEXATTN_INLINE { square[i] = load(from + (word + i) * pitch); });
    transpose(square);
    unroll<kLanes>([&](auto i) FLEXATTN_INLINE { store(square[i], to + i * to_pitch + word); });
  }
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
