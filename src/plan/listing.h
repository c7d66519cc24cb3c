#pragma once

// Which keys a query must visit, whether the call has a block mask, a bare mask mod or neither.

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "core/math.h"
#include "expr/ranges.h"
#include "mask/runs.h"
#include "plan/problem.h"

namespace flexattn::plan {

// The runs of one query, which its neighbours share.
struct KeyRuns {
  std::span<const mask::Run> runs;
  std::int64_t block = 1;
  std::int64_t origin = 0;     // Where the request's first key lies, counted in keys.
  std::int64_t first_key = 0;  // Where the query's window begins. Every run ends after it.
  std::int64_t token_end = 0;  // The tokens from this query up to here have the same runs.

  // The request's keys that `run` covers. They may reach past either end of the request.
  Span keys(const mask::Run& run) const {
    return {std::max(run.begin * block - origin, first_key), run.end * block - origin};
  }

  // Drops the runs that end at or before `key`.
  void skip_to(std::int64_t key) {
    if (!runs.empty() && keys(runs.front()).end <= key) {
      runs = {std::ranges::partition_point(
                  runs, [&](const mask::Run& run) { return keys(run).end <= key; }),
              runs.end()};
    }
  }

  bool same_keys(const KeyRuns& other) const {
    return runs.data() == other.runs.data() && runs.size() == other.runs.size() &&
           origin == other.origin && first_key == other.first_key;
  }
};

// What some rows must visit of a range of keys.
struct Visits {
  Span keys;  // The hull. Empty if there are none.
  double pairs = 0;
};

class Listing {
 public:
  // How many keys it passes over to bound a bare mask mod, once for each row of blocks.
  static double keys_to_bound(const Problem& problem);

  // A bare mask mod is bounded by range analysis alone. What that leaves undecided is partial,
  // and kernels skip it if it turns out empty. Reuses its memory.
  void build(const Problem& problem);

  KeyRuns runs(std::int64_t b, std::int64_t head, std::int64_t token) const;

  // The same for the request's kept keys, which the window does not cut. The runs may pass their
  // end.
  KeyRuns kept_runs(std::int64_t b, std::int64_t head, std::int64_t token) const;

  Visits visits(std::int64_t b, Span heads, Span tokens, Span keys) const;

  // Whether the mask, its runs or its mod, may differ between heads.
  bool depends_on_head() const { return depends_on_head_; }

 private:
  static constexpr std::int64_t kBlock = 128;

  void bound_request(std::int64_t b);
  KeyRuns mask_runs(std::int64_t b, std::int64_t head, std::int64_t token) const;

  const Problem* problem_ = nullptr;
  bool depends_on_head_ = false;
  // For a bare mask mod: each request's rows are [heads, or 1][blocks of queries].
  mask::RunRows rows_;
  mask::RunRows bounded_;
  std::vector<std::int64_t> first_row_;
  std::vector<expr::Range> ranges_;
};

}  // namespace flexattn::plan
