#include "cpu/attention/backward_schedule.h"

#include <algorithm>

#include "cpu/engines/tiles.h"

namespace flexattn::cpu {
namespace {

// Table gradients are summed in the order of the items, which then must not depend on the threads.
// Their chunks are short, as an item's contributions are held in memory.
constexpr std::int64_t kLearningItems = 32;
constexpr std::int64_t kLearningTiles = 4;

}  // namespace

BackwardSchedule::BackwardSchedule(const plan::Problem& problem, const plan::Backward& call,
                                   std::int64_t block_rows, int threads) {
  const auto requests = static_cast<std::int32_t>(problem.requests.size());
  std::int64_t first = 0;
  for (std::int32_t b = 0; b < requests; ++b) {
    add_strips(problem, b, block_rows);
    if ((call.shared_k || call.shared_v) && b + 1 < requests) {
      continue;
    }
    for (std::int64_t kv_head = 0; kv_head < problem.kv_heads; ++kv_head) {
      units_.push_back({kv_head,
                        {first, std::ssize(strips_)},
                        std::max(call.dense_keys, problem.requests[b].kv_len)});
    }
    first = std::ssize(strips_);
  }
  std::ranges::stable_sort(units_, std::greater(), [&](const Unit& unit) { return cost(unit); });

  if (!call.derivative.terms.empty()) {
    cut_keys(kLearningItems, kLearningTiles);
  } else if (!units_.empty() && balances(threads)) {
    whole_units_ = true;
  } else {
    cut_keys(std::int64_t{4} * threads, kMaxPosition);
  }
}

// A request without queries has one empty strip, which gives its keys their zeros.
void BackwardSchedule::add_strips(const plan::Problem& problem, std::int32_t b,
                                  std::int64_t block_rows) {
  const std::size_t first = strips_.size();
  const std::int64_t q_len = problem.requests[b].q_len;
  const std::int64_t blocks = ceil_div(q_len, block_rows);
  const std::int64_t count = ceil_div(blocks, kStripBlocks);
  for (std::int32_t member = 0; member < problem.group(); ++member) {
    for (std::int64_t i = 0; i < count; ++i) {
      strips_.push_back({b,
                         member,
                         {i * blocks / count * block_rows,
                          std::min((i + 1) * blocks / count * block_rows, q_len)}});
    }
  }
  if (strips_.size() == first) {
    strips_.push_back({b, 0, {}});
  }
  strips_[first].opens_request = true;
  strips_.back().closes_request = true;
}

double BackwardSchedule::cost(const Unit& unit) const {
  return static_cast<double>(unit.strips.size()) * static_cast<double>(unit.keys + 1);
}

// Hands the units out as the threads would take them, and asks whether all finish about together.
bool BackwardSchedule::balances(int threads) const {
  std::vector<double> loads(threads);
  double total = 0;
  for (const Unit& unit : units_) {
    std::ranges::pop_heap(loads, std::greater());
    loads.back() += cost(unit);
    std::ranges::push_heap(loads, std::greater());
    total += cost(unit);
  }
  return total >= 0.9 * std::ranges::max(loads) * threads;
}

void BackwardSchedule::cut_keys(std::int64_t wanted_items, std::int64_t most_tiles) {
  std::int64_t tiles = 0;
  for (const Unit& unit : units_) {
    tiles += ceil_div(unit.keys, kTileKeys);
  }
  chunk_keys_ = std::clamp<std::int64_t>(tiles / wanted_items, 1, most_tiles) * kTileKeys;
  for (Unit& unit : units_) {
    unit.chunks = std::max<std::int64_t>(ceil_div(unit.keys, chunk_keys_), 1);
  }
}

Span BackwardSchedule::keys(const BackwardItem& item) const {
  return {item.chunk * chunk_keys_,
          std::min((item.chunk + 1) * chunk_keys_, units_[item.unit].keys)};
}

bool BackwardSchedule::wavefront(Span units, std::int64_t step,
                                 std::vector<BackwardItem>& items) const {
  items.clear();
  for (std::int64_t index = units.begin; index < units.end; ++index) {
    const Unit& unit = units_[index];
    for (std::int64_t chunk = std::max<std::int64_t>(step + 1 - unit.strips.size(), 0);
         chunk < std::min(unit.chunks, step + 1); ++chunk) {
      const std::int64_t strip = unit.strips.begin + step - chunk;
      items.push_back({index, {strip, strip + 1}, chunk});
    }
  }
  return !items.empty();
}

}  // namespace flexattn::cpu
