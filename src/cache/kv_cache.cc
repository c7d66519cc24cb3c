// Every call that changes the cache first checks and allocates all that it needs, and then does
// its work with code that cannot fail.

#include "flexattn/kv_cache.h"

#include <atomic>

#include "cache/pages.h"
#include "cache/slots.h"
#include "cache/step.h"
#include "cache/storage.h"
#include "core/check.h"

namespace flexattn {
namespace {

constexpr std::int64_t kMaxSequenceLength = (std::int64_t{1} << 31) - 1;

// An id is a sequence's index, below a serial number that all caches draw from one counter.
constexpr int kIndexBits = 24;
constexpr std::uint64_t kMaxSequences = std::uint64_t{1} << kIndexBits;
std::atomic<std::uint64_t> last_serial{0};

std::uint64_t number_of(SequenceId id) { return static_cast<std::uint64_t>(id); }

struct Sequence {
  SequenceId id = {};                // Unset while the entry is vacant.
  std::vector<cache::Chain> chains;  // By group.
  std::uint64_t last_named = 0;      // By which call of `gather`.

  std::int64_t length() const { return chains.front().length; }
};

struct Group {
  cache::PagePool pool;
  cache::StepTables tables = {};
  std::vector<cache::Growth> growth = {};  // What `gather` last found.
};

}  // namespace

struct KvCache::State {
  explicit State(const KvCacheOptions& options) : storage(options) {
    for (int group = 0; group < std::ssize(options.groups); ++group) {
      groups.push_back({.pool = cache::PagePool(storage, group)});
    }
  }

  int group_count() const { return static_cast<int>(groups.size()); }

  Group& group(int index) {
    require(index >= 0 && index < group_count(), "there is no group ", index, ": the cache has ",
            group_count());
    return groups[index];
  }

  int checked_layer(int layer) const {
    require(layer >= 0 && layer < storage.layers(), "there is no layer ", layer, ": the cache has ",
            storage.layers());
    return layer;
  }

  const cache::StepTables& step_tables(int index) {
    const Group& found = group(index);
    require(in_step, "there is no current step: reserve starts one, and release, truncate, keep ",
            "and fork end it");
    return found.tables;
  }

  Sequence& find(SequenceId id) {
    const std::uint64_t index = number_of(id) % kMaxSequences;
    require(id != SequenceId{} && index < sequences.size() && sequences[index].id == id,
            "sequence ", number_of(id), " is unknown: it was released, or is not of this cache");
    return sequences[index];
  }

  // The entry that `occupy` will take. This may move the sequences.
  Sequence& next_vacant() {
    if (vacant.empty()) {
      if (sequences.size() == kMaxSequences) {
        fail(ErrorCode::limit_exceeded, "a cache holds at most ", kMaxSequences, " sequences");
      }
      // With room for every index, releasing a sequence cannot fail.
      if (vacant.capacity() <= sequences.size()) {
        vacant.reserve(2 * sequences.size() + 1);
      }
      sequences.push_back({.chains = std::vector<cache::Chain>(groups.size())});
      vacant.push_back(sequences.size() - 1);
    }
    return sequences[vacant.back()];
  }

  SequenceId occupy() {
    const std::uint64_t index = vacant.back();
    vacant.pop_back();
    return sequences[index].id = SequenceId{(++last_serial << kIndexBits) | index};
  }

  // Checks a step, and lists its chains in each group's `growth`.
  void gather(std::span<const Append> step) {
    ++gathers;
    for (Group& each : groups) {
      each.growth.clear();
    }
    for (const auto& [id, tokens] : step) {
      Sequence& sequence = find(id);
      require(sequence.last_named != gathers, "sequence ", number_of(id), " is in the step twice");
      sequence.last_named = gathers;
      require(tokens >= 0, "sequence ", number_of(id), " cannot have ", tokens, " new tokens");
      if (tokens > kMaxSequenceLength - sequence.length()) {
        fail(ErrorCode::limit_exceeded, "sequence ", number_of(id), " has ", sequence.length(),
             " tokens, and ", tokens, " more would pass the limit of ", kMaxSequenceLength);
      }
      for (int g = 0; g < group_count(); ++g) {
        groups[g].growth.push_back({&sequence.chains[g], tokens});
      }
    }
  }

  void check_free(int g, std::int64_t needed) const {
    if (needed > groups[g].pool.free_pages()) {
      fail(ErrorCode::cache_full, "the cache is full: group ", g, " needs ", needed,
           " more pages, but has ", groups[g].pool.free_pages(), " free");
    }
  }

  void check_held(const Sequence& sequence, int g, std::int64_t position) const {
    const std::int64_t first = groups[g].pool.first_held(sequence.chains[g]);
    require(position >= first, "token ", position, " of sequence ", number_of(sequence.id),
            " is needed, but those before ", first, " have left the window of group ", g,
            " and were freed");
  }

  // Checks that the sequence could go on after its first `length` tokens.
  void check_prefix(const Sequence& sequence, std::int64_t length) const {
    require(length >= 0 && length <= sequence.length(), "cannot take the first ", length,
            " tokens of sequence ", number_of(sequence.id), ", which has ", sequence.length());
    for (int g = 0; length > 0 && g < group_count(); ++g) {
      check_held(sequence, g, groups[g].pool.window_start(length));
    }
  }

