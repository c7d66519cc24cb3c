#pragma once

// A KvCache's sequences and its current step.

#include <atomic>
#include <mutex>
#include <shared_mutex>
#include <utility>

#include "cache/ledger.h"
#include "cache/pages.h"
#include "core/check.h"
#include "flexattn/kv_cache.h"

namespace flexattn {
namespace cache {

inline constexpr std::int64_t kMaxSequenceLength = (std::int64_t{1} << 31) - 1;

// An id is a sequence's index, below a serial number that all caches draw from one counter.
inline constexpr int kIndexBits = 24;
inline constexpr std::uint64_t kMaxSequences = std::uint64_t{1} << kIndexBits;
inline std::atomic<std::uint64_t> last_serial{0};

inline std::uint64_t number_of(SequenceId id) { return static_cast<std::uint64_t>(id); }

struct Sequence {
  SequenceId id = {};         // Unset while the entry is vacant.
  std::vector<Chain> chains;  // By group.
  std::vector<Span> holes;    // By layer, tokens that include all that were left blank.
  bool has_holes = false;
  // Since its last step, so that it may have offsets of tokens that are gone.
  bool was_cut = false;
  std::uint64_t last_named = 0;  // By which call of `gather`.

  std::int64_t start() const { return chains.front().start; }
  std::int64_t length() const { return chains.front().length; }
};

struct Group {
  PagePool pool;
  std::vector<Growth> growth = {};  // What `gather` last found.
};

// One request of the current step.
struct Reservation {
  std::uint64_t sequence = 0;  // Its index.
  Span tokens;
};

}  // namespace cache

struct KvCache::State {
  explicit State(const KvCacheOptions& options)
      : ledger(cache::Ledger::create(options)), storage(ledger->storage) {
    for (int group = 0; group < std::ssize(options.groups); ++group) {
      groups.push_back({.pool = cache::PagePool(storage, group)});
    }
  }

  int group_count() const { return static_cast<int>(groups.size()); }

