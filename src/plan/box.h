#pragma once

#include "expr/ranges.h"
#include "plan/problem.h"

namespace flexattn::plan {

// Every position that a mod can see in the call.
inline expr::Box box_of(const Problem& problem) {
  expr::Box box{.b = {0, std::ssize(problem.requests)},
                .h = Span{0, problem.heads}.shifted(problem.head_offset),
                .q = {4 * kMaxPosition, -4 * kMaxPosition},
                .kv = Span{0, 1}.shifted(problem.kv_offset)};
  for (const Request& request : problem.requests) {
    if (request.q_len > 0) {
      box.q = hull(box.q, problem.query_positions(request, {0, request.q_len}));
      box.kv = hull(box.kv, problem.key_positions(request, {0, request.kv_len}));
    }
  }
  return box;
}

}  // namespace flexattn::plan
