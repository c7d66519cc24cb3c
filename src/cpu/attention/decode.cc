// The kernel for a few rows, whose speed is that of reading the keys and values once. It takes
// them in the order in which they lie, and fetches the next ones during the arithmetic.

#include "core/blocks.h"
#include "cpu/attention/kernels.h"
#include "cpu/attention/key_stream.h"

#include "templates/simd/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/decode.cc"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include <hwy/highway.h>

#include "cpu/attention/decode_steps-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {
namespace {

// Memory would idle during the work between the micro-kernels, so that gives the prefetcher turns
// too: this many in a tile, beside those of the softmax.
constexpr int kSpareTurns = 6;

// The most that joined heads fetch ahead, unless one block of keys is more.
constexpr std::int64_t kJoinedBytes = std::int64_t{64} << 10;

class Decoder : DecodeSteps {
 public:
  Decoder(const Context& context, const Task& task, const Scratch& scratch)
      : DecodeSteps(context, task, scratch) {}

  bool run(const Task& task) {
    const Items next = task.next;
    const HeldRegisters for_keys(keys_.traits.registers);
    const HeldRegisters for_values(values_.traits.registers, for_keys);
    for (std::size_t index = 0; index < panels_.size(); ++index) {
      std::fill_n(panels_[index].weighted, rows_ * v_size_, 0);
      fetch_slots(items_[index]);
      if (task.goes_on) {
        continue;
      }
      QueryStarts starts;
      keys_.pack_queries(query_rows(context_, panels_[index].panel, starts), panels_[index].queries,
                         panels_[index].units.data());
      if (context_.arguments.k_offsets.defined()) {
        ItemOffsets(context_, items_[index]).multiply_queries(panels_[index]);
      }
    }
    TileWalker tiles = walk_tiles(context_, items_.front(), panels_, scratch_);
    while (const KeyTile* tile = tiles.next()) {
      tile_ = *tile;
      if (panels_.size() == 1) {
        attend_alone(next);
      } else if (by_pages_) {
        attend_by_pages(next);
      } else {
        attend_joined(next);
      }
    }
    if (filter_ == nullptr && !has_finite_sums()) {
      return false;
    }
    for (std::size_t index = 0; index < panels_.size(); ++index) {
      finish(index);
    }
    ahead_.finish();
    return true;
  }

 private:
  // Another thread may have had them in the last run.
  void fetch_slots(const plan::WorkItem& item) const {
    if (item.merge < 0 || !item.members.empty()) {
      return;
    }
    const float* slots = partial_slot(context_, context_.merges[item.merge], item.part, 0);
    for (std::int64_t at = 0; at < rows_ * partial_floats(context_.problem); at += kMostLanes) {
      prefetch_to_write(slots + at);
    }
  }

  void attend_alone(Items next) {
    ahead_.turn();
    stream(0).queue_next(tile_, next, queue_);
    fetch_queue(turns(Side::keys, tile_.seen) + turns(Side::values, tile_.seen) + weighing_turns() +
                kSpareTurns);
    ahead_.turn();
    multiply(Side::keys, 0, tile_.seen);
    weigh(0);
    multiply(Side::values, 0, tile_.seen);
    ahead_.turn();
  }

  void fetch_queue(std::int64_t turns) {
    ahead_.finish();
    ahead_ = Prefetcher(queue_, turns);
  }

  std::int64_t weighing_turns() const {
    return rows_ * (row_turns_ + ceil_div(tile_.seen.size(), kWeighed * kLanes));
  }

  // In a page, each head's rows follow those of the last, so taking the heads in turn makes each of
  // the tile's pages one long stream. Memory idles between the kernels, so what was worked out for
  // one head is only moved for the next.
  void attend_by_pages(Items next) {
    for (const Side side : {Side::keys, Side::values}) {
      const bool is_k = side == Side::keys;
      const std::int64_t each = turns(side, tile_.seen) + (is_k ? 3 : 2 + weighing_turns());
      for (std::size_t index = 0; index < panels_.size(); ++index) {
        ahead_.finish();
        if (index + 1 < panels_.size() && walk_first_ == tile_.first) {
          queue_.move(stream(0).head_step(side));
        } else {
          queue_head_after(side, index, next);
        }
        ahead_ = Prefetcher(walk_, each);
        ahead_.turn();
        if (!is_k) {
          weigh(index);
        }
        multiply(side, index, tile_.seen);
      }
    }
  }

