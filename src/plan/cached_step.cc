#include "plan/cached_step.h"

#include <optional>

#include "core/check.h"

namespace flexattn::plan {
namespace {

// The first request with keys that no one sequence of the step holds.
std::optional<std::int64_t> find_stranger(const cache::LayerAccess& access,
                                          const Problem& problem) {
  for (std::int64_t b = 0; b < std::ssize(problem.requests); ++b) {
    const Request& request = problem.requests[b];
    if (request.q_len == 0 || request.first_key == request.kv_len) {
      continue;
    }
    const KeyPlace first = problem.key_place(b, request.first_key);
    const KeyPlace last = problem.key_place(b, request.kv_len - 1);
    const auto pages = std::span(problem.pages).subspan(first.page, last.page - first.page + 1);
    if (!access.is_held(
            b, pages, {first.slot, (last.page - first.page) * problem.page_size + last.slot + 1})) {
      return b;
    }
  }
  return {};
}

void check_written(const cache::LayerAccess& access, const Problem& problem) {
  for (std::int64_t b = 0; b < std::ssize(problem.requests); ++b) {
    for (Span keys : problem.requests[b].held_keys()) {
      while (problem.requests[b].q_len > 0 && !keys.empty()) {
        const KeyPlace place = problem.key_place(b, keys.begin);
        const std::int64_t count = std::min(keys.size(), problem.page_size - place.slot);
        access.check_written(
            Span{0, count}.shifted(problem.pages[place.page] * problem.page_size + place.slot));
        keys.begin += count;
      }
    }
  }
}

}  // namespace

CachedStep::CachedStep(std::uint64_t number, const cache::LayerAccess& pages,
                       const Problem& problem)
    : number_(number), known_held_(pages.has_owners() && !find_stranger(pages, problem)) {}

void CachedStep::start_run(cache::LayerAccess& pages, const Problem& problem) const {
  pages.check_step(number_);
  if (!pages.has_owners()) {
    return;
  }
  if (const auto b = known_held_ ? std::nullopt : find_stranger(pages, problem)) {
    fail(ErrorCode::invalid_argument, "the page table and kv_lens give request ", *b,
         " keys that no sequence of the cache's current step holds");
  }
  if (!pages.start_reading()) {
    check_written(pages, problem);
  }
}

}  // namespace flexattn::plan
