#include "cuda/executor.h"

#include <algorithm>
#include <array>
#include <numbers>

#include "core/check.h"
#include "cuda/driver.h"
#include "cuda/kernels.h"
#include "cuda/resident_problem.h"
#include "cuda/tensor_maps.h"

namespace flexattn::cuda {
namespace {

// Scales in this range can wait for the exponential: they keep the order of the scores, and
// neither overflow nor vanish on the way to base 2.
constexpr double kLeastLateScale = 0x1p-64;
constexpr double kMostLateScale = 0x1p64;
constexpr std::int64_t kMostGridRows = 65535;

class Executor final : public plan::Executor {
 public:
  void prepare(const plan::Problem& problem, const Execution& execution) override {
    problem_ = &problem;
    const DeviceProperties& gpu = properties(problem.device.index);
    shape_ = choose_kernel(problem, gpu, execution.cuda_kernel);
    resident_.prepare(
        problem, {shape_.rows(), shape_.keys, shape_.v_width, gpu.multiprocessors, gpu.l2_bytes});
    const std::int64_t works = resident_.lists()->counts.works;
    grid_ = hopper() ? std::min<std::int64_t>(works, gpu.multiprocessors) : works;
    mapper_ = TensorMapper(problem, shape_);
    if (works > 0) {
      resident_.load(kernel_source(problem, shape_, gpu.capability, resident_.mods()));
      attend_ = resident_.function(kAttendKernel);
      merge_ = resident_.function(kMergeKernel);
      mark_ = resident_.function(kMarkKernel);
    }
  }

  // The counter, the marked tiles and their faults, the totals of the partial results, and their
  // rows.
  std::size_t workspace_bytes() const override {
    return partial_rows_offset() +
           resident_.lists()->counts.partial_slots * resident_.fixed().partial_step * sizeof(float);
  }

  void run(const plan::Arguments& arguments, std::byte* workspace) const override {
    const WorkCounts& counts = resident_.lists()->counts;
    if (counts.works == 0) {
      return;
    }
    auto [launch, score_mod, mask_mod] = resident_.bind(arguments);
    complete(launch, arguments, workspace);
    kernel::TensorMaps maps = hopper() ? mapper_.maps(launch) : kernel::TensorMaps{};
    std::array<void*, 4> parameters = {&launch, score_mod.data(), mask_mod.data(), &maps};
    CUstream stream = stream_of(arguments.stream);
    if (counts.marks > 0) {
      FLEXATTN_CUDA(cuLaunchKernel, mark_, counts.marks, 1, 1, band_threads(), 1, 1, 0, stream,
                    parameters.data(), nullptr);
    } else {
      clear_word(launch.counter, stream);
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
    const WorkCounts& counts = resident_.lists()->counts;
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
  bool counts_works() const { return resident_.lists()->counts.works > grid_; }

  int band_threads() const { return 2 * shape_.rows(); }

  std::size_t marked_offset() const { return counts_works() ? kDeviceAlignment : 0; }
  std::size_t marked_threads() const { return resident_.lists()->counts.marks * band_threads(); }
  std::size_t faults_offset() const {
    return marked_offset() + marked_threads() * sizeof(kernel::PairBits);
  }
  std::size_t totals_offset() const {
    return faults_offset() + (resident_.mask_may_fault() ? marked_threads() : 0);
  }
  std::size_t partial_rows_offset() const {
    return totals_offset() + resident_.lists()->counts.partial_slots * sizeof(kernel::Totals);
  }

  // Adds what only the forward kernels read.
  void complete(kernel::Launch& launch, const plan::Arguments& arguments,
                std::byte* workspace) const {
    launch.k_scales = view_of(arguments.k_scales);
    launch.v_scales = view_of(arguments.v_scales);
    launch.max_scores = view_of(arguments.max_scores);
    launch.counter = counts_works() ? reinterpret_cast<int*>(workspace) : nullptr;
    launch.marked = reinterpret_cast<kernel::PairBits*>(workspace + marked_offset());
    launch.marked_faults = reinterpret_cast<unsigned char*>(workspace + faults_offset());
    launch.partial_totals = reinterpret_cast<kernel::Totals*>(workspace + totals_offset());
    launch.partial_rows = reinterpret_cast<float*>(workspace + partial_rows_offset());
    launch.scales_first = problem_->score_graph() != nullptr || arguments.scale < kLeastLateScale ||
                          arguments.scale > kMostLateScale;
    const double unit = launch.scales_first ? 1 : arguments.scale;
    launch.unit = static_cast<float>(unit);
    launch.log2_unit = static_cast<float>(unit * std::numbers::log2e);
  }

  const plan::Problem* problem_ = nullptr;
  KernelShape shape_;
  ResidentProblem resident_;
  std::int64_t grid_ = 0;
  TensorMapper mapper_;
  CUfunction attend_ = nullptr;
  CUfunction merge_ = nullptr;
  CUfunction mark_ = nullptr;
};

}  // namespace

std::unique_ptr<plan::Executor> make_executor() { return std::make_unique<Executor>(); }

}  // namespace flexattn::cuda
