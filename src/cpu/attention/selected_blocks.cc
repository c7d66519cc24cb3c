#include "cpu/attention/selected_blocks.h"

#include <algorithm>
#include <bit>

#include "core/threads.h"
#include "plan/selection.h"

namespace flexattn::cpu {
namespace {

// A thread takes at least this many entries at a time.
constexpr std::int64_t kItemEntries = 2048;

std::int64_t bit_words(const plan::Problem& problem) {
  return round_up(problem.selection.count, kCacheLine / sizeof(std::uint64_t));
}

}  // namespace

SelectedBlocks::SelectedBlocks(Arena& arena, const plan::Problem& problem, int threads)
    : problem_(problem),
      threads_(threads),
      tokens_(problem.selection.given ? problem.tokens() : 0),
      sharing_(tokens_ > 0 && problem.heads > 0 ? problem.heads / problem.selection.heads : 1),
      lists_(arena.take<std::int32_t>(tokens_ * problem.selection.heads *
                                      (problem.selection.count + 1))),
      bits_(arena.take<std::uint64_t>(threads * bit_words(problem))) {}

void SelectedBlocks::read(const plan::Rows& selected, ThreadPool* pool, int team) const {
  const std::int64_t rows = tokens_ * problem_.selection.heads;
  if (rows == 0) {
    return;
  }
  const std::int64_t each = ceil_div(kItemEntries, problem_.selection.count + 1);
  const std::span requests(problem_.requests);
  const auto read_some = [&](std::int64_t item, int worker) {
    for (std::int64_t row = item * each; row < std::min((item + 1) * each, rows); ++row) {
      const std::int64_t token = row % tokens_;
      const std::int64_t b =
          problem_.ragged ? std::ranges::upper_bound(requests, token, {}, &plan::Request::q_begin) -
                                requests.begin() - 1
                          : token / requests[0].q_len;
      read_row(selected, b, row / tokens_, token - problem_.tokens_before(b),
               bits_ + worker * bit_words(problem_));
    }
  };
  parallel_for(pool, team, ceil_div(rows, each), read_some, threads_);
}

// Where the entries are a large share of all blocks, a bit for each block sorts them faster.
void SelectedBlocks::read_row(const plan::Rows& selected, std::int64_t b, std::int64_t own_head,
                              std::int64_t token, std::uint64_t* bits) const {
  const plan::Request& request = problem_.requests[b];
  const plan::SelectedRow entries(problem_, selected, b, own_head, token);
  const Span held{request.first_key / block(),
                  request.first_key < request.kv_len ? ceil_div(request.kv_len, block()) : 0};
  std::int32_t* const list = list_of(b, own_head, token);
  std::int32_t* const first = list + 1;
  std::int32_t* end = first;
  for (std::int64_t index = 0; index < problem_.selection.count; ++index) {
    const std::int64_t entry = entries[index];
    *end = static_cast<std::int32_t>(entry);
    end += held.contains({entry, entry + 1}) ? 1 : 0;
  }
  if (const std::int64_t words = ceil_div(held.end, 64); words <= problem_.selection.count) {
    std::fill_n(bits, words, 0);
    for (const std::uint32_t entry : std::span(first, end)) {
      bits[entry / 64] |= std::uint64_t{1} << entry % 64;
    }
    end = first;
    for (std::int32_t word = 0; word < words; ++word) {
      for (std::uint64_t left = bits[word]; left != 0; left &= left - 1) {
        *end++ = 64 * word + std::countr_zero(left);
      }
    }
  } else {
    std::sort(first, end);
    end = std::unique(first, end);
  }
  *list = static_cast<std::int32_t>(end - first);
}

KeyMap SelectedBlocks::map_of(std::int64_t b, std::int64_t head, std::int64_t token) const {
  const plan::Request& request = problem_.requests[b];
  const std::span blocks = of(b, head, token);
  KeyMap map{blocks.data(), static_cast<std::uint32_t>(block())};
  if (!blocks.empty()) {
    map.present = {std::max<std::int64_t>(request.first_key - blocks.front() * block(), 0),
                   (std::ssize(blocks) - 1) * block() +
                       std::min(block(), request.kv_len - blocks.back() * block())};
  }
  return map;
}

}  // namespace flexattn::cpu
