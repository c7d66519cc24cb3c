// A cache's types go by way of float32, a piece at a time, and the others by way of float64.

#include "core/convert.h"

#include <functional>

#include "core/isa.h"
#include "core/math.h"

#include "templates/simd/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/convert.cc"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include <hwy/highway.h>

#include "templates/simd/quantize-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {
namespace {

constexpr std::int64_t kPiece = 256;

HWY_INLINE Line from_element(const Line& line, std::int64_t at) {
  return at == 0 ? line
                 : Line{static_cast<std::byte*>(line.data) + bytes_of(line.dtype, at * line.stride),
                        line.dtype, line.stride};
}

// Calls `body` with a null pointer to the type of a boolean, an integer or a double.
template <class Body>
HWY_INLINE void with_plain(DType dtype, const Body& body) {
  const auto among = [&]<class... T>(T*... types) FLEXATTN_INLINE {
    return ((dtype == dtype_of<T>() && (body(types), true)) || ...);
  };
  among(static_cast<double*>(nullptr), static_cast<std::int8_t*>(nullptr),
        static_cast<std::uint8_t*>(nullptr), static_cast<std::int16_t*>(nullptr),
        static_cast<std::uint16_t*>(nullptr), static_cast<std::int32_t*>(nullptr),
        static_cast<std::uint32_t*>(nullptr), static_cast<std::int64_t*>(nullptr),
        static_cast<bool*>(nullptr));
}

// With strides of 1, the compiler vectorizes it.
template <class From, class To, class Cast>
HWY_INLINE void cast_each(const From* __restrict from, std::int64_t from_stride, To* __restrict to,
                          std::int64_t to_stride, std::int64_t count, const Cast& cast) {
  if (from_stride == 1 && to_stride == 1) {
    for (std::int64_t i = 0; i < count; ++i) {
      to[i] = cast(from[i]);
    }
    return;
  }
#pragma GCC unroll 1
  for (std::int64_t i = 0; i < count; ++i) {
    to[i * to_stride] = cast(from[i * from_stride]);
  }
}

template <class To>
HWY_INLINE void read_plain(const Line& from, std::int64_t count, To* to) {
  with_plain(from.dtype, [&]<class T>(T*) FLEXATTN_INLINE {
    // Any byte but 0 is true.
    using Stored = std::conditional_t<std::is_same_v<T, bool>, std::uint8_t, T>;
    cast_each(static_cast<const Stored*>(from.data), from.stride, to, 1, count,
              [](Stored x) { return static_cast<To>(static_cast<double>(static_cast<T>(x))); });
  });
}

// The rest of a piece's last vector becomes zeros.
HWY_NOINLINE void read_floats(const Line& from, std::int64_t count, float* to) {
  if (!is_stored_dtype(from.dtype)) {
    read_plain(from, count, to);
    std::fill(to + count, to + round_up(count, kLanes), 0);
    return;
  }
  with_stored(from.dtype, [&]<class T>(T*) FLEXATTN_INLINE {
    const Row<const T> row{static_cast<const T*>(from.data), from.stride, count};
    const auto put = [&](std::int64_t at, Floats values) FLEXATTN_INLINE {
      store(kWidenedUnit<T> == 1 ? values : hn::Mul(values, splat(kWidenedUnit<T>)), to + at);
    };
    if constexpr (Blocked<T>) {
      widen_blocks(row.data, count, put);
    } else {
      std::int64_t at = 0;
      for (; row.stride == 1 && at + kLanes <= count; at += kLanes) {
        put(at, widen(row.data + at));
      }
      for (; at < count; at += kLanes) {
        put(at, row.floats(at));
      }
    }
  });
}

// `from` is whole vectors. As i8, they are codes.
HWY_NOINLINE void write_floats(const float* from, std::int64_t count, const Line& to) {
  with_stored(to.dtype, [&]<class T>(T*) FLEXATTN_INLINE {
    const Row<T> row{static_cast<T*>(to.data), to.stride, count};
    std::int64_t at = 0;
    if constexpr (Blocked<T>) {
      for (; at < count; at += kBlockValues) {
        quantize_block(from + at, row.data[at / kBlockValues]);
      }
    } else {
      for (; row.stride == 1 && at + kLanes <= count; at += kLanes) {
        narrow(load(from + at), row.data + at);
      }
      for (; at < count; at += kLanes) {
        T spare[kLanes];
        narrow(load(from + at), spare);
        row.copy_in(at, spare);
      }
    }
  });
}

void read_doubles(const Line& from, std::int64_t count, double* to) {
  if (is_stored_dtype(from.dtype)) {
    HWY_ALIGN float piece[kPiece];
    read_floats(from, count, piece);
    return cast_each(piece, 1, to, 1, count, [](float x) { return double{x}; });
  }
  read_plain(from, count, to);
}

// A float32 that rounds to any narrower type as `x` does: an inexact one has its last bit set.
HWY_INLINE float round_to_odd(double x) {
  const auto nearest = static_cast<float>(x);
  // The difference keeps GCC 12 from dropping the rounding, as it does for a pair of casts.
  const double beyond = std::abs(double{std::abs(nearest)}) - std::abs(x);
  const auto bits = std::bit_cast<std::uint32_t>(nearest) - (beyond > 0 ? 1U : 0U);
  return std::bit_cast<float>(bits | (std::abs(beyond) > 0 ? 1U : 0U));
}

HWY_NOINLINE void write_doubles(const double* from, std::int64_t count, const Line& to) {
  if (!is_float(to.dtype) && !has_blocks(to.dtype)) {
    return with_plain(to.dtype, [&]<class T>(T*) FLEXATTN_INLINE {
      cast_each(from, 1, static_cast<T*>(to.data), to.stride, count, [](double x) {
        if constexpr (std::is_same_v<T, bool> || std::is_same_v<T, double>) {
          return static_cast<T>(x);
        } else {
          return saturate_cast<T>(x);
        }
      });
    });
  }
  if (to.dtype == DType::f64) {
    return cast_each(from, 1, static_cast<double*>(to.data), to.stride, count, std::identity());
  }
  HWY_ALIGN float piece[kPiece];
  if (to.dtype == DType::f32 || has_blocks(to.dtype)) {
    cast_each(from, 1, piece, 1, count, [](double x) { return static_cast<float>(x); });
  } else {
    cast_each(from, 1, piece, 1, count, [](double x) HWY_ATTR { return round_to_odd(x); });
  }
  std::fill(piece + count, piece + round_up(count, kLanes), 0);
  write_floats(piece, count, to);
}

constexpr bool is_cast_in_lanes(DType dtype) {
  return dtype == DType::i8 || dtype == DType::u8 || dtype == DType::i16 || dtype == DType::u16 ||
         dtype == DType::i32 || dtype == DType::f64;
}

// Whole vectors, to contiguous elements of one of those. Integers are as saturate_cast gives them.
HWY_NOINLINE void cast_floats(const float* from, std::int64_t count, const Line& to) {
  with_plain(to.dtype, [&]<class T>(T*) FLEXATTN_INLINE {
    T* const out = static_cast<T*>(to.data);
    if constexpr (std::is_same_v<T, double>) {
      cast_each(from, 1, out, 1, count, [](float x) { return double{x}; });
    } else if constexpr (is_cast_in_lanes(dtype_of<T>())) {
      const hn::Rebind<T, hn::ScalableTag<float>> lanes;
      for (std::int64_t at = 0; at < count; at += kLanes) {
        const Floats x = load(from + at);
        const Ints whole = hn::ConvertTo(kI32, hn::IfThenZeroElse(hn::IsNaN(x), x));
        if constexpr (sizeof(T) == 4) {
          hn::StoreU(whole, lanes, out + at);
        } else {
          hn::StoreU(hn::DemoteTo(lanes, whole), lanes, out + at);
        }
      }
    }
  });
}

// Calls body(first element, their count) for each piece.
template <class Body>
HWY_INLINE void for_pieces(std::int64_t count, const Body& body) {
  for (std::int64_t at = 0; at < count; at += kPiece) {
    body(at, std::min(kPiece, count - at));
  }
}

void copy(const Line& from, const Line& to, std::int64_t count) {
  if (has_blocks(to.dtype) || (from.stride == 1 && to.stride == 1)) {
    std::memcpy(to.data, from.data, bytes_of(to.dtype, count));
    return;
  }
  with_constant<4>(std::countr_zero(size_of(to.dtype)) + 1, [&](auto log) FLEXATTN_INLINE {
    using Bits = hwy::UnsignedFromSize<std::size_t{1} << (log - 1)>;
    for (std::int64_t i = 0; i < count; ++i) {
      static_cast<Bits*>(to.data)[i * to.stride] = load_as<Bits>(from.data, i * from.stride);
    }
  });
}

void convert(const Line& from, const Line& to, std::int64_t count) {
  const auto is_plain_f32 = [&](const Line& line) {
    return line.dtype == DType::f32 && line.stride == 1 && count % kLanes == 0;
  };
  const bool by_floats =
      is_stored_dtype(from.dtype) && is_stored_dtype(to.dtype) && to.dtype != DType::i8;
  const bool casts = is_stored_dtype(from.dtype) && is_cast_in_lanes(to.dtype) && to.stride == 1 &&
                     count % kLanes == 0;
  if (from.dtype == to.dtype) {
    copy(from, to, count);
  } else if (by_floats && is_plain_f32(from)) {
    write_floats(static_cast<const float*>(from.data), count, to);
  } else if (casts && is_plain_f32(from)) {
    cast_floats(static_cast<const float*>(from.data), count, to);
  } else if (is_plain_f32(to)) {
    read_floats(from, count, static_cast<float*>(to.data));
  } else {
    for_pieces(count, [&](std::int64_t at, std::int64_t size) FLEXATTN_INLINE {
      if (by_floats || casts) {
        HWY_ALIGN float piece[kPiece];
        read_floats(from_element(from, at), size, piece);
        (casts ? cast_floats : write_floats)(piece, size, from_element(to, at));
      } else {
        HWY_ALIGN double piece[kPiece];
        read_doubles(from_element(from, at), size, piece);
        write_doubles(piece, size, from_element(to, at));
      }
    });
  }
}

// A piece of a line as floats.
class Piece {
 public:
  HWY_INLINE Piece(const Line& line, std::int64_t at, std::int64_t count) : at_(at), count_(count) {
    read_floats(from_element(line, at), count, values_);
  }

