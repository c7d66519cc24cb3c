// What stream-inl.h does, on AMX: up to kAmxStreamRows queries against stored rows that are read
// once. Keys are the rows of A, in place if they can be. Values are paired up as B.

#if defined(FLEXATTN_AMX_STREAM_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_AMX_STREAM_INL_H
#undef FLEXATTN_AMX_STREAM_INL_H
#else
#define FLEXATTN_AMX_STREAM_INL_H
#endif

#include "templates/gemm/amx-inl.h"
#include "templates/gemm/stream-inl.h"
#include "templates/simd/pack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

// The stored rows of a tile, and the queries' lines: one score or weight for each stored row.
struct AmxStreamBlock {
  RowList stored;  // From the tile's first. It is valid up to a vector past `keys`.
  Span keys;
  std::uint64_t pairs;  // A bit for each pair of the tile's keys that some query sees.
  int rows;
  float* lines;
  std::int64_t line_pitch;
  float* room;  // For the stored rows of a step of keys, in whole chunks.
};

#if FLEXATTN_HAS_NATIVE_BF16

inline constexpr int kAmxStreamRows = 2 * kAmxRows;

// Queries are packed as [word][row] with no gaps, so the lanes past the last row hold other words.
template <class T>
HWY_INLINE void pack_amx_queries(const RowsOf<T>& queries, float* to) {
  for (std::int64_t row = 0; row < queries.count; ++row) {
    for (std::int64_t word = 0; 2 * word < queries.size; word += kLanes) {
      const Ints places = hn::Mul(hn::Iota(kI32, 0), splat_int(static_cast<int>(queries.count)));
      hn::ScatterIndex(load_words<2>(queries[row], word), kF32, to + word * queries.count + row,
                       places);
    }
  }
}

// The words between these rows, or 0 if they are not evenly spaced.
HWY_INLINE std::int64_t even_pitch(const std::byte* const* starts, std::int64_t count) {
  const std::int64_t bytes = starts[1] - starts[0];
  std::int64_t uneven = bytes % std::int64_t{sizeof(float)};
  for (std::int64_t i = 1; i < count; ++i) {
    uneven |= (starts[i] - starts[i - 1]) ^ bytes;
  }
  return uneven == 0 ? bytes / std::int64_t{sizeof(float)} : 0;
}

// Copies rows to whole chunks of bf16. Their count is even.
template <class T, class Ahead>
HWY_INLINE void stage_amx_keys(const RowsOf<T>& keys, float* to, std::int64_t pitch, Ahead& ahead) {
  const std::int64_t whole = keys.in_place(4 * kChunk);
  for (std::int64_t key = 0; key < keys.count; key += 2, to += 2 * pitch) {
    const auto put = [&](const T* a, const T* b, std::int64_t at) FLEXATTN_INLINE {
      Floats first;
      Floats second;
      load_rows<kChunk>(a, b, first, second);
      store(first, to + at / 2);
      store(second, to + pitch + at / 2);
    };
    const Row<const T> a = keys[key];
    const Row<const T> b = keys[key + 1];
    std::int64_t at = 0;
    for (; at < whole; at += std::int64_t{4} * kChunk) {
      ahead.template turns_for<8 * kChunk * sizeof(T)>();
      unroll<4>([&](auto i) FLEXATTN_INLINE {
        put(a.data + at + i * kChunk, b.data + at + i * kChunk, at + i * kChunk);
      });
    }
    for (; at < keys.size; at += kChunk) {
      if (at * sizeof(T) % (Ahead::kTurnBytes / 2) == 0) {
        ahead.turn();
      }
      T spare[2][kChunk];
      put(a.read(at, spare[0]), b.read(at, spare[1]), at);
    }
  }
}

