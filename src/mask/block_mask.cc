#include "flexattn/block_mask.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "core/access.h"
#include "core/attachments.h"
#include "core/check.h"
#include "mask/block_mask_data.h"
#include "mask/build.h"
#include "mask/grid.h"
#include "mask/indices.h"

namespace flexattn {
namespace {

using detail::Access;
using mask::BlockMaskData;

const BlockMaskData& data_of(const BlockMask& handle) {
  require(handle.defined(), "the block mask is not defined");
  return *Access::data(handle);
}

BlockMask handle_of(BlockMaskData data) {
  BlockMask handle;
  Access::data(handle) = std::make_shared<const BlockMaskData>(std::move(data));
  return handle;
}

void check_size(std::string_view name, std::int64_t size, std::int64_t least, std::int64_t limit) {
  require(size >= least, "a block mask's ", name, " must be at least ", least, ", but is ", size);
  if (size > limit) {
    fail(ErrorCode::limit_exceeded, "a block mask's ", name, " is ", size, ", past the limit of ",
         limit);
  }
}

// One shared plane, without rows or a mod.
BlockMaskData checked_shape(const BlockMaskOptions& options) {
  check_size("batch", options.batch.value_or(0), 0, kMaxPosition);
  check_size("heads", options.heads.value_or(0), 0, kMaxPosition);
  check_size("q_len", options.q_len, 0, kMaxPosition);
  check_size("kv_len", options.kv_len, 0, kMaxPosition);
  check_size("q_block", options.q_block, 1, kMaxPosition);
  check_size("kv_block", options.kv_block, 1, kMaxPosition);
  mask::checked_blocks(options.kv_len, options.kv_block);
  BlockMaskData data;
  data.batch = options.batch;
  data.heads = options.heads;
  data.q_len = options.q_len;
  data.kv_len = options.kv_len;
  data.q_block = options.q_block;
  data.kv_block = options.kv_block;
  return data;
}

void set_mod(BlockMaskData& data, const MaskMod& mod) {
  data.mod = mod;
  data.snapshot = nullptr;
  if (mod.defined()) {
    auto snapshot = make_attachable<expr::Snapshot>();
    snapshot->take(*Access::graph(mod));
    data.snapshot = std::move(snapshot);
  }
}

void check_index(std::string_view name, std::int64_t index, std::int64_t size) {
  require(index >= 0 && index < size, name, " ", index, " is outside the block mask's [0, ", size,
          ")");
}

}  // namespace

BlockMask BlockMask::create(const MaskMod& mod, const BlockMaskOptions& options) {
  return guarded([&] {
    require(mod.defined(), "a block mask needs a mask mod, but this one is not defined");
    BlockMaskData data = checked_shape(options);
    const int uses = Access::graph(mod)->uses();
    if ((uses & expr::kUsesB) != 0) {
      require(data.batch.has_value(), "the mask mod reads b, so the block mask needs `batch`");
      data.batch_planes = data.batch.value_or(1);
    }
    if ((uses & expr::kUsesH) != 0) {
      require(data.heads.has_value(), "the mask mod reads h, so the block mask needs `heads`");
      data.head_planes = data.heads.value_or(1);
    }
    mask::check_row_count(data);
    set_mod(data, mod);
    data.rows = make_attachable<const mask::RunRows>(mask::build_rows(data, options.execution));
    return handle_of(std::move(data));
  });
}

BlockMask BlockMask::from_indices(const BlockIndices& indices, const MaskMod& mod,
                                  const BlockMaskOptions& options) {
  return guarded([&] {
    BlockMaskData data = checked_shape(options);
    mask::import_planes(indices, data);
    mask::check_row_count(data);
    data.rows = make_attachable<const mask::RunRows>(mask::import_rows(indices, data));
    set_mod(data, mod);
    return handle_of(std::move(data));
  });
}

BlockIndices BlockMask::to_indices() const {
  return guarded([&] { return mask::export_indices(data_of(*this)); });
}

BlockMask BlockMask::slice(std::int64_t begin, std::int64_t end) const {
  return guarded([&] {
    const BlockMaskData& whole = data_of(*this);
    require(begin >= 0 && begin <= end && end <= whole.q_blocks(), "the slice [", begin, ", ", end,
            ") is not within the block mask's ", whole.q_blocks(), " query blocks");
    const Span queries = mask::positions_of({begin, end}, whole.q_block, whole.q_len);
    BlockMaskData part = whole;
    part.q_len = queries.size();

    mask::RunRows rows;
    for (std::int64_t plane = 0; plane < whole.planes(); ++plane) {
      for (std::int64_t row = begin; row < end; ++row) {
        for (const mask::Run& run : whole.rows->row(plane * whole.q_blocks() + row)) {
          rows.append(run);
        }
        rows.end_row();
      }
    }
    part.rows = make_attachable<const mask::RunRows>(std::move(rows));

    if (whole.mod.defined() && queries.begin != 0) {
      part.mod = MaskMod([&](const Expr& b, const Expr& h, const Expr& q, const Expr& kv) {
        return whole.mod(b, h, q + queries.begin, kv);
      });
      part.snapshot = make_attachable<const expr::Snapshot>(
          whole.snapshot, *Access::graph(whole.mod), *Access::graph(part.mod));
    }
    return handle_of(std::move(part));
  });
}

BlockMask BlockMask::with_mask_mod(const MaskMod& mod) const {
  return guarded([&] {
    BlockMaskData data = data_of(*this);
    set_mod(data, mod);
    return handle_of(std::move(data));
  });
}

BlockMask BlockMask::with_live_mask_mod(const MaskMod& mod) const {
  return guarded([&] {
    BlockMaskData data = data_of(*this);
    data.mod = mod;
    data.snapshot = nullptr;
    if (mod.defined()) {
      auto views = make_attachable<expr::Snapshot>();
      views->borrow(*Access::graph(mod));
      data.snapshot = std::move(views);
    }
    return handle_of(std::move(data));
  });
}

std::optional<std::int64_t> BlockMask::batch() const { return data_of(*this).batch; }
std::optional<std::int64_t> BlockMask::heads() const { return data_of(*this).heads; }
std::int64_t BlockMask::q_len() const { return data_of(*this).q_len; }
std::int64_t BlockMask::kv_len() const { return data_of(*this).kv_len; }
std::int64_t BlockMask::q_block() const { return data_of(*this).q_block; }
std::int64_t BlockMask::kv_block() const { return data_of(*this).kv_block; }
std::int64_t BlockMask::q_blocks() const { return data_of(*this).q_blocks(); }
std::int64_t BlockMask::kv_blocks() const { return data_of(*this).kv_blocks(); }
const MaskMod& BlockMask::mask_mod() const { return data_of(*this).mod; }

BlockKind BlockMask::block(std::int64_t b, std::int64_t h, std::int64_t q_block,
                           std::int64_t kv_block) const {
  const BlockMaskData& data = data_of(*this);
  check_index("batch entry", b, data.batch.value_or(kMaxPosition));
  check_index("head", h, data.heads.value_or(kMaxPosition));
  check_index("query block", q_block, data.q_blocks());
  check_index("key block", kv_block, data.kv_blocks());
  const std::span<const mask::Run> row = data.row(b, h, q_block);
  const auto run = std::ranges::upper_bound(row, kv_block, {}, &mask::Run::end);
  if (run == row.end() || run->begin > kv_block) {
    return BlockKind::empty;
  }
  return run->full ? BlockKind::full : BlockKind::partial;
}

double BlockMask::sparsity() const {
  const BlockMaskData& data = data_of(*this);
  double hidden = 0;
  double pairs = 0;
  for (std::int64_t index = 0; index < data.rows->rows(); ++index) {
    std::int64_t keys = data.kv_len;
    for (const mask::Run& run : data.rows->row(index)) {
      keys -= mask::positions_of({run.begin, run.end}, data.kv_block, data.kv_len).size();
    }
    const std::int64_t row = index % data.q_blocks();
    const auto queries =
        static_cast<double>(mask::positions_of({row, row + 1}, data.q_block, data.q_len).size());
    hidden += queries * static_cast<double>(keys);
    pairs += queries * static_cast<double>(data.kv_len);
  }
  return pairs > 0 ? 100 * (hidden / pairs) : 0;
}

std::size_t BlockMask::bytes() const {
  const BlockMaskData& data = data_of(*this);
  return sizeof(data) + data.rows->bytes() +
         (data.snapshot != nullptr ? data.snapshot->bytes() : 0);
}

}  // namespace flexattn
