#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "cache/key_offsets.h"
#include "cache/placement.h"
#include "core/math.h"
#include "flexattn/kv_cache.h"

namespace flexattn::cache {

// The memory of every layer's pages.
class Storage {
 public:
  // Both check the options.
  static std::size_t bytes_needed(const KvCacheOptions& options);
  explicit Storage(const KvCacheOptions& options);

  const KvCacheOptions& options() const { return options_; }
  int layers() const { return static_cast<int>(layers_.size()); }
  const KeyValues& layer(int layer) const { return layers_[layer]; }
  int group_of(int layer) const { return groups_of_layers_[layer]; }

  Placement placement(int group) const {
    return {nodes_, options_.kv_heads, options_.groups[group].pages};
  }

  Span addresses() const { return addresses_; }
  // The layer whose tensors have `address`, which is one of those.
  int layer_at(const void* address) const;

  // Overwrites the keys, values and scales of slots in one page with a NaN that no arithmetic
  // gives.
  void blank(int layer, Span slots);
  // The first of the slots, in one page, with a row of a key or value that is still blank.
  std::optional<std::int64_t> first_blank(int layer, Span slots) const;

  // Copies `count` tokens from one slot on to another, in every layer of the group, as they are
  // stored. Each run lies within a page, and the two do not overlap.
  void copy(int group, std::int64_t from, std::int64_t to, std::int64_t count);

  // Lets the system take the memory of these pages of a group, if it is the storage's own.
  void give_back(int group, Span pages) const;

  // Calls `visit` with each run of bytes that holds the slots, which lie in one page of the layer.
  void for_bytes(int layer, Span slots,
                 const std::function<void(std::span<std::byte>)>& visit) const;
  // Their sum for one slot.
  std::int64_t slot_bytes() const;

  bool centers_keys() const { return marks_ != nullptr; }
  // Those of the layer's whole keys.
  KeyOffsets key_offsets(int layer) const;
  // Only if the cache centers keys.
  PageOffsets& offsets_of(int group, std::int64_t page) { return page_offsets_[group][page]; }

 private:
  void place_layers() const;

  KvCacheOptions options_;
  std::vector<int> groups_of_layers_;
  NodeSet nodes_;
  std::vector<KeyValues> layers_;
  Span addresses_;
  std::shared_ptr<std::byte> marks_;
  std::vector<std::int64_t> first_marks_;  // By layer.
  std::vector<std::vector<PageOffsets>> page_offsets_;
};

}  // namespace flexattn::cache
