#include "mpi/masks.h"

#include <algorithm>
#include <numeric>

#include "core/access.h"
#include "core/check.h"
#include "mask/block_mask_data.h"
#include "mpi/checks.h"

namespace flexattn::mpi {
namespace {

using mask::BlockMaskData;

const BlockMaskData& data_of(const BlockMask& mask) { return *detail::Access::data(mask); }

Span blocks_of(Span positions, std::int64_t block) {
  return positions.empty() ? Span{} : Span{positions.begin / block, ceil_div(positions.end, block)};
}

void check_covers(const BlockMask& mask, Span queries, Span keys) {
  require(Span{0, mask.q_len()}.contains(queries) && Span{0, mask.kv_len()}.contains(keys),
          "the block mask is for ", mask.q_len(), " x ", mask.kv_len(),
          ", but there are queries at [", queries.begin, ", ", queries.end, ") and keys at [",
          keys.begin, ", ", keys.end, ")");
}

// A mod that hides what `mask` does from these requests' queries.
MaskMod as_mod(const BlockMask& mask, const std::vector<Placement>& requests, Span heads) {
  const BlockMaskData& data = data_of(mask);
  const std::int64_t batch = std::ssize(requests);
  require(data.batch.value_or(batch) == batch, "the block mask is for a batch of ",
          data.batch.value_or(0), ", but the call has ", batch);
  require(!data.heads || Span{0, *data.heads}.contains(heads), "the block mask is for ",
          data.heads.value_or(0), " heads, but the call has heads [", heads.begin, ", ", heads.end,
          ")");
  std::vector<std::int64_t> first_rows;
  std::int64_t rows = 1;
  std::int64_t columns = 1;
  for (const Placement& request : requests) {
    if (!request.queries.empty()) {
      check_covers(mask, request.queries, {0, request.queries.end});
      columns = std::max(columns, ceil_div(request.queries.end, data.kv_block));
    }
    const Span blocks = blocks_of(request.queries, data.q_block);
    first_rows.push_back(blocks.begin);
    rows = std::max(rows, blocks.size());
  }

  constexpr std::uint8_t kPartial = 1;
  constexpr std::uint8_t kFull = 2;
  const std::int64_t planes = data.head_planes > 1 ? heads.size() : 1;
  const Tensor kinds = Tensor::zeros(DType::u8, {batch, planes, rows, columns});
  for (std::int64_t b = 0; b < batch; ++b) {
    const Span blocks = blocks_of(requests[b].queries, data.q_block);
    for (std::int64_t plane = 0; plane < planes; ++plane) {
      for (std::int64_t row = 0; row < blocks.size(); ++row) {
        auto* line = kinds.data_as<std::uint8_t>() + ((b * planes + plane) * rows + row) * columns;
        for (const mask::Run& run : data.row(b, heads.begin + plane, blocks.begin + row)) {
          std::fill(line + std::min<std::int64_t>(run.begin, columns),
                    line + std::min<std::int64_t>(run.end, columns), run.full ? kFull : kPartial);
        }
      }
    }
  }

  const MaskMod partial =
      data.mod.defined() ? MaskMod::parse(to_string(data.mod), snapshot_tables(mask)) : MaskMod();
  const Captured kind_of(kinds);
  const Captured first_row(std::move(first_rows));
  return [&](const Expr& b, const Expr& h, const Expr& q, const Expr& kv) {
    const Expr kind =
        kind_of(b, planes > 1 ? h - heads.begin : Expr(0),
                floor_div(q, data.q_block) - first_row(b), floor_div(kv, data.kv_block));
    return partial.defined() ? (kind == kFull) | ((kind == kPartial) & partial(b, h, q, kv))
                             : kind != 0;
  };
}

// Turns the positions that the ragged kernel gives a mod into those of the whole context.
class Positions {
 public:
  explicit Positions(const std::vector<Placement>& requests)
      : granule_(granule_of(requests)),
        query_shifts_(Tensor::empty(DType::i64, {std::ssize(requests)})),
        key_shifts_(Tensor::zeros(DType::i64, {std::ssize(requests), columns_of(requests)})) {
    const Tensor& table = key_shifts_.values();
    for (std::int64_t b = 0; b < std::ssize(requests); ++b) {
      std::int64_t* shifts = table.data_as<std::int64_t>() + b * table.size(1);
      std::int64_t row = 0;
      for (const Range& range : requests[b].keys) {
        const std::int64_t end = row + range.end - range.begin;
        std::fill(shifts + row / granule_, shifts + ceil_div(end, granule_), range.begin - row);
        row = end;
      }
      query_shifts_.values().data_as<std::int64_t>()[b] = requests[b].queries.end - row;
      bounds_ = hull(bounds_, requests[b].queries);
    }
  }

  // Clamping changes no position, but shows the compiler of mods that they fit 32-bit lanes.
  Expr query(const Expr& b, const Expr& q) const {
    return clamp(q + query_shifts_(b), bounds_.begin, bounds_.end);
  }
  Expr key(const Expr& b, const Expr& kv) const {
    const std::int64_t last = key_shifts_.values().size(1) - 1;
    const Expr column = last > 0 ? clamp(floor_div(kv, granule_), 0, last) : Expr(0);
    return clamp(kv + key_shifts_(b, column), 0, bounds_.end);
  }

