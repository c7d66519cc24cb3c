#pragma once

// The JSON header of a safetensors file.

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "flexattn/safetensors.h"

namespace flexattn::io {

// A file starts with its header's length, in this many bytes.
inline constexpr std::int64_t kLengthBytes = 8;

struct Header {
  std::vector<StoredTensor> tensors;
  SafetensorsMetadata metadata;
};

// Checks that the tensors cover the rest of a file of `file_bytes` exactly, and sorts them by name.
// `path` is for errors.
Header parse_header(std::string_view json, std::int64_t file_bytes, const std::string& path);

// The header for tensors stored in the order given, padded so that their data is aligned. It reads
// only each one's name, dtype, sizes and bytes.
std::string format_header(const Header& header);

// Why a Tensor cannot hold it. Empty if one can.
std::string why_unreadable(const StoredTensor& tensor);

// The first few names, quoted, for an error.
std::string some_names(std::span<const StoredTensor> tensors);

}  // namespace flexattn::io
