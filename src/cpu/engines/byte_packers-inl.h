// Turns queries, keys and values into 8-bit codes, each row with a scale of its own.
//
// Keys lose their tile's centre first, which a model's biases can make far larger than the rest.
// Queries and keys are then turned by one Hadamard matrix. That changes no product, and spreads a
// few large channels over all of them.

#if defined(FLEXATTN_BYTE_PACKERS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_BYTE_PACKERS_INL_H
#undef FLEXATTN_BYTE_PACKERS_INL_H
#else
#define FLEXATTN_BYTE_PACKERS_INL_H
#endif

#include "cpu/engines/prefill_packers-inl.h"
#include "cpu/engines/vector_tables-inl.h"
#include "templates/gemm/bytes-inl.h"

#if FLEXATTN_HAS_BYTE_PRODUCTS
HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

inline constexpr std::int64_t kTileQuads = kTileKeys / 4;

constexpr std::int64_t in_vectors(std::int64_t size) { return round_up(size, kLanes); }

// A panel's queries. Each row of these has a lane for each query.
template <class Word>
struct ByteQueries {
  static std::int64_t rows(std::int64_t dim) { return 2 + in_vectors(dim) / 4 + in_vectors(dim); }

  ByteQueries(Word* first, std::int64_t dim, std::int64_t pitch)
      : scales(first),
        starts(scales + pitch),
        codes(starts + pitch),
        exact(codes + in_vectors(dim) / 4 * pitch) {}

  Word* scales;
  Word* starts;  // What cancels the keys' offset.
  Word* codes;
  Word* exact;  // As they were given, to multiply the centre.
};

// A staged tile, and what one panel's step keeps beside it.
struct ByteRoom {
  ByteRoom(Arena&& arena, const Operands& operands)
      : key_scales(arena.take<float>(kTileKeys)),
        value_scales(arena.take<float>(kTileKeys + kMostLanes)),
        value_unit(arena.take<float>(1)),
        per_lane(arena.take<float>(kMostPanelRows)),
        weights(arena.take<float>(kTileQuads * kMostPanelRows)),
        centre(arena.take<float>(in_vectors(operands.qk_dim))),
        keys(arena.take<float>(kTileQuads * in_vectors(operands.qk_dim))),
        values(arena.take<float>(kTileQuads * round_up(operands.v_dim, kStripWords))),
        rows(arena.take<float>(kLanes * in_vectors(std::max(operands.qk_dim, operands.v_dim)))),
        turned(arena.take<float>(kLanes * in_vectors(operands.qk_dim))),
        bytes(static_cast<std::int64_t>(arena.used())) {}
  explicit ByteRoom(const StagedTile& tile) : ByteRoom(Arena(tile.byte_room), tile.operands) {}

  float* key_scales;
  // In units of `value_unit`. None is below 1, so no weight becomes subnormal.
  float* value_scales;
  float* value_unit;
  float* per_lane;  // The centre's scores, and later the weights' scales.
  float* weights;   // [quad of keys][query]
  float* centre;
  float* keys;    // [key / kLanes][quad of columns][key % kLanes]
  float* values;  // [column / 16][quad of keys][column % 16]
  float* rows;    // kLanes rows as floats.
  float* turned;  // The same as lanes.
  std::int64_t bytes;
};

// The most vectors that one block of the Hadamard matrix spans.
inline constexpr int kMostMixed = 8;

// Random signs keep a regular row, such as a constant one, from becoming a single spike.
inline constexpr auto kSigns = [] {
  std::array<float, std::size_t{kMostMixed} * kLanes> signs{};
  std::uint32_t state = 1;
  for (float& sign : signs) {
    state = state * 1664525 + 1013904223;
    sign = state >> 31 != 0 ? -1 : 1;
  }
  return signs;
}();

template <int kCount>
HWY_INLINE void butterflies(Floats (&x)[kCount]) {
  unroll<std::countr_zero(unsigned{kCount})>([&](auto stage) FLEXATTN_INLINE {
    unroll<kCount / 2>([&](auto pair) FLEXATTN_INLINE {
      constexpr int kGap = 1 << stage;
      constexpr int kLow = pair / kGap * 2 * kGap + pair % kGap;
      const Floats low = x[kLow];
      x[kLow] = hn::Add(low, x[kLow + kGap]);
      x[kLow + kGap] = hn::Sub(low, x[kLow + kGap]);
    });
  });
}

// The width of the matrix's blocks, for rows of `size` in whole vectors.
inline std::int64_t mixed_columns(std::int64_t size) {
  return std::min<std::int64_t>(size & -size, std::int64_t{kMostMixed} * kLanes);
}

