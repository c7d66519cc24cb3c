#pragma once

// Random operations on a KvCache and on a plain copy of what it should hold.

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <set>
#include <vector>

#include "core/math.h"
#include "flexattn/attention.h"
#include "flexattn/error.h"
#include "flexattn/kv_cache.h"
#include "support/allocations.h"
#include "support/errors.h"
#include "support/oracle.h"
#include "values.h"

namespace flexattn::test {

class Model {
 public:
  Model(const KvCacheOptions& options, std::uint64_t seed)
      : options_(options),
        cache_(options),
        plain_(plain_options(options)),
        random_(seed),
        k_(random_floats({kWords, options.kv_heads, options.qk_dim}, random_)),
        v_(options.latent ? Tensor()
                          : random_floats({kWords, options.kv_heads, *options.v_dim}, random_)),
        stored_k_(Tensor::empty(DType::f32, k_.sizes())),
        stored_v_(Tensor::empty(DType::f32, {kWords, options.kv_heads, *options.v_dim})) {
    const Append all{plain_.add(), kWords};
    plain_.reserve({&all, 1});
    plain_.write(0, k_, v_);
    plain_.read(all.sequence, 0, 0, stored_k_, stored_v_);
  }

  void operate() {
    const std::int64_t choice = random_.between(0, 19);
    const bool crowded = copies_.size() >= 7;
    if (copies_.empty() || (choice == 0 && !crowded)) {
      SequenceId id{};
      const std::int64_t start = random_.one_in(3) ? random_.between(1, 12) : 0;
      if (attempt({}, [&] { id = cache_.add(start); })) {
        copies_.push_back({id, std::vector<std::int64_t>(start), std::vector<Pages>(groups()),
                           start, std::vector<std::int64_t>(groups())});
      }
    } else if (choice < 3) {
      release(random_.between(0, std::ssize(copies_) - 1));
    } else if (choice < 7 && !crowded) {
      fork();
    } else if (choice < 8) {
      truncate();
    } else if (choice < 11) {
      keep();
    } else if (choice < 12) {
      cache_.trim();
    } else {
      step();
    }
    if (!random_.one_in(4)) {
      compare();
      compare_plan();
    }
  }

  void release_all() {
    while (!copies_.empty()) {
      release(0);
    }
    compare();
  }

  // How often a call failed with this code.
  int failures(ErrorCode code) { return failures_[code]; }
  // How often an unwritten token or a plan of an earlier step was refused.
  int unwritten_reads() const { return unwritten_reads_; }
  int stale_runs() const { return stale_runs_; }

 private:
  static constexpr std::int64_t kWords = 251;
  // A word has this bit, shifted by the layer, where that layer of its token was never written.
  static constexpr std::int64_t kUnwritten = 256;

  // A cache that holds each word at that slot, and in which nothing is ever moved or shared.
  static KvCacheOptions plain_options(KvCacheOptions options) {
    options.groups = {{.layers = {0}, .pages = kWords}};
    options.memory = {};
    return options;
  }
  static std::int64_t row_of(std::int64_t word, int layer) {
    return (word % kUnwritten + layer) % kWords;
  }
  static bool are_written(std::span<const std::int64_t> words, int layer) {
    return std::ranges::none_of(words,
                                [&](auto word) { return (word & kUnwritten << layer) != 0; });
  }

