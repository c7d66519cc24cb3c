#include "cuda/kernels.h"

#include <algorithm>
#include <bit>

#include "core/check.h"
#include "expr/operations.h"
#include "expr/scalar_ops.h"
#include "templates/cuda/launch.cuh"

namespace flexattn::cuda {
namespace {

constexpr int kHopper = 90;
// Beside the tiles: the keys' scales, and Hopper's items and barriers.
constexpr int kPortableOverhead = 256;
constexpr int kHopperOverhead = 3072;
// The most shared memory with which a multiprocessor has room for three blocks.
constexpr int kMostBytesOfThree = 75 << 10;
// A warp of the decode kernel has a tile of about so many values on its way for K, and one for V.
constexpr int kDecodeTileValues = 4096;
constexpr int kWidestDecode = 256;
// A mod with more instructions for each pair is not unrolled over a tile, which bounds the time to
// compile it.
constexpr int kMostUnrolledInstructions = 56;

// The fewest equal pieces of at most `most` that cover `dim`, rounded up to `grain`.
int width_for(std::int64_t dim, int most, int grain) {
  const std::int64_t columns = std::max<std::int64_t>(dim, 1);
  return static_cast<int>(round_up(ceil_div(columns, ceil_div(columns, most)), grain));
}

// Tensor cores need one 16-bit type that holds both the queries and the keys exactly.
DType element_of(const plan::Problem& problem) {
  return problem.k_dtype == problem.dtype || size_of(problem.k_dtype) == 1 ? problem.dtype
                                                                           : DType::f32;
}

// At most 64 KB, which fits every GPU from 8.0 on.
KernelShape portable_shape(const plan::Problem& problem, const char* reason) {
  KernelShape shape{.kernel = CudaKernel::portable, .reason = reason};
  shape.element = element_of(problem);
  const int widest = shape.element == DType::f32 ? 128 : 256;
  shape.qk_width = width_for(problem.qk_dim, widest, 32);
  shape.v_width = width_for(problem.v_dim, widest, 32);
  shape.keys =
      shape.element != DType::f32 && std::max(shape.qk_width, shape.v_width) <= 128 ? 64 : 32;
  return shape;
}

// With narrow heads the softmax takes most of the time, and a third consumer hides more of it. But
// it leaves no registers for a mod, pages or dropout, and bands of 192 rows straddle a mask's
// blocks.
bool suits_three_slabs(const plan::Problem& problem) {
  return std::max(problem.qk_dim, problem.v_dim) <= 64 && problem.k_dtype == problem.dtype &&
         problem.page_size == 0 && problem.new_tokens.empty() && problem.blocks() == nullptr &&
         problem.mask_graph() == nullptr && problem.score_graph() == nullptr &&
         problem.dropout == 0;
}

// The consumers get the rest.
int producer_registers(const plan::Problem& problem, const KernelShape& shape) {
  if (shape.slabs == 3 || shape.v_width > 128) {
    return shape.slabs == 3 ? 32 : 40;
  }
  return size_of(problem.k_dtype) == 1 ? 88 : 56;
}

// The largest tiles that fit, and then the most of them.
std::optional<KernelShape> hopper_shape(const plan::Problem& problem, int shared_bytes) {
  struct Choice {
    int slabs;
    int keys;
    int stages;
    int query_stages;
  };
  constexpr Choice kChoices[] = {{2, 128, 4, 2}, {2, 128, 2, 2}, {2, 128, 2, 1}, {2, 64, 2, 2},
                                 {2, 64, 2, 1},  {1, 64, 2, 1},  {1, 32, 2, 1}};
  for (const Choice& choice : kChoices) {
    const KernelShape shape{
        .kernel = CudaKernel::hopper,
        .element = problem.dtype,
        .slabs = suits_three_slabs(problem) ? 3 : choice.slabs,
        .keys = choice.keys,
        .qk_width = static_cast<int>(round_up(std::max<std::int64_t>(problem.qk_dim, 1), 32)),
        .v_width = width_for(problem.v_dim, 256, 64),
        .stages = choice.stages,
        .query_stages = choice.query_stages};
    // A thread holds half of v_width sums, and three quarters of `keys` scores and weights.
    const bool fits_registers = shape.v_width / 2 + shape.keys * 3 / 4 <= 176;
    // The producer waits for quantized keys itself, so it cannot run ahead.
    const bool useful = shape.stages == 2 || size_of(problem.k_dtype) > 1;
    if (fits_registers && useful && shape.shared_bytes() <= shared_bytes) {
      return shape;
    }
  }
  return std::nullopt;
}

int stored_tile_bytes(const KernelShape& shape, int width) {
  const std::int64_t keys = shape.keys;
  return static_cast<int>(
      keys * round_up(std::int64_t{width} * shape.stored_bytes, kernel::kPanelBytes) +
      round_up(keys * std::int64_t{sizeof(float)}, kernel::kPanelBytes));
}

const char* type_name(DType dtype) {
  switch (dtype) {
    case DType::bf16:
      return "Bf16";
    case DType::f16:
      return "F16";
    case DType::i8:
      return "I8";
    case DType::fp8_e4m3:
      return "Fp8";
    default:
      return "float";
  }
}

// Roughly. What is the same for all the keys of a row is computed once.
int instructions(const expr::Graph& graph, const expr::Node& node) {
  using expr::Op;
  if (node.op <= Op::constant || (node.uses & (expr::kUsesKv | expr::kUsesScore)) == 0) {
    return 0;
  }
  if (expr::divides_integers(node.op, node.type)) {
    const expr::Node& divisor = graph.nodes[node.args[1]];
    return divisor.op == Op::constant && divisor.constant.i > 0 ? 4 : 60;
  }
  if (node.op == Op::read || node.op == Op::row) {
    return 4 + node.arg_count;
  }
  const bool function = node.op == Op::div || node.op == Op::sqrt ||
                        (expr::is_operation(node.op) && expr::operation(node.op).approximated());
  const bool slow =
      node.op == Op::pow || node.op == Op::dot || (function && node.type == expr::Type::float64);
  return slow ? 30 : function ? 8 : 1;
}

bool is_small(const expr::Graph* graph) {
  int total = 0;
  for (expr::NodeId id = 0; graph != nullptr && id <= graph->result; ++id) {
    total += instructions(*graph, graph->nodes[id]);
  }
  return total <= kMostUnrolledInstructions &&
         (graph == nullptr || graph->result < 4 * kMostUnrolledInstructions);
}

}  // namespace

std::string KernelShape::name() const { return decodes() ? "decode" : concat(kernel); }

int KernelShape::rows() const {
  return decodes() ? kernel::kDecodeRows : slabs * kernel::kSlabRows;
}

int KernelShape::threads() const { return 128 * (slabs + (kernel == CudaKernel::hopper ? 1 : 0)); }

int KernelShape::row_bytes(int width) const {
  return static_cast<int>(
      round_up(width * static_cast<std::int64_t>(size_of(element)), kernel::kPanelBytes));
}

int KernelShape::shared_bytes() const {
  if (decodes()) {
    // Each of four warps has its tiles, and at times half of its results in the place of V's. The
    // block has the queries, and the sums of the parts so far.
    constexpr int kTotals = sizeof(kernel::Totals);
    const int sums = v_width * int{sizeof(float)};
    const int results = rows() / 2 * (sums + 8 * int{sizeof(float)} + kTotals);
    return 4 * (stored_tile_bytes(*this, qk_width) +
                std::max(stored_tile_bytes(*this, v_width), results)) +
           rows() * (row_bytes(qk_width) + sums + kTotals);
  }
  return query_stages * rows() * row_bytes(qk_width) +
         stages * keys * (row_bytes(qk_width) + row_bytes(v_width)) +
         (kernel == CudaKernel::hopper ? kHopperOverhead : kPortableOverhead);
}

std::string KernelShape::architecture(int capability) const {
  return concat("sm_", capability, kernel == CudaKernel::hopper ? "a" : "");
}

KernelShape choose_kernel(const plan::Problem& problem, const DeviceProperties& gpu,
                          CudaKernel wanted) {
  if (wanted == CudaKernel::portable) {
    return portable_shape(problem, "it was asked for");
  }
  if (gpu.capability != kHopper) {
    if (wanted == CudaKernel::hopper) {
      fail(ErrorCode::unsupported, "the hopper kernel needs compute capability 9.0, but ",
           problem.device, " (", gpu.name, ") has ", gpu.capability / 10, ".", gpu.capability % 10);
    }
    return portable_shape(problem, "the GPU is not a Hopper");
  }
  if (element_of(problem) == DType::f32) {
    return portable_shape(problem, "the products need float32, which wgmma lacks");
  }
  if (wanted == CudaKernel::automatic && size_of(problem.k_dtype) == 1) {
    return portable_shape(problem, "all its warps widen quantized keys, which decodes faster");
  }
  std::optional<KernelShape> shape = hopper_shape(problem, gpu.shared_bytes_per_block);
  if (!shape) {
    return portable_shape(problem, "whole heads of this size do not fit in shared memory");
  }
  shape->reason = wanted == CudaKernel::hopper ? "it was asked for" : "it is the fastest here";
  return *shape;
}

std::optional<KernelShape> choose_decode(const plan::Problem& problem,
                                         const DeviceProperties& gpu) {
  if (element_of(problem) == DType::f32 ||
      std::max(problem.qk_dim, problem.v_dim) > kWidestDecode) {
    return std::nullopt;
  }
  KernelShape shape{.reason = "a KV head has few rows",
                    .element = problem.dtype,
                    .qk_width = width_for(problem.qk_dim, kWidestDecode, 32),
                    .v_width = width_for(problem.v_dim, kWidestDecode, 32),
                    .stored_bytes = static_cast<int>(size_of(problem.k_dtype)),
                    .overlaps = gpu.capability == kHopper};
  const unsigned widest = std::max(shape.qk_width, shape.v_width);
  // 32 quantized keys of the widest heads take no more room than 16 others.
  shape.keys = static_cast<int>(std::clamp(std::bit_floor(kDecodeTileValues / widest),
                                           shape.stored_bytes == 1 ? 32U : 16U, 64U));
  return shape;
}

std::string kernel_prelude(const plan::Problem& problem, const KernelShape& shape,
                           const ModsSource& mods) {
  std::string text = concat(mods.text, "\n#include \"elements.cuh\"\n#define FLEXATTN_OPERANDS \"",
                            shape.element == DType::f16 ? "f16.f16" : "bf16.bf16",
                            "\"\nnamespace flexattn::cuda::kernel {\nstruct Config {\n");
  const auto type = [&](const char* name, DType dtype) {
    text += concat("  using ", name, " = ", type_name(dtype), ";\n");
  };
  const auto number = [&](const char* name, int value) {
    text += concat("  static constexpr int ", name, " = ", value, ";\n");
  };
  const auto flag = [&](const char* name, bool value) {
    text += concat("  static constexpr bool ", name, value ? " = true;\n" : " = false;\n");
  };
  type("Element", shape.element);
  type("Query", problem.dtype);
  type("Storage", problem.k_dtype);
  number("kSlabs", shape.slabs);
  number("kKeys", shape.keys);
  number("kQkWidth", shape.qk_width);
  number("kVWidth", shape.v_width);
  number("kStages", shape.stages);
  number("kQueryStages", shape.query_stages);
  number("kSharedBytes", shape.shared_bytes());
  flag("kOverlaps", shape.overlaps);
  flag("kPieces", problem.qk_dim > shape.qk_width);
  flag("kDrops", problem.dropout > 0);
  flag("kPaged", problem.page_size > 0);
  flag("kNewTokens", !problem.new_tokens.empty());
  flag("kSmallScore", is_small(problem.score_graph()));
  flag("kSmallMask", is_small(problem.mask_graph()));
  flag("kHidesKeys", problem.score_graph() != nullptr || problem.mask_graph() != nullptr ||
                         problem.blocks() != nullptr || problem.window > 0 || problem.trees);
  flag("kScoreFaults", mods.score_faults);
  flag("kMaskFaults", mods.mask_faults);
  const bool lean = shape.element != DType::f32 && shape.v_width <= 128;
  number("kResidentBlocks", lean && shape.shared_bytes() <= kMostBytesOfThree ? 3 : 2);
  number("kProducerRegisters", producer_registers(problem, shape));
  return text + "};\n}\n";
}

Source kernel_source(const plan::Problem& problem, const KernelShape& shape, int capability,
                     const ModsSource& mods) {
  Source source = {
      .text = concat(kernel_prelude(problem, shape, mods), "#include \"", shape.name(), ".cuh\"\n"),
      .architecture = shape.architecture(capability),
      .kernels = {"attend", "merge_parts"}};
  if (!shape.decodes()) {
    source.kernels.emplace_back("mark_tiles");
  }
  return source;
}

}  // namespace flexattn::cuda
