#include "cuda/backward.h"

#include <algorithm>
#include <array>
#include <span>

#include "cuda/backward_kernels.h"
#include "cuda/launches.h"
#include "cuda/mod_fields.h"
#include "cuda/resident_problem.h"
#include "cuda/tensor_maps.h"

namespace flexattn::cuda {
namespace {

using kernel::kBackwardThreads;

static_assert(kernel::kMostTableRank == kMaxRank);
constexpr std::int64_t kMostTableBlocks = 1 << 16;
constexpr std::int64_t kMostPartialFloats = 16 << 20;
constexpr std::int64_t kMostGridDepth = 65535;

// One sweep over the tiles: for dQ, or for those of dK and dV that have the same works.
struct Sweep {
  std::shared_ptr<const ResidentKeyLists> key_lists = {};  // Null for dQ.
  kernel::View d_k = {};
  kernel::View d_v = {};
  std::int64_t pieces = 1;
  kernel::Sweep launch = {};

  bool by_keys() const { return key_lists != nullptr; }
  std::int64_t part_floats() const {
    return std::int64_t{launch.works} * launch.partial_rows * launch.partial_step;
  }
  std::int64_t tasks() const { return std::int64_t{launch.works} * launch.parts; }
};

// Making one does all that can be refused, so that a failure leaves no gradient half written.
class Pass {
 public:
  Pass(const plan::Problem& problem, const plan::Backward& call, CudaKernel wanted)
      : problem_(problem),
        call_(call),
        gpu_(properties(problem.device.index)),
        shape_(choose_backward(problem, call.forward.out.dtype, call.derivative, gpu_, wanted)),
        tiling_(shape_.tiling(gpu_)),
        table_offsets_(gradient_offsets(call.derivative)),
        launches_(call.forward.stream, shape_.tiles.overlaps) {
    resident_.prepare(problem, problem.score_graph() != nullptr ? &call.derivative : nullptr);
    resident_.list(problem, tiling_);
    const ModsSource mods = resident_.mods();
    resident_.load(backward_source(problem, shape_, call.derivative, gpu_.capability, mods));
    together_ = shape_.sweeps_together(problem, mods);
    // Even without dQ, since it completes the row terms.
    add_query_sweep();
    for (const bool shared : {false, true}) {
      add_key_sweep(shared);
    }
    describe_launch();
    allocate();
  }

  void run() {
    auto [launch, score_mod, mask_mod] = resident_.bind(call_.forward);
    kernel::BackwardMaps maps = {};
    if (shape_.piped()) {
      const TensorMapper mapper(problem_, shape_.tiles);
      maps = {mapper.maps(launch), mapper.query_map(backward_.d_out, problem_.v_dim)};
    }
    std::array<void*, 5> parameters = {&launch, &backward_, score_mod.data(), mask_mod.data(),
                                       &maps};
    if (table_offsets_.back() > 0) {
      FLEXATTN_CUDA(cuMemsetD8Async, address_of(backward_.table_sums), 0,
                    table_offsets_.back() * sizeof(double), stream_of(call_.forward.stream));
    }
    const WorkCounts& counts = resident_.lists()->counts;
    start(BackwardKernel::find_row_terms,
          {std::max<std::int64_t>(counts.works, 1),
           std::max<std::int64_t>(ceil_div(counts.most_band_rows, kernel::kTermRows), 1)},
          parameters.data());
    start(BackwardKernel::mark_squares, {counts.marks, shape_.tiles.slabs, shape_.tiles.slabs},
          parameters.data());
    for (const Sweep& sweep : sweeps_) {
      begin(sweep, parameters.data());
      if (!together_) {
        complete(sweep, parameters.data());
      }
    }
    for (const Sweep& sweep : std::span(sweeps_).first(together_ ? sweeps_.size() : 0)) {
      complete(sweep, parameters.data());
    }
    if (call_.d_sinks.data != nullptr) {
      start(BackwardKernel::sum_sinks, {problem_.heads}, parameters.data());
    }
    for (std::size_t table = 0; table < call_.d_tables.size(); ++table) {
      if (call_.d_tables[table].defined()) {
        store_table(table);
      }
    }
  }

