#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "flexattn/export.h"
#include "flexattn/tensor.h"

namespace flexattn {

/// The longest header that is read or written, as in the safetensors package.
inline constexpr std::int64_t kMaxSafetensorsHeaderBytes = 100'000'000;

using SafetensorsMetadata = std::map<std::string, std::string, std::less<>>;

/// What a file's header says of one tensor.
struct StoredTensor {
  std::string name = {};
  std::optional<DType> dtype = {};  ///< Unset if the library has no such type.
  std::string stored_dtype = {};    ///< As the file spells it: "BF16", "F8_E5M2".
  std::vector<std::int64_t> sizes = {};
  std::int64_t offset = 0;  ///< Of the first byte, from the start of the file.
  std::int64_t bytes = 0;
};

/// A safetensors file, open for reading. Only its header is held in memory. Copies share the open
/// file, and many threads may read from it at once.
class FLEXATTN_API SafetensorsFile {
 public:
  /// Reads the header, and checks that its tensors cover the rest of the file exactly.
  static SafetensorsFile open(const std::string& path);

  const std::string& path() const;
  const SafetensorsMetadata& metadata() const;
  /// Sorted by name.
  std::span<const StoredTensor> tensors() const;
  /// Null if there is no such tensor.
  const StoredTensor* find(std::string_view name) const;

  /// Reads one tensor into new memory, as Tensor::empty gives it, which outlives the file. Throws
  /// if it is missing, or has a dtype or rank that a Tensor cannot.
  Tensor read(std::string_view name) const;

 private:
  struct State;
  explicit SafetensorsFile(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

/// Writes host tensors of any strides. Names and metadata are UTF-8.
///
/// The file is written beside `path` and then renamed, so a failure leaves `path` as it was. A
/// symbolic link is followed, and an existing file keeps its permissions. A device or a pipe, which
/// cannot be replaced, is written directly.
FLEXATTN_API void save_safetensors(const std::string& path,
                                   const std::map<std::string, Tensor>& tensors,
                                   const SafetensorsMetadata& metadata = {});

}  // namespace flexattn
