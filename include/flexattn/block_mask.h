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

/// The positions that a block mask covers, and its blocks. Set the fields by name.
struct BlockMaskOptions {
  /// Unset, one mask serves every batch entry; a mod that reads `b` then is an error.
  std::optional<std::int64_t> batch = {};
  /// Query heads. Unset, one mask serves every head; a mod that reads `h` then is an error.
  std::optional<std::int64_t> heads = {};
  std::int64_t q_len = 0;       ///< It covers the query positions [0, q_len).
  std::int64_t kv_len = 0;      ///< It covers the key positions [0, kv_len).
  std::int64_t q_block = 128;   ///< The queries in a block: any number from 1.
  std::int64_t kv_block = 128;  ///< The keys in a block.
  Execution execution = {};     ///< The threads that build it.
};

/// What attention does with a block. A last block that is cut short is judged on its own pairs.
enum class BlockKind {
  empty,    ///< Hidden.
  partial,  ///< The mask mod decides each pair.
  full,     ///< Visible, without asking the mask mod.
};

/// PyTorch's eight index tensors. Counts are `[batch, heads, rows]` and indices `[batch, heads,
/// rows, columns]`.
struct BlockIndices {
  Tensor kv_num_blocks = {};       ///< How many partial blocks each query block has.
  Tensor kv_indices = {};          ///< Which key blocks those are.
  Tensor full_kv_num_blocks = {};  ///< How many full blocks each query block has.
  Tensor full_kv_indices = {};     ///< Which key blocks those are.
  Tensor q_num_blocks = {};        ///< How many partial blocks each key block has.
  Tensor q_indices = {};           ///< Which query blocks those are.
  Tensor full_q_num_blocks = {};   ///< How many full blocks each key block has.
  Tensor full_q_indices = {};      ///< Which query blocks those are.
};

/// Which blocks of the positions [0, q_len) x [0, kv_len) are empty, partial or full, with the mod
/// that decides the partial ones. It is a snapshot of the mod's tables. Immutable, cheap to copy.
///
/// A row of blocks is stored as runs of like blocks, at 12 bytes a run and 8 a row. Batch entries
/// and heads share their rows unless the mod reads `b` or `h`.
class FLEXATTN_API BlockMask {
 public:
  /// No mask.
  BlockMask() = default;

  /// Classifies each block exactly as evaluating every pair would. The mod's tables are on the
  /// host, and a fault at any position is an Error(mod_fault). Each option is at most 2^48.
  static BlockMask create(const MaskMod& mod, const BlockMaskOptions& options);

  /// Imports block lists without evaluating `mod`, which may be undefined. The lengths and block
  /// sizes are those of `options`.
  ///
  /// It reads the `kv_` pair of tensors, and the `full_kv_` pair if that is given. They hold any
  /// integers on the host, in any order. Entries past a row's count, and -1, are skipped. A batch
  /// or head dimension of size 1 broadcasts. A count or block out of range is an error, and so is a
  /// block that is listed twice.
  static BlockMask from_indices(const BlockIndices& indices, const MaskMod& mod,
                                const BlockMaskOptions& options);
  /// All eight tensors, as int32, each of at most 2^28 entries. They equal PyTorch's, except that a
  /// last block that is cut short can be full here, and never is there.
  BlockIndices to_indices() const;

  /// The query blocks [begin, end) as a mask of their own, whose rows count from 0 and which hides
  /// what those rows hid.
  BlockMask slice(std::int64_t begin, std::int64_t end) const;
  /// The same blocks, with another mod for the partial ones, which an undefined mod shows whole. It
  /// may read `b` and `h` even if the blocks are shared.
  BlockMask with_mask_mod(const MaskMod& mod) const;
  /// The same, but no snapshot: each call reads the mod's tables as they are then, and they may lie
  /// on the GPU. Empty and full blocks stay as they are. That is how PyTorch's masks behave.
  BlockMask with_live_mask_mod(const MaskMod& mod) const;

  /// False for the default, which is no mask.
  bool defined() const { return data_ != nullptr; }
  ///@{
  /// Unset if the mask serves any number.
  std::optional<std::int64_t> batch() const;
  std::optional<std::int64_t> heads() const;
  ///@}
  ///@{
  /// As in BlockMaskOptions.
  std::int64_t q_len() const;
  std::int64_t kv_len() const;
  std::int64_t q_block() const;
  std::int64_t kv_block() const;
  ///@}
  ///@{
  /// The grid's size in blocks.
  std::int64_t q_blocks() const;
  std::int64_t kv_blocks() const;
  ///@}
  /// The mod that decides the partial blocks.
  const MaskMod& mask_mod() const;

  /// The kind of one block, by its row and column in the grid.
  BlockKind block(std::int64_t b, std::int64_t h, std::int64_t q_block,
                  std::int64_t kv_block) const;
  /// The percentage, 0 to 100, of query-key pairs that lie in empty blocks. A block that is cut
  /// short counts by its pairs, whereas PyTorch counts it whole.
  double sparsity() const;
  /// The memory that it holds, table copies included.
  std::size_t bytes() const;

 private:
  friend struct detail::Access;
  std::shared_ptr<const mask::BlockMaskData> data_;
};

}  // namespace flexattn
