#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "flexattn/block_mask.h"
#include "flexattn/export.h"
#include "flexattn/linear.h"
#include "flexattn/mods.h"
#include "flexattn/safetensors.h"
#include "flexattn/tensor.h"

namespace flexattn {

/// What a name in a Constants holds. The numbers are stable.
enum class ConstantKind {
  tensor,      ///< A Tensor.
  frozen,      ///< A FrozenWeight, beside its original if that had to be kept.
  pruned,      ///< Nothing: a tensor that was frozen into a weight of another name, and freed.
  mask_mod,    ///< A MaskMod.
  score_mod,   ///< A ScoreMod.
  block_mask,  ///< A BlockMask.
  unreadable,  ///< A file's tensor whose dtype or rank a Tensor cannot have. Using it is an error.
};

/// What freezing did with an entry. The numbers are stable.
enum class FreezeOutcome {
  freed,    ///< Packed, and the store let go of the original's memory, which nothing else held.
  kept,     ///< Packed, but the original stays valid.
  skipped,  ///< Not a tensor, or frozen before: it is as it was.
};

FLEXATTN_API std::string_view to_string(ConstantKind kind);
FLEXATTN_API std::string_view to_string(FreezeOutcome outcome);

/// One weight to freeze. Set the fields by name: later releases add more.
struct FreezeRequest {
  std::string name = {};  ///< The entry that will hold the weight.
  /// Tensors to stack into one new weight called `name`. The default is the entry `name` itself.
  std::vector<std::string> parts = {};
  /// The tensor that holds the scales of a weight that is i8 already.
  std::string scales = {};
};

/// What Constants::freeze did.
struct FreezeReport {
  /// What it did with one original.
  struct Entry {
    std::string name;                                ///< Its name in the store.
    FreezeOutcome outcome = FreezeOutcome::skipped;  ///< Whether it was freed.
    std::string reason;                              ///< Why it was kept or skipped.
    std::size_t bytes = 0;                           ///< Of the original's elements.
  };

  std::vector<Entry> entries;    ///< One for each original that a request named.
  std::size_t freed_bytes = 0;   ///< Of the originals that were freed.
  std::size_t kept_bytes = 0;    ///< Of the originals that were kept.
  std::size_t packed_bytes = 0;  ///< Of the new weights.
};

/// A line for each entry, and the totals.
FLEXATTN_API std::string to_string(const FreezeReport& report);

/// A model's constants by name: tensors, frozen weights, mods and block masks.
///
/// Const calls may run at once on many threads. Any other needs the store to itself.
class FLEXATTN_API Constants {
 public:
  Constants();
  Constants(Constants&& other) noexcept;
  Constants& operator=(Constants&& other) noexcept;
  ~Constants();

  /// Each adds an entry, or replaces one. Move a tensor in: a copy that the caller keeps holds its
  /// memory, and so keeps freezing from freeing it.
  void set(std::string_view name, Tensor value);
  void set(std::string_view name, FrozenWeight value);
  void set(std::string_view name, MaskMod value);
  void set(std::string_view name, ScoreMod value);
  void set(std::string_view name, BlockMask value);
  /// Adds the file's tensors whose names start with `prefix`, under their whole names. If it
  /// throws, it has added none.
  void load(const SafetensorsFile& file, std::string_view prefix = {});
  /// Removes an entry.
  void erase(std::string_view name);

  /// Whether there is an entry of this name, of any kind.
  bool contains(std::string_view name) const;
  /// The entries' names, sorted.
  std::vector<std::string> names() const;
  /// What the entry holds.
  ConstantKind kind(std::string_view name) const;
  /// The SafetensorsFile::folder() that `load` took the entry from. Empty if `set` gave it.
  std::string folder(std::string_view name) const;

  ///@{
  /// Each throws if the entry is missing or of another kind. `tensor` also gives the original of a
  /// frozen weight if it was kept, and says so if it was pruned.
  Tensor tensor(std::string_view name) const;
  FrozenWeight weight(std::string_view name) const;
  MaskMod mask_mod(std::string_view name) const;
  ScoreMod score_mod(std::string_view name) const;
  BlockMask block_mask(std::string_view name) const;
  ///@}

  /// Packs the weights one by one, and frees each original before it packs the next.
  ///
  /// An original is kept if it has no owner, or if anything else shares its memory: another entry,
  /// a mod's capture, or a Tensor outside the store. A view outside the store that has no owner
  /// cannot be seen. To free a kept original later, drop what shares it and freeze the name again.
  /// Slices of one tensor are freed together, with the last of them.
  ///
  /// A stack is packed again if one of its parts has been set anew, which needs all of its parts.
  ///
  /// The names are checked first. If packing fails half-way, each weight is frozen or as it was,
  /// and the same call again finishes the work.
  FreezeReport freeze(std::span<const FreezeRequest> requests, const FreezeOptions& options = {});
  FreezeReport freeze(const std::vector<std::string>& names, const FreezeOptions& options = {});

 private:
  struct State;
  State& state() const;

  std::unique_ptr<State> state_;
};

}  // namespace flexattn
