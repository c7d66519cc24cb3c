#pragma once

// All that speaks to MPI. No rank may leave a call while others wait for it, so whatever can throw
// runs inside `together`, and what happens between two of those allocates nothing. No call of MPI's
// blocks, so that every wait can time out.

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "core/check.h"
#include "flexattn/mpi.h"

namespace flexattn::mpi {

// Runs `body` unless `failure` is set already, and sets it to what `body` throws.
template <class Body>
void attempt(std::exception_ptr& failure, const Body& body) {
  if (!failure) {
    try {
      guarded(body);
    } catch (...) {
      failure = std::current_exception();
    }
  }
}

// What must be equal on every rank, as lines of text.
class Signature {
 public:
  template <class... Parts>
  void add(std::string_view name, const Parts&... value) {
    text_ += concat(name, " = ", value..., '\n');
  }
  const std::string& text() const { return text_; }

 private:
  std::string text_;
};

class Channel {
 public:
  Channel(MPI_Comm communicator, const GroupOptions& given);
  Channel(Channel&& other) noexcept;
  ~Channel();

  int rank() const { return rank_; }
  int size() const { return size_; }
  // The rank `steps` further round the ring, for |steps| <= size().
  int neighbor(int steps) const { return (rank_ + steps + size_) % size_; }

  // Throws on every rank the failure of the first rank that has one; or, without any, the first
  // difference between their signatures.
  void agree(const std::exception_ptr& failure, const Signature& signature = {});
  // Runs `body`, which may fill in `signature`, and agrees on the outcome.
  template <class Body>
  void together(const Body& body, const Signature& signature = {}) {
    std::exception_ptr failure;
    attempt(failure, body);
    agree(failure, signature);
  }

  // Element by element over the ranks, in place. Sums wrap.
  void sum(std::span<std::uint64_t> values);
  void maximum(std::span<std::int32_t> values);
  // Every rank's ranges.
  std::vector<Ranges> gather(const Ranges& mine);

  // Makes room for `transfers` at once, of `bytes` in all, from and to `memory`. That is held until
  // `release`, or for good if MPI fails and may still be using it.
  void reserve(const Tensor& memory, std::int64_t transfers, std::int64_t bytes);
  void release() { memory_ = {}; }
  // These only start a transfer. Between two ranks, transfers match in order.
  void send(const void* data, std::int64_t bytes, int to, Counters& counters);
  void receive(void* data, std::int64_t bytes, int from, Counters& counters);
  // MPI moves data only inside its calls. So between starting transfers and `wait`, call
  // `progress_in_background` once, and `poll` often in case that started no thread.
  void progress_in_background();
  void poll();
  void wait();

  GroupOptions options;

 private:
  struct Mailbox;

  void check(int result);
  // Ends the channel's use.
  void abandon();
  // Waits for the request, or throws once that has taken too long.
  void await(MPI_Request& request);
  // Waits for the collective that `start(&request)` starts.
  template <class Start>
  void collective(const Start& start);
  template <class T>
  void reduce(std::span<T> values, MPI_Datatype type, MPI_Op operation);
  template <class T>
  void broadcast(T& value, int root);
  bool test();
  [[noreturn]] void raise(int first, const std::exception_ptr& failure);
  void compare(const Signature& signature);

  Mailbox* mailbox_ = nullptr;
  MPI_Comm communicator_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 0;
  bool any_thread_may_call_ = false;
  bool broken_ = false;
  Tensor memory_;
  std::vector<MPI_Request> requests_;
  int test_result_ = MPI_SUCCESS;
  std::thread progress_;
  std::atomic<bool> stop_{false};
};

}  // namespace flexattn::mpi