  HWY_NOINLINE void queue_head_after(Side side, std::size_t index, Items next) {
    const Span keys = tile_.seen.shifted(tile_.first);
    walk_first_ = tile_.first;
    if (index + 1 < panels_.size()) {
      stream(index + 1).queue_rows(side, keys, 1, queue_);
    } else if (side == Side::keys) {
      stream(0).queue_rows(Side::values, keys, 1, queue_);
    } else if (!tile_.next.empty()) {
      stream(0).queue_rows(Side::keys, tile_.next, 1, queue_);
      walk_first_ += round_down(tile_.next.begin - tile_.first, kTileKeys);
    } else if (!next.empty()) {
      KeyStream(context_, next.front()).queue_first(Side::keys, {0, kTileKeys}, 1, queue_);
    }
    walk_ = queue_.take();
  }

  // Narrow rows go in longer blocks, or the work between the blocks would show.
  std::int64_t count_joined_keys() const {
    const plan::Problem& problem = context_.problem;
    const std::int64_t bytes = std::ssize(panels_) * bytes_of(problem.k_dtype, problem.qk_dim);
    std::int64_t keys = kKeyBlock;
    while (keys < kTileKeys && 2 * keys * bytes <= kJoinedBytes) {
      keys *= 2;
    }
    return keys;
  }

  Span joined_block(Span keys) const {
    return keys.intersect({0, (keys.begin & -joined_keys_) + joined_keys_});
  }

  // A tile of all the heads would not stay in L2, so only the next block is fetched.
  void attend_joined(Items next) {
    const std::int64_t heads = std::ssize(panels_);
    for (const Side side : {Side::keys, Side::values}) {
      for (Span block = joined_block(tile_.seen); !block.empty();) {
        const Span after = joined_block({block.end, tile_.seen.end});
        queue_joined(side, after, next);
        fetch_queue(heads * turns(side, block));
        for (std::int64_t index = 0; index < heads; ++index) {
          if (side == Side::values && block.begin == tile_.seen.begin) {
            weigh(index);
          }
          multiply(side, index, block);
        }
        block = after;
      }
    }
  }

  // Queues `block`, or if that is empty the one that comes after this side of the tile.
  void queue_joined(Side side, Span block, Items next) {
    if (block.empty() && side == Side::keys) {
      side = Side::values;
      block = joined_block(tile_.seen);
    }
    const std::int64_t heads = std::ssize(items_);
    if (!block.empty()) {
      stream(0).queue_rows(side, block.shifted(tile_.first), heads, queue_);
    } else if (!tile_.next.empty()) {
      stream(0).queue_rows(Side::keys, tile_.next.intersect({0, tile_.next.begin + joined_keys_}),
                           heads, queue_);
    } else if (!next.empty()) {
      KeyStream(context_, next.front())
          .queue_first(Side::keys, {0, joined_keys_}, std::ssize(next), queue_);
    }
  }

  // The prefetcher's turns in one panel's product with these keys or values.
  std::int64_t turns(Side side, Span keys) const {
    const DecoderTraits& traits = side == Side::keys ? keys_.traits : values_.traits;
    const std::int64_t size = side == Side::keys ? context_.problem.qk_dim : context_.problem.v_dim;
    return ceil_div(rows_, traits.pass_rows) * keys.size() * round_up(size, 2 * kLanes) *
           traits.element_bits / (8 * Prefetcher::kTurnBytes);
  }

  const std::int64_t joined_keys_ = panels_.size() > 1 ? count_joined_keys() : 0;
  FetchQueue::Walk walk_{};       // By pages: the rows of one head that are being fetched,
  std::int64_t walk_first_ = -1;  // and where their tile starts.
};

bool decode(const Context& context, const Task& task, const Scratch& scratch) {
  if (task.items.size() > 1 && context.arguments.v_offsets.defined()) {
    return std::ranges::all_of(task.items, [&](const plan::WorkItem& item) {
      return decode(context, {.items = {&item, 1}, .filter = task.filter}, scratch);
    });
  }
  return Decoder(context, task, scratch).run(task);
}

}  // namespace
}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flexattn::cpu {
RunItems decode_kernel(Isa isa) { return FLEXATTN_FOR_ISA(isa, decode); }
}  // namespace flexattn::cpu
#endif
