#include "cuda/disk_cache.h"

#include <cstdint>
#include <cstdlib>
#include <filesystem>

#include "core/check.h"
#include "cuda/nvrtc_library.h"
#include "cuda/templates.h"
#include "io/file.h"

// A file is a heading with the whole key, the cubin, and a digest of the cubin.

namespace flexattn::cuda {
namespace {

constexpr std::size_t kDigestSize = 16;
constexpr std::int64_t kMaxFileBytes = std::int64_t{1} << 28;

// 64-bit FNV-1a, in hexadecimal.
std::string digest(std::string_view bytes) {
  std::uint64_t hash = 0xCBF29CE484222325;
  for (const char byte : bytes) {
    hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001B3;
  }
  std::string text;
  for (std::size_t digit = 0; digit < kDigestSize; ++digit, hash >>= 4) {
    text += "0123456789abcdef"[hash & 15];
  }
  return text;
}

}  // namespace

DiskCache::DiskCache(const std::string& key) {
  const char* folder = std::getenv("FLEXATTN_CUDA_CACHE");
  if (folder == nullptr || *folder == '\0') {
    return;
  }
  std::string files;
  for (const Template& file : templates()) {
    files += concat(file.name, " ", digest(file.text), "\n");
  }
  folder_ = folder;
  heading_ =
      concat("flexattn cubin 1\nNVRTC ", nvrtc_version(), "\n", files, key.size(), "\n", key);
  path_ = concat(folder_, "/", digest(heading_), ".kernel");
}

std::optional<std::string> DiskCache::read() const {
  if (folder_.empty()) {
    return std::nullopt;
  }
  std::string content;
  try {
    const io::InputFile file(path_);
    content.resize(file.size() <= kMaxFileBytes ? file.size() : 0);
    file.read(0, content.data(), std::ssize(content));
  } catch (const Error&) {
    return std::nullopt;
  }
  if (content.size() <= heading_.size() + kDigestSize || !content.starts_with(heading_)) {
    return std::nullopt;
  }
  std::string cubin =
      content.substr(heading_.size(), content.size() - heading_.size() - kDigestSize);
  return content.ends_with(digest(cubin)) ? std::optional(std::move(cubin)) : std::nullopt;
}

void DiskCache::write(const std::string& cubin) const {
  if (folder_.empty()) {
    return;
  }
  std::error_code ignored;
  std::filesystem::create_directories(folder_, ignored);
  try {
    io::OutputFile file(path_);
    file.write(concat(heading_, cubin, digest(cubin)));
    file.commit();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next process compiles it again.
  }
}

}  // namespace flexattn::cuda
