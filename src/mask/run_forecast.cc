#include "mask/run_forecast.h"

#include <algorithm>
#include <cmath>

#include "mask/grid.h"

namespace flexattn::mask {
namespace {

constexpr double kCertainty = 64;  // Bits.
constexpr std::int64_t kStripColumns = 64;

// Whether a run may begin in `blocks`. One that begins in the first column may go uncounted.
bool may_begin_run(BlockJudge& judge, Blocks blocks) {
  blocks.columns.begin = std::max<std::int64_t>(blocks.columns.begin - 1, 0);
  return !judge.bound(blocks).decided();
}

// How many runs begin in `strip`, which is part of one row.
int count_runs(BlockJudge& judge, const Blocks& strip) {
  const auto kind_at = [&](std::int64_t column) {
    const Blocks one{strip.plane, strip.rows, {column, column + 1}};
    return column < 0 ? BlockKind::empty : judge.classify(one, judge.bound(one));
  };
  int runs = 0;
  BlockKind previous = kind_at(strip.columns.begin - 1);
  for (std::int64_t column = strip.columns.begin; column < strip.columns.end; ++column) {
    const BlockKind kind = kind_at(column);
    runs += static_cast<int>(kind != BlockKind::empty && kind != previous);
    previous = kind;
  }
  return runs;
}

}  // namespace

RunForecast::RunForecast(const BlockMaskData& mask)
    : mask_(mask), can_exceed_(mask.planes() * mask.q_blocks() * mask.kv_blocks() > kMaxRuns) {}

void RunForecast::sample(BlockJudge& judge) {
  if (!can_exceed_) {
    return;
  }
  const double payout = estimate(judge) / kMaxRuns;
  for (std::size_t i = 0; i < kShares.size(); ++i) {
    log2_wealth_[i] += std::log2(1 - kShares[i] + kShares[i] * payout);
    if (log2_wealth_[i] > kCertainty) {
      refuse_runs();
    }
  }
}

// Halves a random plane down to one row, and that to a short strip. Where both halves may hold the
// beginning of a run it takes one by chance, which then stands for both.
double RunForecast::estimate(BlockJudge& judge) {
  Blocks blocks{std::uniform_int_distribution<std::int64_t>(0, mask_.planes() - 1)(random_),
                {0, mask_.q_blocks()},
                {0, mask_.kv_blocks()}};
  auto weight = static_cast<double>(mask_.planes());
  while (blocks.rows.size() > 1 || blocks.columns.size() > kStripColumns) {
    const auto axis = blocks.rows.size() > 1 ? &Blocks::rows : &Blocks::columns;
    std::array halves = {blocks, blocks};
    (halves[0].*axis).end = (halves[1].*axis).begin += (blocks.*axis).size() / 2;
    const std::array open = {may_begin_run(judge, halves[0]), may_begin_run(judge, halves[1])};
    if (!open[0] && !open[1]) {
      return 0;
    }
    const bool both = open[0] && open[1];
    blocks = halves[both ? std::bernoulli_distribution()(random_) : open[1]];
    weight *= both ? 2 : 1;
  }
  return weight * count_runs(judge, blocks);
}

}  // namespace flexattn::mask
