#include "cache/ledger.h"

#include "core/check.h"

namespace flexattn::cache {
namespace {

std::atomic<std::uint64_t> last_number{0};

// The list of all ledgers.
constinit std::mutex list_mutex;
std::atomic<Ledger*> newest{nullptr};

}  // namespace

std::shared_ptr<Ledger> Ledger::create(const KvCacheOptions& options) {
  auto ledger = std::make_shared<Ledger>(options);
  const GuardedLock lock(list_mutex);
  for (Ledger* other = newest; other != nullptr; other = other->older_) {
    if (!other->storage.addresses().intersect(ledger->storage.addresses()).empty()) {
      other->displaced_ = true;
    }
  }
  ledger->older_ = newest.exchange(ledger.get());
  return ledger;
}

std::shared_ptr<Ledger> Ledger::find(const void* address) {
  if (newest == nullptr) {
    return nullptr;
  }
  const auto at = reinterpret_cast<std::intptr_t>(address);
  const GuardedLock lock(list_mutex);
  for (Ledger* ledger = newest; ledger != nullptr; ledger = ledger->older_) {
    if (ledger->storage.addresses().contains({at, at + 1}) && !ledger->displaced_) {
      return ledger->weak_from_this().lock();
    }
  }
  return nullptr;
}

Ledger::Ledger(const KvCacheOptions& options)
    : storage(options), tables(options.groups.size()), layers(storage.layers()) {}

Ledger::~Ledger() {
  const GuardedLock lock(list_mutex);
  if (newest == this) {
    newest = older_;
  }
  for (Ledger* ledger = newest; ledger != nullptr; ledger = ledger->older_) {
    if (ledger->older_ == this) {
      ledger->older_ = older_;
    }
  }
}

void Ledger::check_in_step() const {
  check_memory();
  require(in_step_, "there is no current step: reserve starts one, and cancel, release, truncate, ",
          "keep, fork and restore end it");
}

std::uint64_t Ledger::step_number(int group) const {
  check_in_step();
  return first_number_ + group;
}

const StepTables& Ledger::step_tables(int group) const {
  check_in_step();
  return tables[group];
}

void Ledger::check_memory() const {
  require(!displaced_, "the cache's memory has been given to a later cache");
}

void Ledger::begin_step() {
  first_number_ = last_number.fetch_add(tables.size()) + 1;
  note_owners();
  in_step_ = true;
  for (LayerRecord& layer : layers) {
    layer.content.store(Content::stale, std::memory_order_relaxed);
  }
}

void Ledger::blank(int layer) {
  if (in_step_ && layers[layer].content == Content::stale) {
    const std::scoped_lock lock(layers[layer].mutex);
    blank_alone(layer);
  }
}

void Ledger::blank_alone(int layer) {
  if (layers[layer].content == Content::stale) {
    for (const SlotRun& run : tables[storage.group_of(layer)].runs()) {
      storage.blank(layer, run.slots);
    }
    layers[layer].content = Content::blanked;
  }
}

bool Ledger::is_written(int layer) {
  LayerRecord& record = layers[layer];
  if (record.content == Content::blanked &&
      std::ranges::none_of(tables[storage.group_of(layer)].runs(), [&](const SlotRun& run) {
        return storage.first_blank(layer, run.slots).has_value();
      })) {
    record.content = Content::written;
  }
  return record.content == Content::written;
}

}  // namespace flexattn::cache
