#pragma once

#include <span>

#include "flexattn/execution.h"
#include "flexattn/export.h"
#include "flexattn/tensor.h"

namespace flexattn {

/// The result of attention over some of the keys, computed without sinks. Both are f32.
///
///     dense    out [batch, heads, q_len, dim]   lse [batch, heads, q_len]
///     ragged   out [tokens, heads, dim]         lse [tokens, heads]
struct AttentionState {
  Tensor out = {};  ///< The part's output.
  Tensor lse = {};  ///< Its lse, by which the part is weighed.
};

/// The options of `merge_states`. Set the fields by name: later releases add more.
struct MergeOptions {
  /// `[heads]`, floats: one more logit per query head, whose value is zero.
  Tensor sinks = {};
  /// Output, f32: the merged lse. With an f32 `out` it makes a state that can be merged again.
  Tensor lse = {};
  /// Only the threads matter: every backend and instruction set gives the same bits.
  Execution execution = {};
};

/// Combines attention over disjoint sets of keys into attention over all of them, adding the parts
/// in the order given. `out` has the parts' sizes, and is f32, bf16 or f16.
///
/// A part's row whose lse is -inf is empty, whatever its output holds. A row that is empty in every
/// part, or has no parts, gives zeros and lse -inf (the sink, if there is one). NaN stays NaN.
///
/// The tensors are on the host, with any strides. To merge in place, let `out` and `options.lse` be
/// the very views that a part holds; any other overlap is an error. Allocates nothing.
FLEXATTN_API void merge_states(std::span<const AttentionState> parts, const Tensor& out,
                               const MergeOptions& options = {});

}  // namespace flexattn
