#pragma once

// One description of an attention problem, and the ways to run it.

#include <array>
#include <functional>
#include <limits>
#include <string>
#include <vector>

#include "flexattn/flexattn.h"
#include "support/guarded.h"

namespace flexattn::test {

inline constexpr std::array kDTypes = {DType::f32, DType::bf16, DType::f16};
inline constexpr double kInf = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

struct Shape {
  std::int64_t batch = 1;
  std::int64_t heads = 1;
  std::int64_t kv_heads = 1;
  std::int64_t q_len = 0;
  std::int64_t kv_len = 0;
  std::int64_t qk_dim = 16;
  std::int64_t v_dim = qk_dim;
  bool shared_kv = false;  // K and V have one batch entry, which broadcasts.
};

// What the oracles count in `S`, the size of the scores in the error bounds.
struct ScoreSize {
  // Whether `S` is at least scale * sum|q_i k_i|, and gradients may take either side of a kink, as
  // the documented bounds allow. Inputs that a test chose itself rarely need that.
  bool for_any_input = false;
  // Scores of this magnitude or more, after the mod, are exact in float32, and so are left out.
  double exact_from = kInf;
};

// Tests change its fields and its tensors' values freely.
struct Problem {
  // Seeded inputs of variance 1, which end at guard pages.
  Problem(DType dtype, const Shape& shape, AttentionOptions given = {}, std::uint64_t seed = 0);

  Tensor q;
  Tensor k;
  Tensor v;
  AttentionOptions options;  // Without outputs or an execution: `run` adds them.
  DType out_dtype;
  Layout out_layout = Layout::row_major;  // Of lse and max scores too.
  ScoreSize score_size;

  std::string describe() const;
};

// Q = 0 and V[j] = j: all visible keys weigh the same, so each output is their mean position.
Problem mean_position(DType dtype, const Shape& shape, AttentionOptions options = {});

// Guarded tensors of seeded values, of `value` alone, or of a function of the index.
Tensor random_tensor(DType dtype, const Dims& sizes, std::uint64_t seed, double deviation = 1);
void fill(const Tensor& tensor, double value);
Tensor tabulate(DType dtype, const Dims& sizes, const std::function<double(const Dims&)>& value);
Tensor integers(const std::vector<std::int64_t>& values, DType dtype = DType::i32);

// One request's `[1, heads, tokens, ...]` as `[tokens, heads, ...]`, and the other way round.
inline Tensor as_ragged(const Tensor& dense) { return dense.select(0, 0).transpose(0, 1); }
inline Tensor as_dense(const Tensor& ragged) { return ragged.transpose(0, 1).unsqueeze(0); }

// A backend with one of its kernel sets.
struct Target {
  std::string name;
  Execution execution;
};

// Whether a run with a plan and a workspace promises to allocate nothing. oneDNN allocates.
inline bool never_allocates(const Execution& execution) {
  return execution.gemm != GemmProvider::onednn;
}

// Every fast target of this machine's CPU. FLEXATTN_TEST_TARGETS, a list of names with commas,
// picks some, and naming one that is missing is an error. It can also name cuda-portable and
// cuda-hopper; without a GPU for them the program exits with 77, which CTest reports as a skip.
const std::vector<Target>& targets();
// Those of them that run on the CPU, for tests of its threads and memory.
std::vector<Target> cpu_targets();
const Target& reference();
std::vector<Target> with_reference(std::vector<Target> others);

// Calls `test` for each dtype on each target and on the reference, naming them in any failure.
void on_every_target(const std::function<void(DType, const Execution&)>& test);

struct Outputs {
  // Poisoned and guarded.
  explicit Outputs(const Problem& problem);
  Outputs(Tensor values, Tensor logs, Tensor maxima);

  Tensor out;
  Tensor lse;
  Tensor max_scores;

  Outputs slice(int dim, std::int64_t begin, std::int64_t end) const;
  bool untouched() const;
};

// A row-major copy of a poisoned tensor that was written. It fails the test if a byte between two
// elements was.
Tensor take_output(const Tensor& output);

Plan make_plan(const Problem& problem, const Execution& execution);
// These return row-major copies, and fail the test if a byte between two elements was written.
Outputs run(const Problem& problem, const Execution& execution);
Outputs run(const Plan& plan, const Problem& problem, RunOptions options = {});

// Long loops ask this for each case. With FLEXATTN_TEST_PARTS=n and FLEXATTN_TEST_PART=i it is
// true every n-th time, so that n processes share one test. Otherwise it is always true.
bool takes_turn();

// The environment variable's value, or `otherwise`.
std::int64_t setting(const char* name, std::int64_t otherwise);

}  // namespace flexattn::test
