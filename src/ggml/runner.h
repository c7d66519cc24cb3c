#pragma once

#include <memory>
#include <vector>

#include "ggml/node.h"
#include "ggml/settings.h"

namespace flexattn::ggml {

// Computes nodes. Nothing tells when the host has filled a mask anew, so each node's is read. The
// plan stays for as long as that finds the same blocks, as it does from layer to layer.
class Runner {
 public:
  explicit Runner(Settings settings);
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  ~Runner();

  // `threads` is as in Execution.
  void run(const Node& node, int threads);

 private:
  class Kind;

  Settings settings_;
  std::vector<std::unique_ptr<Kind>> kinds_;  // The latest first.
};

}  // namespace flexattn::ggml
