#pragma once

// Random operations on a KvCache and on a plain copy of what it should hold.

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <set>
#include <vector>

#include "flexattn/error.h"
#include "flexattn/kv_cache.h"
#include "support/allocations.h"
#include "support/oracle.h"
#include "values.h"

namespace flexattn::test {

class Model {
 public:
  Model(const KvCacheOptions& options, std::uint64_t seed)
      : options_(options),
        cache_(options),
        random_(seed),
        k_(random_floats({kWords, options.kv_heads, options.qk_dim}, random_)),
        v_(options.latent ? Tensor()
                          : random_floats({kWords, options.kv_heads, *options.v_dim}, random_)),
        stored_k_(Tensor::empty(DType::f32, k_.sizes())),
        stored_v_(Tensor::empty(DType::f32, {kWords, options.kv_heads, *options.v_dim})) {
    // What each word reads back as, from a cache in which nothing is ever moved or shared.
    KvCacheOptions simple = options;
    simple.groups = {{.layers = {0}, .pages = kWords}};
    simple.memory = {};
    KvCache plain(simple);
    const Append all{plain.add(), kWords};
    plain.reserve({&all, 1});
    plain.write(0, k_, v_);
    plain.read(all.sequence, 0, 0, stored_k_, stored_v_);
  }

  void operate() {
    const std::int64_t choice = random_.between(0, 19);
    const bool crowded = copies_.size() >= 7;
    if (copies_.empty() || (choice == 0 && !crowded)) {
      SequenceId id{};
      if (attempt({}, [&] { id = cache_.add(); })) {
        copies_.push_back({id, {}, std::vector<Pages>(options_.groups.size())});
      }
    } else if (choice < 3) {
      release(random_.between(0, std::ssize(copies_) - 1));
    } else if (choice < 7 && !crowded) {
      fork();
    } else if (choice < 8) {
      truncate();
    } else if (choice < 11) {
      keep();
    } else {
      step();
    }
    compare();
  }

  void release_all() {
    while (!copies_.empty()) {
      release(0);
    }
    compare();
  }

  // How often a call failed with this code.
  int failures(ErrorCode code) { return failures_[code]; }

 private:
  static constexpr std::int64_t kWords = 251;

  // By page number within a sequence, a name that only sequences sharing that page have in common.
  using Pages = std::map<std::int64_t, std::int64_t>;
  struct Copy {
    SequenceId id;
    std::vector<std::int64_t> words;  // Layer l of a token holds row (word + l) of k_ and v_.
    std::vector<Pages> pages;         // By group.
  };
  using Copies = std::vector<Copy>;
  using Outcome = std::optional<ErrorCode>;

  int groups() const { return static_cast<int>(options_.groups.size()); }
  std::int64_t pick() { return random_.between(0, std::ssize(copies_) - 1); }
  // Mostly near the end, where a window still allows it.
  std::int64_t pick_prefix(const Copy& copy) {
    const std::int64_t length = std::ssize(copy.words);
    return length -
           random_.between(0, random_.one_in(4) ? length : std::min<std::int64_t>(length, 6));
  }
  std::int64_t window_start(int group, std::int64_t position) const {
    return std::max<std::int64_t>(
        position - options_.groups[group].window.value_or(position + 1) + 1, 0);
  }
  std::int64_t first_held(const Copy& copy, int group) const {
    const Pages& pages = copy.pages[group];
    return pages.empty() ? std::ssize(copy.words) : pages.begin()->first * options_.page_size;
  }
  bool can_resume(const Copy& copy, std::int64_t length) const {
    for (int group = 0; length > 0 && group < groups(); ++group) {
      if (window_start(group, length) < first_held(copy, group)) {
        return false;
      }
    }
    return true;
  }
  std::int64_t pages_free(const Copies& copies, int group) const {
    std::set<std::int64_t> names;
    for (const Copy& copy : copies) {
      for (const auto& [number, name] : copy.pages[group]) {
        names.insert(name);
      }
    }
    return options_.groups[group].pages - std::ssize(names);
  }
  Outcome fits(const Copies& copies) const {
    for (int group = 0; group < groups(); ++group) {
      if (pages_free(copies, group) < 0) {
        return ErrorCode::cache_full;
      }
    }
    return {};
  }

