// A sequence as raw bytes. They are, in the machine's byte order:
//
//   a header of 64-bit words: see `describe`, and then the length, the first position and
//     how many pages each group has freed
//   if the cache centers keys, for each layer and head: a word that counts its offsets, and for
//     each its origin and its floats
//   for each layer, page by page, the bytes of its tokens as Storage::for_bytes gives them

#include <algorithm>
#include <cstring>

#include "cache/state.h"

namespace flexattn {
namespace {

using cache::Chain;
using cache::Storage;

constexpr std::int64_t kMagic = 0x3251'4553'5846'4C46;  // "FLFXSEQ2"

// Calls field(name, value) for all that two caches must agree in.
template <class Field>
void describe(const Storage& storage, const Field& field) {
  const KvCacheOptions& options = storage.options();
  field("kv_heads", options.kv_heads);
  field("qk_dim", options.qk_dim);
  field("v_dim", options.v_dim.value_or(options.qk_dim));
  field("latent", options.latent ? 1 : 0);
  field("dtype number", static_cast<int>(options.dtype));
  field("v_dtype number", static_cast<int>(options.v_dtype.value_or(options.dtype)));
  field("center_keys", storage.centers_keys() ? 1 : 0);
  field("page_size", options.page_size);
  field("number of layers", storage.layers());
  field("number of groups", std::ssize(options.groups));
  for (int layer = 0; layer < storage.layers(); ++layer) {
    field("group of a layer", storage.group_of(layer));
  }
  for (const LayerGroup& group : options.groups) {
    field("window", group.window.value_or(0));
    field("first_tokens", group.first_tokens);
  }
}

std::int64_t offset_heads(const Storage& storage) {
  return storage.centers_keys() ? storage.layers() * storage.options().kv_heads : 0;
}

// Calls `visit` with the slots of each of the chain's pages.
template <class Visit>
void for_pages(const Chain& chain, std::int64_t page_size, const Visit& visit) {
  for (std::int64_t i = 0; i < std::ssize(chain.pages); ++i) {
    const Span own = Span{chain.start, chain.length}.shifted(-chain.number_at(i) * page_size);
    visit(own.intersect({0, page_size}).shifted(chain.pages[i] * page_size));
  }
}

// Calls `put` with each run of the saved bytes.
template <class Put>
void spell_out(const Storage& storage, const cache::Sequence& sequence, const Put& put) {
  const KvCacheOptions& options = storage.options();
  const auto word = [&](std::int64_t value) { put(std::as_bytes(std::span(&value, 1))); };
  word(kMagic);
  describe(storage, [&](const char* /*name*/, std::int64_t value) { word(value); });
  word(sequence.length());
  word(sequence.start());
  for (const Chain& chain : sequence.chains) {
    word(chain.freed.size());
  }
  for (std::int64_t head = 0; head < offset_heads(storage); ++head) {
    const cache::SequenceOffsets& offsets = *sequence.chains.front().offsets;
    const int count = offsets.count_before(head, sequence.length());
    word(count);
    for (int mark = 1; mark <= count; ++mark) {
      word(offsets.origin(head, mark));
      put(std::as_bytes(std::span(offsets.at(head, mark), options.qk_dim)));
    }
  }
  for (int layer = 0; layer < storage.layers(); ++layer) {
    for_pages(sequence.chains[storage.group_of(layer)], options.page_size,
              [&](Span slots) { storage.for_bytes(layer, slots, std::cref(put)); });
  }
}

std::size_t count_bytes(const Storage& storage, const cache::Sequence& sequence) {
  std::size_t bytes = 0;
  spell_out(storage, sequence, [&](std::span<const std::byte> run) { bytes += run.size(); });
  return bytes;
}

class Reader {
 public:
  explicit Reader(std::span<const std::byte> bytes) : left_(bytes) {}

  std::int64_t left() const { return std::ssize(left_); }

  void read(std::span<std::byte> to) {
    require(to.size() <= left_.size(), "the saved sequence is cut short");
    std::ranges::copy(left_.first(to.size()), to.begin());
    left_ = left_.subspan(to.size());
  }

  // One from 0 to `most`.
  std::int64_t count(const char* name, std::int64_t most) {
    const std::int64_t value = word();
    require(value >= 0 && value <= most, "the saved sequence is damaged: its ", name, " is ",
            value);
    return value;
  }

  std::int64_t word() {
    std::int64_t value = 0;
    read(std::as_writable_bytes(std::span(&value, 1)));
    return value;
  }

