#include "cuda/backward_kernels.h"

#include <algorithm>

#include "core/check.h"
#include "templates/cuda/backward_launch.cuh"

namespace flexattn::cuda {
namespace {

using kernel::kTileSide;

// Beside the tiles: two steps' row terms and visible bits, and a score and a gradient for each
// pair.
constexpr int kStepBytes = 2 * kTileSide * (sizeof(kernel::RowTerms) + 8);
constexpr int kPairBytes = kTileSide * kTileSide * 8;

const char* grain_of(const expr::Node& entry) {
  const bool by_query = (entry.uses & (expr::kUsesQ | expr::kUsesScore)) != 0;
  const bool by_key = (entry.uses & (expr::kUsesKv | expr::kUsesScore)) != 0;
  return by_query && by_key ? "diagonal" : by_query ? "row" : by_key ? "column" : "tile";
}

}  // namespace

int BackwardShape::key_shared_bytes() const {
  const int key_bytes = tiles.row_bytes(tiles.qk_width) + tiles.row_bytes(tiles.v_width);
  return (pieces ? 2 : 3) * kTileSide * key_bytes + kStepBytes;
}

int BackwardShape::query_shared_bytes() const {
  return key_shared_bytes() + (tables ? kPairBytes : 0);
}

BackwardShape choose_backward(const plan::Problem& problem, DType out_dtype,
                              const expr::Derivative& derivative, const DeviceProperties& gpu,
                              CudaKernel wanted) {
  BackwardShape shape{.tiles = {.keys = kTileSide},
                      .wide_upstream = out_dtype == DType::f32,
                      .tables = !derivative.terms.empty()};
  // An f32 gradient need not fit in f16's range.
  const bool precise = shape.wide_upstream && problem.dtype != DType::bf16;
  const bool hopper = choose_kernel(problem, gpu, wanted).kernel == CudaKernel::hopper && !precise;
  shape.tiles.kernel = hopper ? CudaKernel::hopper : CudaKernel::portable;
  shape.tiles.element = precise ? DType::f32 : problem.dtype;

  // A thread has registers for the sums of twice this many columns.
  const int columns = precise ? 64 : 128;
  const auto depth = [&](std::int64_t dim) {
    return static_cast<int>(
        round_up(std::clamp<std::int64_t>(dim, 1, std::int64_t{2} * columns), 32));
  };
  const auto width = [&](int used) {
    return static_cast<int>(round_up(used, used > columns ? columns : hopper ? 64 : 32));
  };
  shape.key_columns = columns;
  shape.qk_depth = depth(problem.qk_dim);
  shape.v_depth = depth(problem.v_dim);
  shape.tiles.qk_width = width(shape.qk_depth);
  shape.tiles.v_width = width(shape.v_depth);
  // Pieces take at most 99 KB, which fits every GPU from 8.0 on.
  if (problem.qk_dim > shape.qk_depth || problem.v_dim > shape.v_depth ||
      shape.query_shared_bytes() > gpu.shared_bytes_per_block) {
    shape.pieces = true;
    shape.qk_depth = shape.v_depth = shape.tiles.qk_width = shape.tiles.v_width = columns;
  }
  shape.query_columns = shape.tiles.qk_width;
  return shape;
}

Source backward_source(const plan::Problem& problem, const BackwardShape& shape,
                       const expr::Derivative& derivative, int capability, const ModsSource& mods) {
  const bool hopper = shape.tiles.kernel == CudaKernel::hopper;
  std::string text =
      concat(kernel_prelude(problem, shape.tiles, mods),
             "#include \"backward_launch.cuh\"\n#define FLEXATTN_WGMMA_PRODUCTS ", hopper ? 1 : 0,
             "\nnamespace flexattn::cuda::kernel {\nstruct Backward {\n",
             "  using Upstream = ", shape.wide_upstream ? "float" : "Config::Query", ";\n");
  for (const auto& [name, value] : {std::pair("kPieces", shape.pieces ? 1 : 0),
                                    {"kQkDepth", shape.qk_depth},
                                    {"kVDepth", shape.v_depth},
                                    {"kQueryColumns", shape.query_columns},
                                    {"kKeyColumns", shape.key_columns},
                                    {"kSharedBytes", shape.key_shared_bytes()},
                                    {"kTermCount", static_cast<int>(derivative.terms.size())}}) {
    text += concat("  static constexpr int ", name, " = ", value, ";\n");
  }
  text += "  static constexpr TermKind kTerms[] = {";
  for (const expr::TableTerm& term : derivative.terms) {
    text += concat("{Grain::", grain_of(derivative.graph.nodes[term.entry]),
                   term.partner >= 0 ? ", true}, " : ", false}, ");
  }
  text += "{}};\n};\n}\n#include \"backward_keys.cuh\"\n#include \"backward_queries.cuh\"\n";
  return {.text = std::move(text),
          .architecture = shape.tiles.architecture(capability),
          .kernels = {"find_row_terms", "query_gradients", "key_gradients", "sum_sinks",
                      "store_table"}};
}

}  // namespace flexattn::cuda
