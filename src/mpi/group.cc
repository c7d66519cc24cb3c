#include <atomic>
#include <limits>
#include <utility>

#include "core/math.h"
#include "mpi/calls.h"

namespace flexattn::mpi {

Ranges zigzag(std::int64_t length, int rank, int ranks, std::int64_t alignment) {
  return guarded([&] {
    require(rank >= 0 && rank < ranks, "rank ", rank, " is outside [0, ", ranks, ")");
    require(length >= 0, "the length is negative: ", length);
    require(alignment > 0, "the alignment must be at least 1, but is ", alignment);
    if (length > kMaxPosition) {
      fail(ErrorCode::limit_exceeded, "the length ", length, " is past the limit of ",
           kMaxPosition);
    }
    // The first chunks take what is left over, which keeps the ranks within one unit of each other.
    const std::int64_t chunks = 2 * std::int64_t{ranks};
    const std::int64_t units = ceil_div(length, alignment);
    const auto start = [&](std::int64_t chunk) {
      return std::min(length,
                      (units / chunks * chunk + std::min(chunk, units % chunks)) * alignment);
    };
    return Ranges{{start(rank), start(rank + 1)}, {start(chunks - rank - 1), start(chunks - rank)}};
  });
}

struct Group::State {
  explicit State(Channel&& made) : channel(std::move(made)) {}

  // Two calls at once would take each other's messages.
  template <class Body>
  Counters call(const Body& body) {
    return guarded([&] {
      require(!in_use.test_and_set(), "a group takes one call at a time, and another is under way");
      const auto release = [](std::atomic_flag* flag) { flag->clear(); };
      const std::unique_ptr<std::atomic_flag, decltype(release)> held(&in_use, release);
      return body(channel);
    });
  }

  Channel channel;
  std::atomic_flag in_use;
};

Group::Group(MPI_Comm communicator, const GroupOptions& options) {
  guarded([&] {
    // A rank that cannot allocate its state still needs the channel, to tell the others.
    Channel channel(communicator, options);
    Signature signature;
    std::exception_ptr failure;
    attempt(failure, [&] {
      const auto take = [&](std::string_view name, std::int64_t value) {
        require(value > 0 && value <= std::numeric_limits<int>::max(), name, " is ", value,
                ", outside [1, 2^31 - 1]");
        signature.add(name, value);
      };
      signature.add("the version of flexattn", FLEXATTN_VERSION);
      require(options.timeout_seconds > 0, "timeout_seconds must be positive, but is ",
              options.timeout_seconds);
      take("piece_length", options.piece_length);
      take("max_message_bytes", options.max_message_bytes);
      state_ = std::make_unique<State>(std::move(channel));
    });
    (state_ != nullptr ? state_->channel : channel).agree(failure, signature);
  });
}

Group::Group(Group&& other) noexcept = default;
Group& Group::operator=(Group&& other) noexcept = default;
Group::~Group() = default;

Group::State& Group::state() const {
  guarded([&] { require(state_ != nullptr, "the group has been moved from"); });
  return *state_;
}

int Group::rank() const { return state().channel.rank(); }
int Group::size() const { return state().channel.size(); }

Counters Group::decode(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
                       const Ranges& keys, const AttentionOptions& options) {
  return state().call(
      [&](Channel& channel) { return decode_dense(channel, {q, {k, v}, out, options}, keys); });
}

Counters Group::decode(const Tensor& q, const KeyValues& kv, const Tensor& out,
                       const RaggedBatch& batch, const std::vector<Ranges>& keys,
                       const AttentionOptions& options) {
  return state().call(
      [&](Channel& channel) { return decode_ragged(channel, {q, kv, out, options}, batch, keys); });
}

Counters Group::prefill(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
                        const Shard& shard, const AttentionOptions& options) {
  return state().call(
      [&](Channel& channel) { return prefill_ring(channel, {q, {k, v}, out, options}, shard); });
}

}  // namespace flexattn::mpi
