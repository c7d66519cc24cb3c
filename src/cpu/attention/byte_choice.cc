#include "cpu/attention/byte_choice.h"

#include <algorithm>

namespace flexattn::cpu {
namespace {

// Below this share of the work, the tiles of bytes do not repay packing everything twice.
constexpr double kLeastShare = 0.4;

struct MeanKeys {
  double listed = 0;
  double whole = 0;  // In tiles that lie within a full run.
};

MeanKeys count_keys(const plan::Problem& problem, const plan::Listing& listing, std::int64_t b) {
  const plan::Request& request = problem.requests[b];
  const std::int64_t heads = listing.depends_on_head() ? problem.heads : 1;
  MeanKeys mean;
  for (std::int64_t head = 0; head < heads; ++head) {
    for (Span tokens; tokens.end < request.q_len;) {
      const plan::KeyRuns row = listing.runs(b, head, tokens.end);
      tokens = {tokens.end, std::min(row.token_end, request.q_len)};
      const double share =
          static_cast<double>(tokens.size()) / static_cast<double>(heads * request.q_len);
      for (const mask::Run& run : row.runs) {
        const Span keys = row.keys(run).intersect({0, request.kv_len});
        const bool full = !keys.empty() && (run.full || problem.mask_graph() == nullptr);
        const Span tiles = full ? tiles_within(keys, request.kv_len) : Span();
        mean.listed += share * static_cast<double>(keys.empty() ? 0 : keys.size());
        mean.whole += share * static_cast<double>(tiles.empty() ? 0 : tiles.size());
      }
    }
  }
  return mean;
}

}  // namespace

void ByteChoice::build(const plan::Problem& problem, const plan::Listing& listing,
                       const ByteProducts* products) {
  products = problem.selection.given ? nullptr : products;
  products_ = products;
  gains_.clear();
  for (std::int64_t b = 0; products != nullptr && b < std::ssize(problem.requests); ++b) {
    const bool has_rows = problem.requests[b].q_len * problem.group() >= products->least_rows;
    const MeanKeys keys = has_rows ? count_keys(problem, listing, b) : MeanKeys();
    gains_.push_back(keys.whole >= std::max(static_cast<double>(products->least_keys),
                                            kLeastShare * keys.listed));
  }
  any_ = std::ranges::count(gains_, true) > 0 || (products != nullptr && !problem.prefixes.empty());
}

}  // namespace flexattn::cpu
