#include "cpu/attention/dropout.h"

#include "templates/simd/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/dropout.cc"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include <hwy/highway.h>

#include "templates/simd/softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {
namespace {

using plan::Dropout;
using Words = hn::Vec<hn::ScalableTag<std::uint32_t>>;

// What the hash takes from each query and each key of a tile.
class Numbers {
 public:
  HWY_INLINE Numbers(const plan::Problem& problem, const Dropout& dropout, const ModTile& tile)
      : threshold_(dropout.threshold) {
    for (int row = 0; row < tile.panel.rows; ++row) {
      const Query& query = tile.panel.queries[row];
      const std::uint64_t salt =
          dropout.query_salt(query.request, query.head + problem.head_offset, query.position);
      low_[row] = static_cast<std::uint32_t>(salt);
      high_[row] = static_cast<std::uint32_t>(salt >> 32);
    }
    const plan::Request& request = problem.requests[tile.panel.queries[0].request];
    const bool in_order = !request.placed && !tile.panel.keys.defined();
    for (std::int64_t i = 0; i < tile.keys.size(); ++i) {
      const std::int64_t key = tile.keys.begin + i;
      const std::int64_t position = in_order
                                        ? key + problem.kv_offset
                                        : problem.key_position(request, tile.panel.keys.real(key));
      words_[i] = static_cast<std::uint32_t>(position);
    }
    // Apart, so that the compiler can use vectors.
    const std::uint64_t state = dropout.key_state();
    for (std::int64_t i = 0; i < kTileKeys; ++i) {
      words_[i] = Dropout::key_word(state, words_[i]);
    }
  }

  // These say which lanes are dropped.
  HWY_INLINE auto along_queries(int first, std::int64_t key) const {
    return dropped(hn::LoadU(kU32, low_ + first), hn::LoadU(kU32, high_ + first), all(words_[key]));
  }
  HWY_INLINE auto along_keys(int query, std::int64_t first) const {
    return dropped(all(low_[query]), all(high_[query]), hn::LoadU(kU32, words_ + first));
  }

 private:
  static HWY_INLINE Words all(std::uint32_t word) { return hn::Set(kU32, word); }

  HWY_INLINE hn::Mask<hn::ScalableTag<float>> dropped(Words low, Words high, Words words) const {
    return hn::RebindMask(kF32, hn::Lt(hn::Add(hn::Mul(low, words), high), all(threshold_)));
  }

  std::uint32_t threshold_;
  std::uint32_t low_[kMostPanelRows] = {};
  std::uint32_t high_[kMostPanelRows] = {};
  std::uint32_t words_[kTileKeys + kMostLanes] = {};
};

// Keys are added one after another, so those that a panel skips change no bit.
void sum_columns(const Numbers& numbers, const ModTile& tile, const Weighing& weighing) {
  const std::int64_t pitch = tile.scores.row_step;
  const std::int64_t keys = tile.keys.size();
  for (int lane = 0; lane < tile.panel.rows; lane += kLanes) {
    const Weigher weigher(load(weighing.shifts + lane), weighing.scale);
    float* const column = &tile.scores.at<float>(0, lane);
    Floats sum = load(weighing.sums + lane);
    std::int64_t key = 0;
    const auto take = [&](auto together) FLEXATTN_INLINE {
      for (; key + together <= keys; key += together) {
        Floats scores[together];
        unroll<together>([&](auto i) FLEXATTN_INLINE {
          float* const at = column + (key + i) * pitch;
          scores[i] = load(at);
          store(hn::IfThenElse(numbers.along_queries(lane, key + i), splat(-kInfinity), scores[i]),
                at);
        });
        weigher.weigh<Exponential::fine>(scores);
        unroll<together>([&](auto i) FLEXATTN_INLINE { sum = hn::Add(sum, scores[i]); });
      }
    };
    take(std::integral_constant<int, kEmulated ? 1 : 4>());
    take(std::integral_constant<int, 1>());
    store(sum, weighing.sums + lane);
  }
}

// The lines hold -inf up to a whole vector.
void sum_lines(const Numbers& numbers, const ModTile& tile, const Weighing& weighing) {
  for (int row = 0; row < tile.panel.rows; ++row) {
    const Weigher weigher(splat(weighing.shifts[row]), weighing.scale);
    float* const line = &tile.scores.at<float>(row, 0);
    Floats sum = hn::Zero(kF32);
    for (std::int64_t key = 0; key < tile.keys.size(); key += kLanes) {
      const Floats scores = load(line + key);
      store(hn::IfThenElse(numbers.along_keys(row, key), splat(-kInfinity), scores), line + key);
      sum = hn::Add(sum, weigher.weight(scores));
    }
    weighing.sums[row] += hn::GetLane(hn::SumOfLanes(kF32, sum));
  }
}

void sum_and_hide(const plan::Problem& problem, const Dropout& dropout, const ModTile& tile,
                  const Weighing& weighing) {
  (tile.keys_are_lanes ? sum_lines : sum_columns)(Numbers(problem, dropout, tile), tile, weighing);
}

void scale(const plan::Problem& problem, const Dropout& dropout, const ModTile& tile) {
  const Numbers numbers(problem, dropout, tile);
  const Floats factor = splat(static_cast<float>(dropout.factor));
  const std::int64_t pitch = tile.scores.row_step;
  for (int lane = 0; lane < tile.panel.rows; lane += kLanes) {
    float* at = &tile.scores.at<float>(0, lane);
    for (std::int64_t key = 0, keys = tile.keys.size(); key < keys; ++key, at += pitch) {
      store(hn::IfThenZeroElse(numbers.along_queries(lane, key), hn::Mul(load(at), factor)), at);
    }
  }
}

constexpr DropoutLoops kDropoutLoops{sum_and_hide, scale};

}  // namespace
}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flexattn::cpu {
const DropoutLoops& dropout_loops(Isa isa) { return *FLEXATTN_FOR_ISA(isa, kDropoutLoops); }
}  // namespace flexattn::cpu
#endif