  cache::Group& group(int index) {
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

  cache::Sequence& find(SequenceId id) {
    const std::uint64_t index = cache::number_of(id) % cache::kMaxSequences;
    require(id != SequenceId{} && index < sequences.size() && sequences[index].id == id,
            "sequence ", cache::number_of(id),
            " is unknown: it was released, or is not of this cache");
    return sequences[index];
  }

  // The entry that `occupy` will take. This may move the sequences.
  cache::Sequence& next_vacant() {
    if (vacant.empty()) {
      if (sequences.size() == cache::kMaxSequences) {
        fail(ErrorCode::limit_exceeded, "a cache holds at most ", cache::kMaxSequences,
             " sequences");
      }
      // With room for every index, releasing a sequence cannot fail.
      if (vacant.capacity() <= sequences.size()) {
        vacant.reserve(2 * sequences.size() + 1);
      }
      sequences.push_back({.chains = std::vector<cache::Chain>(groups.size()),
                           .holes = std::vector<Span>(storage.layers())});
      vacant.push_back(sequences.size() - 1);
    }
    cache::Sequence& sequence = sequences[vacant.back()];
    renew_offsets(sequence);
    return sequence;
  }

  // For a sequence without pages.
  void start_at(cache::Sequence& sequence, std::int64_t position) const {
    for (int g = 0; g < group_count(); ++g) {
      groups[g].pool.start_at(sequence.chains[g], position);
    }
  }

  // The offsets of an entry's last sequence stay with the pages that its forks still hold.
  void renew_offsets(cache::Sequence& sequence) const {
    if (!storage.centers_keys()) {
      return;
    }
    std::shared_ptr<cache::SequenceOffsets> offsets = sequence.chains.front().offsets;
    if (offsets.use_count() != group_count() + 1) {
      offsets = make_offsets();
    }
    offsets->clear();
    set_offsets(sequence, offsets);
  }

  // Drops the offsets of all but the first `length` tokens and those that `keep` moves after them.
  void narrow_offsets(cache::Sequence& sequence, std::int64_t length,
                      std::span<const std::int64_t> moved = {}) const {
    if (storage.centers_keys() && sequence.chains.front().offsets->has_any_from(length)) {
      const std::shared_ptr<cache::SequenceOffsets> offsets = make_offsets();
      offsets->copy_from(*sequence.chains.front().offsets, length, moved);
      set_offsets(sequence, offsets);
    }
  }

  std::shared_ptr<cache::SequenceOffsets> make_offsets() const {
    const KvCacheOptions& options = storage.options();
    return std::make_shared<cache::SequenceOffsets>(storage.layers() * options.kv_heads,
                                                    options.qk_dim);
  }

  static void set_offsets(cache::Sequence& sequence,
                          const std::shared_ptr<cache::SequenceOffsets>& offsets) {
    for (cache::Chain& chain : sequence.chains) {
      chain.offsets = offsets;
    }
  }

  SequenceId occupy() {
    const std::uint64_t index = vacant.back();
    vacant.pop_back();
    return sequences[index].id = SequenceId{(++cache::last_serial << cache::kIndexBits) | index};
  }

  // Checks a step, and lists its chains in each group's `growth`.
  void gather(std::span<const Append> step) {
    ++gathers;
    for (cache::Group& each : groups) {
      each.growth.clear();
    }
    for (const auto& [id, tokens] : step) {
      cache::Sequence& sequence = find(id);
      require(sequence.last_named != gathers, "sequence ", cache::number_of(id),
              " is in the step twice");
      sequence.last_named = gathers;
      require(tokens >= 0, "sequence ", cache::number_of(id), " cannot have ", tokens,
              " new tokens");
      if (tokens > cache::kMaxSequenceLength - sequence.length()) {
        fail(ErrorCode::limit_exceeded, "sequence ", cache::number_of(id), " has ",
             sequence.length(), " tokens, and ", tokens, " more would pass the limit of ",
             cache::kMaxSequenceLength);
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

  [[noreturn]] void refuse_freed(const cache::Sequence& sequence, int g,
                                 std::int64_t position) const {
    const Span gone = groups[g].pool.freed_tokens(sequence.chains[g]);
    fail(ErrorCode::invalid_argument, "token ", std::max({position, gone.begin, sequence.start()}),
         " of sequence ", cache::number_of(sequence.id), " is needed, but those before ", gone.end,
         " have left the window of group ", g, " and were freed");
  }

  static void check_started(const cache::Sequence& sequence, std::int64_t position) {
    require(position >= sequence.start(), "sequence ", cache::number_of(sequence.id),
            " starts at position ", sequence.start(), ", after ", position);
  }

  void check_held(const cache::Sequence& sequence, int g, Span tokens) const {
    check_started(sequence, tokens.begin);
    if (!groups[g].pool.freed_tokens(sequence.chains[g]).intersect(tokens).empty()) {
      refuse_freed(sequence, g, tokens.begin);
    }
  }

  // Checks that the sequence could go on after its first `length` tokens.
  void check_prefix(const cache::Sequence& sequence, std::int64_t length) const {
    require(length >= 0 && length <= sequence.length(), "cannot take the first ", length,
            " tokens of sequence ", cache::number_of(sequence.id), ", which has ",
            sequence.length());
    for (int g = 0; length > 0 && g < group_count(); ++g) {
      check_started(sequence, length);
      if (!groups[g].pool.can_go_on(sequence.chains[g], length)) {
        refuse_freed(sequence, g, groups[g].pool.window_start(length));
      }
    }
  }

  void cut(cache::Sequence& sequence, std::int64_t length) {
    for (int g = 0; g < group_count(); ++g) {
      groups[g].pool.truncate(sequence.chains[g], length);
    }
    narrow_holes(sequence);
    sequence.was_cut = true;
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

  static void add_holes(cache::Sequence& sequence, int layer, Span tokens) {
    if (!tokens.empty()) {
      Span& holes = sequence.holes[layer];
      holes = holes.empty() ? tokens : hull(holes, tokens);
      sequence.has_holes = true;
    }
  }

  // Drops the ends of `holes` that are written or no longer held.
  void narrow_holes(cache::Sequence& sequence) const {
    if (!std::exchange(sequence.has_holes, false)) {
      return;
    }
    for (int layer = 0; layer < storage.layers(); ++layer) {
      const cache::PagePool& pool = groups[storage.group_of(layer)].pool;
      const cache::Chain& chain = sequence.chains[storage.group_of(layer)];
      const Span gone = pool.freed_tokens(chain);
      const auto is_gone = [&](std::int64_t position) {
        return gone.contains({position, position + 1});
      };
      const auto is_blank = [&](std::int64_t position) {
        const std::int64_t slot = pool.slot(chain, position);
        return storage.first_blank(layer, {slot, slot + 1}).has_value();
      };
      Span& holes = sequence.holes[layer];
      holes = holes.intersect({chain.start, chain.length});
      while (!holes.empty() && (is_gone(holes.begin) || !is_blank(holes.begin))) {
        holes.begin = is_gone(holes.begin) ? gone.end : holes.begin + 1;
      }
      while (!holes.empty() && (is_gone(holes.end - 1) || !is_blank(holes.end - 1))) {
        holes.end = is_gone(holes.end - 1) ? gone.begin : holes.end - 1;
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
      cache::Sequence& sequence = find(id);
      reserved.push_back({cache::number_of(id) % cache::kMaxSequences,
                          {sequence.length() - tokens, sequence.length()}});
      narrow_holes(sequence);
      for (int layer = 0; sequence.has_holes && layer < storage.layers(); ++layer) {
        ledger->layers[layer].has_holes |= !sequence.holes[layer].empty();
      }
    }
    ledger->begin_step();
  }

  std::shared_ptr<cache::Ledger> ledger;
  cache::Storage& storage;
  std::vector<cache::Group> groups;
  // Vacant entries keep their chains' capacity for the next sequence.
  std::vector<cache::Sequence> sequences;
  std::vector<std::uint64_t> vacant;
  std::vector<cache::Reservation> reserved;
  std::uint64_t gathers = 0;
};

}  // namespace flexattn
