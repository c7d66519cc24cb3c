#include "io/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <climits>
#include <cstdio>
#include <filesystem>
#include <system_error>
#include <utility>

namespace flexattn::io {
namespace {

// Some systems refuse a transfer of 2 GB.
constexpr std::int64_t kMaxTransfer = std::int64_t{1} << 30;

// The temporary name of one OutputFile, in memory that a signal handler can read.
enum class Slot { empty, filling, full };
std::atomic<Slot> slot = Slot::empty;
std::array<char, PATH_MAX> slot_name;

bool publish(const std::string& name) {
  Slot expected = Slot::empty;
  if (name.size() >= slot_name.size() || !slot.compare_exchange_strong(expected, Slot::filling)) {
    return false;
  }
  std::copy_n(name.c_str(), name.size() + 1, slot_name.begin());
  slot = Slot::full;
  return true;
}

std::string path_of(const Descriptor& descriptor) {
  return concat("/proc/self/fd/", descriptor.get());
}

// Whether `path` is one of this process's open descriptors, such as /dev/fd/1.
bool is_descriptor(const std::filesystem::path& path) {
  std::error_code one_is_missing;
  return std::filesystem::equivalent(path.parent_path(), "/proc/self/fd", one_is_missing);
}

// Unlike `canonical`, this also follows a link to a file that does not exist yet. It stops at a
// descriptor, whose file may have no name.
std::filesystem::path follow_links(std::filesystem::path path) {
  constexpr int kMaxLinks = 40;
  for (int i = 0; i < kMaxLinks && !is_descriptor(path); ++i) {
    std::error_code not_a_link;
    const auto next = std::filesystem::read_symlink(path, not_a_link);
    if (not_a_link) {
      break;
    }
    path = path.parent_path() / next;
  }
  return path;
}

}  // namespace

void check_call(bool ok, const std::string& path, const char* action) {
  if (!ok && errno == ENOMEM) {
    fail_out_of_memory();
  }
  if (!ok) {
    fail_file(path, "cannot ", action, ": ", std::generic_category().message(errno));
  }
}

void check_path(const std::string& path) {
  if (path.empty() || path.find('\0') != std::string::npos) {
    fail(ErrorCode::bad_file, quote(path), " is not a file name");
  }
}

void require_distinct(const std::string& input, const std::string& output) {
  std::error_code one_is_missing;
  if (std::filesystem::equivalent(input, output, one_is_missing)) {
    fail_file(output, "the output would replace the input");
  }
}

bool Descriptor::open(const std::string& path, int flags, unsigned mode) {
  fd_ = ::open(path.c_str(), flags | O_CLOEXEC | O_NOCTTY, mode);
  return fd_ >= 0;
}

bool Descriptor::close() { return fd_ < 0 || ::close(std::exchange(fd_, -1)) == 0; }

InputFile::InputFile(std::string path) : path_(std::move(path)) {
  check_path(path_);
  // Without O_NONBLOCK, opening a pipe would wait for its writer.
  check_call(descriptor_.open(path_, O_RDONLY | O_NONBLOCK), path_, "open");
  struct stat status = {};
  check_call(::fstat(descriptor_.get(), &status) == 0, path_, "read");
  if (!S_ISREG(status.st_mode)) {
    fail_file(path_, S_ISDIR(status.st_mode) ? "is a directory" : "is not a regular file");
  }
  size_ = status.st_size;
  modified_ = status.st_mtim;
}

void InputFile::read(std::int64_t offset, void* data, std::int64_t bytes) const {
  for (std::int64_t done = 0; done < bytes;) {
    const ssize_t count = ::pread(descriptor_.get(), static_cast<char*>(data) + done,
                                  std::min(bytes - done, kMaxTransfer), offset + done);
    check_call(count >= 0 || errno == EINTR, path_, "read");
    if (count == 0) {
      fail_file(path_, "was truncated after it was opened: it has no byte ", offset + done);
    }
    done += std::max<ssize_t>(count, 0);
  }
  struct stat now = {};
  check_call(::fstat(descriptor_.get(), &now) == 0, path_, "read");
  if (now.st_size != size_ || now.st_mtim.tv_sec != modified_.tv_sec ||
      now.st_mtim.tv_nsec != modified_.tv_nsec) {
    fail_file(path_, "was changed after it was opened: open it again");
  }
}

std::string InputFile::head(std::int64_t bytes) const {
  std::string text(std::min(bytes, size_), '\0');
  read(0, text.data(), std::ssize(text));
  return text;
}

bool OutputFile::open_unnamed(unsigned mode) {
  const std::filesystem::path folder = std::filesystem::path(target_).parent_path() / ".";
  // Only /proc can give it a name later.
  if (descriptor_.open(folder, O_WRONLY | O_TMPFILE, mode) &&
      ::access(path_of(descriptor_).c_str(), F_OK) == 0) {
    return true;
  }
  descriptor_.close();
  return false;
}

template <class Create>
void OutputFile::take_temporary_name(const Create& create) {
  static std::atomic<std::int64_t> counter = 0;
  const std::filesystem::path folder = std::filesystem::path(target_).parent_path();
  while (true) {
    temporary_ = folder / concat(".flexattn-", ::getpid(), "-", counter++);
    published_ = publish(temporary_);
    if (create(temporary_)) {
      return;
    }
    forget_temporary_name();
    check_call(errno == EEXIST, path_, "write");
  }
}

void OutputFile::forget_temporary_name() {
  temporary_.clear();
  if (std::exchange(published_, false)) {
    slot = Slot::empty;
  }
}

OutputFile::OutputFile(std::string path) : path_(std::move(path)) {
  check_path(path_);
  struct stat old = {};
  const bool exists = ::stat(path_.c_str(), &old) == 0;
  check_call(exists || errno == ENOENT, path_, "write");
  if (exists && !S_ISREG(old.st_mode)) {
    check_call(descriptor_.open(path_, O_WRONLY), path_, "write");
    return;
  }
  const auto target = follow_links(path_);
  if (exists && is_descriptor(target)) {
    // A redirected /dev/stdout. Only a duplicate writes at the position that its owner expects.
    check_call(descriptor_.open(path_, O_WRONLY) &&
                   ::dup2(std::stoi(target.filename().string()), descriptor_.get()) >= 0 &&
                   ::fcntl(descriptor_.get(), F_SETFD, FD_CLOEXEC) == 0,
               path_, "write");
    return;
  }
  // A rename would replace a read-only file.
  check_call(!exists || ::faccessat(AT_FDCWD, path_.c_str(), W_OK, AT_EACCESS) == 0, path_,
             "write");

  target_ = target;
  const unsigned mode = exists ? 0600 : 0666;
  if (!open_unnamed(mode)) {
    take_temporary_name([&](const std::string& name) {
      return descriptor_.open(name, O_WRONLY | O_CREAT | O_EXCL, mode);
    });
  }
  if (exists) {
    // Only root may give a file away, and some file systems have no permissions. Where the group
    // cannot be kept, its rights are not passed to another.
    const int fd = descriptor_.get();
    const bool same_group = ::fchown(fd, old.st_uid, old.st_gid) == 0 ||
                            ::fchown(fd, static_cast<uid_t>(-1), old.st_gid) == 0;
    ::fchmod(fd, old.st_mode & (same_group ? 0777 : 0707));
  }
}

OutputFile::~OutputFile() {
  if (!temporary_.empty()) {
    ::unlink(temporary_.c_str());
    forget_temporary_name();
  }
}

void OutputFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count =
        ::write(descriptor_.get(), bytes.data(), std::min<std::size_t>(bytes.size(), kMaxTransfer));
    check_call(count >= 0 || errno == EINTR, path_, "write");
    bytes.remove_prefix(std::max<ssize_t>(count, 0));
  }
}

void OutputFile::commit() {
  if (target_.empty()) {
    check_call(descriptor_.close(), path_, "write");
    return;
  }
  check_call(::fsync(descriptor_.get()) == 0, path_, "write");
  if (temporary_.empty()) {
    const std::string unnamed = path_of(descriptor_);
    const auto link_as = [&](const std::string& name) {
      return ::linkat(AT_FDCWD, unnamed.c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) == 0;
    };
    if (link_as(target_)) {
      return;
    }
    // A link cannot replace a file.
    take_temporary_name(link_as);
  }
  check_call(descriptor_.close() && std::rename(temporary_.c_str(), target_.c_str()) == 0, path_,
             "write");
  forget_temporary_name();
}

void remove_temporary_file() noexcept {
  if (slot == Slot::full) {
    ::unlink(slot_name.data());
  }
}

}  // namespace flexattn::io
