#include "fuzz/caller.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <limits>
#include <new>

namespace flexattn::fuzz {
namespace {

constexpr std::int64_t kLeast = std::numeric_limits<std::int64_t>::min();
constexpr std::int64_t kGreatest = std::numeric_limits<std::int64_t>::max();
constexpr char kPattern = 0x5a;

// A size from the input may ask for any amount of memory. While a caller lives, a large allocation
// fails as it would on a small machine. ASan's own `new` would abort.
bool is_capped = false;
bool is_refused(std::size_t bytes) { return is_capped && bytes > std::size_t{16} << 20; }

void run_backwards(void* /*user*/, std::int32_t count, flexattn_task task, void* context) {
  while (count > 0) {
    task(context, --count);
  }
}

}  // namespace

// The linker's --wrap sends `mmap`, and the forms of `new` that the library uses, here.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" {
void* __real__Znwm(std::size_t bytes);
void* __real__ZnwmSt11align_val_tRKSt9nothrow_t(std::size_t bytes, std::align_val_t alignment,
                                                const std::nothrow_t& tag);
void* __real_mmap(void* at, std::size_t bytes, int protection, int flags, int file, off_t offset);
void* __wrap_mmap(void* at, std::size_t bytes, int protection, int flags, int file, off_t offset) {
  if (is_refused(bytes)) {
    errno = ENOMEM;
    return MAP_FAILED;
  }
  return __real_mmap(at, bytes, protection, flags, file, offset);
}
void* __wrap__Znwm(std::size_t bytes) {
  return is_refused(bytes) ? throw std::bad_alloc() : __real__Znwm(bytes);
}
void* __wrap__ZnwmSt11align_val_tRKSt9nothrow_t(std::size_t bytes, std::align_val_t alignment,
                                                const std::nothrow_t& tag) {
  return is_refused(bytes) ? nullptr
                           : __real__ZnwmSt11align_val_tRKSt9nothrow_t(bytes, alignment, tag);
}
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

Caller::Caller(std::string_view input) : Choices(input) { is_capped = true; }

Caller::~Caller() {
  is_capped = false;
  begin_step();
  expect(live_owners_ == 0, "an owner was not released exactly once");
  for (const Buffer& buffer : buffers_) {
    std::free(buffer.data);
  }
}

void Caller::begin_step() {
  std::ranges::for_each(owners_, flexattn_owner_free);
  std::ranges::for_each(pools_, flexattn_pool_free);
  owners_.clear();
  pools_.clear();
  first_of_step_ = buffers_.size();
  has_strides_ = false;
  place_twist();
}

// Half of the steps have none. Short steps need a near one, and long steps a far one.
void Caller::place_twist() {
  const int choice = byte();
  until_twist_ = choice < 128 ? -1 : choice < 160 ? choice % 8 : choice - 160;
}

bool Caller::twist() {
  if (until_twist_ < 0 || until_twist_-- > 0) {
    return false;
  }
  place_twist();
  twisted_ = true;
  return true;
}

std::int64_t Caller::hostile() {
  return pick<std::int64_t>({0,
                             1,
                             -1,
                             2,
                             -2,
                             5,
                             14,
                             33,
                             129,
                             4097,
                             65537,
                             (1 << 20) + 1,
                             (1 << 24) + 1,
                             (1LL << 31) - 1,
                             1LL << 31,
                             -(1LL << 31),
                             1LL << 32,
                             (1LL << 32) + 1,
                             1LL << 48,
                             -(1LL << 48),
                             (1LL << 48) + 1,
                             1LL << 56,
                             1LL << 62,
                             kGreatest - 1,
                             kGreatest,
                             kLeast + 1,
                             kLeast});
}

std::int64_t Caller::number(std::int64_t right) {
  if (!twist()) {
    return right;
  }
  const std::uint64_t nudged = static_cast<std::uint64_t>(right) + pick({1, -1});
  return one_in(4) ? static_cast<std::int64_t>(nudged) : hostile();
}

std::int64_t Caller::size(std::int64_t right) {
  if (!twist()) {
    return right;
  }
  return pick<std::int64_t>({0, 0, 0, 1, 2, 3, -1, 1LL << 32, (1LL << 32) + 1, 1LL << 40, 1LL << 55,
                             1LL << 62, kGreatest, kLeast});
}

std::int64_t Caller::length_of(std::size_t right) {
  const auto length = static_cast<std::int64_t>(right);
  return twist() ? pick<std::int64_t>({0, length - 1, -1, 1LL << 31, kGreatest, kLeast}) : length;
}

double Caller::real(double right) {
  using Limits = std::numeric_limits<double>;
  return twist() ? pick({0.0, -0.0, -1.0, 100.0, 101.0, 3e38, 1e39, 1e-300, Limits::infinity(),
                         -Limits::infinity(), Limits::quiet_NaN()})
                 : right;
}

const char* Caller::text(const char* right) {
  // Longer than an error's message, and cut in the middle of a character by any even limit.
  static const std::string kLong = [] {
    std::string accents = "e";
    while (accents.size() < 3000) {
      accents += "\xc3\xa9";
    }
    return accents;
  }();
  return twist() ? pick<const char*>({"", nullptr, "q", "doc", "w", "bias", "a", "\xff\xc3",
                                      "two\nlines", "%s%n", kLong.c_str()})
                 : right;
}

void* Caller::copy(const void* from, std::size_t bytes, Use use) {
  auto* data = static_cast<std::byte*>(std::malloc(bytes));
  buffers_.push_back({data, bytes, use});
  return from != nullptr ? std::memcpy(data, from, bytes) : std::memset(data, kPattern, bytes);
}

void* Caller::copy_tagged(const void* from, std::size_t bytes, std::size_t count, Use use) {
  enum class Release { same, earlier, later, later_and_used, nonsense };
  const Release release = twist() ? static_cast<Release>(between(1, 4)) : Release::same;
  std::size_t stride = bytes;
  // A cut before a tensor's strides would make it describe other memory.
  if (release == Release::earlier && !has_strides_) {
    stride = 8 * (1 + byte() % (bytes / 8));
  } else if (release == Release::later || release == Release::later_and_used) {
    stride += 8 * between(1, 3);
  }
  const std::uint64_t tag =
      release == Release::nonsense ? pick<std::uint64_t>({0, 4, 9, 16392, ~0ULL - 7}) : stride;
  auto* data = static_cast<char*>(copy(nullptr, stride * count, use));
  for (std::size_t i = 0; i < count; ++i) {
    char* item = data + i * stride;
    std::memset(item, release == Release::later_and_used ? 1 : 0, stride);
    std::memcpy(item, static_cast<const char*>(from) + i * bytes, std::min(bytes, stride));
    std::memcpy(item, &tag, sizeof(tag));
  }
  return data;
}

void Caller::memory(std::uint64_t needed, void*& data, std::uint64_t& bytes) {
  if (needed == 0 || needed > 1 << 22) {
    return;
  }
  const std::size_t shift = pick({0, 1, 8});
  bytes = twist() ? pick<std::uint64_t>({needed - 1, needed / 2, 1, 0}) : needed;
  data = static_cast<char*>(copy(nullptr, shift + bytes, Use::scratch)) + shift;
  if (twist()) {
    data = one_in(2) ? data : nullptr;
    bytes = pick<std::uint64_t>({bytes, 1ULL << 57, ~0ULL});
  }
}

const flexattn_execution* Caller::execution(std::uint32_t backend) {
  flexattn_execution given{};
  given.backend = backend;
  given.threads = 1;
  // Only a pool, which runs its tasks in turn, gets many threads.
  if (auto** pool = result<flexattn_pool*>();
      one_in(3) &&
      FLEXATTN_CALL(*this, pool_create, int32(between(1, 5)), run_backwards, nullptr, pool)) {
    given.pool = pools_.emplace_back(*pool);
    given.threads = number(between(0, 4));
  }
  if (twist()) {
    std::uint32_t* field = pick({&given.backend, &given.max_isa, &given.gemm, &given.cuda_kernel});
    *field = one_in(2) ? between(0, 2) : pick({5U, 6U, 1U << 31, ~0U});
    given.threads = pick<std::int64_t>({1, 1, 1, 2, -1, 4097, 1LL << 32, kLeast});
  }
  return tagged(given);
}

flexattn_error* Caller::begin_call() {
  for (std::size_t i = first_of_step_; i < buffers_.size(); ++i) {
    Buffer& buffer = buffers_[i];
    if (buffer.use != Use::scratch) {
      buffer.before.assign(reinterpret_cast<const char*>(buffer.data), buffer.bytes);
    }
  }
  std::memset(&error_, kPattern, sizeof(error_));
  return twist() ? nullptr : &error_;
}

bool Caller::end_call(std::string_view name, flexattn_status status, const flexattn_error* error) {
  const bool worked = status == FLEXATTN_OK;
  count(name, worked);
  if (!worked && error != nullptr) {
    expect(error->status == status && std::memchr(error->message, 0, sizeof(error->message)),
           "a failure did not fill the error in:", name);
    std::string lines = error->message;
    std::ranges::replace(lines, '\n', ' ');
    expect_readable(lines);
    expect(status != FLEXATTN_INTERNAL_ERROR, error->message, name);
  } else {
    expect(error_.message[0] == kPattern, "the error was written without cause by", name);
  }
  expect(status <= FLEXATTN_DEVICE_FAILURE, "an internal error in", name);

  const bool may_have_written = worked || status == FLEXATTN_MOD_FAULT;
  for (std::size_t i = first_of_step_; i < buffers_.size(); ++i) {
    const Buffer& buffer = buffers_[i];
    const bool writable =
        buffer.use == Use::scratch ||
        (buffer.use == Use::output && (buffer.holds_tensor ? may_have_written : worked));
    expect(writable || std::memcmp(buffer.data, buffer.before.data(), buffer.bytes) == 0,
           buffer.use == Use::input ? "an input was written by" : "a failure left a write behind:",
           name);
  }
  return worked;
}

}  // namespace flexattn::fuzz
