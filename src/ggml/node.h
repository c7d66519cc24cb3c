#pragma once

// A FLASH_ATTN_EXT node of ggml's graph, in the library's terms.

#include <ggml.h>

#include <string>

#include "flexattn/tensor.h"

namespace flexattn::ggml {

// Views of the node's memory. The last three are undefined if it has none.
struct Node {
  // For a node that is not declined.
  explicit Node(const ggml_tensor& op);

  Tensor q;
  Tensor k;
  Tensor v;
  Tensor out;
  Tensor mask;
  Tensor sinks;
  Tensor kv_rows;
  float scale;
  float max_bias;  // ALiBi's, which scales the mask by a slope for each head. 0 if there is none.
  float soft_cap;  // 0 if there is none.
  // MiniMax-M3 makes each group of heads a batch entry, so its heads lose their numbers.
  bool renumbers_heads;
};

// Why the plugin leaves the node to the host, or null. It reads no tensor's memory.
const char* reason_to_decline(const ggml_tensor& op);

// Its types, heads and features, without the lengths.
std::string describe(const ggml_tensor& op);

}  // namespace flexattn::ggml
