// Prefill: the queries stay, and the keys pass round a ring. In step s a rank computes with the
// keys of the rank s places before it, while it sends them on and receives those of the next step.

#include <algorithm>
#include <array>

#include "flexattn/merge.h"
#include "mpi/calls.h"
#include "mpi/masks.h"
#include "mpi/partial.h"

namespace flexattn::mpi {
namespace {

constexpr std::int64_t kMaxPieces = std::int64_t{1} << 24;

struct Piece {
  Span positions;
  Span rows;  // In its rank's tensors.
};

// The pieces of some ranks' ranges, in order.
struct Pieces {
  struct Cut {
    Span positions;
    Span pieces;
  };
  std::vector<Piece> all;
  std::vector<Cut> ranges;
  std::vector<Span> of_rank;

  void add_rank(const Ranges& held, std::int64_t length) {
    const std::int64_t first_of_rank = std::ssize(all);
    std::int64_t row = 0;
    for (const Range& range : held) {
      const std::int64_t first = std::ssize(all);
      if (first + ceil_div(range.end - range.begin, length) > kMaxPieces) {
        fail(ErrorCode::limit_exceeded, "a piece_length of ", length, " makes more than ",
             kMaxPieces, " pieces");
      }
      for (std::int64_t begin = range.begin; begin < range.end; begin += length) {
        const std::int64_t size = std::min(length, range.end - begin);
        all.push_back({{begin, begin + size}, {row, row + size}});
        row += size;
      }
      if (range.begin < range.end) {
        ranges.push_back({{range.begin, range.end}, {first, std::ssize(all)}});
      }
    }
    of_rank.push_back({first_of_rank, std::ssize(all)});
  }
};

class Ring {
 public:
  // Finds which keys this rank's queries see.
  Ring(Channel& channel, const Call& call, const Ranges& queries, const std::vector<Ranges>& keys)
      : channel_(channel), call_(call) {
    const std::int64_t length = channel.options.piece_length;
    queries_.add_rank(queries, length);
    for (const Ranges& held : keys) {
      keys_.add_rank(held, length);
    }
    visible_.resize(queries_.all.size() * keys_.all.size());
    for (const Pieces::Cut& rows : queries_.ranges) {
      for (const Pieces::Cut& columns : keys_.ranges) {
        const Visibility mask(call.q, call.options, rows.positions, columns.positions, length);
        for (std::int64_t q = rows.pieces.begin; q < rows.pieces.end; ++q) {
          for (std::int64_t kv = columns.pieces.begin; kv < columns.pieces.end; ++kv) {
            visible_[pair(q, kv)] = mask.shows(queries_.all[q].positions, keys_.all[kv].positions);
          }
        }
      }
    }
    hops_.resize(keys_.all.size());
    for (int step = 0; step < channel.size(); ++step) {
      for (std::int64_t kv = shard(step).begin; kv < shard(step).end; ++kv) {
        for (std::int64_t q = 0; q < std::ssize(queries_.all); ++q) {
          if (visible_[pair(q, kv)]) {
            hops_[kv] = step;
          } else {
            counters_.pairs_skipped += pairs(q, kv);
          }
        }
      }
    }
  }

  // Collective: a piece travels as far as the last rank that sees it.
  void share_needs() { channel_.maximum(hops_); }

  // Takes the call's memory, and packs the keys that leave this rank.
  void prepare() {
    sum_ = Sum(call_, std::ssize(keys_.all), channel_.options.piece_length);
    terms_.resize(queries_.all.size());

    std::array<std::int64_t, 2> room = {0, 0};
    for (int step = 0; step < channel_.size(); ++step) {
      std::int64_t bytes = 0;
      for_each_held(step, [&](std::int64_t kv, std::int64_t) { bytes += bytes_of(kv); });
      room[step % 2] = std::max(room[step % 2], bytes);
    }
    memory_ = Tensor::empty(DType::u8, {room[0] + room[1]});
    odd_offset_ = room[0];
    channel_.reserve(memory_, std::ssize(keys_.all), memory_.numel());
    for_each_held(0, [&](std::int64_t kv, std::int64_t offset) {
      const PlacedKeys from = own(kv);
      const PlacedKeys to = packed(kv, buffer(0) + offset);
      to.k.copy_from(from.k);
      to.v.copy_from(from.v);
    });
  }

  // Collective. A rank that fails stops computing, but passes the keys on until the end.
  Counters run() {
    std::exception_ptr failure;
    for (int step = 0; step < channel_.size(); ++step) {
      start_transfers(step);
      attempt(failure, [&] { compute(step); });
      channel_.wait();
    }
    Partial result;
    attempt(failure, [&] {
      result = sum_.finish(call_.options.execution);
      const std::int64_t rows = result.lse.numel();
      const Partial flat{result.out.view({1, rows, result.out.size(3)}), result.lse.view({1, rows}),
                         result.max_scores.view({1, rows})};
      merge_finally({&flat, 1}, call_, 0, flat);
    });
    channel_.agree(failure);
    channel_.release();

    // These allocate nothing, and their arguments have been checked.
    const AttentionOptions& options = call_.options;
    const AttentionState whole{result.out, result.lse};
    const auto write = [&](const Execution& execution) {
      merge_states({&whole, 1}, call_.out, {.lse = options.lse, .execution = execution});
    };
    try {
      write(options.execution);
    } catch (...) {
      // The caller's pool threw. The other ranks have succeeded by now, so this one must too.
      write({.threads = 1});
    }
    if (options.max_scores.defined()) {
      options.max_scores.copy_from(result.max_scores);
    }
    return counters_;
  }

