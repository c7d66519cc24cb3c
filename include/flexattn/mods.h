#pragma once

#include <memory>

#include "flexattn/export.h"
#include "flexattn/expr.h"

namespace flexattn {

namespace expr {
struct Graph;
}

/// Says whether query `q` of batch entry `b` and head `h` sees key `kv`. Immutable, cheap to copy.
class FLEXATTN_API MaskMod {
 public:
  /// No mask.
  MaskMod() = default;

  bool defined() const { return graph_ != nullptr; }

 private:
  friend struct detail::Access;
  std::shared_ptr<const expr::Graph> graph_;
};

/// Changes a score before the softmax. Immutable, cheap to copy.
class FLEXATTN_API ScoreMod {
 public:
  /// Leaves scores as they are.
  ScoreMod() = default;

  bool defined() const { return graph_ != nullptr; }

 private:
  friend struct detail::Access;
  std::shared_ptr<const expr::Graph> graph_;
};

}  // namespace flexattn
