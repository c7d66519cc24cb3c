#include "cache/layer_access.h"

#include <algorithm>

#include "cache/ledger.h"
#include "cache/stamp.h"
#include "core/check.h"
#include "core/operands.h"
#include "core/overlap.h"
#include "core/scalar.h"

namespace flexattn::cache {
namespace {

std::int64_t address_of(const Tensor& tensor) {
  return reinterpret_cast<std::intptr_t>(tensor.data());
}

std::int64_t elements_into(const Tensor& whole, const Tensor& view) {
  const std::int64_t unit = has_blocks(whole.dtype()) ? kBlockValues : 1;
  return (address_of(view) - address_of(whole)) / bytes_of(whole.dtype(), unit) * unit;
}

// Whether a slot means the same in `view` as in `whole`, of which it may be some heads or channels.
bool has_slots_of(const Tensor& view, const Tensor& whole) {
  if (!whole.defined() || view.rank() != whole.rank() || view.dtype() != whole.dtype() ||
      view.size(2) != whole.size(2)) {
    return false;
  }
  const auto steps_alike = [&](int dim) {
    return view.size(dim) <= 1 || view.stride(dim) == whole.stride(dim);
  };
  const std::int64_t offset = elements_into(whole, view);
  return steps_alike(0) && steps_alike(2) && offset >= 0 &&
         offset / whole.stride(1) < whole.size(1) && offset % whole.stride(1) < whole.stride(2);
}

}  // namespace

LayerAccess::LayerAccess(std::shared_ptr<Ledger> ledger, int layer)
    : ledger_(std::move(ledger)), layer_(layer), step_lock_(ledger_->mutex) {
  ledger_->check_memory();
}

LayerAccess::LayerAccess(const KeyValues& pages) {
  const void* address = pages.k.data();
  ledger_ = Ledger::find(address);
  if (ledger_ == nullptr) {
    address = pages.v.data();
    ledger_ = Ledger::find(address);
  }
  if (ledger_ == nullptr) {
    return;
  }
  const Storage& storage = ledger_->storage;
  layer_ = storage.layer_at(address);
  step_lock_ = std::shared_lock(ledger_->mutex);
  if (!has_owners()) {
    return;
  }
  const KeyValues& own = storage.layer(layer_);
  const auto check = [&](Named named, const Tensor& of_keys, const Tensor& of_values) {
    const Span range{address_of(named.tensor), address_of(named.tensor) + 1};
    require(!storage.addresses().contains(range) || named.tensor.numel() == 0 ||
                has_slots_of(named.tensor, of_keys) || has_slots_of(named.tensor, of_values),
            named.name, " lies in a KvCache, but is not the pages of its layer ", layer_,
            ", nor some of their heads or channels");
  };
  check({"k", pages.k}, own.k, own.v);
  check({"v", pages.v}, own.v, own.k);
  check({"k_scales", pages.k_scales}, own.k_scales, own.v_scales);
  check({"v_scales", pages.v_scales}, own.v_scales, own.k_scales);
}

bool LayerAccess::has_owners() const { return ledger_ != nullptr && ledger_->has_owners(); }

KeyOffsets LayerAccess::offsets_of(const Tensor& view) const {
  if (!has_owners() || !ledger_->storage.centers_keys() || view.numel() == 0) {
    return {};
  }
  const Tensor& keys = ledger_->storage.layer(layer_).k;
  if (!has_slots_of(view, keys)) {
    return {};
  }
  KeyOffsets offsets = ledger_->storage.key_offsets(layer_);
  const std::int64_t first = elements_into(keys, view);
  offsets.first_head = first / keys.stride(1);
  offsets.first_channel = first % keys.stride(1);
  offsets.head_step = view.size(1) > 1 ? view.stride(1) / keys.stride(1) : 1;
  const auto within = [](std::int64_t start, std::int64_t step, std::int64_t count,
                         std::int64_t size) {
    return Span{0, size}.contains(Span{0, 1}.shifted(start + (count - 1) * step));
  };
  require((view.size(3) == 1 || view.stride(3) == 1) && view.size(0) <= keys.size(0) &&
              (view.size(1) == 1 || view.stride(1) % keys.stride(1) == 0) &&
              within(offsets.first_head, offsets.head_step, view.size(1), keys.size(1)) &&
              within(offsets.first_channel, 1, view.size(3), keys.size(3)),
          "a view of a cache's quantized keys must have some of their heads, and channels that "
          "follow each other, unless center_keys is false");
  return offsets;
}

Placement LayerAccess::placement_of(const Tensor& keys) const {
  if (ledger_ == nullptr) {
    return {};
  }
  const Storage& storage = ledger_->storage;
  const Placement placement = storage.placement(storage.group_of(layer_));
  return placement.nodes.spreads() && same_view(keys, storage.layer(layer_).k) ? placement
                                                                               : Placement();
}

bool LayerAccess::may_add_offsets() const { return has_owners() && ledger_->in_step(); }

void LayerAccess::check_step(std::uint64_t number) const {
  if (ledger_ == nullptr || number == 0) {
    return;
  }
  const int group = ledger_->storage.group_of(layer_);
  require(ledger_->in_step() && ledger_->step_number(group) == number,
          "the plan, batch or slots are not for the current step of this cache's group ", group,
          ", which has layer ", layer_,
          ": take new ones after each reserve, and give each cache and group its own");
}

void LayerAccess::check_in_step() const {
  if (has_owners()) {
    ledger_->check_in_step();
  }
}

std::uint64_t LayerAccess::step(const RaggedBatch& batch) const {
  const std::uint64_t number = step_of(batch.page_table);
  check_step(number);
  return has_owners() && ledger_->in_step()
             ? ledger_->step_number(ledger_->storage.group_of(layer_))
             : number;
}

bool LayerAccess::is_held(std::int64_t request, std::span<const std::int64_t> pages,
                          Span keys) const {
  if (!ledger_->in_step() ||
      !ledger_->step_tables(ledger_->storage.group_of(layer_)).is_held(request, pages, keys)) {
    return false;
  }
  if (const KeyOffsets offsets = ledger_->storage.key_offsets(layer_); offsets.defined()) {
    const auto position = [&](std::int64_t page) { return offsets.by_page[page].first_position; };
    const std::int64_t latest = std::ranges::max(pages, {}, position);
    require(offsets.by_page[latest].offsets == offsets.by_page[pages.back()].offsets,
            "the page table of request ", request, " ends with an earlier page than its latest, ",
            latest,
            ", which has the offsets of its keys: keep the order, or set center_keys to false");
  }
  return true;
}

void check_not_centered(Named named) {
  if (is_compute_dtype(named.tensor.dtype())) {
    return;
  }
  const std::shared_ptr<Ledger> ledger = Ledger::find(named.tensor.data());
  if (ledger != nullptr && ledger->storage.centers_keys()) {
    const Storage& storage = ledger->storage;
    require(!overlaps(named.tensor, storage.layer(storage.layer_at(named.tensor.data())).k),
            named.name,
            " lies in a KvCache's quantized keys, which lack their offsets without a "
            "page table: use a ragged batch, or set center_keys to false");
  }
}

bool LayerAccess::start_reading() {
  LayerRecord& record = ledger_->layers[layer_];
  ledger_->blank(layer_);
  shared_lock_ = std::shared_lock(record.mutex);
  return ledger_->in_step() && ledger_->is_written(layer_) && !record.has_holes;
}

void LayerAccess::check_written(Span slots) const {
  if (const auto slot = ledger_->storage.first_blank(layer_, slots)) {
    fail(ErrorCode::invalid_argument, "slot ", *slot, " of layer ", layer_,
         " was reserved and never written: write the layer first, cancel the step, or truncate the "
         "sequence (code that fills the pages by itself calls slots() before it does)");
  }
}

bool LayerAccess::start_writing(const KeyValues& pages, const Tensor& slots) {
  SharedMutex& mutex = ledger_->layers[layer_].mutex;
  if (!ledger_->in_step()) {
    // No step gave out these slots, or their stamp would have been refused.
    sole_lock_ = std::unique_lock(mutex);
    return false;
  }
  const KeyValues& own = ledger_->storage.layer(layer_);
  const int group = ledger_->storage.group_of(layer_);
  const StepTables& tables = ledger_->step_tables(group);
  const std::span<const std::int64_t> reserved = tables.slot_list();
  std::int64_t count = 0;
  for (std::int64_t token = 0; token < slots.size(0); ++token) {
    const std::int64_t slot = load_int(slots.data(), slots.dtype(), token * slots.strides()[0]);
    require(slot < 0 || (token < std::ssize(reserved) && slot == reserved[token]) ||
                tables.is_reserved(slot),
            "slots[", token, "] is ", slot, ", which the current step of the cache's group ", group,
            " has not reserved");
    count += slot >= 0 ? 1 : 0;
  }
  const auto same = [](const Tensor& a, const Tensor& b) {
    return !b.defined() || same_view(a, b);
  };
  const bool whole = count == std::ssize(reserved) && same(pages.k, own.k) &&
                     same(pages.v, own.v) && same(pages.k_scales, own.k_scales) &&
                     same(pages.v_scales, own.v_scales);
  if (whole) {
    sole_lock_ = std::unique_lock(mutex);
  } else {
    ledger_->blank(layer_);
    // The parts of a layer may be written at once, unless they could add to the same offsets.
    if (count < std::ssize(reserved) && ledger_->storage.centers_keys()) {
      sole_lock_ = std::unique_lock(mutex);
    } else {
      shared_lock_ = std::shared_lock(mutex);
    }
  }
  return whole;
}

void LayerAccess::mark_written() { ledger_->layers[layer_].content = Content::written; }

}  // namespace flexattn::cache
