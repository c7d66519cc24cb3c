#pragma once

#include <cstdint>
#include <memory>

#include "flexattn/attention.h"

namespace flexattn {

/// A dense mask that is added to the scores, as many servers keep one. `read` turns its values into
/// blocks, so that attention skips those that are all -inf and adds nothing where all are 0.
class FLEXATTN_API AdditiveMask {
 public:
  /// Views `values`, `[batch, heads, q_len, kv_len]` in f32, bf16 or f16 on the host, for calls
  /// with so many batch entries and query heads. Its first two sizes may be any divisors of those:
  /// it is then repeated as a whole.
  AdditiveMask(const Tensor& values, std::int64_t batch, std::int64_t heads);
  AdditiveMask(AdditiveMask&& other) noexcept;
  AdditiveMask& operator=(AdditiveMask&& other) noexcept;
  ~AdditiveMask();

  /// Goes over the values once. Call it whenever they may have changed. It returns false if
  /// `options()` stays the same, so that a plan made with them still holds. It reuses the memory of
  /// earlier options that nothing holds any more.
  bool read(const Execution& execution = {});

  /// The `block_mask` and `kv_lens` of a dense call, as of the last `read`, and a `score_mod` if
  /// some value is neither 0 nor -inf. Calls read the values where those blocks leave it open.
  AttentionOptions options() const;

  /// The value at a position, for a score mod of your own.
  Expr operator()(const Expr& b, const Expr& h, const Expr& q, const Expr& kv) const;

 private:
  struct State;
  State& state() const;

  std::unique_ptr<State> state_;
};

}  // namespace flexattn
