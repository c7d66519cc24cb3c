#include "bench/neighbours.h"

#include <algorithm>

#include "core/blocks.h"
#include "core/check.h"

namespace flexattn::bench {
namespace {

constexpr std::int64_t kLengthSteps[] = {-1, 1};
constexpr std::int64_t kDims[] = {80, 96};
constexpr std::int64_t kGroups[] = {3, 7};

bool is_prefill(const Shape& shape) { return shape.q_len == shape.kv_len; }
bool is_prefill(const PagedProblem& /*problem*/) { return false; }

void lengthen(Shape& shape, std::int64_t step) {
  shape.q_len += is_prefill(shape) ? step : 0;
  shape.kv_len += step;
}

void lengthen(PagedProblem& problem, std::int64_t step) {
  for (Request& request : problem.requests) {
    const bool is_chunk = request.q_len > 1 && problem.parents.empty();
    request.q_len += is_chunk ? step : 0;
    request.kv_len += step;
  }
}

// `Sizes` is Shape or PagedProblem.
template <class Sizes>
void add_lengths(const Sizes& listed, std::vector<Neighbour<Sizes>>& all) {
  for (const std::int64_t step : kLengthSteps) {
    all.push_back({concat(step > 0 ? "len+" : "len", step), listed});
    lengthen(all.back().problem, step);
  }
}

template <class Sizes>
void add_heads(const Sizes& listed, std::vector<Neighbour<Sizes>>& all) {
  for (const std::int64_t dim : kDims) {
    all.push_back({concat("dim", dim), listed});
    all.back().problem.dim = dim;
  }
  for (const std::int64_t group : kGroups) {
    all.push_back({concat("group", group), listed});
    Sizes& sizes = all.back().problem;
    if (is_prefill(listed)) {
      sizes.kv_heads = std::max<std::int64_t>(listed.heads / group, 1);
    }
    sizes.heads = sizes.kv_heads * group;
  }
}

}  // namespace

std::vector<Neighbour<AttentionProblem>> neighbours(const Shape& listed, const Pose& pose) {
  std::vector<Neighbour<Shape>> shapes;
  add_lengths(listed, shapes);
  add_heads(listed, shapes);
  std::vector<Neighbour<AttentionProblem>> all;
  all.reserve(shapes.size() + 1);
  for (const auto& [name, shape] : shapes) {
    all.push_back({name, pose(shape)});
  }
  all.push_back({"blhd", pose(listed)});
  all.back().problem.length_major = true;
  return all;
}

std::vector<Neighbour<PagedProblem>> neighbours(const PagedProblem& listed) {
  std::vector<Neighbour<PagedProblem>> all;
  add_lengths(listed, all);
  if (!listed.latent_dim) {
    add_heads(listed, all);
  }
  std::erase_if(all, [](const Neighbour<PagedProblem>& neighbour) {
    return has_blocks(neighbour.problem.storage) && neighbour.problem.dim % kBlockValues != 0;
  });
  return all;
}

}  // namespace flexattn::bench