// As integers, magnitudes keep their order, and NaN is the greatest.
HWY_INLINE Floats larger_magnitude(Floats magnitude, Floats value) {
  return as_floats(hn::Max(as_ints(magnitude), as_ints(hn::Abs(value))));
}

inline constexpr float kLeastSize = 0x1p-100F;
inline constexpr float kMostSize = 0x1p60F;

// kLanes rows from `first` on. Zeros stand for those past the last.
inline void widen_group(const RowList& rows, std::int64_t first, float* to) {
  const std::int64_t pitch = in_vectors(rows.size);
  const std::int64_t count = std::min<std::int64_t>(rows.count - first, kLanes);
  widen_rows(rows.part({first, first + count}), to, pitch);
  std::fill(to + count * pitch, to + kLanes * pitch, 0);
}

// Turns `(row - centre) * factor` for the room's rows. Returns each one's largest magnitude.
HWY_NOINLINE inline Floats turn_rows(const ByteRoom& room, std::int64_t size, float factor) {
  float* const rows = room.rows;
  float* const turned = room.turned;
  const float* const centre = room.centre;
  const int stages = std::countr_zero(static_cast<std::uint64_t>(mixed_columns(size) / kLanes));
  with_constant<std::bit_width(unsigned{kMostMixed})>(stages + 1, [&](auto width) FLEXATTN_INLINE {
    constexpr int kCount = 1 << (width - 1);
    for (std::int64_t d = 0; d < size; d += std::int64_t{kCount} * kLanes) {
      for (float* row = rows + d; row < rows + kLanes * size; row += size) {
        Floats x[kCount];
        unroll<kCount>([&](auto i) FLEXATTN_INLINE {
          x[i] = hn::Mul(hn::Sub(load(row + i * kLanes), load(centre + d + i * kLanes)),
                         hn::Mul(load(&kSigns[i * kLanes]), splat(factor)));
        });
        butterflies(x);
        unroll<kCount>([&](auto i) FLEXATTN_INLINE { store(x[i], row + i * kLanes); });
      }
    }
  });
  Floats largest = splat(kLeastSize);
  for (std::int64_t d = 0; d < size; d += kLanes) {
    Floats square[kLanes];
    unroll<kLanes>([&](auto i) FLEXATTN_INLINE { square[i] = load(rows + i * size + d); });
    transpose(square);
    butterflies(square);
    unroll<kLanes>([&](auto i) FLEXATTN_INLINE {
      largest = larger_magnitude(largest, square[i]);
      store(square[i], turned + (d + i) * kLanes);
    });
  }
  return largest;
}

// Calls `put` with each quad of the turned rows' columns, and its codes.
template <bool kSigned, class Put>
HWY_INLINE void encode_turned(const float* turned, std::int64_t size, Floats largest,
                              const Put& put) {
  const Floats factor = hn::Div(splat(kLargestCode), largest);
  for (std::int64_t quad = 0; quad < size / 4; ++quad) {
    Ints codes[4];
    unroll<4>([&](auto i) FLEXATTN_INLINE {
      codes[i] = to_code<kKeyOffset, kSigned>(load(turned + (4 * quad + i) * kLanes), factor);
    });
    put(quad, make_quads<kSigned>(codes));
  }
}

// The queries take the matrix's whole norm, so turning them cannot overflow.
inline void pack_byte_queries(const RowList& queries, const StagedTile& tile, float* to,
                              std::int64_t pitch) {
  const ByteRoom room(tile);
  const std::int64_t size = in_vectors(queries.size);
  std::fill_n(room.centre, size, 0);
  for (std::int64_t first = 0; first < queries.count; first += kLanes) {
    const ByteQueries packed(to + first, size, pitch);
    widen_group(queries, first, room.rows);
    for (std::int64_t d = 0; d < size; d += kLanes) {
      unpack_transposed(room.rows + d, size, kLanes, packed.exact + d * pitch, pitch);
    }
    const Floats largest = turn_rows(room, size, 1 / static_cast<float>(mixed_columns(size)));
    const Floats offsets = as_floats(hn::Set(kU32, kKeyOffset * 0x01010101U));
    Floats sum = hn::Zero(kF32);
    encode_turned<true>(room.turned, size, largest,
                        [&](std::int64_t quad, Floats codes) FLEXATTN_INLINE {
                          store(codes, packed.codes + quad * pitch);
                          sum = dot_quads(offsets, codes, sum);
                        });
    store(as_floats(hn::Neg(as_ints(sum))), packed.starts);
    store(hn::Div(largest, splat(kLargestCode)), packed.scales);
  }
}

