#pragma once

// Finds the safetensors files of a checkpoint as Hugging Face's tools lay it out.

#include <map>
#include <string>
#include <vector>

#include "io/file.h"

namespace flexattn::io {

// The index or the one safetensors file that stands for the folder `path`. Any other path stands
// for itself.
std::string entry_file(const std::string& path);

struct ShardIndex {
  std::vector<std::string> shards;                   // The paths of files that exist.
  std::map<std::string, int, std::less<>> shard_of;  // By a tensor's name.
};

// Reads a file such as model.safetensors.index.json.
ShardIndex read_index(const InputFile& file);

}  // namespace flexattn::io
