#pragma once

/// @file
/// The backward pass.

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "flexattn/attention.h"
#include "flexattn/export.h"

namespace flexattn {

/// Where to put the gradient of a float tensor that the score mod captures.
struct CapturedGradient {
  Captured captured;  ///< The table that the mod was made with.
  Tensor gradient;    ///< With its sizes, as f32, bf16, f16 or f64.
};

/// The gradients of a loss, each with the sizes of the tensor that it is named after. Set the
/// fields by name: later releases add more.
struct Gradients {
  /// Given, in the output's dtype.
  Tensor out = {};
  /// Given, as f32, if the loss depends on the lse.
  Tensor lse = {};

  ///@{
  /// Computed where they are set, in q's dtype or f32. They are overwritten, not added to. That of
  /// a broadcast `k` or `v` is summed over the batch.
  Tensor q = {};
  Tensor k = {};
  Tensor v = {};
  ///@}
  Tensor sinks = {};  ///< As f32, bf16, f16 or f64.
  /// Each entry of a table gets the sum over all the pairs that read it.
  std::vector<CapturedGradient> captures = {};
};

/// Takes the arguments of an earlier `attention` call, and reads the `out` and `options.lse` that
/// it wrote. A query and a key that is hidden from it add nothing to any gradient, whatever they
/// hold. Any strides work. `k` and `v` have q's dtype. It is an error if what it computes overlaps
/// its inputs or each other.
///
/// A row that sees no key has zero gradients, though a sink gets that of its lse. NaN in a row's
/// query or given gradient reaches its own gradient and those of the keys that it sees. A key whose
/// weight is negligible for every query may get a gradient of exactly 0. The mask mod and
/// `max_scores` have no gradient.
///
/// On the CPU, at most `batch * heads * q_len / 128` threads find work. The scratch memory holds
/// float32 sums for the KV heads under way, a few megabytes for each thread, and 8 bytes for each
/// entry of a table whose gradient is wanted.
///
/// On a GPU, every gradient lies on q's device. The call takes 16 bytes for each query of each
/// head, and 8 for each entry of such a table. Its kernels are compiled again for a new set of
/// wanted tables, or when a size of one becomes 1 or equal to another. Once they are compiled, a
/// call whose tables are on the GPU can be captured in a CUDA graph.
FLEXATTN_API void attention_backward(const Tensor& q, const Tensor& k, const Tensor& v,
                                     const Tensor& out, const Gradients& gradients,
                                     const AttentionOptions& options);

/// The same for a ragged batch whose keys and values are packed, not paged, and of q's dtype.
FLEXATTN_API void attention_backward(const Tensor& q, const KeyValues& kv, const Tensor& out,
                                     const RaggedBatch& batch, const Gradients& gradients,
                                     const AttentionOptions& options);

/// A checked and scheduled `attention_backward` call, to be run many times, as a Plan is.
///
/// Of the `gradients` that it is made with it keeps no tensor, but only which of the captures get
/// one, and whether a `k` or `v` that the batch shares does. Many threads may run it at once.
class FLEXATTN_API BackwardPlan {
 public:
  /// An empty plan, for `replan`.
  BackwardPlan();
  BackwardPlan(const Tensor& q, const Tensor& k, const Tensor& v, const Gradients& gradients,
               const AttentionOptions& options = {});
  BackwardPlan(const Tensor& q, const KeyValues& kv, const RaggedBatch& batch,
               const Gradients& gradients, const AttentionOptions& options = {});
  BackwardPlan(BackwardPlan&& other) noexcept;
  BackwardPlan& operator=(BackwardPlan&& other) noexcept;
  ~BackwardPlan();

  /// Plans another call. If it throws, the plan is empty.
  void replan(const Tensor& q, const Tensor& k, const Tensor& v, const Gradients& gradients,
              const AttentionOptions& options = {});
  void replan(const Tensor& q, const KeyValues& kv, const RaggedBatch& batch,
              const Gradients& gradients, const AttentionOptions& options = {});

  /// `options` are those of the forward run, whose `lse` it reads. On the CPU, with a workspace, it
  /// allocates nothing.
  void run(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
           const Gradients& gradients, const RunOptions& options = {}) const;
  void run(const Tensor& q, const KeyValues& kv, const Tensor& out, const Gradients& gradients,
           const RunOptions& options = {}) const;

  /// The backend that took the problem.
  Backend backend() const;
  /// The least size of RunOptions::workspace. It is 0 for tensors on a GPU, whose runs take their
  /// memory from the stream's pool.
  std::size_t workspace_bytes() const;
  /// As Plan::explain().
  std::string explain() const;

 private:
  struct State;
  const State& state() const;

  std::unique_ptr<State> state_;
};

}  // namespace flexattn
