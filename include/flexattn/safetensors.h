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

/// The strings that a file's header holds beside its tensors.
using SafetensorsMetadata = std::map<std::string, std::string, std::less<>>;

/// What a file's header says of one tensor.
struct StoredTensor {
  std::string name = {};                 ///< Its key in the header.
  std::optional<DType> dtype = {};       ///< Unset if the library has no such type.
  std::string stored_dtype = {};         ///< As the file spells it: "BF16", "F8_E5M2".
  std::vector<std::int64_t> sizes = {};  ///< Of any rank.
  std::int64_t offset = 0;               ///< Of the first byte, from the start of its file.
  std::int64_t bytes = 0;                ///< The length of its data.
  int file = 0;                          ///< Its place in SafetensorsFile::files().
};

/// A safetensors file, or all the shards of a checkpoint, open for reading. Only the headers are
/// held in memory. Copies share the open files, and many threads may read from them at once.
class FLEXATTN_API SafetensorsFile {
 public:
  /// `path` is a file, an index such as model.safetensors.index.json, or a folder with either.
  /// Reads the headers, and checks that their tensors cover the rest of each file exactly.
  /// Each is a regular file, not a pipe. An index's shards lie within its folder, and may be
  /// symbolic links. A name that appears twice is an error.
  static SafetensorsFile open(const std::string& path);

  /// The file or the index.
  const std::string& path() const;
  /// The absolute path of the folder that holds it.
  const std::string& folder() const;
  /// The paths of the shards, or of the one file.
  std::span<const std::string> files() const;
  /// Where shards disagree, the first one's.
  const SafetensorsMetadata& metadata() const;
  /// Sorted by name.
  std::span<const StoredTensor> tensors() const;
  /// Null if there is no such tensor.
  const StoredTensor* find(std::string_view name) const;

  /// Reads one tensor into new memory, as Tensor::empty gives it, which outlives the file. Throws
  /// if it is missing, has a dtype or rank that a Tensor cannot, or if its file was written to
  /// after it was opened.
  Tensor read(std::string_view name) const;
  /// u8 `[bytes]`: a tensor of any dtype and rank, as it is stored.
  Tensor read_bytes(std::string_view name) const;

 private:
  struct State;
  explicit SafetensorsFile(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

/// Writes host tensors of any strides. Names and metadata are UTF-8.
///
/// The file takes its place only when it is whole, so a failure or a signal leaves `path` as it
/// was. A symbolic link is followed, and an existing file keeps its permissions. A device or a
/// pipe, which cannot be replaced, is written directly.
/// A read-only file is refused. On a file system without unnamed files, such as NFS, the file has a
/// temporary name until it is whole, which a signal can leave behind.
FLEXATTN_API void save_safetensors(const std::string& path,
                                   const std::map<std::string, Tensor>& tensors,
                                   const SafetensorsMetadata& metadata = {});

}  // namespace flexattn
