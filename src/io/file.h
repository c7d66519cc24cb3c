#pragma once

// Files, with every failure an Error(bad_file) that names the path.

#include <cstdint>
#include <string>
#include <string_view>

#include "core/check.h"
#include "io/printable.h"

namespace flexattn::io {

template <class... Parts>
[[noreturn]] void fail_file(const std::string& path, const Parts&... parts) {
  fail(ErrorCode::bad_file, printable(path), ": ", parts...);
}

// Throws if both paths lead to one file.
void require_distinct(const std::string& input, const std::string& output);

// Closes a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { close(); }

  // These return false, and set errno, on failure.
  bool open(const std::string& path, int flags, unsigned mode = 0);
  bool close();

  int get() const { return fd_; }

 private:
  int fd_ = -1;
};

// A regular file that many threads may read at once.
class InputFile {
 public:
  explicit InputFile(std::string path);

  const std::string& path() const { return path_; }
  std::int64_t size() const { return size_; }
  void read(std::int64_t offset, void* data, std::int64_t bytes) const;

 private:
  std::string path_;
  Descriptor descriptor_;
  std::int64_t size_ = 0;
};

// A file that appears whole at `commit`, or not at all. It takes the place, and the permissions, of
// the file that `path` leads to. A device or a pipe is written directly.
class OutputFile {
 public:
  explicit OutputFile(std::string path);
  ~OutputFile();

  void write(std::string_view bytes);
  void commit();

 private:
  std::string path_;
  std::string target_;     // `path_` with symbolic links followed.
  std::string temporary_;  // Empty if there is none to remove.
  Descriptor descriptor_;
};

}  // namespace flexattn::io
