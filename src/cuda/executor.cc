#include "cuda/executor.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numbers>

#include "core/check.h"
#include "cuda/driver.h"
#include "cuda/kernels.h"
#include "cuda/mod.h"
#include "cuda/resident.h"
#include "cuda/tensor_maps.h"

namespace flexattn::cuda {
namespace {

// Scales in this range can wait for the exponential: they keep the order of the scores, and
// neither overflow nor vanish on the way to base 2.
constexpr double kLeastLateScale = 0x1p-64;
constexpr double kMostLateScale = 0x1p64;
constexpr std::int64_t kMostGridRows = 65535;

int saturate(std::int64_t value) {
  return static_cast<int>(std::min<std::int64_t>(value, std::numeric_limits<int>::max()));
}

class Executor final : public plan::Executor {
 public:
  void prepare(const plan::Problem& problem, const Execution& execution) override {
    problem_ = &problem;
    const DeviceProperties& gpu = properties(problem.device.index);
    shape_ = choose_kernel(problem, gpu, execution.cuda_kernel);
    score_mod_.prepare(problem, ModKind::score);
    mask_mod_.prepare(problem, ModKind::mask);
    blocks_ = resident_blocks(problem);
    lists_ = resident_lists(
        problem, {shape_.rows(), shape_.keys, shape_.v_width, gpu.multiprocessors, gpu.l2_bytes},
        blocks_.get());
    const std::int64_t works = lists_->counts.works;
    grid_ = hopper() ? std::min<std::int64_t>(works, gpu.multiprocessors) : works;
    mapper_ = TensorMapper(problem, shape_);
    launch_ = problem_launch(problem, *lists_, blocks_.get());
    if (works > 0) {
      program_ = compile(
          kernel_source(problem, shape_, gpu.capability, score_mod_.text() + mask_mod_.text()));
      attend_ = program_->function(problem.device.index, kAttendKernel);
      merge_ = program_->function(problem.device.index, kMergeKernel);
      mark_ = program_->function(problem.device.index, kMarkKernel);
    }
  }

  // The counter, the marked tiles, the totals of the partial results, and their rows.
  std::size_t workspace_bytes() const override {
    return partial_rows_offset() +
           lists_->counts.partial_slots * launch_.partial_step * sizeof(float);
  }

  void run(const plan::Arguments& arguments, std::byte* workspace) const override {
    const WorkCounts& counts = lists_->counts;
    if (counts.works == 0) {
      return;
    }
    if (is_capturing(arguments.stream)) {
      keep_for_good(blocks_);
      keep_for_good(lists_);
      keep_for_good(program_);
    }
    kernel::Launch launch = bind(arguments, workspace);
    ModArgument score_mod = score_mod_.bind(arguments);
    ModArgument mask_mod = mask_mod_.bind(arguments);
    kernel::TensorMaps maps = hopper() ? mapper_.maps(launch) : kernel::TensorMaps{};
    std::array<void*, 4> parameters = {&launch, score_mod.data(), mask_mod.data(), &maps};
    CUstream stream = stream_of(arguments.stream);
    if (counts.marks > 0) {
      FLEXATTN_CUDA(cuLaunchKernel, mark_, counts.marks, 1, 1, band_threads(), 1, 1, 0, stream,
                    parameters.data(), nullptr);
    } else if (launch.counter != nullptr) {
      FLEXATTN_CUDA(cuMemsetD32Async, address_of(launch.counter), 0, 1, stream);
    }
    FLEXATTN_CUDA(cuLaunchKernel, attend_, grid_, 1, 1, shape_.threads(), 1, 1,
                  shape_.shared_bytes(), stream, parameters.data(), nullptr);
    if (counts.split_requests > 0) {
      FLEXATTN_CUDA(cuLaunchKernel, merge_, counts.split_requests,
                    std::min(counts.most_split_rows, kMostGridRows), 1, kernel::kMergeThreads, 1, 1,
                    0, stream, parameters.data(), nullptr);
    }
  }

  std::string explain() const override {
    const WorkCounts& counts = lists_->counts;
    const char* products = hopper()                       ? "wgmma"
                           : shape_.element == DType::f32 ? "float32 multiply-adds"
                                                          : "mma.sync";
    return concat("kernels: ", shape_.kernel, " on ", properties(problem_->device.index).name,
                  ", since ", shape_.reason, "; ", products, ", tiles of ", shape_.rows(), " x ",
                  shape_.keys, "\nschedule: ", counts.works, " items on ", grid_, " blocks, ",
                  counts.tiles, " tiles (", counts.checked_tiles, " masked, by ", counts.marks,
                  " reused bitmaps), ", counts.split_requests, " requests with split keys\n");
  }

