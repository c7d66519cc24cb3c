#include "plan/cached_step.h"

#include <optional>

#include "core/check.h"

namespace flexattn::plan {
namespace {

Span keys_read(const Request& request) {
  return request.q_len > 0 ? Span{request.first_key, request.kv_len} : Span{};
}

// The first request with keys that no one sequence of the step holds.
std::optional<std::int64_t> find_stranger(const cache::LayerAccess& access,
                                          const Problem& problem) {
  for (std::int64_t b = 0; b < std::ssize(problem.requests); ++b) {
    const Span keys = keys_read(problem.requests[b]);
    if (keys.empty()) {
      continue;
    }
    const std::int64_t count = keys.end - round_down(keys.begin, problem.page_size);
    const auto pages =
        std::span(problem.pages)
            .subspan(problem.key_place(b, keys.begin).page, ceil_div(count, problem.page_size));
    if (!access.is_held(b, pages, count)) {
      return b;
    }
  }
  return {};
}

void check_written(const cache::LayerAccess& access, const Problem& problem) {
  for (std::int64_t b = 0; b < std::ssize(problem.requests); ++b) {
    for (Span keys = keys_read(problem.requests[b]); !keys.empty();) {
      const KeyPlace place = problem.key_place(b, keys.begin);
      const std::int64_t count = std::min(keys.size(), problem.page_size - place.slot);
      access.check_written(
          Span{0, count}.shifted(problem.pages[place.page] * problem.page_size + place.slot));
      keys.begin += count;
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
