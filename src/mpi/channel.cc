#include "mpi/channel.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <limits>
#include <memory>
#include <utility>

#include "mpi/hash.h"

namespace flexattn::mpi {
namespace {

// Messages about errors have a fixed size, so that passing them needs no free memory.
using Text = std::array<char, 8192>;

constexpr int kTag = 0;
constexpr int kFewRanks = 32;
constexpr std::chrono::microseconds kPollInterval{200};

bool mpi_is_running() {
  int initialized = 0;
  int finalized = 0;
  MPI_Initialized(&initialized);
  MPI_Finalized(&finalized);
  return initialized != 0 && finalized == 0;
}

std::string_view take_line(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(line.size() + 1, text.size()));
  return line;
}

// MPI_Finalize deletes the attributes of MPI_COMM_SELF before it waits for the other ranks.
void abort_at_finalize() {
  const auto end_job = [](MPI_Comm /*self*/, int /*key*/, void* /*value*/, void* /*state*/) {
    return MPI_Abort(MPI_COMM_WORLD, 1);
  };
  int key = MPI_KEYVAL_INVALID;
  MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, end_job, &key, nullptr);
  MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr);
}

}  // namespace

// What collectives read and write. One that has timed out may still do so, so it is then never
// freed. It is mapped, since a rank whose heap is full must still be able to tell the others.
struct Channel::Mailbox {
  MPI_Comm duplicate;
  alignas(std::int64_t) std::array<std::byte, 2 * sizeof(Text)> bytes;
};

template <class Start>
void Channel::collective(const Start& start) {
  MPI_Request request = MPI_REQUEST_NULL;
  check(start(&request));
  await(request);
}

template <class T>
void Channel::reduce(std::span<T> values, MPI_Datatype type, MPI_Op operation) {
  std::byte* const room = mailbox_->bytes.data();
  // A reduction that does not block goes up a tree and down again, where this takes one delay.
  if (const std::size_t bytes = values.size_bytes();
      size_ <= kFewRanks && bytes * size_ <= sizeof(Mailbox::bytes)) {
    const auto count = static_cast<int>(values.size());
    std::ranges::copy(std::as_bytes(values), room + rank_ * bytes);
    collective([&](MPI_Request* request) {
      return MPI_Iallgather(MPI_IN_PLACE, count, type, room, count, type, communicator_, request);
    });
    for (int other = 0; other < size_ && count > 0; ++other) {
      if (other != rank_) {
        check(MPI_Reduce_local(room + other * bytes, values.data(), count, type, operation));
      }
    }
    return;
  }
  while (!values.empty()) {
    const std::span<T> part =
        values.first(std::min(values.size(), sizeof(Mailbox::bytes) / sizeof(T)));
    std::memcpy(room, part.data(), part.size_bytes());
    collective([&](MPI_Request* request) {
      return MPI_Iallreduce(MPI_IN_PLACE, room, static_cast<int>(part.size()), type, operation,
                            communicator_, request);
    });
    std::memcpy(part.data(), room, part.size_bytes());
    values = values.subspan(part.size());
  }
}

template <class T>
void Channel::broadcast(T& value, int root) {
  static_assert(sizeof(T) <= sizeof(Mailbox::bytes));
  std::byte* const room = mailbox_->bytes.data();
  std::memcpy(room, &value, sizeof(T));
  collective([&](MPI_Request* request) {
    return MPI_Ibcast(room, sizeof(T), MPI_BYTE, root, communicator_, request);
  });
  std::memcpy(static_cast<void*>(&value), room, sizeof(T));
}

Channel::Channel(MPI_Comm communicator, const GroupOptions& given) : options(given) {
  // A bad one is refused once the others can be told.
  options.timeout_seconds =
      given.timeout_seconds > 0 ? given.timeout_seconds : GroupOptions().timeout_seconds;
  require(mpi_is_running(), "a group must be made between MPI_Init and MPI_Finalize");
  require(communicator != MPI_COMM_NULL, "the communicator is MPI_COMM_NULL");
  int inter = 0;
  check(MPI_Comm_test_inter(communicator, &inter));
  require(inter == 0, "a group cannot be made of an intercommunicator");
  int level = 0;
  check(MPI_Query_thread(&level));
  any_thread_may_call_ = level == MPI_THREAD_MULTIPLE;
  check(MPI_Comm_rank(communicator, &rank_));
  check(MPI_Comm_size(communicator, &size_));
  void* const memory =
      mmap(nullptr, sizeof(Mailbox), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) {
    fail(ErrorCode::out_of_memory, "out of memory: rank ", rank_,
         " could not map a group's messages");
  }
  mailbox_ = static_cast<Mailbox*>(memory);
  collective([&](MPI_Request* request) {
    return MPI_Comm_idup(communicator, &mailbox_->duplicate, request);
  });
  communicator_ = mailbox_->duplicate;
  check(MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN));
}

