// Decode: each rank attends to its own keys, and the ranks merge their results.

#include <algorithm>
#include <array>
#include <utility>

#include "core/scalar.h"
#include "mpi/calls.h"
#include "mpi/masks.h"
#include "mpi/partial.h"

namespace flexattn::mpi {
namespace {

// Merges the ranks' results. Each rank merges an even share of the rows, in rank order, and sends
// it to the others. So a rank's traffic does not grow with their number, and all get the same bits
// even if their CPUs or math libraries differ.
//
// A row travels as a record of floats: its lse, its max score, and then its values.
class Exchange {
 public:
  Exchange(Channel& channel, const Call& call)
      : channel_(channel),
        call_(call),
        row_sizes_(std::span(call.out.sizes().begin(), call.out.sizes().end() - 1)),
        rows_(row_sizes_[0] * row_sizes_[1] * (call.out.rank() == 4 ? call.out.size(2) : 1)),
        dim_(call.out.size(-1)),
        mine_(share(channel.rank())) {
    const std::int64_t width = kHeader + dim_;
    const std::int64_t merged_width = kHeader + ceil_div(dim_, values_per_float());
    const std::int64_t gathered_rows = channel.size() * mine_.size();
    const Tensor memory = Tensor::zeros(DType::f32, {2 * rows_ + gathered_rows, width});
    local_ = memory.slice(0, 0, rows_);
    gathered_ =
        memory.slice(0, 2 * rows_, memory.size(0)).view({channel.size(), mine_.size(), width});
    merged_ = Tensor(memory.slice(0, rows_, 2 * rows_).data_as<float>(), {rows_, merged_width},
                     {.owner = memory.owner()});
    channel.reserve(memory, 2 * std::int64_t{channel.size()},
                    bytes_of(memory) + bytes_of(gathered_));
  }

  // Collective. `failure` is this rank's, from computing `result`.
  Counters finish(const Partial& result, std::exception_ptr failure) {
    Counters counters;
    const int rank = channel_.rank();
    attempt(failure, [&] { pack(result); });
    for (int step = 1; step < channel_.size(); ++step) {
      receive(gathered_.select(0, channel_.neighbor(-step)), channel_.neighbor(-step), counters);
      send(share_of(local_, channel_.neighbor(step)), channel_.neighbor(step), counters);
    }
    channel_.wait();
    attempt(failure, [&] { merge(); });
    for (int step = 1; step < channel_.size(); ++step) {
      receive(share_of(merged_, channel_.neighbor(-step)), channel_.neighbor(-step), counters);
      send(share_of(merged_, rank), channel_.neighbor(step), counters);
    }
    channel_.wait();
    channel_.agree(failure);
    channel_.release();
    unpack();
    return counters;
  }

 private:
  static constexpr std::int64_t kLse = 0;
  static constexpr std::int64_t kMaxScore = 1;
  static constexpr std::int64_t kHeader = 2;

  static std::int64_t bytes_of(const Tensor& floats) { return floats.numel() * 4; }
  std::int64_t values_per_float() const { return call_.out.dtype() == DType::f32 ? 1 : 2; }

  Span share(std::int64_t rank) const {
    const std::int64_t each = ceil_div(rows_, channel_.size());
    return {std::min(rank * each, rows_), std::min((rank + 1) * each, rows_)};
  }
  Tensor share_of(const Tensor& records, int rank) const {
    return records.slice(0, share(rank).begin, share(rank).end);
  }

  // The values in merged records, which have the output's dtype.
  Tensor merged_values() const {
    const std::int64_t width = merged_.size(1) * values_per_float();
    const std::int64_t first = kHeader * values_per_float();
    return Tensor(merged_.mutable_data(), call_.out.dtype(), {rows_, width})
        .slice(1, first, first + dim_);
  }

  void send(const Tensor& records, int to, Counters& counters) {
    channel_.send(records.data(), bytes_of(records), to, counters);
  }
  void receive(const Tensor& records, int from, Counters& counters) {
    channel_.receive(records.mutable_data(), bytes_of(records), from, counters);
  }

