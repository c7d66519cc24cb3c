#include "io/file_kind.h"

#include <algorithm>
#include <array>
#include <string>

namespace flexattn::io {
namespace {

using namespace std::string_view_literals;

constexpr std::int64_t kHeadBytes = 512;

struct Format {
  std::string_view start;
  std::string_view name;
  std::string_view advice = {};
  std::string_view part = {};  // Of the head, such as the name of an archive's first member.
};

constexpr std::string_view kFromNumpy = "load it with NumPy, and save it with save_safetensors";
constexpr std::string_view kFromTorch = "load it with PyTorch, and save it with save_safetensors";
constexpr std::string_view kDownload = "the download probably failed";

constexpr auto kFormats = std::to_array<Format>({
    {"version https://git-lfs", "a Git LFS pointer", "`git lfs pull` fetches the file itself"},
    {"\x93NUMPY", "a NumPy .npy file", kFromNumpy},
    {"PK\3\4", "a PyTorch file (.pt, .pth or .bin)", kFromTorch, ".pkl"},
    {"PK\3\4", "a NumPy .npz archive", kFromNumpy, ".npy"},
    {"PK\3\4", "a zip archive, as PyTorch's .pt and NumPy's .npz files are"},
    {"PK\5\6", "an empty zip or .npz archive"},
    {"\x80\2", "a pickle, as PyTorch's older .pt, .pth and .bin files are", kFromTorch},
    {"\x80\3", "a pickle, as PyTorch's older .pt, .pth and .bin files are", kFromTorch},
    {"\x80\4", "a pickle, as PyTorch's older .pt, .pth and .bin files are", kFromTorch},
    {"\x80\5", "a pickle, as PyTorch's older .pt, .pth and .bin files are", kFromTorch},
    {"GGUF", "a GGUF file", "use the model's safetensors checkpoint"},
    {"\x89HDF", "an HDF5 file"},
    {"\x1f\x8b", "compressed with gzip"},
    {"\x28\xb5\x2f\xfd", "compressed with Zstandard"},
    {"\xff\xfe", "text in UTF-16"},
    {"\xfe\xff", "text in UTF-16"},
    {"<!", "an HTML page", kDownload},
    {"<html", "an HTML page", kDownload},
    {"<HTML", "an HTML page", kDownload},
    {"<?xml", "an XML document", kDownload},
    {"\0\0\0\0\0\0\0\0"sv, "a file that starts with zeros", kDownload},
});

// Without a byte order mark and white space.
std::string_view text_of(std::string_view head) {
  constexpr std::string_view kMark = "\xef\xbb\xbf";
  head.remove_prefix(head.starts_with(kMark) ? kMark.size() : 0);
  return head.substr(std::min(head.find_first_not_of(" \t\r\n"), head.size()));
}

}  // namespace

void refuse_known_formats(const InputFile& file, std::string_view wanted) {
  if (file.size() == 0) {
    fail_file(file.path(), "is truncated to nothing: it is an empty file, not ", wanted);
  }
  const std::string head = file.head(kHeadBytes);
  for (const Format& format : kFormats) {
    const std::string_view start = format.start[0] == '<' ? text_of(head) : head;
    if (start.starts_with(format.start) && head.find(format.part) != std::string::npos) {
      fail_file(file.path(), "is ", format.name, ", not ", wanted,
                format.advice.empty() ? "" : ": ", format.advice);
    }
  }
}

bool starts_as_json(const InputFile& file) {
  // The last bytes of a safetensors header's length are zero.
  const std::string head = file.head(kHeadBytes);
  return text_of(head).starts_with('{') && head.find('\0') == std::string::npos;
}

}  // namespace flexattn::io