Channel::Channel(Channel&& other) noexcept
    : options(other.options),
      mailbox_(std::exchange(other.mailbox_, nullptr)),
      communicator_(std::exchange(other.communicator_, MPI_COMM_NULL)),
      rank_(other.rank_),
      size_(other.size_),
      any_thread_may_call_(other.any_thread_may_call_) {}

Channel::~Channel() {
  if (communicator_ != MPI_COMM_NULL && !broken_ && mpi_is_running()) {
    MPI_Comm_free(&communicator_);
  }
  if (mailbox_ != nullptr && !broken_) {
    munmap(mailbox_, sizeof(Mailbox));
  }
}

void Channel::abandon() {
  broken_ = true;
  if (!requests_.empty()) {
    // Never freed, since transfers that cannot be waited for may still touch it.
    [[maybe_unused]] const Tensor* abandoned = new (std::nothrow) Tensor(memory_);
  }
}

void Channel::await(MPI_Request& request) {
  const auto start = std::chrono::steady_clock::now();
  for (int done = 0; check(MPI_Test(&request, &done, MPI_STATUS_IGNORE)), done == 0;) {
    const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - start;
    if (waited.count() > options.timeout_seconds) {
      abandon();
      abort_at_finalize();
      fail(ErrorCode::device_failure, "rank ", rank_, " has waited ", options.timeout_seconds,
           " seconds for another, which has died, stalled or not made the call (see "
           "GroupOptions::timeout_seconds)");
    }
  }
}

void Channel::check(int result) {
  if (result != MPI_SUCCESS) {
    abandon();
    std::array<char, MPI_MAX_ERROR_STRING> text{};
    int length = 0;
    MPI_Error_string(result, text.data(), &length);
    fail(ErrorCode::device_failure, "MPI failed on rank ", rank_, ": ", text.data());
  }
}

void Channel::agree(const std::exception_ptr& failure, const Signature& signature) {
  if (broken_) {
    fail(ErrorCode::device_failure, "MPI failed or timed out in an earlier call of this group");
  }
  require(mpi_is_running(), "MPI_Finalize has been called");
  // The least hash and the least complement give the greatest hash too.
  const auto hash = static_cast<std::int64_t>(hash_bytes(signature.text()));
  std::array<std::int64_t, 3> least = {failure ? rank_ : size_, hash, ~hash};
  reduce<std::int64_t>(least, MPI_INT64_T, MPI_MIN);
  if (least[0] < size_) {
    release();
    raise(static_cast<int>(least[0]), failure);
  }
  if (least[1] != ~least[2]) {
    compare(signature);
  }
}

void Channel::raise(int first, const std::exception_ptr& failure) {
  struct {
    ErrorCode code = ErrorCode::invalid_argument;
    Text message{};
  } report;
  const auto describe = [&](const char* what) {
    std::snprintf(report.message.data(), report.message.size(), "rank %d: %s", first, what);
  };
  if (rank_ == first) {
    try {
      std::rethrow_exception(failure);
    } catch (const Error& error) {
      report.code = error.code();
      describe(error.what());
    } catch (const std::exception& error) {  // From the caller's thread pool.
      describe(error.what());
    } catch (...) {
      describe("an unknown exception");
    }
  }
  broadcast(report, first);
  throw Error(report.code, report.message.data());
}

void Channel::compare(const Signature& signature) {
  Text first{};
  signature.text().copy(first.data(), first.size() - 1);
  broadcast(first, 0);
  together([&] {
    std::string_view mine = signature.text();
    std::string_view theirs = first.data();
    while (!mine.empty() || !theirs.empty()) {
      const std::string_view here = take_line(mine);
      const std::string_view there = take_line(theirs);
      require(here == there, "the ranks disagree: ", here, ", but on rank 0 ", there);
    }
  });
}

void Channel::sum(std::span<std::uint64_t> values) { reduce(values, MPI_UINT64_T, MPI_SUM); }

void Channel::maximum(std::span<std::int32_t> values) { reduce(values, MPI_INT32_T, MPI_MAX); }

