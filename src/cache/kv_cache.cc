// Every call that changes the cache first checks and allocates all that it needs, and then does
// its work with code that cannot fail.

#include "flexattn/kv_cache.h"

#include "cache/slots.h"
#include "cache/stamp.h"
#include "cache/state.h"

namespace flexattn {

using cache::Group;
using cache::number_of;
using cache::Sequence;

std::size_t KvCache::bytes_needed(const KvCacheOptions& options) {
  return guarded([&] { return cache::Storage::bytes_needed(options); });
}

KvCache::KvCache(const KvCacheOptions& options)
    : state_(guarded([&] { return std::make_unique<State>(options); })) {}
KvCache::KvCache(KvCache&& other) noexcept = default;
KvCache& KvCache::operator=(KvCache&& other) noexcept = default;
KvCache::~KvCache() = default;

KvCache::State& KvCache::state() const {
  require(state_ != nullptr, "the cache has been moved from");
  return *state_;
}

const KvCacheOptions& KvCache::options() const { return state().storage.options(); }
int KvCache::layers() const { return state().storage.layers(); }
int KvCache::group_of(int layer) const {
  return state().storage.group_of(state().checked_layer(layer));
}

SequenceId KvCache::add(std::int64_t position) {
  return state().change([&](State& self) {
    require(position >= 0 && position <= cache::kMaxSequenceLength,
            "a sequence must start at a position from 0 to ", cache::kMaxSequenceLength,
            ", not at ", position);
    self.start_at(self.next_vacant(), position);
    return self.occupy();
  });
}

SequenceId KvCache::fork(SequenceId parent, std::optional<std::int64_t> length) {
  return state().change([&](State& self) {
    Sequence& child = self.next_vacant();
    const Sequence& source = self.find(parent);
    const std::int64_t tokens = length.value_or(source.length());
    self.check_prefix(source, tokens);
    for (int g = 0; g < self.group_count(); ++g) {
      child.chains[g].pages.reserve(source.chains[g].pages.size());
    }
    self.end_step();
    for (int g = 0; g < self.group_count(); ++g) {
      self.groups[g].pool.share(source.chains[g], tokens, child.chains[g]);
    }
    if (self.storage.centers_keys()) {
      child.chains.front().offsets->copy_from(*source.chains.front().offsets, tokens);
    }
    std::ranges::copy(source.holes, child.holes.begin());
    child.has_holes = source.has_holes;
    self.narrow_holes(child);
    return self.occupy();
  });
}

void KvCache::release(SequenceId sequence) {
  state().change([&](State& self) {
    Sequence& found = self.find(sequence);
    self.cut(found, 0);
    self.end_step();
    found.id = {};
    self.vacant.push_back(number_of(sequence) % cache::kMaxSequences);
  });
}

void KvCache::truncate(SequenceId sequence, std::int64_t length) {
  state().change([&](State& self) {
    Sequence& found = self.find(sequence);
    self.check_prefix(found, length);
    self.cut(found, length);
    self.end_step();
  });
}

void KvCache::keep(SequenceId sequence, std::int64_t start,
                   std::span<const std::int64_t> accepted) {
  state().change([&](State& self) {
    Sequence& found = self.find(sequence);
    require(start >= 0 && start <= found.length(), "a branch cannot start at ", start,
            " in sequence ", number_of(sequence), ", which has ", found.length(), " tokens");
    Span moved{start, start + std::ssize(accepted)};
    for (std::int64_t i = 0; i < std::ssize(accepted); ++i) {
      require(accepted[i] >= 0 && accepted[i] < found.length() - start, "accepted[", i, "] is ",
              accepted[i], ", but the sequence has ", found.length() - start, " tokens from ",
              start, " on");
      if (i > 0) {
        require(accepted[i] > accepted[i - 1], "accepted must ascend, but ", accepted[i],
                " follows ", accepted[i - 1]);
      }
      moved.begin += accepted[i] == i ? 1 : 0;
    }
    self.check_prefix(found, moved.end);
    if (!accepted.empty()) {
      State::check_started(found, start);
    }
    for (int g = 0; !moved.empty() && g < self.group_count(); ++g) {
      self.check_held(found, g, {moved.begin, found.length()});
    }
    for (int g = 0; g < self.group_count(); ++g) {
      self.check_free(g, self.groups[g].pool.shared_pages(found.chains[g], moved));
    }
    if (!moved.empty()) {
      self.narrow_offsets(found, start, accepted);
    }

    self.end_step();
    for (int g = 0; g < self.group_count(); ++g) {
      cache::PagePool& pool = self.groups[g].pool;
      cache::Chain& chain = found.chains[g];
      pool.unshare(chain, moved);
      // Tokens only move down, so in this order none is overwritten before it has moved.
      for (std::int64_t to = moved.begin; to < moved.end; ++to) {
        self.storage.copy(g, pool.slot(chain, start + accepted[to - start]), pool.slot(chain, to),
                          1);
      }
    }
    for (int layer = 0; found.has_holes && layer < self.storage.layers(); ++layer) {
      State::add_holes(found, layer, moved);
    }
    self.cut(found, moved.end);
  });
}

std::int64_t KvCache::length(SequenceId sequence) const {
  return state().look([&](State& self) { return self.find(sequence).length(); });
}

std::int64_t KvCache::first_held(SequenceId sequence, int group) const {
  return state().look([&](State& self) {
    const cache::PagePool& pool = self.group(group).pool;
    return pool.first_held(self.find(sequence).chains[group]);
  });
}

void KvCache::read(SequenceId sequence, int layer, std::int64_t begin, const Tensor& k,
                   const Tensor& v, const Execution& execution) const {
  guarded([&] {
    State& self = state();
    const int g = group_of(layer);
    cache::LayerAccess access(self.ledger, layer);
    const Sequence& found = self.find(sequence);
    const Tensor& either = k.defined() ? k : v;
    require(either.rank() == 3, "k or v must be [tokens, kv_heads, dim], but has sizes ",
            either.sizes());
    const std::int64_t tokens = either.size(0);
    require(begin >= 0 && begin <= found.length() - tokens, "cannot read ", tokens, " tokens from ",
            begin, " on: sequence ", number_of(sequence), " has ", found.length());
    if (tokens > 0) {
      self.check_held(found, g, {begin, begin + tokens});
    }
    std::vector<std::int64_t> places(tokens);
    for (std::int64_t i = 0; i < tokens; ++i) {
      places[i] = self.groups[g].pool.slot(found.chains[g], begin + i);
    }
    cache::read_slots(access, self.storage.layer(layer), places, k, v, execution);
  });
}

std::int64_t KvCache::pages_free(int group) const {
  return state().look([&](State& self) { return self.group(group).pool.free_pages(); });
}

void KvCache::trim() {
  state().change([](State& self) {
    for (Group& group : self.groups) {
      group.pool.trim();
    }
  });
}

std::int64_t KvCache::pages_needed(std::span<const Append> step, int group) {
  return state().change([&](State& self) {
    Group& found = self.group(group);
    self.gather(step);
    return found.pool.pages_needed(found.growth);
  });
}

void KvCache::reserve(std::span<const Append> step) {
  state().change([&](State& self) {
    self.gather(step);
    for (int g = 0; g < self.group_count(); ++g) {
      self.check_free(g, self.groups[g].pool.pages_needed(self.groups[g].growth));
    }
    for (int g = 0; g < self.group_count(); ++g) {
      const Group& group = self.groups[g];
      group.pool.make_room(group.growth);
      self.ledger->tables[g].make_room(group.growth, group.pool);
    }
    if (step.size() > self.reserved.capacity()) {
      self.reserved.reserve(2 * step.size());
    }
    for (const Append& append : step) {
      if (Sequence& sequence = self.find(append.sequence); sequence.was_cut) {
        self.narrow_offsets(sequence, sequence.length());
        sequence.was_cut = false;
      }
    }

    self.end_step();
    for (int g = 0; g < self.group_count(); ++g) {
      Group& group = self.groups[g];
      group.pool.grow(group.growth);
      self.ledger->tables[g].fill(group.growth, group.pool);
    }
    self.begin_step(step);
  });
}

void KvCache::cancel() {
  state().change([](State& self) {
    self.ledger->check_in_step();
    for (const auto& [index, tokens] : self.reserved) {
      self.cut(self.sequences[index], tokens.begin);
    }
    self.ledger->end_step();
  });
}

void KvCache::write(int layer, const Tensor& k, const Tensor& v, const Execution& execution) {
  guarded([&] {
    const int group = group_of(layer);
    cache::LayerAccess access(state().ledger, layer);
    cache::write_distinct_slots(access, this->layer(layer),
                                state().ledger->step_tables(group).slots(), k, v, execution);
  });
}

const KeyValues& KvCache::layer(int layer) const {
  return state().storage.layer(state().checked_layer(layer));
}

RaggedBatch KvCache::batch(int group) const {
  return state().look([&](State& self) {
    self.group(group);
    RaggedBatch result = self.ledger->step_tables(group).batch();
    result.window = options().groups[group].window;
    result.first_tokens = options().groups[group].first_tokens;
    result.page_table = cache::stamped(result.page_table, self.ledger->step_number(group));
    return result;
  });
}

Tensor KvCache::slots(int group) const {
  return state().look([&](State& self) {
    self.group(group);
    self.ledger->check_in_step();
    for (const int layer : options().groups[group].layers) {
      self.ledger->blank(layer);
    }
    return cache::stamped(self.ledger->step_tables(group).slots(), self.ledger->step_number(group));
  });
}

}  // namespace flexattn
