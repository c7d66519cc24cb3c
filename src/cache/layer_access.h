#pragma once

#include <cstdint>
#include <memory>
#include <shared_mutex>
#include <span>

#include "cache/key_offsets.h"
#include "cache/placement.h"
#include "core/fork.h"
#include "core/math.h"
#include "core/operands.h"
#include "flexattn/ragged.h"

namespace flexattn::cache {

class Ledger;

// One call's use of one layer's pages. If they are a cache's, its step cannot end while this lives.
// If they are not, there is nothing to check.
class LayerAccess {
 public:
  explicit LayerAccess(const KeyValues& pages);
  LayerAccess(std::shared_ptr<Ledger> ledger, int layer);

  // Whether the pages belong to a cache's sequences. The methods after `step` need that.
  bool has_owners() const;

  // Those that a view of the pages was stored without, if it lies in their keys.
  KeyOffsets offsets_of(const Tensor& view) const;
  // Known only for all the keys of a layer.
  Placement placement_of(const Tensor& keys) const;
  // Whether a write may find new ones: only to a step's slots, whose pages no other sequence holds.
  bool may_add_offsets() const;
  // Throws if the pages are a cache's, and `number` is neither 0 nor that of their current step.
  void check_step(std::uint64_t number) const;
  // Throws if the pages have owners, and there is no current step.
  void check_in_step() const;
  // The step that a plan over `batch` is for, checked: that of its stamp or of the pages, or 0.
  std::uint64_t step(const RaggedBatch& batch) const;

  // Whether one sequence of the step holds `keys`, which count along `pages`. That of `request` is
  // tried first. Throws if the last page lacks the offsets of another.
  bool is_held(std::int64_t request, std::span<const std::int64_t> pages, Span keys) const;

  // Waits for a write to the layer, and keeps the next one out. Returns whether the step's
  // sequences are known to have no blanks.
  bool start_reading();
  // Throws if one of the slots, which lie in one page, is blank.
  void check_written(Span slots) const;

  // Calls `copy`, which fills `slots` through `pages`. During a step, it must have reserved them.
  template <class Copy>
  void write(const KeyValues& pages, const Tensor& slots, const Copy& copy) {
    const bool whole = start_writing(pages, slots);
    copy();
    if (whole) {
      mark_written();
    }
  }

 private:
  bool start_writing(const KeyValues& pages, const Tensor& slots);
  void mark_written();

  std::shared_ptr<Ledger> ledger_;
  int layer_ = 0;
  std::shared_lock<SharedMutex> step_lock_;
  std::shared_lock<SharedMutex> shared_lock_;
  std::unique_lock<SharedMutex> sole_lock_;
};

// For keys or values that are read without a page table. Throws if they may lack offsets.
void check_not_centered(Named named);

}  // namespace flexattn::cache