 private:
  void start(BackwardKernel kernel, Grid grid, void** parameters) {
    grid.threads = grid.threads > 0 ? grid.threads : kBackwardThreads;
    launches_.add(resident_.function(static_cast<std::size_t>(kernel)), grid, parameters);
  }

  // Parts cost memory and a launch, so only if whole works would leave a third of the GPU idle.
  void add(Sweep sweep, std::int64_t segments) {
    const bool few = 3 * sweep.pieces * sweep.launch.works <=
                     2 * tiling_.multiprocessors * tiling_.resident_blocks;
    const bool parted =
        few && segments <= kMostGridDepth && segments * sweep.part_floats() <= kMostPartialFloats;
    sweep.launch.parts = parted ? narrow(std::max<std::int64_t>(segments, 1)) : 1;
    sweep.launch.number = narrow(std::ssize(sweeps_));
    sweeps_.push_back(std::move(sweep));
  }

  void add_query_sweep() {
    const WorkCounts& counts = resident_.lists()->counts;
    const bool wanted = call_.d_q.data != nullptr && problem_.qk_dim > 0;
    Sweep sweep = {.pieces = wanted ? ceil_div(problem_.qk_dim, shape_.tiles.qk_width) : 1};
    sweep.launch.works = narrow(counts.works);
    sweep.launch.partial_rows = narrow(counts.most_band_rows);
    sweep.launch.partial_step = narrow(round_up(problem_.qk_dim, 8));
    add(std::move(sweep), counts.most_segments);
  }

  void add_key_sweep(bool shared) {
    const bool wants_k = call_.d_k.data != nullptr && call_.goal.shared_k == shared;
    const bool wants_v = call_.d_v.data != nullptr && call_.goal.shared_v == shared;
    const std::int64_t k_dim = wants_k ? problem_.qk_dim : 0;
    const std::int64_t v_dim = wants_v ? problem_.v_dim : 0;
    if (k_dim == 0 && v_dim == 0) {
      return;
    }
    Sweep sweep = {.key_lists = resident_key_lists(problem_, tiling_, resident_.lists(),
                                                   {call_.goal.dense_keys, shared}),
                   .d_k = view_of(wants_k ? call_.d_k : plan::Rows()),
                   .d_v = view_of(wants_v ? call_.d_v : plan::Rows()),
                   .pieces = ceil_div(std::max(k_dim, v_dim), shape_.key_columns)};
    sweep.launch.works = narrow(sweep.key_lists->works);
    sweep.launch.partial_rows = narrow(tiling_.keys);
    sweep.launch.value_column = narrow(round_up(k_dim, 8));
    sweep.launch.partial_step = sweep.launch.value_column + narrow(round_up(v_dim, 8));
    const std::int64_t segments = sweep.key_lists->most_segments;
    add(std::move(sweep), segments);
  }

  std::int64_t shares_of(const Sweep& sweep) const {
    return sweep.tasks() * sweep.pieces * shape_.tiles.slabs;
  }

  const SweepShape& select(const Sweep& sweep) {
    backward_.sweep = sweep.launch;
    backward_.key_lists = sweep.by_keys() ? sweep.key_lists->lists : kernel::KeyLists{};
    backward_.d_k = sweep.d_k;
    backward_.d_v = sweep.d_v;
    return sweep.by_keys() ? shape_.by_keys : shape_.by_queries;
  }

  // The quick kernel. Even without work it has a block, whose wait the next sweep relies on.
  void begin(const Sweep& sweep, void** parameters) {
    const SweepShape& shape = select(sweep);
    start(sweep.by_keys() ? BackwardKernel::key_gradients : BackwardKernel::query_gradients,
          shape_.piped() ? Grid{std::clamp<std::int64_t>(sweep.tasks(), 1, gpu_.multiprocessors), 1,
                                1, shape_.tiles.threads(), shape.piped_bytes}
                         : Grid{sweep.launch.works, sweep.pieces, sweep.launch.parts,
                                kBackwardThreads, shape.plain_bytes},
          parameters);
  }

