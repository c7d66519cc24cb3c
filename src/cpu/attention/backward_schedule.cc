#include "cpu/attention/backward_schedule.h"

#include <algorithm>
#include <tuple>

namespace flexattn::cpu {
namespace {

// Packing and writing a query or a key costs about as much as this many pairs.
constexpr double kRowCost = 16;

// A unit stays whole unless it would end later than an even share of the work by this factor. Its
// blocks run about that much slower apart.
constexpr double kLate = 1.06;

// The blocks of several units take turns, so that about this many threads add to one at a time.
constexpr int kThreadsPerUnit = 8;

}  // namespace

void BackwardSchedule::build(const plan::Problem& problem, const plan::BackwardGoal& goal,
                             const plan::Listing& listing, std::int64_t block_rows, bool learns,
                             int threads) {
  blocks_.clear();
  groups_.clear();
  units_.clear();
  items_.clear();
  slot_keys_.clear();
  own_keys_ = 0;
  cost_ = 0;
  const auto requests = static_cast<std::int32_t>(problem.requests.size());
  for (std::int64_t kv_head = 0; kv_head < problem.kv_heads; ++kv_head) {
    for (std::int32_t b = 0; b < requests; ++b) {
      const std::int64_t first = std::ssize(blocks_);
      const bool continues = b > 0 && (goal.shared_k || goal.shared_v);
      if (!continues) {
        units_.push_back({{std::ssize(groups_), 0}});
      }
      if (!continues || goal.shared_k != goal.shared_v) {
        if (continues) {
          groups_.back().last = false;
        }
        groups_.push_back({kv_head,
                           {first, 0},
                           std::max(goal.dense_keys, problem.requests[b].kv_len),
                           !continues});
        units_.back().cost += kRowCost * static_cast<double>(groups_.back().keys);
      }
      add_blocks(problem, listing, b, kv_head, block_rows);
      groups_.back().blocks.end = std::ssize(blocks_);
      units_.back().groups.end = std::ssize(groups_);
      for (const QueryBlock& block : blocks().subspan(first)) {
        units_.back().cost +=
            block.visits.pairs + kRowCost * static_cast<double>(block.tokens.size());
      }
    }
  }
  for (const Unit& unit : units_) {
    cost_ += unit.cost;
  }
  std::ranges::sort(units_, {},
                    [](const Unit& unit) { return std::tuple(-unit.cost, unit.groups.begin); });

  const std::int64_t whole = learns ? 0 : count_whole_units(threads);
  for (const Unit& unit : std::span(units_).first(whole)) {
    items_.push_back({unit.groups});
    own_keys_ = std::max(own_keys_, groups_[unit.groups.begin].keys);
  }
  const std::span rest = std::span(units_).subspan(whole);
  const std::size_t together = learns ? 1 : ceil_div(threads, kThreadsPerUnit);
  for (std::size_t first = 0; first < rest.size(); first += together) {
    add_block_items(rest.subspan(first, std::min(together, rest.size() - first)));
  }
  give_slots(rest, threads);
}

// Later queries come first. Under a causal mask they cost the most, and under a window they leave
// their first keys before an earlier block comes to those. A request without queries has one empty
// block, which gives its keys their zeros.
void BackwardSchedule::add_blocks(const plan::Problem& problem, const plan::Listing& listing,
                                  std::int32_t b, std::int64_t kv_head, std::int64_t block_rows) {
  const plan::Request& request = problem.requests[b];
  const std::int64_t count = ceil_div(request.q_len, block_rows);
  const std::size_t first = blocks_.size();
  const auto first_head = static_cast<std::int32_t>(kv_head * problem.group());
  for (std::int32_t head = first_head; head < first_head + problem.group(); ++head) {
    for (std::int64_t index = count - 1; index >= 0; --index) {
      const Span tokens{index * block_rows, std::min((index + 1) * block_rows, request.q_len)};
      plan::Visits visits = head == first_head || listing.depends_on_head()
                                ? listing.visits(b, {head, head + 1}, tokens, {0, request.kv_len})
                                : blocks_[blocks_.size() - count].visits;
      if (problem.selection.given) {
        visits.pairs =
            std::min(visits.pairs,
                     static_cast<double>(tokens.size() * problem.selection.most_keys(request)));
      }
      blocks_.push_back({b, head, tokens, visits});
    }
  }
  if (blocks_.size() == first) {
    blocks_.push_back({b, first_head, {}, {}});
  }
}

Span BackwardSchedule::blocks_of(const Unit& unit) const {
  return {groups_[unit.groups.begin].blocks.begin, groups_[unit.groups.end - 1].blocks.end};
}

// Hands the units out as the threads would take them.
std::int64_t BackwardSchedule::count_whole_units(int threads) {
  loads_.assign(threads, 0);
  std::int64_t count = 0;
  for (const Unit& unit : units_) {
    std::ranges::pop_heap(loads_, std::greater());
    loads_.back() += unit.cost;
    if (loads_.back() > kLate * cost_ / threads && blocks_of(unit).size() > 1) {
      break;
    }
    std::ranges::push_heap(loads_, std::greater());
    ++count;
  }
  return count;
}

void BackwardSchedule::add_block_items(std::span<Unit> units) {
  for (std::int64_t step = 0, added = 1; added > 0; ++step) {
    added = 0;
    for (Unit& unit : units) {
      const std::int64_t block = blocks_of(unit).begin + step;
      if (block >= blocks_of(unit).end) {
        continue;
      }
      const std::span own = groups().subspan(unit.groups.begin, unit.groups.size());
      const auto end_of = [](const SumGroup& group) { return group.blocks.end; };
      const std::int64_t group =
          unit.groups.begin + (std::ranges::upper_bound(own, block, {}, end_of) - own.begin());
      unit.items = {step == 0 ? std::ssize(items_) : unit.items.begin, std::ssize(items_) + 1};
      items_.push_back({{group, group + 1}, block});
      ++added;
    }
  }
}

// A slot passes to another unit once so many items have been taken since its last that all of its
// own have probably ended.
void BackwardSchedule::give_slots(std::span<const Unit> units, int threads) {
  const Unit* oldest = units.data();
  for (const Unit& unit : units) {
    auto slot = static_cast<std::int32_t>(slot_keys_.size());
    std::int64_t after = -1;
    if (oldest->items.end + 2 * std::int64_t{threads - 1} <= unit.items.begin) {
      after = (oldest++)->groups.end - 1;
      slot = groups_[after].slot;
    } else {
      slot_keys_.push_back(0);
    }
    for (std::int64_t index = unit.groups.begin; index < unit.groups.end; after = index++) {
      groups_[index].slot = slot;
      groups_[index].after = after;
      slot_keys_[slot] = std::max(slot_keys_[slot], groups_[index].keys);
    }
  }
}

}  // namespace flexattn::cpu
