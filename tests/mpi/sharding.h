#pragma once

// Cuts a problem into the shards of MPI_COMM_WORLD's ranks, and judges their results.

#include <algorithm>
#include <cmath>
#include <random>

#include "core/math.h"
#include "flexattn/mpi.h"
#include "support/oracle.h"

namespace flexattn::test {

using mpi::Range;
using mpi::Ranges;

inline int rank() {
  int value = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &value);
  return value;
}
inline int ranks() {
  int value = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &value);
  return value;
}

enum class Split {
  zigzag,
  uneven,     // One range each, and nothing for one rank.
  scattered,  // Ranges of random lengths, zero included, and owners, in no order.
  dealt,      // Eight positions each in turn.
};

// This rank's part of [0, length).
inline Ranges ranges(Split split, std::int64_t length, int seed) {
  if (split == Split::zigzag) {
    return mpi::zigzag(length, rank(), ranks());
  }
  if (split == Split::uneven) {
    const std::int64_t place = (rank() + seed) % ranks();
    const auto cut = [&](std::int64_t at) {
      return length * at * at / (ranks() - 1) / (ranks() - 1);
    };
    return place == 0 ? Ranges{} : Ranges{{cut(place - 1), cut(place)}};
  }
  std::minstd_rand random(seed + 1);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  const bool dealt = split == Split::dealt;
  Ranges mine;
  for (std::int64_t begin = 0; begin < length;) {
    const std::int64_t end = std::min(length, begin + (dealt ? 8 : below(40)));
    if ((dealt ? begin / 8 % ranks() : below(ranks())) == rank()) {
      mine.insert(dealt || end % 2 == 0 ? mine.end() : mine.begin(), {begin, end});
    }
    begin = end;
  }
  return mine;
}

// Calls `body(range, rows)` for each range.
template <class Body>
std::int64_t for_each_range(const Ranges& held, const Body& body) {
  std::int64_t row = 0;
  for (const Range& range : held) {
    body(range, Range{row, row + range.end - range.begin});
    row += range.end - range.begin;
  }
  return row;
}
inline std::int64_t count(const Ranges& held) {
  return for_each_range(held, [](Range, Range) {});
}

inline Tensor rows_of(const Tensor& whole, const Ranges& held, Layout layout = Layout::row_major) {
  Dims sizes = whole.sizes();
  sizes[2] = count(held);
  const Tensor part = poisoned(whole.dtype(), sizes, layout);
  for_each_range(held, [&](Range from, Range to) {
    part.slice(2, to.begin, to.end).copy_from(whole.slice(2, from.begin, from.end));
  });
  return part;
}

inline Problem part_of(Problem problem, const mpi::Shard& shard, Layout layout) {
  problem.q = rows_of(problem.q, shard.queries, layout);
  problem.k = rows_of(problem.k, shard.keys, layout);
  problem.v = rows_of(problem.v, shard.keys, layout);
  problem.out_layout = layout;
  return problem;
}

inline AttentionOptions writing(const Problem& problem, const Outputs& outputs) {
  AttentionOptions options = problem.options;
  options.lse = outputs.lse;
  options.max_scores = outputs.max_scores;
  return options;
}

// A token-major dense tensor as a ragged one.
inline Tensor tokens(const Tensor& dense) {
  Dims sizes = {dense.size(0) * dense.size(2), dense.size(1)};
  if (dense.rank() == 4) {
    sizes.push_back(dense.size(3));
  }
  return dense.transpose(1, 2).view(sizes);
}

struct Pages {
  KeyValues kv;
  RaggedBatch batch;
};