  // A page that is written gets a new name, which separates it from any other holder's.
  void write_word(Copy& copy, std::int64_t position, std::int64_t word) {
    copy.words.resize(std::max(std::ssize(copy.words), position + 1));
    copy.words[position] = word;
    for (Pages& pages : copy.pages) {
      pages[position / options_.page_size] = ++last_name_;
    }
  }
  void cut(Copy& copy, std::int64_t length) const {
    copy.words.resize(length);
    for (Pages& pages : copy.pages) {
      std::erase_if(pages,
                    [&](const auto& page) { return page.first * options_.page_size >= length; });
    }
  }

  // Whether `call` worked. It must end as expected, unless one of its allocations is made to fail.
  template <class Call>
  bool attempt(Outcome expected, const Call& call) {
    const bool starved = !expected && random_.one_in(3);
    Outcome outcome;
    try {
      const FailingAllocations failing(starved ? random_.between(0, 5) : -1);
      call();
    } catch (const Error& error) {
      outcome = error.code();
      ++failures_[error.code()];
    }
    EXPECT_TRUE(outcome == expected || (starved && outcome == ErrorCode::out_of_memory));
    return !outcome;
  }
  static Outcome valid_if(bool valid) { return valid ? Outcome() : ErrorCode::invalid_argument; }

  void release(std::int64_t index) {
    if (attempt({}, [&] { cache_.release(copies_[index].id); })) {
      copies_.erase(copies_.begin() + index);
    }
  }

  void fork() {
    Copy child = copies_[pick()];
    const std::int64_t length = pick_prefix(child);
    if (attempt(valid_if(can_resume(child, length)),
                [&] { child.id = cache_.fork(child.id, length); })) {
      cut(child, length);
      copies_.push_back(child);
    }
  }

  void truncate() {
    Copy& copy = copies_[pick()];
    const std::int64_t length = pick_prefix(copy);
    if (attempt(valid_if(can_resume(copy, length)), [&] { cache_.truncate(copy.id, length); })) {
      cut(copy, length);
    }
  }

  void keep() {
    const std::int64_t index = pick();
    const Copy& old = copies_[index];
    Copies next = copies_;
    const std::int64_t start = pick_prefix(old);
    std::vector<std::int64_t> accepted;
    bool held = true;
    for (std::int64_t from = start; from < std::ssize(old.words); ++from) {
      if (random_.one_in(3)) {
        continue;
      }
      const std::int64_t to = start + std::ssize(accepted);
      accepted.push_back(from - start);
      if (to != from) {
        write_word(next[index], to, old.words[from]);
        for (int group = 0; group < groups(); ++group) {
          held = held && to >= first_held(old, group);
        }
      }
    }
    const std::int64_t length = start + std::ssize(accepted);
    const Outcome expected = held && can_resume(old, length) ? fits(next) : valid_if(false);
    if (attempt(expected, [&] { cache_.keep(old.id, start, accepted); })) {
      cut(next[index], length);
      copies_ = next;
    }
  }

  void step() {
    Copies next = copies_;
    std::vector<Append> step;
    std::vector<std::int64_t> words;
    std::rotate(next.begin(), next.begin() + pick(), next.end());
    for (Copy& copy : std::span(next).first(pick() + 1)) {
      step.push_back({copy.id, random_.pick<std::int64_t>({0, 1, 1, 1, 2, 5, 13})});
      for (int group = 0; group < groups(); ++group) {
        const std::int64_t start = window_start(group, std::ssize(copy.words));
        std::erase_if(copy.pages[group], [&](const auto& page) {
          return (page.first + 1) * options_.page_size <= start;
        });
      }
      for (std::int64_t i = 0; i < step.back().tokens; ++i) {
        words.push_back(random_.between(0, kWords - 1));
        write_word(copy, std::ssize(copy.words), words.back());
      }
    }
    for (int group = 0; random_.one_in(2) && group < groups(); ++group) {
      EXPECT_EQ(cache_.pages_needed(step, group),
                pages_free(copies_, group) - pages_free(next, group));
    }
    if (!attempt(fits(next), [&] { cache_.reserve(step); })) {
      return;
    }
    copies_ = next;
    for (int layer = 0; layer < cache_.layers(); ++layer) {
      cache_.write(layer, rows(k_, words, layer), options_.latent ? v_ : rows(v_, words, layer));
    }
    for (int group = 0; group < groups(); ++group) {
      compare_batch(step, group);
    }
  }

