#pragma once

// Files, with every failure an Error(bad_file) that names the path.

#include <cstdint>
#include <ctime>
#include <string>
#include <string_view>

#include "core/check.h"
#include "io/printable.h"

namespace flexattn::io {

template <class... Parts>
[[noreturn]] void fail_file(const std::string& path, const Parts&... parts) {
  fail(ErrorCode::bad_file, printable(path), ": ", parts...);
}

// Throws, with errno's meaning, unless `ok`.
void check_call(bool ok, const std::string& path, const char* action);
// Throws if it is empty or holds a zero byte.
void check_path(const std::string& path);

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
  // Throws if the file was written to after it was opened.
  void read(std::int64_t offset, void* data, std::int64_t bytes) const;
  // Its first bytes, or all if it has fewer.
  std::string head(std::int64_t bytes) const;

 private:
  std::string path_;
  Descriptor descriptor_;
  std::int64_t size_ = 0;
  std::timespec modified_ = {};
};

// A file that appears whole at `commit`, or not at all. It takes the place, and the permissions, of
// the file that `path` leads to. A device or a pipe is written directly.
//
// Until then it has no name, so a process that is killed leaves nothing behind. It has a temporary
// one for the moment before it replaces another file, and throughout where the file system, as NFS,
// has no unnamed files.
class OutputFile {
 public:
  explicit OutputFile(std::string path);
  ~OutputFile();

  void write(std::string_view bytes);
  void commit();

 private:
  bool open_unnamed(unsigned mode);
  // Calls `create(name)` with new names beside the target, until one is free.
  template <class Create>
  void take_temporary_name(const Create& create);
  void forget_temporary_name();

  std::string path_;
  std::string target_;     // `path_` with symbolic links followed. Empty if it is written directly.
  std::string temporary_;  // Empty if there is none to remove.
  bool published_ = false;  // Whether `remove_temporary_file` knows of it.
  Descriptor descriptor_;
};

// For the handler of a signal that ends a program which writes one file at a time.
void remove_temporary_file() noexcept;

}  // namespace flexattn::io
