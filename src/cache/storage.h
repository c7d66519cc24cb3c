#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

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

  // Copies `count` tokens from one slot on to another, in every layer of the group, as they are
  // stored. Each run lies within a page, and the two do not overlap.
  void copy(int group, std::int64_t from, std::int64_t to, std::int64_t count);

 private:
  KvCacheOptions options_;
  std::vector<int> groups_of_layers_;
  std::vector<KeyValues> layers_;
};

}  // namespace flexattn::cache