  // What that leaves to the careful one, and the sum of the parts.
  void complete(const Sweep& sweep, void** parameters) {
    const SweepShape& shape = select(sweep);
    const bool by_keys = sweep.by_keys();
    start(by_keys ? BackwardKernel::careful_key_gradients : BackwardKernel::careful_query_gradients,
          {.x = std::min(shares_of(sweep), std::int64_t{2} * gpu_.multiprocessors),
           .shared_bytes = shape.plain_bytes},
          parameters);
    if (sweep.launch.parts > 1) {
      start(by_keys ? BackwardKernel::add_key_parts : BackwardKernel::add_query_parts,
            {sweep.launch.works, ceil_div(sweep.launch.partial_rows, kernel::kAddedRows),
             by_keys ? 2 : 1},
            parameters);
    }
  }

  void describe_launch() {
    backward_.d_out = view_of(call_.d_out);
    backward_.d_lse = view_of(call_.d_lse);
    backward_.d_q = view_of(call_.d_q);
    backward_.d_sinks = view_of(call_.d_sinks);
    backward_.requests = static_cast<int>(problem_.requests.size());
    backward_.dense_keys = static_cast<int>(call_.goal.dense_keys);
  }

  // Sets the steps of a view with so many bytes for each row, and returns those of them all.
  std::int64_t lay_out_rows(kernel::View& view, std::int64_t row_bytes) const {
    view.token_step = row_bytes;
    view.head_step = query_tokens(problem_) * row_bytes;
    const std::int64_t plane = problem_.heads * view.head_step;
    view.request_step = problem_.ragged ? 0 : plane;
    return problem_.ragged ? plane : plane * backward_.requests;
  }

  void allocate() {
    const std::int64_t term_bytes = lay_out_rows(backward_.row_terms, sizeof(kernel::RowTerms));
    const std::int64_t salt_bytes =
        lay_out_rows(backward_.salts, problem_.dropout > 0 ? sizeof(kernel::u64) : 0);
    const std::int64_t slabs = shape_.tiles.slabs;
    const auto lay_out = [&](const auto& place) {
      place(backward_.row_terms.data, term_bytes);
      place(backward_.salts.data, salt_bytes);
      place(backward_.table_sums, table_offsets_.back());
      place(backward_.square_marks, resident_.lists()->counts.marks * slabs * slabs);
      place(backward_.tallies, kernel::kMostSweeps);
      for (Sweep& sweep : sweeps_) {
        const std::int64_t parts = sweep.launch.parts;
        place(sweep.launch.redos, shares_of(sweep));
        place(sweep.launch.partials, parts > 1 ? parts * sweep.part_floats() : 0);
      }
    };
    std::int64_t bytes = 0;
    const auto advance = [&](const auto* array, std::int64_t count) {
      bytes += round_up(count * std::int64_t{sizeof *array}, std::int64_t{kDeviceAlignment});
    };
    lay_out(advance);
    memory_ = Buffer::temporary(problem_.device.index, bytes, call_.forward.stream);
    bytes = 0;
    lay_out([&]<class T>(T*& array, std::int64_t count) {
      array = reinterpret_cast<T*>(memory_.data() + bytes);
      advance(array, count);
    });
  }

  void store_table(std::size_t index) {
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
    start(BackwardKernel::store_table,
          {std::min(ceil_div(table.count, kBackwardThreads), kMostTableBlocks)}, &parameter);
  }

  const plan::Problem& problem_;
  const plan::Backward& call_;
  const DeviceProperties& gpu_;
  BackwardShape shape_;
  Tiling tiling_;
  std::vector<std::int64_t> table_offsets_;
  Launches launches_;
  ResidentProblem resident_;
  bool together_ = false;
  std::vector<Sweep> sweeps_;
  Buffer memory_;
  kernel::BackwardLaunch backward_ = {};
};

}  // namespace

void run_backward(const plan::Problem& problem, const plan::Backward& call, CudaKernel wanted) {
  Pass(problem, call, wanted).run();
}

}  // namespace flexattn::cuda
