#pragma once

#include "flexattn/attention.h"

namespace flexattn::dispatch {

// What a plan's options give each of its runs.
inline RunOptions defaults_of(const AttentionOptions& options) {
  return {.scale = options.scale,
          .sinks = options.sinks,
          .lse = options.lse,
          .max_scores = options.max_scores,
          .status = options.status,
          .stream = options.execution.stream,
          .selected = options.selected,
          .dropout_seed = options.dropout_seed};
}

inline RunOptions with_defaults(RunOptions options, const RunOptions& defaults) {
  options.scale = options.scale ? options.scale : defaults.scale;
  options.dropout_seed = options.dropout_seed ? options.dropout_seed : defaults.dropout_seed;
  options.stream = options.stream ? options.stream : defaults.stream;
  for (Tensor RunOptions::* field : {&RunOptions::sinks, &RunOptions::lse, &RunOptions::max_scores,
                                     &RunOptions::status, &RunOptions::selected}) {
    if (!(options.*field).defined()) {
      options.*field = defaults.*field;
    }
  }
  return options;
}

}  // namespace flexattn::dispatch
