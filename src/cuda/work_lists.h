#pragma once

// Cuts a problem into the bands, tiles and works of templates/cuda/launch.cuh. It needs no GPU.

#include <algorithm>
#include <cstdint>
#include <limits>
#include <vector>

#include "plan/problem.h"
#include "templates/cuda/launch.cuh"

namespace flexattn::cuda {

// Of any list, since the kernels index them with an int.
inline constexpr std::int64_t kMostEntries = std::int64_t{1} << 30;

// For a value that is known to fit, and for one that may not.
constexpr int narrow(std::int64_t value) { return static_cast<int>(value); }
constexpr int saturate(std::int64_t value) {
  return narrow(std::min<std::int64_t>(value, std::numeric_limits<int>::max()));
}

// Which requests a list has. Those with few rows for each KV head fit a band of the decode kernel.
enum class Takes : std::uint8_t { all, few_rows, many_rows };

bool is_taken(Takes takes, const plan::Problem& problem, const plan::Request& request);

struct Tiling {
  std::int64_t rows = 0;     // The most in a band.
  std::int64_t keys = 0;     // In a tile.
  std::int64_t columns = 0;  // Of V, in a work.
  std::int64_t multiprocessors = 1;
  std::int64_t cache_bytes = 0;
  // Only the forward kernels split keys, and take narrower bands where there are few.
  bool forward = true;
  bool folds = true;  // With few queries, the heads that read one KV head share bands.
  Takes takes = Takes::all;
  std::int64_t resident_blocks = 1;  // On each multiprocessor.
};

struct WorkCounts {
  std::int64_t works = 0;
  std::int64_t split_requests = 0;
  std::int64_t most_split_rows = 0;  // Of one request.
  std::int64_t partial_slots = 0;
  std::int64_t tiles = 0;  // Over all works.
  std::int64_t checked_tiles = 0;
  std::int64_t marks = 0;
  std::int64_t most_band_rows = 0;
  std::int64_t most_segments = 0;  // Of one work of the backward pass.
  bool whole = false;              // As in kernel::Launch.
};

// Every row is in one band for each part of its request's keys. Where the parts begin depends on
// the request alone.
struct WorkLists {
  std::vector<kernel::Work> works;  // In the order in which they should start.
  std::vector<kernel::Band> bands;
  std::vector<kernel::Stretch> stretches;
  std::vector<kernel::Request> requests;
  std::vector<kernel::NewToken> new_tokens;
  std::vector<int> split_requests;
  std::vector<kernel::Mark> marks;
  std::vector<int> segments;
  WorkCounts counts;
};

// The tiles in a segment of the backward pass's sums (see kernel::Sweep), for a request that has so
// many works, of which the longest has `tiles`. It depends on nothing else of the call.
std::int64_t segment_tiles(const Tiling& tiling, std::int64_t works, std::int64_t tiles);

// The leaves that the mask mod, if any, or its fault depends on.
int mask_uses(const plan::Problem& problem);

// Throws limit_exceeded if a list would have more than kMostEntries.
WorkLists list_work(const plan::Problem& problem, const Tiling& tiling);

}  // namespace flexattn::cuda