 private:
  bool hopper() const { return shape_.kernel == CudaKernel::hopper; }
  bool counts_works() const { return lists_->counts.works > grid_; }

  int band_threads() const { return 2 * shape_.rows(); }

  std::size_t marked_offset() const { return counts_works() ? kDeviceAlignment : 0; }
  std::size_t totals_offset() const {
    return marked_offset() + lists_->counts.marks * band_threads() * sizeof(kernel::Visible);
  }
  std::size_t partial_rows_offset() const {
    return totals_offset() + lists_->counts.partial_slots * sizeof(kernel::Totals);
  }

  kernel::Launch bind(const plan::Arguments& arguments, std::byte* workspace) const {
    kernel::Launch launch = launch_;
    launch.q = view_of(arguments.q);
    launch.k = view_of(arguments.k);
    launch.v = view_of(arguments.v);
    launch.k_scales = view_of(arguments.k_scales);
    launch.v_scales = view_of(arguments.v_scales);
    launch.out = view_of(arguments.out);
    launch.lse = view_of(arguments.lse);
    launch.max_scores = view_of(arguments.max_scores);
    launch.sinks = view_of(arguments.sinks);
    launch.counter = counts_works() ? reinterpret_cast<int*>(workspace) : nullptr;
    launch.marked = reinterpret_cast<kernel::Visible*>(workspace + marked_offset());
    launch.partial_totals = reinterpret_cast<kernel::Totals*>(workspace + totals_offset());
    launch.partial_rows = reinterpret_cast<float*>(workspace + partial_rows_offset());
    launch.status = arguments.status;
    launch.check_score = arguments.status != nullptr && score_mod_.may_fault();
    launch.check_mask = arguments.status != nullptr && mask_mod_.may_fault();
    launch.scales_first = problem_->score_graph() != nullptr || arguments.scale < kLeastLateScale ||
                          arguments.scale > kMostLateScale;
    const double unit = launch.scales_first ? 1 : arguments.scale;
    launch.scale = static_cast<float>(arguments.scale);
    launch.unit = static_cast<float>(unit);
    launch.log2_unit = static_cast<float>(unit * std::numbers::log2e);
    return launch;
  }

  const plan::Problem* problem_ = nullptr;
  KernelShape shape_;
  Mod score_mod_;
  Mod mask_mod_;
  std::shared_ptr<const ResidentBlocks> blocks_;
  std::shared_ptr<const ResidentLists> lists_;
  std::int64_t grid_ = 0;
  TensorMapper mapper_;
  kernel::Launch launch_ = {};
  std::shared_ptr<const Program> program_;
  CUfunction attend_ = nullptr;
  CUfunction merge_ = nullptr;
  CUfunction mark_ = nullptr;
};

}  // namespace

kernel::Launch problem_launch(const plan::Problem& problem, const ResidentLists& lists,
                              const ResidentBlocks* blocks) {
  kernel::Launch launch = lists.launch;
  if (const mask::BlockMaskData* mask = problem.blocks()) {
    launch.blocks = {
        .starts = blocks->starts,
        .runs = blocks->runs,
        .batch_step = mask->batch_planes > 1 ? mask->head_planes * mask->q_blocks() : 0,
        .head_step = mask->head_planes > 1 ? mask->q_blocks() : 0,
        .kv_block = mask->kv_block,
        .q_block = saturate(mask->q_block)};
  }
  launch.kv_offset = problem.kv_offset;
  launch.window = problem.window;
  launch.work_count = static_cast<int>(lists.counts.works);
  launch.heads = static_cast<int>(problem.heads);
  launch.head_offset = static_cast<int>(problem.head_offset);
  launch.group = static_cast<int>(problem.group());
  launch.qk_dim = static_cast<int>(problem.qk_dim);
  launch.v_dim = static_cast<int>(problem.v_dim);
  launch.partial_step = static_cast<int>(round_up(problem.v_dim, 8));
  launch.page_size = saturate(problem.page_size);
  launch.trees = problem.trees;
  return launch;
}

std::unique_ptr<plan::Executor> make_executor() { return std::make_unique<Executor>(); }

}  // namespace flexattn::cuda
