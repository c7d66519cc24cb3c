#pragma once

// What calls that are given only a cache's pages need to know of it: its current step, and which
// layers of that step have been written. They find it by the pages' address, so views that came
// through C or Python, or were sliced by heads, are recognised too.
//
// A reserved slot holds what its last owner wrote. `write` replaces that, so the usual step costs
// nothing more. Before anything else can see or partly fill a layer's slots, they are blanked.

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "cache/step.h"
#include "cache/storage.h"
#include "core/fork.h"

namespace flexattn::cache {

// What the current step's slots hold in one layer.
enum class Content : std::uint8_t {
  stale,    // Perhaps another sequence's values.
  blanked,  // Blanks, and what has been written since.
  written,
};

struct LayerRecord {
  SharedMutex mutex;  // Taken after the ledger's.
  std::atomic<Content> content = Content::written;
  bool has_holes = false;  // A sequence of the step may have blanks from an earlier one.
};

class Ledger : public std::enable_shared_from_this<Ledger> {
 public:
  static std::shared_ptr<Ledger> create(const KvCacheOptions& options);
  // The cache whose memory has this address, or null.
  static std::shared_ptr<Ledger> find(const void* address);

  explicit Ledger(const KvCacheOptions& options);
  Ledger(const Ledger&) = delete;
  Ledger& operator=(const Ledger&) = delete;
  ~Ledger();

  // Until the first step or restored sequence, the pages are plain memory.
  bool has_owners() const { return has_owners_; }
  void note_owners() { has_owners_ = true; }
  bool in_step() const { return in_step_; }
  // These three throw if there is no current step. No two steps, groups or caches share a number.
  void check_in_step() const;
  std::uint64_t step_number(int group) const;
  const StepTables& step_tables(int group) const;

  // Throws if a later cache was made in the same memory.
  void check_memory() const;
  void begin_step();
  void end_step() { in_step_ = false; }

  // Blanks the step's slots if they are stale.
  void blank(int layer);
  // The same for a caller that has the layer or the cache to itself.
  void blank_alone(int layer);
  // Whether all of the step's slots have been written. Nobody may be in `write` or `blank`.
  bool is_written(int layer);

  // Calls that change the step or the sequences hold it alone. Reads and writes of pages share it.
  SharedMutex mutex;
  Storage storage;
  std::vector<StepTables> tables;  // By group.
  std::vector<LayerRecord> layers;

 private:
  std::uint64_t first_number_ = 0;
  bool has_owners_ = false;
  bool in_step_ = false;
  std::atomic<bool> displaced_ = false;
  Ledger* older_ = nullptr;
};

}  // namespace flexattn::cache
