#include "cpu/attention/add_order.h"

#include <memory>

#include "core/waiting.h"
#include "cpu/engines/tiles.h"

namespace flexattn::cpu {

AddOrder::AddOrder(Arena& arena, const BackwardSchedule& schedule)
    : schedule_(schedule),
      failed_(arena.take<std::atomic<bool>>(1)),
      groups_(arena.take<Group>(std::ssize(schedule.groups()))),
      passed_(arena.take<std::atomic<std::int64_t>>(std::ssize(schedule.blocks()))) {}

void AddOrder::reset() const {
  std::construct_at(failed_, false);
  for (std::int64_t index = 0; index < std::ssize(schedule_.groups()); ++index) {
    const SumGroup& group = schedule_.groups()[index];
    if (group.slot >= 0) {
      new (&groups_[index]) Group{Stage::waiting, group.blocks.size(), group.blocks.begin};
      std::uninitialized_value_construct_n(passed_ + group.blocks.begin, group.blocks.size());
    }
  }
}

template <class Ready>
bool AddOrder::wait(const Ready& ready) const {
  wait_until([&] { return ready() || *failed_; });
  return !*failed_;
}

bool AddOrder::wait_for_slot(std::int64_t group) const {
  const std::int64_t after = schedule_.groups()[group].after;
  return wait([&] { return after < 0 || groups_[after].stage == Stage::closed; });
}

bool AddOrder::wait_for_tile(const BackwardItem& item, std::int64_t key) const {
  Group& group = groups_[item.groups.begin];
  const std::int64_t known = group.front;
  std::int64_t block = known;
  while (block < item.block && passed_[block] == kMaxPosition) {
    ++block;
  }
  if (block > known) {
    group.front = block;
  }
  const auto is_clear = [&](std::int64_t earlier) {
    return schedule_.blocks()[earlier].visits.keys.intersect({key, key + kTileKeys}).empty() ||
           passed_[earlier] > key;
  };
  return wait([&] {
    while (block < item.block && is_clear(block)) {
      ++block;
    }
    return block == item.block && group.stage == Stage::open;
  });
}

bool AddOrder::finish(const BackwardItem& item) const {
  pass(item.block, kMaxPosition);
  return --groups_[item.groups.begin].unfinished == 0;
}

}  // namespace flexattn::cpu
