// Every call that changes the cache first checks and allocates all that it needs, and then does
// its work with code that cannot fail.

#include "flexattn/kv_cache.h"

#include <atomic>
#include <mutex>
#include <shared_mutex>
#include <utility>

#include "cache/ledger.h"
#include "cache/pages.h"
#include "cache/slots.h"
#include "cache/stamp.h"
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
  std::vector<Span> holes;           // By layer, tokens that include all that were left blank.
  bool has_holes = false;
  std::uint64_t last_named = 0;  // By which call of `gather`.

  std::int64_t length() const { return chains.front().length; }
};

struct Group {
  cache::PagePool pool;
  std::vector<cache::Growth> growth = {};  // What `gather` last found.
};

// One request of the current step.
struct Reservation {
  std::uint64_t sequence = 0;  // Its index.
  Span tokens;
};

}  // namespace

struct KvCache::State {
  explicit State(const KvCacheOptions& options)
      : ledger(cache::Ledger::create(options)), storage(ledger->storage) {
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

  // Calls `body`, which looks at the sequences or the step.
  template <class Body>
  auto look(const Body& body) {
    return guarded([&] {
      const std::shared_lock lock(ledger->mutex);
      return body(*this);
    });
  }

  // Calls `body`, which changes them, once no other thread uses the cache.
  template <class Body>
  auto change(const Body& body) {
    return guarded([&] {
      const std::scoped_lock lock(ledger->mutex);
      const ForkGuard whole;
      ledger->check_memory();
      return body(*this);
    });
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
      sequences.push_back({.chains = std::vector<cache::Chain>(groups.size()),
                           .holes = std::vector<Span>(storage.layers())});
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
    narrow_holes(sequence);
  }

  // Blanks the tokens that the step has left unwritten, unless they have been cut off. Forks and
  // copies then take the blanks along, and whoever reads one gets an error.
  void end_step() {
    if (!ledger->in_step()) {
      return;
    }
    for (std::int64_t r = 0; r < std::ssize(reserved); ++r) {
      Span& tokens = reserved[r].tokens;
      if (const std::int64_t length = sequences[reserved[r].sequence].length();
          length < tokens.end) {
        tokens.end = length;
        for (cache::StepTables& tables : ledger->tables) {
          tables.shorten(r, length);
        }
      }
    }
    for (int layer = 0; layer < storage.layers(); ++layer) {
      if (!ledger->is_written(layer)) {
        ledger->blank_alone(layer);
        for (const auto& [index, tokens] : reserved) {
          add_holes(sequences[index], layer, tokens);
        }
      }
    }
    ledger->end_step();
  }

  static void add_holes(Sequence& sequence, int layer, Span tokens) {
    if (!tokens.empty()) {
      Span& holes = sequence.holes[layer];
      holes = holes.empty() ? tokens : hull(holes, tokens);
      sequence.has_holes = true;
    }
  }

  // Drops the ends of `holes` that are written or no longer held.
  void narrow_holes(Sequence& sequence) const {
    if (!std::exchange(sequence.has_holes, false)) {
      return;
    }
    for (int layer = 0; layer < storage.layers(); ++layer) {
      const cache::PagePool& pool = groups[storage.group_of(layer)].pool;
      const cache::Chain& chain = sequence.chains[storage.group_of(layer)];
      const auto is_blank = [&](std::int64_t position) {
        const std::int64_t slot = pool.slot(chain, position);
        return storage.first_blank(layer, {slot, slot + 1}).has_value();
      };
      Span& holes = sequence.holes[layer];
      holes = holes.intersect({pool.first_held(chain), chain.length});
      while (!holes.empty() && !is_blank(holes.begin)) {
        ++holes.begin;
      }
      while (!holes.empty() && !is_blank(holes.end - 1)) {
        --holes.end;
      }
      sequence.has_holes = sequence.has_holes || !holes.empty();
    }
  }

  // The chains have grown, and `reserved` has room.
  void begin_step(std::span<const Append> step) {
    reserved.clear();
    for (cache::LayerRecord& layer : ledger->layers) {
      layer.has_holes = false;
    }
    for (const auto& [id, tokens] : step) {
      Sequence& sequence = find(id);
      reserved.push_back(
          {number_of(id) % kMaxSequences, {sequence.length() - tokens, sequence.length()}});
      narrow_holes(sequence);
      for (int layer = 0; sequence.has_holes && layer < storage.layers(); ++layer) {
        ledger->layers[layer].has_holes |= !sequence.holes[layer].empty();
      }
    }
    ledger->begin_step();
  }

  std::shared_ptr<cache::Ledger> ledger;
  cache::Storage& storage;
  std::vector<Group> groups;
  // Vacant entries keep their chains' capacity for the next sequence.
  std::vector<Sequence> sequences;
  std::vector<std::uint64_t> vacant;
  std::vector<Reservation> reserved;
  std::uint64_t gathers = 0;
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
  return state().change([](State& self) {
    self.next_vacant();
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
    self.vacant.push_back(number_of(sequence) % kMaxSequences);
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
    for (int g = 0; !moved.empty() && g < self.group_count(); ++g) {
      self.check_held(found, g, moved.begin);
    }
    for (int g = 0; g < self.group_count(); ++g) {
      self.check_free(g, self.groups[g].pool.shared_pages(found.chains[g], moved));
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
      self.check_held(found, g, begin);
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
      self.ledger->tables[g].make_room(group.growth, group.pool.page_size());
    }
    if (step.size() > self.reserved.capacity()) {
      self.reserved.reserve(2 * step.size());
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