  void cut(Sequence& sequence, std::int64_t length) {
    for (int g = 0; g < group_count(); ++g) {
      groups[g].pool.truncate(sequence.chains[g], length);
    }
    in_step = false;
  }

  cache::Storage storage;
  std::vector<Group> groups;
  // Vacant entries keep their chains' capacity for the next sequence.
  std::vector<Sequence> sequences;
  std::vector<std::uint64_t> vacant;
  std::uint64_t gathers = 0;
  bool in_step = false;
};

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

SequenceId KvCache::add() {
  return guarded([&] {
    state().next_vacant();
    return state().occupy();
  });
}

SequenceId KvCache::fork(SequenceId parent, std::optional<std::int64_t> length) {
  return guarded([&] {
    State& self = state();
    Sequence& child = self.next_vacant();
    const Sequence& source = self.find(parent);
    const std::int64_t tokens = length.value_or(source.length());
    self.check_prefix(source, tokens);
    for (int g = 0; g < self.group_count(); ++g) {
      child.chains[g].pages.reserve(source.chains[g].pages.size());
    }
    for (int g = 0; g < self.group_count(); ++g) {
      self.groups[g].pool.share(source.chains[g], tokens, child.chains[g]);
    }
    self.in_step = false;
    return self.occupy();
  });
}

void KvCache::release(SequenceId sequence) {
  guarded([&] {
    State& self = state();
    Sequence& found = self.find(sequence);
    self.cut(found, 0);
    found.id = {};
    self.vacant.push_back(number_of(sequence) % kMaxSequences);
  });
}

void KvCache::truncate(SequenceId sequence, std::int64_t length) {
  guarded([&] {
    State& self = state();
    Sequence& found = self.find(sequence);
    self.check_prefix(found, length);
    self.cut(found, length);
  });
}

void KvCache::keep(SequenceId sequence, std::int64_t start,
                   std::span<const std::int64_t> accepted) {
  guarded([&] {
    State& self = state();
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
    for (int g = 0; !moved.empty() && g < self.group_count(); ++g) {
      self.check_held(found, g, moved.begin);
    }
    for (int g = 0; g < self.group_count(); ++g) {
      self.check_free(g, self.groups[g].pool.shared_pages(found.chains[g], moved));
    }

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
    self.cut(found, moved.end);
  });
}

std::int64_t KvCache::length(SequenceId sequence) const { return state().find(sequence).length(); }

std::int64_t KvCache::first_held(SequenceId sequence, int group) const {
  const cache::PagePool& pool = state().group(group).pool;
  return pool.first_held(state().find(sequence).chains[group]);
}

void KvCache::read(SequenceId sequence, int layer, std::int64_t begin, const Tensor& k,
                   const Tensor& v, const Execution& execution) const {
  guarded([&] {
    State& self = state();
    const Sequence& found = self.find(sequence);
    const int g = group_of(layer);
    const Tensor& either = k.defined() ? k : v;
    require(either.rank() == 3, "k or v must be [tokens, kv_heads, dim], but has sizes ",
            either.sizes());
    const std::int64_t tokens = either.size(0);
    require(begin >= 0 && begin <= found.length() - tokens, "cannot read ", tokens, " tokens from ",
            begin, " on: sequence ", number_of(sequence), " has ", found.length());
    if (tokens > 0) {
      self.check_held(found, g, begin);
    }
    std::vector<std::int64_t> places(tokens);
    for (std::int64_t i = 0; i < tokens; ++i) {
      places[i] = self.groups[g].pool.slot(found.chains[g], begin + i);
    }
    read_slots(self.storage.layer(layer), places, k, v, execution);
  });
}

std::int64_t KvCache::pages_free(int group) const { return state().group(group).pool.free_pages(); }

std::int64_t KvCache::pages_needed(std::span<const Append> step, int group) {
  return guarded([&] {
    Group& found = state().group(group);
    state().gather(step);
    return found.pool.pages_needed(found.growth);
  });
}

void KvCache::reserve(std::span<const Append> step) {
  guarded([&] {
    State& self = state();
    self.gather(step);
    for (int g = 0; g < self.group_count(); ++g) {
      self.check_free(g, self.groups[g].pool.pages_needed(self.groups[g].growth));
    }
    for (Group& group : self.groups) {
      group.pool.make_room(group.growth);
      group.tables.make_room(group.growth, group.pool.page_size());
    }
    for (Group& group : self.groups) {
      group.pool.grow(group.growth);
      group.tables.fill(group.growth, group.pool);
    }
    self.in_step = true;
  });
}

void KvCache::write(int layer, const Tensor& k, const Tensor& v, const Execution& execution) {
  guarded([&] {
    cache::write_distinct_slots(this->layer(layer), slots(group_of(layer)), k, v, execution);
  });
}

const KeyValues& KvCache::layer(int layer) const {
  return state().storage.layer(state().checked_layer(layer));
}

RaggedBatch KvCache::batch(int group) const {
  RaggedBatch result = state().step_tables(group).batch();
  result.window = options().groups[group].window;
  return result;
}

Tensor KvCache::slots(int group) const { return state().step_tables(group).slots(); }

}  // namespace flexattn