  template <class Change>
  HWY_INLINE Piece& apply(const Change& change) {
    for (std::int64_t i = 0; i < count_; i += kLanes) {
      store(change(load(values_ + i)), values_ + i);
    }
    return *this;
  }

  // `offset` is the whole line's, or null.
  HWY_INLINE Piece& add(const float* offset, float sign) {
    for (std::int64_t i = 0; offset != nullptr && i < count_; i += kLanes) {
      const Floats own = Row<const float>{offset + at_, 1, count_}.floats(i);
      store(hn::MulAdd(own, splat(sign), load(values_ + i)), values_ + i);
    }
    return *this;
  }

  HWY_INLINE Ints largest_bits(Ints largest) const {
    for (std::int64_t i = 0; i < count_; i += kLanes) {
      largest = hn::Max(largest, magnitude_bits(load(values_ + i)));
    }
    return largest;
  }

  // A scale that is not positive gives zeros.
  HWY_INLINE void write_codes(const Line& to, float scale) {
    apply([&](Floats x) FLEXATTN_INLINE {
      return scale > 0 ? hn::Div(x, splat(scale)) : hn::Zero(kF32);
    }).write(to);
  }

  HWY_INLINE void write(const Line& to) const {
    write_floats(values_, count_, from_element(to, at_));
  }

