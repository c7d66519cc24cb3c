#include "cuda/backward_kernels.h"

#include <algorithm>
#include <limits>

#include "core/check.h"
#include "templates/cuda/backward_launch.cuh"

namespace flexattn::cuda {
namespace {

using kernel::kSquareSide;

// Beside the factors, four warps have a score and a gradient for each pair of a square, if tables
// get gradients, or else the bits of a square.
constexpr int kPairBytes = kSquareSide * kSquareSide * 8;
constexpr int kBitBytes = kSquareSide * kSquareSide / 8;
// A producer's steps, assignments and barriers.
constexpr int kPipeOverhead = 1024;
// A word for each query of a slab. For wgmma the next slab must start at a multiple of 1024 bytes.
constexpr int kSaltBytes = kSquareSide * sizeof(kernel::u64);
constexpr int kAlignedSaltBytes = 1024;
constexpr int kMostStages = 4;
// Two consumers' own slabs and two stages must fit in shared memory.
constexpr int kWidestPiped = 128;

const char* grain_of(const expr::Node& entry) {
  const bool by_query = (entry.uses & (expr::kUsesQ | expr::kUsesScore)) != 0;
  const bool by_key = (entry.uses & (expr::kUsesKv | expr::kUsesScore)) != 0;
  return by_query && by_key ? "diagonal" : by_query ? "row" : by_key ? "column" : "square";
}

int factor_bytes(const BackwardShape& shape) {
  const KernelShape& tiles = shape.tiles;
  return kSquareSide * (tiles.row_bytes(tiles.qk_width) + tiles.row_bytes(tiles.v_width) +
                        int{sizeof(kernel::RowTerms)}) +
         shape.salt_bytes;
}

SweepShape sweep_shape(const BackwardShape& shape, int scratch_bytes, const DeviceProperties& gpu) {
  const int factors = factor_bytes(shape);
  SweepShape sweep = {.plain_bytes = (shape.pieces ? 2 : 3) * factors + scratch_bytes};
  if (shape.piped()) {
    const int fixed = shape.tiles.slabs * (factors + scratch_bytes) + kPipeOverhead;
    sweep.stages = std::min((gpu.shared_bytes_per_block - fixed) / factors, kMostStages);
    sweep.piped_bytes = fixed + sweep.stages * factors;
  }
  return sweep;
}

}  // namespace

Tiling BackwardShape::tiling(const DeviceProperties& gpu) const {
  return {.rows = tiles.rows(),
          .keys = tiles.rows(),
          .columns = std::numeric_limits<int>::max(),
          .multiprocessors = gpu.multiprocessors,
          .cache_bytes = gpu.l2_bytes,
          .forward = false,
          .folds = folds,
          .resident_blocks = piped() ? 1 : 2};
}

BackwardShape choose_backward(const plan::Problem& problem, DType out_dtype,
                              const expr::Derivative& derivative, const DeviceProperties& gpu,
                              CudaKernel wanted) {
  // Where keys are the rows, a thread has 16 queries, and finding each one's head would be dear.
  const expr::Graph* score = problem.score_graph();
  BackwardShape shape{
      .tiles = {.keys = kSquareSide},
      .wide_upstream = out_dtype == DType::f32,
      .folds = score == nullptr || (score->uses() & (expr::kUsesH | expr::kUsesQ)) == 0};
  // An f32 gradient need not fit in f16's range.
  const bool precise = shape.wide_upstream && problem.dtype != DType::bf16;
  const bool hopper = choose_kernel(problem, gpu, wanted).kernel == CudaKernel::hopper && !precise;
  shape.tiles.kernel = hopper ? CudaKernel::hopper : CudaKernel::portable;
  shape.tiles.overlaps = hopper;
  shape.tiles.element = precise ? DType::f32 : problem.dtype;
  if (problem.dropout > 0) {
    shape.salt_bytes = hopper ? kAlignedSaltBytes : kSaltBytes;
  }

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
  const int query_scratch = derivative.terms.empty() ? kBitBytes : kPairBytes;
  // Pieces take at most 99 KB, which fits every GPU from 8.0 on.
  if (problem.qk_dim > shape.qk_depth || problem.v_dim > shape.v_depth ||
      sweep_shape(shape, query_scratch, gpu).plain_bytes > gpu.shared_bytes_per_block) {
    shape.pieces = true;
    shape.qk_depth = shape.v_depth = shape.tiles.qk_width = shape.tiles.v_width = columns;
  } else if (hopper && std::max(shape.tiles.qk_width, shape.tiles.v_width) <= kWidestPiped) {
    shape.tiles.slabs = 2;
  }
  shape.by_queries = sweep_shape(shape, query_scratch, gpu);
  shape.by_keys = sweep_shape(shape, kBitBytes, gpu);
  shape.tiles.stages = std::max(shape.by_keys.stages, 1);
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
  for (const auto& [name, value] :
       {std::pair("kPieces", shape.pieces ? 1 : 0),
        {"kFolds", shape.folds ? 1 : 0},
        {"kSweepsTogether", shape.sweeps_together(problem, mods) ? 1 : 0},
        {"kQkDepth", shape.qk_depth},
        {"kVDepth", shape.v_depth},
        {"kKeyColumns", shape.key_columns},
        {"kFactorBytes", factor_bytes(shape)},
        {"kSaltBytes", shape.salt_bytes},
        {"kQueryBytes", shape.by_queries.plain_bytes},
        {"kKeyBytes", shape.by_keys.plain_bytes},
        {"kPipedQueryBytes", shape.by_queries.piped_bytes},
        {"kPipedKeyBytes", shape.by_keys.piped_bytes},
        {"kQueryStages", shape.by_queries.stages},
        {"kKeyStages", shape.by_keys.stages},
        {"kTermCount", static_cast<int>(derivative.terms.size())}}) {
    text += concat("  static constexpr int ", name, " = ", value, ";\n");
  }
  text += "  static constexpr TermKind kTerms[] = {";
  for (const expr::TableTerm& term : derivative.terms) {
    text += concat("{Grain::", grain_of(derivative.graph.nodes[term.entry]),
                   term.partner >= 0 ? ", true}, " : ", false}, ");
  }
  text +=
      concat("{}};\n};\n}\n#include \"backward_", shape.piped() ? "hopper" : "blocks", ".cuh\"\n");
  return {.text = std::move(text),
          .architecture = shape.tiles.architecture(capability),
          .kernels = {"find_row_terms", "mark_squares", "query_gradients",
                      "careful_query_gradients", "add_query_parts", "key_gradients",
                      "careful_key_gradients", "add_key_parts", "sum_sinks", "store_table"}};
}

}  // namespace flexattn::cuda
