#pragma once

// Cubins in the folder FLEXATTN_CUDA_CACHE, which many processes may share. A file that is missing,
// damaged or cannot be written only costs a compilation.

#include <optional>
#include <string>

namespace flexattn::cuda {

class DiskCache {
 public:
  // The entry for `key`, under this NVRTC and these templates.
  explicit DiskCache(const std::string& key);

  std::optional<std::string> read() const;
  void write(const std::string& cubin) const;

 private:
  std::string folder_;  // Empty if there is no cache.
  std::string path_;
  std::string heading_;
};

}  // namespace flexattn::cuda
