#include "cuda/executor.h"

#include <algorithm>
#include <array>
#include <numbers>
#include <optional>

#include "core/check.h"
#include "cuda/kernels.h"
#include "cuda/launches.h"
#include "cuda/resident_problem.h"
#include "cuda/tensor_maps.h"

namespace flexattn::cuda {
namespace {

// Scales in this range can wait for the exponential: they keep the order of the scores, and
// neither overflow nor vanish on the way to base 2.
constexpr double kLeastLateScale = 0x1p-64;
constexpr double kMostLateScale = 0x1p64;
constexpr std::int64_t kMostGridRows = 65535;

// The requests that one kernel takes.
class Portion {
 public:
  Portion(const plan::Problem& problem, const KernelShape& shape, Takes takes)
      : problem_(problem), shape_(shape), mapper_(problem, shape) {
    const DeviceProperties& gpu = properties(problem.device.index);
    resident_.prepare(problem);
    int resident_blocks = 1;
    if (shape.decodes()) {
      load(gpu);
      FLEXATTN_CUDA(cuOccupancyMaxActiveBlocksPerMultiprocessor, &resident_blocks, attend_,
                    shape.threads(), shape.shared_bytes());
    }
    resident_.list(problem, {.rows = shape.rows(),
                             .keys = shape.keys,
                             .columns = shape.v_width,
                             .multiprocessors = gpu.multiprocessors,
                             .cache_bytes = gpu.l2_bytes,
                             .takes = takes,
                             .resident_blocks = std::max(resident_blocks, 1)});
    grid_ = hopper() ? std::min<std::int64_t>(counts().works, gpu.multiprocessors) : counts().works;
    if (!shape.decodes() && !empty()) {
      load(gpu);
      mark_ = resident_.function(kMarkKernel);
    }
  }

  // The counter, the marked tiles and their faults, the totals of the partial results, and their
  // rows.
  std::size_t workspace_bytes() const {
    return partial_rows_offset() +
           counts().partial_slots * resident_.fixed().partial_step * sizeof(float);
  }

  bool empty() const { return counts().works == 0; }
  Parameters bind(const plan::Arguments& arguments) const { return resident_.bind(arguments); }

  void run(Parameters& bound, const plan::Arguments& arguments, std::byte* workspace) const {
    kernel::Launch& launch = bound.launch;
    complete(launch, arguments, workspace);
    kernel::TensorMaps maps = hopper() ? mapper_.maps(launch) : kernel::TensorMaps{};
    std::array<void*, 4> parameters = {&launch, bound.score_mod.data(), bound.mask_mod.data(),
                                       &maps};
    if (counts().marks == 0) {
      clear_word(launch.counter, arguments.stream);
    }
    Launches launches(arguments.stream, shape_.overlaps);
    launches.add(mark_, {.x = counts().marks, .threads = band_threads()}, parameters.data());
    launches.add(attend_,
                 {.x = grid_, .threads = shape_.threads(), .shared_bytes = shape_.shared_bytes()},
                 parameters.data());
    launches.add(merge_,
                 {.x = counts().split_requests,
                  .y = std::min(counts().most_split_rows, kMostGridRows),
                  .threads = kernel::kMergeThreads},
                 parameters.data());
  }

  std::string explain() const {
    const char* products = hopper()                       ? "wgmma"
                           : shape_.element == DType::f32 ? "float32 multiply-adds"
                                                          : "mma.sync";
    return concat("kernels: ", shape_.name(), " on ", properties(problem_.device.index).name,
                  ", since ", shape_.reason, "; ", products, ", tiles of ", shape_.rows(), " x ",
                  shape_.keys, "\nschedule: ", counts().works, " items on ", grid_, " blocks, ",
                  counts().tiles, " tiles (", counts().checked_tiles, " masked, by ",
                  counts().marks, " reused bitmaps), ", counts().split_requests,
                  " requests with split keys\n");
  }

 private:
  void load(const DeviceProperties& gpu) {
    resident_.load(kernel_source(problem_, shape_, gpu.capability, resident_.mods()));
    attend_ = resident_.function(kAttendKernel);
    merge_ = resident_.function(kMergeKernel);
  }

  const WorkCounts& counts() const { return resident_.lists()->counts; }
  bool hopper() const { return shape_.kernel == CudaKernel::hopper; }
  bool counts_works() const { return counts().works > grid_; }

  int band_threads() const { return 2 * shape_.rows(); }

  std::size_t marked_offset() const { return counts_works() ? kDeviceAlignment : 0; }
  std::size_t marked_threads() const { return counts().marks * band_threads(); }
  std::size_t faults_offset() const {
    return marked_offset() + marked_threads() * sizeof(kernel::PairBits);
  }
  std::size_t totals_offset() const {
    return faults_offset() + (resident_.mask_may_fault() ? marked_threads() : 0);
  }
  std::size_t partial_rows_offset() const {
    return totals_offset() + counts().partial_slots * sizeof(kernel::Totals);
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
    launch.scales_first = problem_.score_graph() != nullptr || arguments.scale < kLeastLateScale ||
                          arguments.scale > kMostLateScale;
    const double unit = launch.scales_first ? 1 : arguments.scale;
    launch.unit = static_cast<float>(unit);
    launch.log2_unit = static_cast<float>(unit * std::numbers::log2e);
  }

  const plan::Problem& problem_;
  KernelShape shape_;
  TensorMapper mapper_;
  ResidentProblem resident_;
  std::int64_t grid_ = 0;
  CUfunction attend_ = nullptr;
  CUfunction merge_ = nullptr;
  CUfunction mark_ = nullptr;
};

// Which kernel a request gets depends on it alone, and so do its bits.
class Executor final : public plan::Executor {
 public:
  void prepare(const plan::Problem& problem, const Execution& execution) override {
    const DeviceProperties& gpu = properties(problem.device.index);
    const KernelShape general = choose_kernel(problem, gpu, execution.cuda_kernel);
    const std::optional<KernelShape> decode = choose_decode(problem, gpu);
    const auto any = [&](Takes takes) {
      return std::ranges::any_of(problem.requests, [&](const plan::Request& request) {
        return is_taken(takes, problem, request);
      });
    };
    general_.reset();
    decode_.reset();
    if (decode && any(Takes::few_rows)) {
      decode_.emplace(problem, *decode, Takes::few_rows);
    }
    if (!decode_ || any(Takes::many_rows)) {
      general_.emplace(problem, general, decode_ ? Takes::many_rows : Takes::all);
    }
  }

  // They use it one after the other.
  std::size_t workspace_bytes() const override {
    return std::max(general_ ? general_->workspace_bytes() : 0,
                    decode_ ? decode_->workspace_bytes() : 0);
  }

  // Binding can fail, so both come before either writes.
  void run(const plan::Arguments& arguments, std::byte* workspace) const override {
    const Portion& first = general_ ? *general_ : *decode_;
    if (first.empty()) {
      return;
    }
    Parameters bound = first.bind(arguments);
    if (general_ && decode_) {
      Parameters second = decode_->bind(arguments);
      decode_->run(second, arguments, workspace);
    }
    first.run(bound, arguments, workspace);
  }

  std::string explain() const override {
    return (general_ ? general_->explain() : "") + (decode_ ? decode_->explain() : "");
  }

 private:
  std::optional<Portion> general_;
  std::optional<Portion> decode_;
};

}  // namespace

std::unique_ptr<plan::Executor> make_executor() { return std::make_unique<Executor>(); }

}  // namespace flexattn::cuda