  void pack(const Partial& result) const {
    local_.slice(1, kHeader, kHeader + dim_).copy_from(result.out.view({rows_, dim_}));
    local_.select(1, kLse).copy_from(result.lse.view({rows_}));
    local_.select(1, kMaxScore).copy_from(result.max_scores.view({rows_}));
    gathered_.select(0, channel_.rank()).copy_from(share_of(local_, channel_.rank()));
  }

  void merge() const {
    std::vector<Partial> parts;
    for (int rank = 0; rank < channel_.size(); ++rank) {
      const Tensor records = gathered_.slice(0, rank, rank + 1);
      parts.push_back({records.slice(2, kHeader, kHeader + dim_), records.select(2, kLse),
                       records.select(2, kMaxScore)});
    }
    const Tensor records = share_of(merged_, channel_.rank()).unsqueeze(0);
    merge_finally(parts, call_, mine_.begin,
                  {share_of(merged_values(), channel_.rank()).unsqueeze(0), records.select(2, kLse),
                   records.select(2, kMaxScore)});
  }

  // Allocates nothing, so it cannot fail.
  void unpack() const {
    call_.out.copy_from(merged_values().view(call_.out.sizes()));
    if (call_.options.lse.defined()) {
      call_.options.lse.copy_from(merged_.select(1, kLse).view(row_sizes_));
    }
    if (call_.options.max_scores.defined()) {
      call_.options.max_scores.copy_from(merged_.select(1, kMaxScore).view(row_sizes_));
    }
  }