 private:
  // The most rows that always lie in one range, so that they share a shift.
  static std::int64_t granule_of(const std::vector<Placement>& requests) {
    std::int64_t granule = 0;
    for (const Placement& request : requests) {
      for (std::size_t index = 0; index + 1 < request.keys.size(); ++index) {
        granule = std::gcd(granule, request.keys[index].end - request.keys[index].begin);
      }
    }
    return granule > 0 ? granule : kMaxPosition;
  }

  std::int64_t columns_of(const std::vector<Placement>& requests) const {
    std::int64_t longest = 1;
    for (const Placement& request : requests) {
      std::int64_t rows = 0;
      for (const Range& range : request.keys) {
        rows += range.end - range.begin;
      }
      longest = std::max(longest, rows);
    }
    return ceil_div(longest, granule_);
  }

  std::int64_t granule_;
  Captured query_shifts_;
  Captured key_shifts_;
  Span bounds_;
};

}  // namespace

std::vector<Captured> snapshot_tables(const BlockMask& mask) {
  const BlockMaskData& data = data_of(mask);
  if (!data.mod.defined()) {
    return {};
  }
  std::vector<Captured> captures = data.mod.captures();
  for (std::size_t index = 0; index < captures.size(); ++index) {
    const expr::Table& table = data.snapshot->tables()[index];
    const Tensor values(table.data, table.dtype, table.sizes,
                        {.strides = table.strides,
                         .device = captures[index].values().device(),
                         .owner = data.snapshot});
    captures[index] = Captured(values, captures[index].name());
  }
  return captures;
}

Visibility::Visibility(const Tensor& q, const AttentionOptions& options, Span queries, Span keys,
                       std::int64_t piece_length)
    : blocks_(options.block_mask),
      heads_(Span{0, q.size(1)}.shifted(options.head_offset.value_or(0))) {
  if (options.kv_lens.defined()) {
    key_end_ = 0;
    for (const std::int64_t length : integers("kv_lens", options.kv_lens, q.size(0))) {
      key_end_ = std::max(key_end_, length);
    }
  }
  if (q.size(0) == 0 || q.size(1) == 0) {
    key_end_ = 0;
  }
  keys.end = std::min(keys.end, key_end_);
  if (queries.empty() || keys.empty()) {
    return;
  }
  if (blocks_.defined()) {
    check_covers(blocks_, queries, keys);
  } else if (options.mask_mod.defined()) {
    const MaskMod moved = [&](const Expr& b, const Expr& h, const Expr& query, const Expr& key) {
      return options.mask_mod(b, h + heads_.begin, query + queries.begin, key + keys.begin);
    };
    try {
      blocks_ = BlockMask::create(moved, {.batch = q.size(0),
                                          .heads = q.size(1),
                                          .q_len = queries.size(),
                                          .kv_len = keys.size(),
                                          .q_block = piece_length,
                                          .kv_block = piece_length,
                                          .execution = options.execution});
    } catch (const Error& error) {
      // The kernel reports the fault with its true position, unless it lies past a kv_lens entry.
      if (error.code() != ErrorCode::mod_fault) {
        throw;
      }
    }
    heads_ = {0, q.size(1)};
    first_query_ = queries.begin;
    first_key_ = keys.begin;
  }
}

bool Visibility::shows(Span queries, Span keys) const {
  keys.end = std::min(keys.end, key_end_);
  if (keys.empty() || !blocks_.defined()) {
    return !keys.empty();
  }
  const BlockMaskData& data = data_of(blocks_);
  const Span rows = blocks_of(queries.shifted(-first_query_), data.q_block);
  const Span columns = blocks_of(keys.shifted(-first_key_), data.kv_block);
  const Span heads = data.head_planes > 1 ? heads_ : Span{0, 1};
  for (std::int64_t b = 0; b < data.batch_planes; ++b) {
    for (std::int64_t head = heads.begin; head < heads.end; ++head) {
      for (std::int64_t row = rows.begin; row < rows.end; ++row) {
        const std::span<const mask::Run> runs = data.row(b, head, row);
        const auto run = std::partition_point(runs.begin(), runs.end(), [&](const mask::Run& one) {
          return one.end <= columns.begin;
        });
        if (run != runs.end() && run->begin < columns.end) {
          return true;
        }
      }
    }
  }
  return false;
}

AttentionOptions placed_options(const AttentionOptions& options, std::optional<std::int64_t> window,
                                const std::vector<Placement>& requests, std::int64_t heads) {
  MaskMod mask = options.mask_mod;
  if (options.block_mask.defined()) {
    mask = as_mod(options.block_mask, requests,
                  Span{0, heads}.shifted(options.head_offset.value_or(0)));
  }
  if (window) {
    const MaskMod near = [&](const Expr&, const Expr&, const Expr& q, const Expr& kv) {
      return q - kv < *window;
    };
    mask = near & mask;
  }

  AttentionOptions placed = options;
  placed.block_mask = {};
  const Positions at(requests);
  if (mask.defined()) {
    placed.mask_mod = [&](const Expr& b, const Expr& h, const Expr& q, const Expr& kv) {
      return mask(b, h, at.query(b, q), at.key(b, kv));
    };
  }
  if (options.score_mod.defined()) {
    placed.score_mod = [&](const Expr& score, const Expr& b, const Expr& h, const Expr& q,
                           const Expr& kv) {
      return options.score_mod(score, b, h, at.query(b, q), at.key(b, kv));
    };
  }
  return placed;
}

}  // namespace flexattn::mpi