// lines = queries * keys^T, written up to a whole vector.
template <class T, int kColumns, std::int64_t kMostKeys, class Ahead>
HWY_NOINLINE void amx_stream_keys(const AmxStreamBlock& block, const float* queries,
                                  Ahead& shared) {
  constexpr std::int64_t kPitch = std::int64_t{kColumns} * kLanes;
  constexpr std::int64_t kTogether = 2 * kAmxRows;
  Ahead ahead = shared;
  const RowList stored = block.stored;
  const std::int64_t rows = block.rows;
  const std::int64_t steps = ceil_div(stored.size, kAmxDepth);
  const bool readable = !Quantized<T> && stored.in_place(kAmxDepth) == stored.size;
  alignas(Floats) float scores[kMostKeys * kPitch];
  for (std::int64_t first = 0; first < block.keys.size(); first += kTogether) {
    const std::byte* const* starts = stored.starts + block.keys.begin + first;
    const std::int64_t count = std::min(block.keys.size() - first, kTogether);
    std::int64_t pitch = readable && count == kTogether ? even_pitch(starts, kTogether) : 0;
    const bool in_place = pitch != 0;
    if (!in_place) {
      pitch = steps * kLanes;
      stage_amx_keys<T>({{starts, round_up(count, 2), stored.size, stored.stride}}, block.room,
                        pitch, ahead);
    }
    const float* keys = in_place ? reinterpret_cast<const float*>(starts[0]) : block.room;
    using Sums = AmxSums<2, kColumns>;
    Sums::clear();
    for (std::int64_t step = 0; step < steps; ++step) {
      Sums::multiply({keys + step * kLanes, pitch, kAmxRows * pitch, 0},
                     {queries + step * kAmxRows * rows, rows, kLanes, 0}, 1);
      if (in_place) {
        ahead.template turns_for<kTogether * kChunk * sizeof(T)>();
      }
    }
    Sums::store(scores + first * kPitch, kPitch);
  }
  for (std::int64_t first = 0; first < block.keys.size(); first += kLanes) {
    for (std::int64_t row = 0; row < rows; row += kLanes) {
      ahead.turn();
      Floats square[kLanes];
      unroll<kLanes>(
          [&](auto i) FLEXATTN_INLINE { square[i] = load(scores + (first + i) * kPitch + row); });
      transpose(square);
      const std::int64_t key = block.keys.begin + first;
      float* lines = block.lines + row * block.line_pitch + key;
      const Floats scales =
          Quantized<T> ? hn::Mul(load(stored.scales + key), splat(kPairedUnit<T>)) : splat(1);
      unroll<kLanes>([&](auto i) FLEXATTN_INLINE {
        if (row + i < rows) {
          store(Quantized<T> ? hn::Mul(square[i], scales) : square[i],
                lines + i * block.line_pitch);
        }
      });
    }
  }
  shared = ahead;
}

// Two tiles for the chunk at `at` of a step of values, with zeros for those that no query sees: a
// zero weight does not hide a NaN.
template <class T, class Ahead>
HWY_INLINE void stage_amx_values(const RowsOf<T>& values, std::uint16_t pairs, std::int64_t at,
                                 float* to, Ahead& ahead) {
  constexpr int kPairsInTurn = Ahead::kTurnBytes / (2 * kChunk * sizeof(T));
  const auto put = [&](const T* a, const T* b, std::int64_t pair) FLEXATTN_INLINE {
    Floats first;
    Floats second;
    load_columns<kChunk>(a, b, first, second);
    store(first, to + pair * kLanes);
    store(second, to + (kAmxRows + pair) * kLanes);
  };
  if (pairs == 0xFFFF && values.count >= kAmxDepth && at + kChunk <= values.in_place(1)) {
    for (std::int64_t pair = 0; pair < kAmxRows; pair += kPairsInTurn) {
      ahead.turn();
      unroll<kPairsInTurn>([&](auto i) FLEXATTN_INLINE {
        put(values[2 * (pair + i)].data + at, values[2 * (pair + i) + 1].data + at, pair + i);
      });
    }
    return;
  }
  static constexpr T kZeros[kChunk] = {};
  for (std::int64_t pair = 0; pair < kAmxRows; ++pair) {
    if (pair % kPairsInTurn == 0) {
      ahead.turn();
    }
    T spare[2][kChunk];
    const auto read = [&](std::int64_t i) FLEXATTN_INLINE {
      const bool seen = (pairs >> pair & 1) != 0 && 2 * pair + i < values.count;
      return seen ? values[2 * pair + i].read(at, spare[i]) : kZeros;
    };
    put(read(0), read(1), pair);
  }
}

