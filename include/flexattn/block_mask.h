#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "flexattn/execution.h"
#include "flexattn/export.h"
#include "flexattn/mods.h"
#include "flexattn/tensor.h"

namespace flexattn {

namespace mask {
struct BlockMaskData;
}

/// Set the fields by name: later releases add more.
struct BlockMaskOptions {
  /// Unset, one mask serves every batch entry; a mod that reads `b` then is an error.
  std::optional<std::int64_t> batch = {};
  /// Query heads. Unset, one mask serves every head; a mod that reads `h` then is an error.
  std::optional<std::int64_t> heads = {};
  std::int64_t q_len = 0;
  std::int64_t kv_len = 0;
  std::int64_t q_block = 128;
  std::int64_t kv_block = 128;
  Execution execution = {};  ///< The threads that build it.
};

enum class BlockKind {
  empty,    ///< Hidden.
  partial,  ///< The mask mod decides each pair.
  full,     ///< Visible, without asking the mask mod.
};

/// PyTorch's eight index tensors. Counts are `[batch, heads, rows]` and indices
/// `[batch, heads, rows, columns]`. The `full_` tensors list full blocks, the others partial ones.
struct BlockIndices {
  Tensor kv_num_blocks = {};
  Tensor kv_indices = {};
  Tensor full_kv_num_blocks = {};
  Tensor full_kv_indices = {};
  Tensor q_num_blocks = {};
  Tensor q_indices = {};
  Tensor full_q_num_blocks = {};
  Tensor full_q_indices = {};
};

/// Which blocks of the positions [0, q_len) x [0, kv_len) are empty, partial or full, with the mod
/// that decides the partial ones. It is a snapshot of the mod's tables. Immutable, cheap to copy.
class FLEXATTN_API BlockMask {
 public:
  /// No mask.
  BlockMask() = default;

  static BlockMask create(const MaskMod& mod, const BlockMaskOptions& options);

  /// Imports block lists, in any order. Entries past a row's count, and -1, are skipped.
  /// A batch or head dimension of size 1 broadcasts.
  static BlockMask from_indices(const BlockIndices& indices, const MaskMod& mod,
                                const BlockMaskOptions& options);
  /// All eight tensors, as int32.
  BlockIndices to_indices() const;

  /// The query blocks [begin, end) as a mask of their own, whose rows count from 0 and which hides
  /// what those rows hid.
  BlockMask slice(std::int64_t begin, std::int64_t end) const;
  /// The same blocks, with another mod for the partial ones.
  BlockMask with_mask_mod(const MaskMod& mod) const;
  /// The same, but no snapshot: each call reads the mod's tables as they are then, and they may lie
  /// on the GPU. Empty and full blocks stay as they are. That is how PyTorch's masks behave.
  BlockMask with_live_mask_mod(const MaskMod& mod) const;

  bool defined() const { return data_ != nullptr; }
  /// Unset if the mask serves any number.
  std::optional<std::int64_t> batch() const;
  std::optional<std::int64_t> heads() const;
  std::int64_t q_len() const;
  std::int64_t kv_len() const;
  std::int64_t q_block() const;
  std::int64_t kv_block() const;
  /// The grid's size in blocks.
  std::int64_t q_blocks() const;
  std::int64_t kv_blocks() const;
  const MaskMod& mask_mod() const;

  BlockKind block(std::int64_t b, std::int64_t h, std::int64_t q_block,
                  std::int64_t kv_block) const;
  /// The percentage, 0 to 100, of query-key pairs that lie in empty blocks.
  double sparsity() const;
  /// The memory that it holds, table copies included.
  std::size_t bytes() const;

 private:
  friend struct detail::Access;
  std::shared_ptr<const mask::BlockMaskData> data_;
};

}  // namespace flexattn