  static Tensor rows(const Tensor& table, std::span<const std::int64_t> words, int layer) {
    Tensor result = Tensor::empty(DType::f32, {std::ssize(words), table.size(1), table.size(2)});
    const std::int64_t size = table.stride(0);
    for (std::int64_t i = 0; i < std::ssize(words); ++i) {
      std::copy_n(table.data_as<float>() + (words[i] + layer) % kWords * size, size,
                  result.data_as<float>() + i * size);
    }
    return result;
  }

  // Follows the page table as attention would.
  void compare_batch(const std::vector<Append>& step, int group) {
    const RaggedBatch batch = cache_.batch(group);
    const int layer = options_.groups[group].layers.front();
    const std::int64_t page_size = options_.page_size;
    EXPECT_EQ(batch.window, options_.groups[group].window);
    ASSERT_EQ(batch.kv_lens.numel(), std::ssize(step));
    EXPECT_EQ(batch.q_starts.get({0}), 0);
    for (std::int64_t r = 0; r < std::ssize(step); ++r) {
      const Copy& copy = copies_[r];
      EXPECT_EQ(batch.q_starts.get({r + 1}) - batch.q_starts.get({r}), step[r].tokens);
      EXPECT_EQ(batch.kv_lens.get({r}), copy.words.size());
      for (std::int64_t column = 0; column < batch.page_table.size(1); ++column) {
        ASSERT_EQ(batch.page_table.get({r, column}) != -1, copy.pages[group].contains(column));
      }
      const std::int64_t first = first_held(copy, group);
      std::vector<std::int64_t> slots;
      for (std::int64_t at = first; at < std::ssize(copy.words); ++at) {
        const auto page = static_cast<std::int64_t>(batch.page_table.get({r, at / page_size}));
        slots.push_back(page * page_size + at % page_size);
      }
      const Tensor expected = rows(stored_k_, std::span(copy.words).subspan(first), layer);
      const Tensor k = Tensor::empty(DType::f32, expected.sizes());
      read_slots(cache_.layer(layer), slots, k);
      EXPECT_TRUE(same_bits(k, expected));
    }
  }

  void compare() {
    for (int group = 0; group < groups(); ++group) {
      ASSERT_EQ(cache_.pages_free(group), pages_free(copies_, group));
    }
    for (const Copy& copy : copies_) {
      ASSERT_EQ(cache_.length(copy.id), std::ssize(copy.words));
      const int layer = static_cast<int>(random_.between(0, cache_.layers() - 1));
      const std::int64_t first = first_held(copy, cache_.group_of(layer));
      ASSERT_EQ(cache_.first_held(copy.id, cache_.group_of(layer)), first);
      const Tensor expected_k = rows(stored_k_, std::span(copy.words).subspan(first), layer);
      const Tensor expected_v = rows(stored_v_, std::span(copy.words).subspan(first), layer);
      const Tensor k = Tensor::empty(DType::f32, expected_k.sizes());
      const Tensor v = Tensor::empty(DType::f32, expected_v.sizes());
      cache_.read(copy.id, layer, first, k, v);
      ASSERT_TRUE(same_bits(k, expected_k) && same_bits(v, expected_v)) << "layer " << layer;
    }
  }

  KvCacheOptions options_;
  KvCache cache_;
  Random random_;
  Tensor k_;
  Tensor v_;
  Tensor stored_k_;
  Tensor stored_v_;
  Copies copies_;
  std::int64_t last_name_ = 0;
  std::map<ErrorCode, int> failures_;
};

}  // namespace flexattn::test
