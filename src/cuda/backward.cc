#include "cuda/backward.h"

#include <algorithm>
#include <array>

#include "cuda/backward_kernels.h"
#include "cuda/launches.h"
#include "cuda/mod_fields.h"
#include "cuda/resident_problem.h"
#include "cuda/tensor_maps.h"

namespace flexattn::cuda {
namespace {

static_assert(kernel::kMostTableRank == kMaxRank);
constexpr std::int64_t kMostTableBlocks = 1 << 16;

// Making one does all that can be refused, so that a failure leaves no gradient half written.
class Pass {
 public:
  Pass(const plan::Problem& problem, const plan::Backward& call, CudaKernel wanted)
      : problem_(problem),
        call_(call),
        gpu_(properties(problem.device.index)),
        shape_(choose_backward(problem, call.forward.out.dtype, call.derivative, gpu_, wanted)),
        table_offsets_(gradient_offsets(call.derivative)) {
    resident_.prepare(problem, problem.score_graph() != nullptr ? &call.derivative : nullptr);
    resident_.list(problem, backward_tiling(gpu_.l2_bytes));
    resident_.load(
        backward_source(problem, shape_, call.derivative, gpu_.capability, resident_.mods()));
    for (const bool shared : {false, true}) {
      if ((call.d_k.data != nullptr && call.goal.shared_k == shared) ||
          (call.d_v.data != nullptr && call.goal.shared_v == shared)) {
        key_lists_.push_back(
            resident_key_lists(problem, resident_.lists(), {call.goal.dense_keys, shared}));
      }
    }
    describe_launch();
    allocate();
  }

  void run() {
    auto [launch, score_mod, mask_mod] = resident_.bind(call_.forward);
    std::array<void*, 4> parameters = {&launch, &backward_, score_mod.data(), mask_mod.data()};
    const std::int64_t works = resident_.lists()->counts.works;
    start(kRowTermsKernel, {works}, parameters.data());

    if (table_sums_.size() > 0) {
      FLEXATTN_CUDA(cuMemsetD8Async, address_of(table_sums_.data()), 0, table_sums_.size(),
                    stream());
    }
    const bool wants_q = call_.d_q.data != nullptr && problem_.qk_dim > 0;
    // Even without dQ, since it completes the row terms.
    start(kQueryKernel,
          {works, wants_q ? ceil_div(problem_.qk_dim, shape_.query_columns) : 1,
           shape_.query_shared_bytes()},
          parameters.data());

    for (const std::shared_ptr<const ResidentKeyLists>& lists : key_lists_) {
      backward_.key_lists = lists->lists;
      backward_.d_k = view_of(call_.goal.shared_k == lists->shared ? call_.d_k : plan::Rows());
      backward_.d_v = view_of(call_.goal.shared_v == lists->shared ? call_.d_v : plan::Rows());
      const std::int64_t dim = std::max(backward_.d_k.data != nullptr ? problem_.qk_dim : 0,
                                        backward_.d_v.data != nullptr ? problem_.v_dim : 0);
      start(kKeyKernel,
            {lists->works, ceil_div(dim, shape_.key_columns), shape_.key_shared_bytes()},
            parameters.data());
    }
    if (call_.d_sinks.data != nullptr) {
      start(kSinksKernel, {problem_.heads}, parameters.data());
    }
    for (std::size_t table = 0; table < call_.d_tables.size(); ++table) {
      if (call_.d_tables[table].defined()) {
        store_table(table);
      }
    }
  }

 private:
  struct Grid {
    std::int64_t works = 0;
    std::int64_t pieces = 1;
    int shared_bytes = 0;
  };

  CUstream stream() const { return stream_of(call_.forward.stream); }

  void start(std::size_t kernel, Grid grid, void** parameters) const {
    Launches(stream(), false)
        .add(resident_.function(kernel),
             {.x = grid.works,
              .y = grid.pieces,
              .threads = kernel::kBackwardThreads,
              .shared_bytes = grid.shared_bytes},
             parameters);
  }

  void describe_launch() {
    backward_.d_out = view_of(call_.d_out);
    backward_.d_lse = view_of(call_.d_lse);
    backward_.d_q = view_of(call_.d_q);
    backward_.d_sinks = view_of(call_.d_sinks);
    backward_.requests = static_cast<int>(problem_.requests.size());
    backward_.dense_keys = static_cast<int>(call_.goal.dense_keys);
  }

  void allocate() {
    const auto temporary = [&](std::int64_t bytes) {
      return Buffer::temporary(problem_.device.index, bytes, call_.forward.stream);
    };
    kernel::View& terms = backward_.row_terms;
    terms.token_step = sizeof(kernel::RowTerms);
    terms.head_step = query_tokens(problem_) * terms.token_step;
    const std::int64_t plane = problem_.heads * terms.head_step;
    terms.request_step = problem_.ragged ? 0 : plane;
    row_terms_ = temporary(problem_.ragged ? plane : plane * backward_.requests);
    terms.data = reinterpret_cast<char*>(row_terms_.data());
    table_sums_ = temporary(table_offsets_.back() * std::int64_t{sizeof(double)});
    backward_.table_sums = reinterpret_cast<double*>(table_sums_.data());
  }

  void store_table(std::size_t index) const {
    const Tensor& gradient = call_.d_tables[index];
    kernel::TableGradient table = {};
    if (table_offsets_[index + 1] > table_offsets_[index]) {
      table.sums = backward_.table_sums + table_offsets_[index];
    }
    table.data = static_cast<char*>(gradient.mutable_data());
    table.count = gradient.numel();
    table.rank = gradient.rank();
    table.format = static_cast<kernel::Format>(gradient.dtype());
    for (int dim = 0; dim < table.rank; ++dim) {
      table.sizes[dim] = gradient.size(dim);
      table.steps[dim] = byte_stride(expr::Table::of(gradient), dim);
    }
    void* parameter = &table;
    start(kTableKernel,
          {std::min(ceil_div(table.count, kernel::kBackwardThreads), kMostTableBlocks)},
          &parameter);
  }

  const plan::Problem& problem_;
  const plan::Backward& call_;
  const DeviceProperties& gpu_;
  BackwardShape shape_;
  std::vector<std::int64_t> table_offsets_;
  ResidentProblem resident_;
  // Two if only one of K and V is shared by the batch.
  std::vector<std::shared_ptr<const ResidentKeyLists>> key_lists_;
  Buffer row_terms_;
  Buffer table_sums_;
  kernel::BackwardLaunch backward_ = {};
};

}  // namespace

void run_backward(const plan::Problem& problem, const plan::Backward& call, CudaKernel wanted) {
  Pass(problem, call, wanted).run();
}

}  // namespace flexattn::cuda