  // By page number within a sequence, a name that only sequences sharing that page have in common.
  using Pages = std::map<std::int64_t, std::int64_t>;
  struct Copy {
    SequenceId id;
    std::vector<std::int64_t> words;  // Layer l of a token holds row (word + l) of k_ and v_.
    std::vector<Pages> pages;         // By group.
    std::int64_t start = 0;
    std::vector<std::int64_t> freed_until;  // By group: the end of the last page that was freed.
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
    return std::max(copy.start, copy.freed_until[group]);
  }
  // The end of the first tokens, or with `whole` of their pages.
  std::int64_t kept_until(const Copy& copy, int group, bool whole) const {
    const std::int64_t count = options_.groups[group].first_tokens;
    return count > 0 && whole ? round_up(copy.start + count, options_.page_size)
                              : copy.start + count;
  }
  bool can_resume(const Copy& copy, std::int64_t length) const {
    for (int group = 0; length > 0 && group < groups(); ++group) {
      if (length < copy.start || (length > kept_until(copy, group, true) &&
                                  window_start(group, length) < copy.freed_until[group])) {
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
    for (int group = 0; group < groups(); ++group) {
      std::erase_if(copy.pages[group], [&](const auto& page) {
        return std::max(page.first * options_.page_size, copy.start) >= length;
      });
      copy.freed_until[group] *= length > kept_until(copy, group, true) ? 1 : 0;
    }
    copy.start = length > 0 ? copy.start : 0;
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
      plan_is_current_ = false;
    }
  }

  void fork() {
    Copy child = copies_[pick()];
    const std::int64_t length = pick_prefix(child);
    if (attempt(valid_if(can_resume(child, length)),
                [&] { child.id = cache_.fork(child.id, length); })) {
      cut(child, length);
      copies_.push_back(child);
      plan_is_current_ = false;
    }
  }

  void truncate() {
    Copy& copy = copies_[pick()];
    const std::int64_t length = pick_prefix(copy);
    if (attempt(valid_if(can_resume(copy, length)), [&] { cache_.truncate(copy.id, length); })) {
      cut(copy, length);
      plan_is_current_ = false;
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
    held = held && (accepted.empty() || start >= old.start);
    const std::int64_t length = start + std::ssize(accepted);
    const Outcome expected = held && can_resume(old, length) ? fits(next) : valid_if(false);
    if (attempt(expected, [&] { cache_.keep(old.id, start, accepted); })) {
      cut(next[index], length);
      copies_ = next;
      plan_is_current_ = false;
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
          const std::int64_t end = (page.first + 1) * options_.page_size;
          const bool leaves = end <= start && end > kept_until(copy, group, true);
          copy.freed_until[group] = leaves ? end : copy.freed_until[group];
          return leaves;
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
    const bool careless = random_.one_in(8);
    for (int layer = 0; layer < cache_.layers(); ++layer) {
      write(step, words, layer, careless);
    }
    // Reading blanks a layer that was skipped, which the end of the step must otherwise do.
    for (int group = 0; group < groups() && !(careless && random_.one_in(2)); ++group) {
      compare_batch(step, group);
    }
    plan(step);
    if (careless && random_.one_in(2)) {
      compare_plan();
      cancel(step);
    }
  }

  // Writes the layer in one of the ways that there are. If `careless`, it may leave tokens out.
  void write(const std::vector<Append>& step, const std::vector<std::int64_t>& words, int layer,
             bool careless) {
    const Tensor k = rows(k_, words, layer);
    const Tensor v = options_.latent ? v_ : rows(v_, words, layer);
    const std::int64_t way = random_.between(careless ? 0 : 2, 7);
    std::vector<bool> skipped(words.size(), way < 2);
    if (way == 1) {
      EXPECT_TRUE(is_refused({"k"}, [&] { cache_.write(layer, k.slice(2, 1, k.size(2)), v); }));
    } else if (way == 2 || way == 3) {
      const Tensor slots = cache_.slots(cache_.group_of(layer)).to(DType::i64);
      for (std::int64_t i = 0; i < std::ssize(words); ++i) {
        skipped[i] = careless && random_.one_in(3);
        if (skipped[i]) {
          slots.set({i}, -1);
        } else if (way == 2) {
          store_by_hand(layer, slots.data_as<std::int64_t>()[i], row_of(words[i], layer));
        }
      }
      if (way == 3) {
        write_slots(cache_.layer(layer), slots, k, v);
      }
    } else if (way > 3) {
      cache_.write(layer, k, v);
    }
    std::size_t token = 0;
    for (std::size_t r = 0; r < step.size(); ++r) {
      for (std::int64_t& word : std::span(copies_[r].words).last(step[r].tokens)) {
        word |= skipped[token++] ? kUnwritten << layer : 0;
      }
    }
  }

  void store_by_hand(int layer, std::int64_t slot, std::int64_t row) const {
    const auto at = [&](const Tensor& pages, std::int64_t place) {
      return pages.select(0, place / options_.page_size).select(1, place % options_.page_size);
    };
    for (const auto part :
         {&KeyValues::k, &KeyValues::v, &KeyValues::k_scales, &KeyValues::v_scales}) {
      if ((plain_.layer(0).*part).defined()) {
        at(cache_.layer(layer).*part, slot).copy_from(at(plain_.layer(0).*part, row));
      }
    }
  }

  void cancel(const std::vector<Append>& step) {
    if (attempt({}, [&] { cache_.cancel(); })) {
      for (std::size_t r = 0; r < step.size(); ++r) {
        cut(copies_[r], std::ssize(copies_[r].words) - step[r].tokens);
      }
      plan_is_current_ = false;
    }
  }

  // Plans the step's attention in one layer, and keeps the plan past the step.
  void plan(const std::vector<Append>& step) {
    plan_is_current_ = false;
    compare_plan();
    const int layer = static_cast<int>(random_.between(0, cache_.layers() - 1));
    const int group = cache_.group_of(layer);
    std::int64_t tokens = 0;
    plan_sees_written_ = true;
    for (std::size_t r = 0; r < step.size(); ++r) {
      const std::span words(copies_[r].words);
      const std::int64_t first = window_start(group, std::ssize(words) - step[r].tokens);
      const auto kept = words.first(std::min(kept_until(copies_[r], group, false), first));
      plan_sees_written_ &= step[r].tokens == 0 ||
                            (are_written(words.subspan(first), layer) && are_written(kept, layer));
      tokens += step[r].tokens;
    }
    queries_ = Tensor::zeros(DType::f32, {tokens, options_.kv_heads, options_.qk_dim});
    pages_ = cache_.layer(layer);
    plan_.replan(queries_, pages_, cache_.batch(group), {.execution = {.threads = 1}});
    plan_is_current_ = true;
  }

  void compare_plan() {
    if (!queries_.defined()) {
      return;
    }
    const Tensor out =
        Tensor::empty(DType::f32, {queries_.size(0), options_.kv_heads, *options_.v_dim});
    const auto run = [&] { plan_.run(queries_, pages_, out); };
    if (!plan_is_current_) {
      EXPECT_TRUE(is_refused({"current step"}, run));
      ++stale_runs_;
    } else if (!plan_sees_written_) {
      EXPECT_TRUE(is_refused({"never written"}, run));
      ++unwritten_reads_;
    } else {
      run();
      EXPECT_TRUE(out.numel() == 0 || is_all(out, 0, 100)) << "attention read a blank";
    }
  }

  // Whether `read` gave the words. It must be refused if one of them was never written.
  bool reads(std::span<const std::int64_t> words, int layer, const std::function<void()>& read) {
    if (are_written(words, layer)) {
      read();
      return true;
    }
    EXPECT_TRUE(is_refused({"never written"}, read));
    ++unwritten_reads_;
    return false;
  }

  static Tensor rows(const Tensor& table, std::span<const std::int64_t> words, int layer) {
    Tensor result = Tensor::empty(DType::f32, {std::ssize(words), table.size(1), table.size(2)});
    const std::int64_t size = table.stride(0);
    for (std::int64_t i = 0; i < std::ssize(words); ++i) {
      std::copy_n(table.data_as<float>() + row_of(words[i], layer) * size, size,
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
        ASSERT_EQ(batch.page_table.get({r, column}) != -1, column < std::ssize(copy.pages[group]));
      }
      const auto entry = [&](const Tensor& row) {
        return row.defined() ? static_cast<std::int64_t>(row.get({r})) : 0;
      };
      EXPECT_EQ(entry(batch.first_positions), copy.start);
      const std::int64_t left_out = copy.start / page_size + entry(batch.skipped_pages);
      const std::int64_t first = first_held(copy, group);
      std::vector<std::int64_t> slots;
      for (std::int64_t at = first; at < std::ssize(copy.words); ++at) {
        const auto page =
            static_cast<std::int64_t>(batch.page_table.get({r, at / page_size - left_out}));
        slots.push_back(page * page_size + at % page_size);
      }
      const Tensor expected = rows(stored_k_, std::span(copy.words).subspan(first), layer);
      const Tensor k = Tensor::empty(DType::f32, expected.sizes());
      if (reads(std::span(copy.words).subspan(first), layer,
                [&] { read_slots(cache_.layer(layer), slots, k); })) {
        EXPECT_TRUE(same_bits(k, expected));
      }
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
      if (reads(std::span(copy.words).subspan(first), layer,
                [&] { cache_.read(copy.id, layer, first, k, v); })) {
        ASSERT_TRUE(same_bits(k, expected_k) && same_bits(v, expected_v)) << "layer " << layer;
      }
    }
  }

  KvCacheOptions options_;
  KvCache cache_;
  KvCache plain_;
  Random random_;
  Tensor k_;
  Tensor v_;
  Tensor stored_k_;
  Tensor stored_v_;
  Copies copies_;
  std::int64_t last_name_ = 0;
  std::map<ErrorCode, int> failures_;
  int unwritten_reads_ = 0;
  int stale_runs_ = 0;

  Plan plan_;
  Tensor queries_;
  KeyValues pages_;
  bool plan_is_current_ = false;
  bool plan_sees_written_ = false;
};

}  // namespace flexattn::test
