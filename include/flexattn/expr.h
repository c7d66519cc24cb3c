#pragma once

#include <memory>
#include <string>

#include "flexattn/export.h"
#include "flexattn/tensor.h"

namespace flexattn {

namespace detail {
struct Access;
struct CapturedState;
}  // namespace detail

/// A tensor that a mod reads: `table(h, kv - q)`. Copies are the same capture.
class FLEXATTN_API Captured {
 public:
  /// `name` appears in printed mods and in errors.
  explicit Captured(Tensor values, std::string name = {});

  const Tensor& values() const;
  const std::string& name() const;

  bool operator==(const Captured&) const = default;

 private:
  friend struct detail::Access;
  std::shared_ptr<const detail::CapturedState> state_;
};

}  // namespace flexattn