// This rank's keys in pages, last first. Unused slots hold NaN, and pages before the window are -1.
inline Pages pages_of(const Problem& problem, const std::vector<Ranges>& keys,
                      const std::vector<std::int64_t>& lengths,
                      std::optional<std::int64_t> window) {
  constexpr std::int64_t kPage = 4;
  const std::int64_t batch = std::ssize(keys);
  const std::int64_t columns = ceil_div(problem.k.size(2), kPage);
  const auto pool = [&](const Tensor& like) {
    return poisoned(like.dtype(), {batch * columns, like.size(1), kPage, like.size(3)});
  };
  const KeyValues kv{pool(problem.k), pool(problem.v)};
  const Tensor table = poisoned(DType::i32, {batch, columns});
  std::vector<std::int64_t> starts = {0};
  std::vector<std::int64_t> held;
  for (std::int64_t b = 0; b < batch; ++b) {
    starts.push_back(starts.back() + problem.q.size(2));
    bool seen = !window;
    held.push_back(for_each_range(keys[b], [&](Range range, Range rows) {
      for (std::int64_t row = rows.begin; row < rows.end; ++row) {
        const std::int64_t position = range.begin + row - rows.begin;
        const std::int64_t page = (batch - b) * columns - 1 - row / kPage;
        seen = seen || position > lengths[b] - problem.q.size(2) - *window;
        table.set({b, row / kPage}, seen ? static_cast<double>(page) : -1);
        for (const auto& [to, from] : {std::pair(kv.k, problem.k), std::pair(kv.v, problem.v)}) {
          to.select(0, page)
              .select(1, row % kPage)
              .copy_from(from.select(0, b).select(1, position));
        }
      }
    }));
  }
  return {kv,
          {.q_starts = integers(starts),
           .kv_lens = integers(held),
           .page_table = table,
           .window = window}};
}

// On rank 0, the results of every rank's queries.
inline Outputs assembled(const Outputs& mine, const Ranges& queries, std::int64_t length) {
  const auto gather = [&](const Tensor& part) {
    Dims sizes = part.sizes();
    sizes[2] = length;
    const Tensor placed = Tensor::zeros(DType::f32, sizes);
    const Tensor whole = Tensor::zeros(DType::f32, sizes);
    const Tensor values = take_output(part);
    for_each_range(queries, [&](Range to, Range from) {
      placed.slice(2, to.begin, to.end).copy_from(values.slice(2, from.begin, from.end));
    });
    MPI_Reduce(placed.data(), whole.mutable_data(), static_cast<int>(whole.numel()), MPI_FLOAT,
               MPI_SUM, 0, MPI_COMM_WORLD);
    return whole.to(part.dtype());
  };
  return {gather(mine.out), gather(mine.lse), gather(mine.max_scores)};
}

// Rank 0 compares with the float64 reference on the whole problem.
inline testing::AssertionResult is_right(const Problem& problem, const Outputs& outputs) {
  return rank() == 0 ? Oracle(problem).accepts(outputs) : testing::AssertionSuccess();
}

inline testing::AssertionResult is_same_everywhere(const Tensor& mine) {
  const Tensor first = mine.to(mine.dtype());
  MPI_Bcast(first.mutable_data(), static_cast<int>(first.numel() * size_of(first.dtype())),
            MPI_BYTE, 0, MPI_COMM_WORLD);
  return same_bits(mine, first);
}

constexpr std::int64_t kLength = 150;

// Each needs positions in the whole context.
inline std::vector<AttentionOptions> variants(std::int64_t batch) {
  const Tensor ids = tabulate(DType::i32, {kLength}, [](const Dims& at) {
    return std::floor(static_cast<double>(at[0]) / 41);
  });
  const Captured bias(random_tensor(DType::f32, {5, 2 * kLength}, 1));
  const ScoreMod relative = [&](auto score, auto b, auto h, auto q, auto kv) {
    return score + bias(h, q - kv + kLength) * (b + 1);
  };
  const MaskMod by_head = [](auto b, auto h, auto q, auto kv) {
    return (kv >= 30 * h + b) & (kv < q);
  };
  const BlockMaskOptions grid{.batch = batch,
                              .heads = 4,
                              .q_len = kLength,
                              .kv_len = kLength,
                              .q_block = 16,
                              .kv_block = 8};
  const Tensor sinks = random_tensor(DType::f32, {4}, 2);
  const BlockMask documents = BlockMask::create(masks::document(ids), grid);
  fill(ids, 0);  // The block mask is a snapshot.
  return {
      {.scale = 0.1},
      {.score_mod = relative, .mask_mod = masks::causal(), .sinks = sinks},
      {.score_mod = relative, .mask_mod = by_head, .head_offset = 1},
      {.mask_mod = masks::sliding_window(20)},
      {.block_mask = documents, .sinks = sinks},
      {.block_mask = BlockMask::create(by_head, grid).with_mask_mod(masks::dilated(3))},
  };
}

}  // namespace flexattn::test
