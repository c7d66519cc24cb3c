#include "python/step_arrays.h"

#include <map>

#include "cache/stamp.h"
#include "core/fork.h"
#include "core/overlap.h"

namespace flexattn::python {
namespace {

class Copy;

constinit std::mutex mutex;
// By the end of their addresses. Never destroyed, since a daemon thread may outlive the statics.
auto& copies = *new std::map<std::int64_t, const Copy*>();

class Copy {
 public:
  explicit Copy(const Tensor& table)
      : values(table.to(table.dtype())), range(address_range(values)), step(cache::step_of(table)) {
    const GuardedLock lock(mutex);
    copies[range.end] = this;
  }
  Copy(const Copy&) = delete;
  Copy& operator=(const Copy&) = delete;
  ~Copy() {
    const GuardedLock lock(mutex);
    copies.erase(range.end);
  }

  const Tensor values;
  const Span range;
  const std::uint64_t step;
};

}  // namespace

Tensor copy_for_python(const Tensor& table) {
  const auto copy = std::make_shared<const Copy>(table);
  return {copy->values.mutable_data(), table.dtype(), table.sizes(), {.owner = copy}};
}

Tensor restamped(const Tensor& array) {
  if (!array.defined() || array.numel() == 0) {
    return array;
  }
  const Span range = address_range(array);
  const GuardedLock lock(mutex);
  const auto found = copies.lower_bound(range.end);
  const bool is_copy = found != copies.end() && found->second->range.contains(range);
  return cache::stamped(array, is_copy ? found->second->step : 0);
}

}  // namespace flexattn::python