  Channel& channel_;
  const Call& call_;
  Dims row_sizes_;
  std::int64_t rows_;
  std::int64_t dim_;
  Span mine_;
  Tensor local_;     // [rows, record]
  Tensor gathered_;  // [ranks, rows of this rank's share, record]
  Tensor merged_;    // [rows, record]
};

Partial attend_to_ranges(const Call& call, const Ranges& keys) {
  const Sum sum(call, std::ssize(keys), call.q.size(2));
  std::int64_t row = 0;
  std::int64_t terms = 0;
  for (const Range& range : keys) {
    const std::int64_t end = row + range.end - range.begin;
    if (row < end) {
      sum.add(call.q, {0, call.q.size(2)},
              {call.kv.k.slice(2, row, end), call.kv.v.slice(2, row, end), range.begin}, terms++,
              call.options);
    }
    row = end;
  }
  return sum.finish(call.options.execution);
}

// For a batch whose page table has two dimensions.
std::vector<std::int64_t> skipped_pages_of(const RaggedBatch& batch) {
  const std::int64_t count = batch.page_table.size(0);
  if (!batch.skipped_pages.defined()) {
    return std::vector<std::int64_t>(count);
  }
  std::vector<std::int64_t> skipped = integers("skipped_pages", batch.skipped_pages, count);
  for (const std::int64_t pages : skipped) {
    require(pages >= 0 && pages <= kMaxPosition, "an entry of skipped_pages is ", pages);
  }
  return skipped;
}

// Checks a ragged call, and returns how many keys each request has on this rank.
std::vector<std::int64_t> check_ragged(const Call& call, const RaggedBatch& batch,
                                       const std::vector<Ranges>& keys, Signature& signature) {
  const AttentionOptions& options = call.options;
  if (batch.parents.defined() || batch.positions.defined()) {
    fail(ErrorCode::unsupported, "parents and positions do not go with sharded keys: use a mod");
  }
  if (batch.first_tokens != 0 || batch.first_positions.defined()) {
    fail(ErrorCode::unsupported, "first_tokens and first_positions do not go with sharded keys");
  }
  // With a window, which pages are read depends on the other ranks, so their numbers are checked
  // when they are used. This plan checks the rest.
  RaggedBatch shapes = batch;
  const Tensor& table = batch.page_table;
  if (batch.window && table.defined() && table.rank() == 2 && is_integer(table.dtype())) {
    const std::vector<std::int64_t> skipped = skipped_pages_of(batch);
    const std::int64_t most = skipped.empty() ? 0 : std::ranges::max(skipped);
    shapes.page_table = Tensor::zeros(DType::i32, {}).expand({table.size(0), table.size(1) + most});
    shapes.skipped_pages = {};
  }
  KeyValues kv = call.kv;
  if (batch.window && kv.k.rank() == 4 && kv.v.rank() == 4 && kv.k.size(0) + kv.v.size(0) == 0) {
    for (Tensor* pages : {&kv.k, &kv.v}) {
      Dims sizes = pages->sizes();
      sizes[0] = 1;
      *pages = Tensor::zeros(pages->dtype(), {sizes[3]}).expand(sizes);
    }
  }
  const Plan plan(call.q, kv, shapes,
                  {.q_offset = options.q_offset,
                   .q_offsets = options.q_offsets,
                   .head_offset = options.head_offset,
                   .kv_lens = options.kv_lens,
                   .execution = options.execution});
  signature.add("q's sizes", call.q.sizes());
  sign_values("q_starts", batch.q_starts, signature);
  signature.add("window", batch.window ? concat(*batch.window) : "unset");
  check_and_sign(call, signature);
  sign_values("q", call.q, signature);

  const std::int64_t count = batch.q_starts.size(0) - 1;
  require(std::ssize(keys) == count, "there are ranges for ", keys.size(),
          " requests, but the batch has ", count);
  std::vector<std::int64_t> lengths;
  if (table.defined()) {
    lengths = integers("kv_lens", batch.kv_lens, count);
  } else {
    const std::vector<std::int64_t> starts = integers(
        "kv_starts", batch.kv_starts.defined() ? batch.kv_starts : batch.q_starts, count + 1);
    for (std::int64_t b = 0; b < count; ++b) {
      lengths.push_back(starts[b + 1] - starts[b]);
    }
  }
  for (std::int64_t b = 0; b < count; ++b) {
    check_ranges(concat("the keys of request ", b), keys[b], lengths[b]);
  }
  return lengths;
}

// How many of a request's first rows lie before `position`.
std::int64_t rows_before(const Ranges& ranges, std::int64_t position) {
  std::int64_t rows = 0;
  for (const Range& range : ranges) {
    rows += std::clamp(position, range.begin, range.end) - range.begin;
    if (range.end > std::max(position, range.begin)) {
      break;
    }
  }
  return rows;
}

// The ranges of the rows from `first` on, none of them empty.
Ranges ranges_from(const Ranges& ranges, std::int64_t first) {
  Ranges rest;
  for (const Range& range : ranges) {
    const std::int64_t dropped = std::min(first, range.end - range.begin);
    first -= dropped;
    if (range.begin + dropped < range.end) {
      rest.push_back({range.begin + dropped, range.end});
    }
  }
  return rest;
}

// The kernel's own window would count this rank's keys alone. So the window becomes a mod, and the
// pages before it, which may have been freed, are dropped from the batch.
void drop_hidden_pages(std::int64_t page_size, std::vector<Placement>& requests,
                       RaggedBatch& batch) {
  const std::int64_t count = std::ssize(requests);
  const std::int64_t columns = batch.page_table.size(1);
  std::vector<std::int64_t> lengths = integers("kv_lens", batch.kv_lens, count);
  const std::vector<std::int64_t> skipped = skipped_pages_of(batch);
  const Tensor table = Tensor::zeros(batch.page_table.dtype(), {count, columns});
  for (std::int64_t b = 0; b < count; ++b) {
    Placement& request = requests[b];
    const std::int64_t first_seen =
        request.queries.begin - std::min(*batch.window, kMaxPosition) + 1;
    const std::int64_t hidden = rows_before(request.keys, first_seen);
    const std::int64_t dropped = hidden == lengths[b] ? hidden : round_down(hidden, page_size);
    require(dropped / page_size >= skipped[b], "skipped_pages[", b, "] is ", skipped[b],
            ", but the keys from ", dropped, " on are needed");
    const std::int64_t pages = std::min(dropped / page_size - skipped[b], columns);
    table.select(0, b)
        .slice(0, 0, columns - pages)
        .copy_from(batch.page_table.select(0, b).slice(0, pages, columns));
    lengths[b] -= dropped;
    request.keys = ranges_from(request.keys, dropped);
  }
  batch.page_table = table;
  batch.skipped_pages = {};
  batch.kv_lens = std::move(lengths);
}

Partial attend_to_pages(const Call& call, RaggedBatch batch, const std::vector<Ranges>& keys,
                        std::span<const std::uint64_t> lengths) {
  const std::int64_t count = std::ssize(keys);
  const std::vector<std::int64_t> starts = integers("q_starts", batch.q_starts, count + 1);
  std::vector<Placement> requests;
  for (std::int64_t b = 0; b < count; ++b) {
    const auto length = static_cast<std::int64_t>(lengths[b]);
    requests.push_back({{length - (starts[b + 1] - starts[b]), length}, ranges_from(keys[b], 0)});
  }
  if (batch.window && batch.page_table.defined()) {
    drop_hidden_pages(call.kv.k.size(2), requests, batch);
  }
  const std::optional<std::int64_t> window = std::exchange(batch.window, {});
  const std::int64_t heads = call.q.size(1);
  const auto row_of = [&](const Expr& b, const Expr& head, const Expr& q) {
    std::vector<std::int64_t> shifts(count);
    for (std::int64_t request = 0; request < count; ++request) {
      shifts[request] = starts[request] - requests[request].queries.begin;
    }
    return (q + Captured(std::move(shifts))(b)) * heads + head;
  };
  const Partial result = Partial::empty(call.out.sizes());
  result.compute(call.options, row_of, [&](const Tensor& out, const AttentionOptions& options) {
    KeyValues kv = call.kv;
    kv.v = kv.v.slice(-1, 0, out.size(-1));
    attention(call.q, kv, out, batch, placed_options(options, window, requests, heads));
  });
  return result;
}

}  // namespace

Counters decode_dense(Channel& channel, const Call& call, const Ranges& keys) {
  std::optional<Exchange> exchange;
  Signature signature;
  channel.together(
      [&] {
        signature.add("the call", "dense decode");
        check_and_sign_dense(call, signature);
        check_ranges("the keys", keys, call.kv.k.size(2));
        signature.add("q_len", call.q.size(2));
        signature.add("q_offset", call.options.q_offset.value_or(0));
        sign_values("q", call.q, signature);
        sign_values("q_offsets", call.options.q_offsets, signature);
        exchange.emplace(channel, call);
      },
      signature);

  std::array sums = {static_cast<std::uint64_t>(call.kv.k.size(2)), fingerprint(keys)};
  channel.sum(sums);
  std::exception_ptr failure;
  if (!is_gapless(sums[0], sums[1])) {
    const std::vector<Ranges> all = channel.gather(keys);
    attempt(failure, [&] { check_disjoint("the keys", all, false); });
  }
  Partial result;
  attempt(failure, [&] { result = attend_to_ranges(call, keys); });
  return exchange->finish(result, failure);
}

Counters decode_ragged(Channel& channel, const Call& call, const RaggedBatch& batch,
                       const std::vector<Ranges>& keys) {
  std::optional<Exchange> exchange;
  std::vector<std::uint64_t> sums;  // Each request's length, and then each one's fingerprint.
  Signature signature;
  channel.together(
      [&] {
        signature.add("the call", "ragged decode");
        const std::vector<std::int64_t> lengths = check_ragged(call, batch, keys, signature);
        sums.assign(lengths.begin(), lengths.end());
        for (const Ranges& ranges : keys) {
          sums.push_back(fingerprint(ranges));
        }
        exchange.emplace(channel, call);
      },
      signature);

  channel.sum(sums);
  for (std::size_t b = 0; b < keys.size(); ++b) {
    if (!is_gapless(sums[b], sums[keys.size() + b])) {
      const std::vector<Ranges> all = channel.gather(keys[b]);
      channel.together([&] { check_disjoint(concat("the keys of request ", b), all, true); });
    }
  }
  std::exception_ptr failure;
  Partial result;
  attempt(failure, [&] { result = attend_to_pages(call, batch, keys, sums); });
  return exchange->finish(result, failure);
}

}  // namespace flexattn::mpi
