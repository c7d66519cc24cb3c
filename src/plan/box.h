#pragma once

#include <optional>

#include "expr/ranges.h"
#include "plan/problem.h"

namespace flexattn::plan {

// Every position that a mod can see in the call. Without any pair it is one arbitrary point, as a
// box is never empty.
inline expr::Box box_of(const Problem& problem) {
  std::optional<expr::Box> box;
  for (const Request& request : problem.requests) {
    if (request.q_len > 0 && request.kv_len > 0 && problem.heads > 0) {
      const Span q = problem.query_positions(request, {0, request.q_len});
      const Span kv = problem.key_positions(request, {0, request.kv_len});
      box = {.b = {0, std::ssize(problem.requests)},
             .h = Span{0, problem.heads}.shifted(problem.head_offset),
             .q = box ? hull(box->q, q) : q,
             .kv = box ? hull(box->kv, kv) : kv};
    }
  }
  return box.value_or(expr::Box{{0, 1}, {0, 1}, {0, 1}, {0, 1}});
}

}  // namespace flexattn::plan