 private:
  std::span<const std::byte> left_;
};

void read_offsets(const Storage& storage, Reader& reader, std::int64_t length,
                  cache::Sequence& sequence) {
  for (std::int64_t head = 0; head < offset_heads(storage); ++head) {
    cache::SequenceOffsets& offsets = *sequence.chains.front().offsets;
    for (std::int64_t left = reader.count("number of offsets", cache::kMostOffsets); left > 0;
         --left) {
      const std::int64_t origin = reader.count("origin of an offset", length - 1);
      require(offsets.count_before(head, origin + 1) == offsets.count(head),
              "the saved sequence is damaged: its offsets are out of order");
      reader.read(std::as_writable_bytes(std::span(offsets.next(head), storage.options().qk_dim)));
      offsets.add(head, origin);
    }
  }
}

}  // namespace

// Both have the cache to themselves, so that no layer is being written.
std::size_t KvCache::saved_bytes(SequenceId sequence) const {
  return state().change(
      [&](State& self) { return count_bytes(self.storage, self.find(sequence)); });
}

void KvCache::save(SequenceId sequence, std::span<std::byte> bytes) const {
  state().change([&](State& self) {
    const cache::Sequence& found = self.find(sequence);
    const std::size_t needed = count_bytes(self.storage, found);
    require(bytes.size() == needed, "sequence ", cache::number_of(sequence), " takes ", needed,
            " bytes, but the memory has ", bytes.size());
    const auto first = reinterpret_cast<std::intptr_t>(bytes.data());
    require(self.storage.addresses().intersect(Span{0, std::ssize(bytes)}.shifted(first)).empty(),
            "a sequence cannot be saved in the cache's own memory");
    for (int layer = 0; layer < layers(); ++layer) {
      self.ledger->blank(layer);
      for_pages(found.chains[group_of(layer)], options().page_size, [&](Span slots) {
        require(!self.storage.first_blank(layer, slots), "sequence ", cache::number_of(sequence),
                " has tokens that were reserved and never written in layer ", layer,
                ": write the layer first, cancel the step, or truncate the sequence");
      });
    }
    auto to = bytes.begin();
    spell_out(self.storage, found,
              [&](std::span<const std::byte> run) { to = std::ranges::copy(run, to).out; });
  });
}

SequenceId KvCache::restore(std::span<const std::byte> bytes) {
  return state().change([&](State& self) {
    const std::int64_t page_size = options().page_size;
    Reader reader(bytes);
    require(bytes.size() >= sizeof(kMagic) && reader.word() == kMagic,
            "the bytes are not a sequence that KvCache::save wrote");
    describe(self.storage, [&](const char* name, std::int64_t own) {
      const std::int64_t saved = reader.word();
      require(saved == own, "the sequence was saved from a cache whose ", name, " is ", saved,
              ", but this one's is ", own);
    });
    cache::Sequence& sequence = self.next_vacant();
    const std::int64_t length = reader.count("length", cache::kMaxSequenceLength);
    self.start_at(sequence, reader.count("first position", length));
    double tokens = 0;
    for (int g = 0; g < self.group_count(); ++g) {
      const cache::PagePool& pool = self.groups[g].pool;
      Chain& chain = sequence.chains[g];
      const std::int64_t most = pool.window_start(length) / page_size - chain.freed.end;
      chain.freed.end += reader.count("number of freed pages", std::max<std::int64_t>(most, 0));
      const Span all{chain.start, length};
      const std::int64_t held =
          all.size() - std::max<std::int64_t>(pool.freed_tokens(chain).intersect(all).size(), 0);
      tokens += static_cast<double>(held * std::ssize(options().groups[g].layers));
    }
    read_offsets(self.storage, reader, length, sequence);
    const double expected = tokens * static_cast<double>(self.storage.slot_bytes());
    require(static_cast<double>(reader.left()) == expected, "the saved sequence has ",
            reader.left(), " bytes of tokens, but its length needs ", expected);
    for (int g = 0; g < self.group_count(); ++g) {
      const std::int64_t pages = self.groups[g].pool.pages_for(sequence.chains[g], length);
      self.check_free(g, pages);
      sequence.chains[g].pages.reserve(pages);
    }

    self.end_step();
    self.ledger->note_owners();
    for (int g = 0; g < self.group_count(); ++g) {
      self.groups[g].pool.lengthen(sequence.chains[g], length);
    }
    const auto read = [&](std::span<std::byte> run) { reader.read(run); };
    for (int layer = 0; layer < layers(); ++layer) {
      for_pages(sequence.chains[group_of(layer)], page_size,
                [&](Span slots) { self.storage.for_bytes(layer, slots, std::cref(read)); });
    }
    return self.occupy();
  });
}

}  // namespace flexattn