 private:
  void start_transfers(int step) {
    if (step + 1 == channel_.size()) {
      return;
    }
    for_each_held(step + 1, [&](std::int64_t kv, std::int64_t offset) {
      channel_.receive(buffer(step + 1) + offset, bytes_of(kv), channel_.neighbor(-1), counters_);
    });
    for_each_held(step, [&](std::int64_t kv, std::int64_t offset) {
      if (hops_[kv] > step) {
        channel_.send(buffer(step) + offset, bytes_of(kv), channel_.neighbor(1), counters_);
      }
    });
    channel_.progress_in_background();
  }

  void compute(int step) {
    if (step == 0) {
      for (std::int64_t kv = shard(0).begin; kv < shard(0).end; ++kv) {
        visit(kv, own(kv));
      }
    } else {
      for_each_held(step, [&](std::int64_t kv, std::int64_t offset) {
        visit(kv, packed(kv, buffer(step) + offset));
      });
    }
  }

  // Adds one piece of keys to the results of the queries that see it.
  void visit(std::int64_t kv, const PlacedKeys& keys) {
    AttentionOptions options = call_.options;
    for (std::int64_t q = 0; q < std::ssize(queries_.all); ++q) {
      if (!visible_[pair(q, kv)]) {
        continue;
      }
      const auto& [positions, rows] = queries_.all[q];
      options.q_offset = positions.begin;
      sum_.add(call_.q, rows, keys, terms_[q]++, options);
      counters_.pairs_computed += pairs(q, kv);
      channel_.poll();
    }
  }

  // The pieces of the rank whose keys are here in `step`.
  Span shard(int step) const { return keys_.of_rank[channel_.neighbor(-step)]; }

  // Calls `body(piece, offset)` for those of them that are in the step's buffer.
  template <class Body>
  void for_each_held(int step, const Body& body) const {
    std::int64_t offset = 0;
    for (std::int64_t kv = shard(step).begin; kv < shard(step).end; ++kv) {
      if (hops_[kv] >= std::max(step, 1)) {
        body(kv, offset);
        offset += bytes_of(kv);
      }
    }
  }

  std::uint8_t* buffer(int step) const {
    return memory_.data_as<std::uint8_t>() + step % 2 * odd_offset_;
  }

  PlacedKeys own(std::int64_t kv) const {
    const auto& [positions, rows] = keys_.all[kv];
    return {call_.kv.k.slice(2, rows.begin, rows.end), call_.kv.v.slice(2, rows.begin, rows.end),
            positions.begin};
  }

  // A piece travels as row-major K, and then V.
  PlacedKeys packed(std::int64_t kv, std::uint8_t* data) const {
    const Span positions = keys_.all[kv].positions;
    const auto view = [&](const Tensor& like, void* at) {
      return Tensor(at, like.dtype(), {like.size(0), like.size(1), positions.size(), like.size(3)});
    };
    return {view(call_.kv.k, data),
            view(call_.kv.v, data + positions.size() * token_bytes(call_.kv.k)), positions.begin};
  }

  static std::int64_t token_bytes(const Tensor& rows) {
    return rows.size(0) * rows.size(1) * rows.size(3) *
           static_cast<std::int64_t>(size_of(rows.dtype()));
  }
  std::int64_t bytes_of(std::int64_t kv) const {
    return keys_.all[kv].rows.size() * (token_bytes(call_.kv.k) + token_bytes(call_.kv.v));
  }
  std::int64_t pair(std::int64_t q, std::int64_t kv) const {
    return q * std::ssize(keys_.all) + kv;
  }
  std::int64_t pairs(std::int64_t q, std::int64_t kv) const {
    return queries_.all[q].rows.size() * keys_.all[kv].rows.size();
  }

  Channel& channel_;
  const Call& call_;
  Pieces queries_;                   // This rank's.
  Pieces keys_;                      // Every rank's.
  std::vector<bool> visible_;        // For each pair of those.
  std::vector<std::int32_t> hops_;   // How far each piece of keys travels.
  std::vector<std::int64_t> terms_;  // How many each piece of queries has taken in.
  Sum sum_;
  Tensor memory_;  // The buffer of even steps, and then that of odd ones.
  std::int64_t odd_offset_ = 0;
  Counters counters_;
};

}  // namespace

Counters prefill_ring(Channel& channel, const Call& call, const Shard& shard) {
  Signature signature;
  channel.together(
      [&] {
        signature.add("the call", "prefill");
        require(!call.options.q_offset && !call.options.q_offsets.defined(),
                "the ranges give the queries' positions: leave q_offset and q_offsets unset");
        check_and_sign_dense(call, signature);
        check_ranges("the queries", shard.queries, call.q.size(2));
        check_ranges("the keys", shard.keys, call.kv.k.size(2));
        signature.add("the batch sizes of k and v", call.kv.k.size(0), " and ", call.kv.v.size(0));
      },
      signature);

  const std::vector<Ranges> queries = channel.gather(shard.queries);
  const std::vector<Ranges> keys = channel.gather(shard.keys);
  std::optional<Ring> ring;
  channel.together([&] {
    check_disjoint("the queries", queries, false);
    check_disjoint("the keys", keys, false);
    ring.emplace(channel, call, shard.queries, keys);
  });
  ring->share_needs();
  channel.together([&] { ring->prepare(); });
  return ring->run();
}

}  // namespace flexattn::mpi
