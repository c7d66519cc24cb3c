#pragma once

#include <array>

#include "support/problem.h"

namespace flexattn::test {

// The output of a problem of one request, whose queries are its last tokens, by the ragged call on
// a cache of `stored`.
inline Tensor run_cached(const Problem& problem, DType stored, const Execution& execution) {
  const std::int64_t keys = problem.k.size(2);
  const std::int64_t old_keys = keys - problem.q.size(2);
  KvCache cache({.groups = {{.layers = {0}, .pages = keys}},
                 .kv_heads = problem.k.size(1),
                 .qk_dim = problem.k.size(3),
                 .v_dim = problem.v.size(3),
                 .dtype = stored,
                 .page_size = 24});
  const SequenceId sequence = cache.add();
  for (const auto& [begin, end] : {std::array<std::int64_t, 2>{0, old_keys}, {old_keys, keys}}) {
    cache.reserve(std::array{Append{sequence, end - begin}});
    cache.write(0, as_ragged(problem.k).slice(0, begin, end),
                as_ragged(problem.v).slice(0, begin, end));
  }
  AttentionOptions options = problem.options;
  options.q_offset = {};
  options.execution = execution;
  Tensor out = Outputs(problem).out;
  attention(as_ragged(problem.q), cache.layer(0), as_ragged(out), cache.batch(0), options);
  return out;
}

}  // namespace flexattn::test