std::vector<Ranges> Channel::gather(const Ranges& mine) {
  static_assert(sizeof(Range) == 2 * sizeof(std::int64_t));
  struct Gathered {
    std::vector<int> counts;
    std::vector<int> starts;
    Ranges all;
  };
  // Like the mailbox, it outlives a collective that has timed out.
  const auto free_unless_broken = [this](Gathered* memory) { delete (broken_ ? nullptr : memory); };
  std::unique_ptr<Gathered, decltype(free_unless_broken)> gathered(nullptr, free_unless_broken);
  together([&] { gathered.reset(new Gathered{std::vector<int>(size_), {}, {}}); });
  std::vector<int>& counts = gathered->counts;
  std::vector<int>& starts = gathered->starts;
  Ranges& all = gathered->all;
  counts[rank_] = 2 * static_cast<int>(mine.size());
  maximum(counts);

  std::vector<Ranges> by_rank;
  together([&] {
    std::int64_t total = 0;
    for (const int numbers : counts) {
      starts.push_back(static_cast<int>(total));
      total += numbers;
      if (total > std::numeric_limits<int>::max()) {
        fail(ErrorCode::limit_exceeded, "the ranks have 2^30 ranges or more in all");
      }
      by_rank.emplace_back(numbers / 2);
    }
    all.resize(total / 2);
  });
  std::ranges::copy(mine, all.begin() + starts[rank_] / 2);
  collective([&](MPI_Request* request) {
    return MPI_Iallgatherv(MPI_IN_PLACE, counts[rank_], MPI_INT64_T, all.data(), counts.data(),
                           starts.data(), MPI_INT64_T, communicator_, request);
  });
  for (int rank = 0; rank < size_; ++rank) {
    std::copy_n(all.begin() + starts[rank] / 2, counts[rank] / 2, by_rank[rank].begin());
  }
  return by_rank;
}

void Channel::reserve(const Tensor& memory, std::int64_t transfers, std::int64_t bytes) {
  const std::int64_t messages = transfers + bytes / options.max_message_bytes;
  if (messages > std::numeric_limits<int>::max()) {
    fail(ErrorCode::limit_exceeded, messages, " messages at once are past the limit of 2^31 - 1");
  }
  requests_.reserve(messages);
  memory_ = memory;
}

void Channel::send(const void* data, std::int64_t bytes, int to, Counters& counters) {
  for (std::int64_t done = 0; done < bytes; done += options.max_message_bytes) {
    check(MPI_Isend(static_cast<const std::byte*>(data) + done,
                    static_cast<int>(std::min(bytes - done, options.max_message_bytes)), MPI_BYTE,
                    to, kTag, communicator_, &requests_.emplace_back()));
  }
  counters.bytes_sent += bytes;
}

void Channel::receive(void* data, std::int64_t bytes, int from, Counters& counters) {
  for (std::int64_t done = 0; done < bytes; done += options.max_message_bytes) {
    check(MPI_Irecv(static_cast<std::byte*>(data) + done,
                    static_cast<int>(std::min(bytes - done, options.max_message_bytes)), MPI_BYTE,
                    from, kTag, communicator_, &requests_.emplace_back()));
  }
  counters.bytes_received += bytes;
}

// Whether there is nothing left to move. A failure is kept for `wait`.
bool Channel::test() {
  int done = 0;
  if (test_result_ == MPI_SUCCESS) {
    test_result_ = MPI_Testall(static_cast<int>(requests_.size()), requests_.data(), &done,
                               MPI_STATUSES_IGNORE);
  }
  return done != 0 || test_result_ != MPI_SUCCESS;
}

void Channel::progress_in_background() {
  if (!options.progress_thread || !any_thread_may_call_ || test()) {
    return;
  }
  stop_ = false;
  // If no thread can be had, `poll` does its work.
  std::exception_ptr ignored;
  attempt(ignored, [&] {
    progress_ = std::thread([this] {
      while (!stop_ && !test()) {
        std::this_thread::sleep_for(kPollInterval);
      }
    });
  });
}

void Channel::poll() {
  if (!progress_.joinable()) {
    test();
  }
}

void Channel::wait() {
  if (progress_.joinable()) {
    stop_ = true;
    progress_.join();
  }
  check(test_result_);
  for (MPI_Request& request : requests_) {
    await(request);
  }
  requests_.clear();
}

}  // namespace flexattn::mpi
