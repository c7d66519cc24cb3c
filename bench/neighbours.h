#pragma once

// The problems next to a listed one. They show whether its speed depends on round numbers.

#include <functional>
#include <string>
#include <vector>

#include "bench/attention_case.h"
#include "bench/paged_case.h"

namespace flexattn::bench {

template <class Problem>
struct Neighbour {
  std::string name;  // len-1, len+1, dim80, dim96, group3, group7 or blhd.
  Problem problem;
};

// Gives a problem any shape, with mods and tables that fit it.
using Pose = std::function<AttentionProblem(const Shape&)>;

// A prefill, which has as many queries as keys, changes both lengths and keeps about as many query
// heads. A decode changes its number of keys, and keeps its KV heads, since they set its bytes.
std::vector<Neighbour<AttentionProblem>> neighbours(const Shape& listed, const Pose& pose);

// All keep their KV heads. Every request changes its number of keys, and a chunk of a prefill its
// queries too. Pages have one memory order, and a latent cache has only other lengths.
std::vector<Neighbour<PagedProblem>> neighbours(const PagedProblem& listed);

}  // namespace flexattn::bench
