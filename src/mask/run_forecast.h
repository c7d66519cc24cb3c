#pragma once

#include <array>
#include <random>

#include "mask/block_judge.h"
#include "mask/block_mask_data.h"

namespace flexattn::mask {

// Finds out early that a mask has more than kMaxRuns runs. Counting that many takes a minute.
//
// A sample is a random number whose mean is at most the number of runs. The forecast bets a share
// of its wealth, at first 1, on each sample's exceeding the limit. If the mask is within the limit
// the bets are at best fair, so the chance that the wealth ever reaches 2^64 is at most 2^-64
// (Ville's inequality). If it is past the limit, the wealth grows exponentially.
class RunForecast {
 public:
  explicit RunForecast(const BlockMaskData& mask);

  // Throws limit_exceeded once the samples so far leave no doubt.
  void sample(BlockJudge& judge);

 private:
  // Large shares win soonest on regular masks, and small ones where few samples find a run.
  static constexpr std::array<double, 4> kShares = {1.0 / 2, 1.0 / 16, 1.0 / 128, 1.0 / 1024};

  double estimate(BlockJudge& judge);

  const BlockMaskData& mask_;
  bool can_exceed_;
  std::mt19937_64 random_;  // NOLINT(cert-msc32-c,cert-msc51-cpp): each build decides alike.
  std::array<double, kShares.size()> log2_wealth_{};
};

}  // namespace flexattn::mask