 private:
  std::int64_t at_;
  std::int64_t count_;
  HWY_ALIGN float values_[kPiece];
};

HWY_INLINE float largest_of(Ints bits) {
  const float largest = hn::GetLane(as_floats(hn::MaxOfLanes(kI32, bits)));
  return std::isfinite(largest) ? largest : std::numeric_limits<float>::quiet_NaN();
}

float largest_less(const Line& line, std::int64_t count, const float* offset) {
  Ints largest = hn::Zero(kI32);
  for_pieces(count, [&](std::int64_t at, std::int64_t size) FLEXATTN_INLINE {
    largest = Piece(line, at, size).add(offset, -1).largest_bits(largest);
  });
  return largest_of(largest);
}

float largest_magnitude(const Line& line, std::int64_t count) {
  return largest_less(line, count, nullptr);
}

void quantize(const Line& from, const Line& to, std::int64_t count, float scale) {
  const Floats nan = splat(std::numeric_limits<float>::quiet_NaN());
  for_pieces(count, [&](std::int64_t at, std::int64_t size) FLEXATTN_INLINE {
    Piece(from, at, size)
        .apply([&](Floats x) FLEXATTN_INLINE { return hn::IfThenElse(hn::IsFinite(x), x, nan); })
        .write_codes(to, scale);
  });
}

// It takes the largest magnitude to the largest code. Zero and NaN stay.
float scale_for(float largest, DType dtype) {
  const float most = dtype == DType::i8 ? 127 : 448;
  if (!(largest > 0)) {
    return largest;
  }
  // A subnormal scale would be too coarse to keep the codes in range.
  const float scale = std::max(largest / most, std::numeric_limits<float>::min());
  return std::isinf(scale * most) ? std::nextafter(scale, 0.0F) : scale;
}

float store_row(const Line& from, const Line& to, std::int64_t count, const float* offset) {
  const bool scaled = has_row_scales(to.dtype);
  if (!scaled && offset == nullptr) {
    convert(from, to, count);
    return 1;
  }
  // A row of one piece is read once.
  float scale =
      scaled && count > kPiece ? scale_for(largest_less(from, count, offset), to.dtype) : 1;
  for_pieces(count, [&](std::int64_t at, std::int64_t size) FLEXATTN_INLINE {
    Piece piece(from, at, size);
    piece.add(offset, -1);
    if (!scaled) {
      return piece.write(to);
    }
    if (count <= kPiece) {
      scale = scale_for(largest_of(piece.largest_bits(hn::Zero(kI32))), to.dtype);
    }
    piece.write_codes(to, scale);
  });
  return scale;
}

void load_row(const Line& from, const Line& to, std::int64_t count, float scale,
              const float* offset) {
  if (!has_row_scales(from.dtype) && offset == nullptr) {
    return convert(from, to, count);
  }
  for_pieces(count, [&](std::int64_t at, std::int64_t size) FLEXATTN_INLINE {
    Piece(from, at, size)
        .apply([&](Floats x) FLEXATTN_INLINE { return hn::Mul(x, splat(scale)); })
        .add(offset, 1)
        .write(to);
  });
}

constexpr Converters kConverters{convert, largest_magnitude, quantize, store_row, load_row};

}  // namespace

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flexattn {
const Converters& converters(Isa isa) {
  // Highway's dispatch names the targets' namespaces without their parent.
  using namespace cpu;  // NOLINT(google-build-using-namespace)
  return *FLEXATTN_FOR_ISA(isa, kConverters);
}

// The cap spares the process the asking for AMX.
const Converters& converters() { return converters(cpu::best_isa(Isa::avx512)); }
}  // namespace flexattn
#endif
