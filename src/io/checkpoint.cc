#include "io/checkpoint.h"

#include <dirent.h>

#include <algorithm>
#include <filesystem>
#include <memory>

#include "io/json.h"

namespace flexattn::io {
namespace {

namespace fs = std::filesystem;

// Sorted, and without hidden files, such as the ._NAME that macOS adds to archives.
// libstdc++'s directory_iterator ends the process if memory is short.
std::vector<std::string> names_in(const std::string& folder) {
  const std::unique_ptr<DIR, int (*)(DIR*)> stream(::opendir(folder.c_str()), ::closedir);
  check_call(stream != nullptr, folder, "open");
  std::vector<std::string> names;
  while (const dirent* entry = ::readdir(stream.get())) {
    if (entry->d_name[0] != '.') {
      names.emplace_back(entry->d_name);
    }
  }
  std::ranges::sort(names);
  return names;
}

// By its name alone: in the hub's cache, each file is a link that leads out of the folder.
bool stays_inside(const std::string& name) {
  const fs::path path(name);
  return !name.empty() && name.find('\0') == std::string::npos && path.is_relative() &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

}  // namespace

std::string entry_file(const std::string& path) {
  check_path(path);
  if (std::error_code unreadable; !fs::is_directory(path, unreadable)) {
    return path;
  }
  const std::vector<std::string> names = names_in(path);
  // In the order of the transformers library.
  for (const char* usual : {"model.safetensors", "model.safetensors.index.json"}) {
    if (std::ranges::count(names, usual) > 0) {
      return fs::path(path) / usual;
    }
  }
  for (const char* ending : {".safetensors.index.json", ".safetensors"}) {
    std::vector<std::string> found = names;
    std::erase_if(found, [&](const std::string& name) { return !name.ends_with(ending); });
    if (found.size() > 1 || (found.size() == 1 && found[0].find("-of-") != std::string::npos)) {
      fail_file(path, "is a directory with ", quote_some(found),
                ", but no model.safetensors.index.json: download that, or name one file");
    }
    if (found.size() == 1) {
      return fs::path(path) / found[0];
    }
  }
  const bool is_hub_cache = std::ranges::count(names, "snapshots") > 0;
  fail_file(path, "is a directory with no safetensors file; it has ", quote_some(names),
            is_hub_cache ? ". A checkpoint is one of the folders in 'snapshots'" : "");
}

ShardIndex read_index(const InputFile& file) {
  const Json root = read_json(file);
  const Json* map = root.find("weight_map");
  if (map == nullptr || map->kind != Json::Kind::object || map->items.empty()) {
    fail_file(file.path(), "is a JSON file, but no checkpoint's index: it has no 'weight_map'");
  }
  ShardIndex index;
  std::map<std::string_view, int> numbers;
  std::vector<std::string> missing;
  for (const Json& entry : map->items) {
    if (entry.kind != Json::Kind::text || !stays_inside(entry.text)) {
      fail_file(file.path(), "puts ", quote(entry.key), " in ", entry,
                ", which is no file within its folder");
    }
    const auto [shard, added] = numbers.try_emplace(entry.text, static_cast<int>(numbers.size()));
    if (added) {
      index.shards.push_back(fs::path(file.path()).parent_path() / entry.text);
      if (std::error_code other; !fs::exists(index.shards.back(), other) && !other) {
        missing.push_back(entry.text);
      }
    }
    index.shard_of[entry.key] = shard->second;
  }
  if (!missing.empty()) {
    std::ranges::sort(missing);
    fail_file(file.path(), missing.size(), " of its ", numbers.size(), " shards ",
              missing.size() == 1 ? "is" : "are", " missing: ", quote_some(missing));
  }
  return index;
}

}  // namespace flexattn::io