// totals += lines * values, as stream_values does for pairs of bf16. Steps lie on the tile's grid,
// so the bits depend neither on where blocks end nor on which keys are skipped.
template <class T, int kRows, std::int64_t kMostKeys, class Ahead>
HWY_NOINLINE void amx_stream_values(const AmxStreamBlock& block, float* totals, Ahead& shared) {
  constexpr std::int64_t kTile = kAmxRows * kLanes;
  constexpr std::int64_t kSteps = kMostKeys / kAmxDepth;
  Ahead ahead = shared;
  const RowList stored = block.stored;
  const std::int64_t rows = block.rows;
  const std::int64_t first = amx_window(block.keys).begin;
  const std::int64_t steps = amx_window(block.keys).size() / kAmxDepth;
  const auto pairs = [&](std::int64_t step) FLEXATTN_INLINE {
    return static_cast<std::uint16_t>(block.pairs >> (first / 2 + step * kLanes));
  };
  alignas(Floats) float weights[kSteps * kRows * kTile];
  for (std::int64_t step = 0; step < steps; ++step) {
    for (std::int64_t row = 0; row < rows; ++row) {
      const float* from = block.lines + row * block.line_pitch + first / 2 + step * kLanes;
      store(Floats{_mm512_maskz_loadu_ps(pairs(step), from)},
            weights + step * kRows * kTile + row * kLanes);
    }
  }
  const std::int64_t pitch = round_up(stored.size, kChunk);
  const auto copy = [&](const float* from, std::int64_t from_pitch, float* to,
                        std::int64_t to_pitch) FLEXATTN_INLINE {
    for (std::int64_t row = 0; row < rows; ++row, from += from_pitch, to += to_pitch) {
      store(load(from), to);
      store(load(from + kLanes), to + kLanes);
    }
  };
  // Loading a tile that was just written would stall, so the products run a chunk behind.
  alignas(Floats) float own[2][kRows * 2 * kTile];
  alignas(Floats) float values[2][kSteps][2 * kTile];
  using Sums = AmxSums<kRows, 2>;
  const std::int64_t chunks = pitch / kChunk;
  for (std::int64_t chunk = 0; chunk <= chunks; ++chunk) {
    const std::int64_t now = chunk % 2;
    if (chunk > 0) {
      Sums::load(own[1 - now], kChunk);
    }
    for (std::int64_t step = 0, key = first; step < steps; ++step, key += kAmxDepth) {
      if (chunk > 0) {
        Sums::multiply({weights + step * kRows * kTile, kLanes, kTile, 0},
                       {values[1 - now][step], kLanes, kTile, 0}, 1);
      }
      if (chunk < chunks) {
        stage_amx_values<T>({stored.part({key, block.keys.end})}, pairs(step), chunk * kChunk,
                            values[now][step], ahead);
      }
    }
    if (chunk > 1) {
      copy(own[now], kChunk, totals + (chunk - 2) * kChunk, pitch);
    }
    if (chunk < chunks) {
      copy(totals + chunk * kChunk, pitch, own[now], kChunk);
    }
    if (chunk > 0) {
      Sums::store(own[1 - now], kChunk);
    }
  }
  if (chunks > 0) {
    copy(own[(chunks - 1) % 2], kChunk, totals + pitch - kChunk, pitch);
  }
  shared = ahead;
}

#endif

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