// The mean of keys from all over the tile, but not of the first, which is often unlike the others.
inline void find_centre(const RowList& keys, const ByteRoom& room) {
  constexpr std::int64_t kSamples = 16;
  const std::int64_t size = in_vectors(keys.size);
  std::array<const std::byte*, kSamples> starts;
  std::array<float, kSamples> scales;
  for (std::int64_t i = 0; i < kSamples; ++i) {
    const std::int64_t key = (2 * i + 1) * keys.count / (2 * kSamples);
    starts[i] = keys.starts[key];
    scales[i] = has_row_scales(keys.dtype) ? keys.scales[key] : 1;
  }
  std::fill_n(room.centre, size, 0);
  for (std::int64_t first = 0; first < kSamples; first += kLanes) {
    widen_group({starts.data(), kSamples, keys.size, keys.stride, keys.dtype, scales.data()}, first,
                room.rows);
    for (std::int64_t d = 0; d < size; d += kLanes) {
      Floats sum = hn::Zero(kF32);
      unroll<kLanes>([&](auto i)
                         FLEXATTN_INLINE { sum = hn::Add(sum, load(room.rows + i * size + d)); });
      store(hn::MulAdd(sum, splat(1.0F / kSamples), load(room.centre + d)), room.centre + d);
    }
  }
}

HWY_INLINE bool is_ordinary(Floats sizes) {
  return hn::AllTrue(kF32, hn::Lt(sizes, splat(kMostSize)));
}

inline bool stage_byte_keys(const RowList& keys, const ByteRoom& room) {
  const std::int64_t size = in_vectors(keys.size);
  find_centre(keys, room);
  for (std::int64_t first = 0; first < keys.count; first += kLanes) {
    widen_group(keys, first, room.rows);
    const Floats largest = turn_rows(room, size, 1);
    if (!is_ordinary(largest)) {
      return false;
    }
    float* to = room.keys + first * (size / 4);
    encode_turned<kKeyOffset == 0>(room.turned, size, largest,
                                   [&](std::int64_t quad, Floats codes)
                                       FLEXATTN_INLINE { store(codes, to + quad * kLanes); });
    store(hn::Mul(largest, splat(1.0F / kLargestCode)), room.key_scales + first);
  }
  return true;
}

// The largest magnitude of each of kLanes rows.
HWY_INLINE Floats row_sizes(const float* rows, std::int64_t size) {
  Floats square[kLanes];
  unroll<kLanes>([&](auto i) FLEXATTN_INLINE { square[i] = splat(kLeastSize); });
  for (std::int64_t d = 0; d < size; d += kLanes) {
    unroll<kLanes>([&](auto i) FLEXATTN_INLINE {
      square[i] = larger_magnitude(square[i], load(rows + i * size + d));
    });
  }
  transpose(square);
  unroll<kLanes - 1>(
      [&](auto i) FLEXATTN_INLINE { square[0] = larger_magnitude(square[0], square[i + 1]); });
  return square[0];
}

inline bool stage_byte_values(const RowList& values, const ByteRoom& room) {
  const std::int64_t size = in_vectors(values.size);
  Floats most = splat(1 / kMostSize);
  for (std::int64_t first = 0; first < values.count; first += kLanes) {
    widen_group(values, first, room.rows);
    const Floats largest = row_sizes(room.rows, size);
    if (!is_ordinary(largest)) {
      return false;
    }
    most = hn::Max(most, largest);
    store(largest, room.value_scales + first);
    float factors[kLanes];
    store(hn::Div(splat(kLargestCode), largest), factors);
    for (std::int64_t key = 0; key < kLanes; key += 4) {
      const float* from = room.rows + key * size;
      float* to = room.values + (first + key) / 4 * kStripWords;
      for (std::uint64_t d = 0; d < static_cast<std::uint64_t>(size); d += kLanes) {
        Ints codes[4];
        unroll<4>([&](auto i) FLEXATTN_INLINE {
          codes[i] = to_code<0, true>(load(from + i * size + d), splat(factors[key + i]));
        });
        store(make_quads<true>(codes),
              to + d / kStripWords * kTileQuads * kStripWords + d % kStripWords);
      }
    }
  }
  const float unit = hn::GetLane(max_of_lanes(most)) * 0x1p-40F;
  for (std::int64_t first = 0; first < values.count; first += kLanes) {
    float* scales = room.value_scales + first;
    store(hn::Max(hn::Mul(load(scales), splat(1 / unit)), splat(1)), scales);
  }
  *room.value_unit = unit / kLargestCode;
  return true;
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
