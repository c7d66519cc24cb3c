#include "reference/backend.h"

#include "core/scalar.h"
#include "core/threads.h"
#include "plan/selection.h"
#include "reference/backward.h"
#include "reference/row.h"

namespace flexattn::reference {
namespace {

using plan::Arguments;
using plan::Problem;

void write_row(const Problem& problem, const Arguments& arguments, Query query, const Row& row) {
  const auto store = [&](const plan::Rows& rows, std::int64_t d, double value) {
    if (rows.data != nullptr) {
      store_double(problem.query_row(rows, query.request, query.head, query.token), rows.dtype,
                   d * rows.dim_stride, value);
    }
  };
  for (std::int64_t d = 0; d < problem.v_dim; ++d) {
    store(arguments.out, d, row.out[d]);
  }
  store(arguments.lse, 0, row.lse);
  store(arguments.max_scores, 0, row.max_score == kInfinity ? kNan : row.max_score);
}

class Executor final : public plan::Executor {
 public:
  void prepare(const Problem& problem, const Execution& execution) override {
    problem_ = &problem;
    pool_ = execution.pool;
    threads_ = thread_count(execution);
  }

  std::size_t workspace_bytes() const override { return 0; }

  void run(const Arguments& arguments, std::byte* /*workspace*/) const override {
    const Problem& problem = *problem_;
    plan::check_selection(problem, arguments.selected);
    for (std::int64_t b = 0; b < std::ssize(problem.requests); ++b) {
      const plan::Request& request = problem.requests[b];
      for (std::int64_t kv_head = 0; kv_head < problem.kv_heads && request.q_len > 0; ++kv_head) {
        const Head head = load_head(problem, arguments, b, kv_head);
        parallel_for(pool_, threads_, problem.group() * request.q_len, [&](std::int64_t row, int) {
          const Query query{b, kv_head * problem.group() + row / request.q_len,
                            row % request.q_len};
          write_row(problem, arguments, query, attend(problem, arguments, head, query));
        });
      }
    }
  }

  std::string explain() const override { return "kernels: float64, row by row\n"; }

 private:
  const Problem* problem_ = nullptr;
  ThreadPool* pool_ = nullptr;
  int threads_ = 1;
};

}  // namespace

const plan::BackendEntry& backend() {
  static constexpr plan::BackendEntry kEntry{
      .backend = Backend::reference,
      .info = [] { return BackendInfo{Backend::reference, true, "float64, for checks"}; },
      .declines = [](const Problem& problem, bool asked) -> const char* {
        if (problem.device.type != DeviceType::cpu) {
          return "the tensors are not on the host";
        }
        return asked || problem.dtype == DType::f64 ? nullptr
                                                    : "it runs only on f64, or when asked for";
      },
      .make_executor = []() -> std::unique_ptr<plan::Executor> {
        return std::make_unique<Executor>();
      },
      .make_backward = plan::make_unplanned_backward<run_backward>};
  return kEntry;
}

}  // namespace flexattn::reference
