// Freezes the weights of a store, and frees their originals.

#include <algorithm>
#include <set>
#include <utility>

#include "core/check.h"
#include "weights/sharing.h"
#include "weights/store.h"

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace flexattn::weights {
namespace {

// glibc keeps freed blocks of up to 32 MiB, which would leave a model resident twice.
void return_freed_memory() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

std::span<const std::string> sources_of(const FreezeRequest& request) {
  return request.parts.empty() ? std::span(&request.name, 1) : std::span(request.parts);
}

bool is_mod_or_mask(ConstantKind kind) {
  return kind == ConstantKind::mask_mod || kind == ConstantKind::score_mod ||
         kind == ConstantKind::block_mask;
}

class Freezer {
 public:
  Freezer(Store& store, const FreezeOptions& options) : store_(store), options_(options) {}

  FreezeReport run(std::span<const FreezeRequest> requests) {
    require(!options_.scales.defined(),
            "name each weight's scales in its request, not in the options");
    std::set<std::string_view> names;
    for (const FreezeRequest& request : requests) {
      require(names.insert(request.name).second, "'", request.name, "' is to be frozen twice");
      check(request);
    }
    for (const FreezeRequest& request : requests) {
      if (needs_packing(request)) {
        pack(request);
      }
      for (const std::string& name : sources_of(request)) {
        settle(name);
      }
    }
    explain_kept();
    return std::move(report_);
  }

 private:
  bool needs_packing(const FreezeRequest& request) const {
    if (!request.parts.empty()) {
      return !store_.contains(request.name) || replaced_part(request) != nullptr;
    }
    const ConstantKind kind = find_constant(store_, request.name).kind();
    return kind == ConstantKind::tensor || kind == ConstantKind::unreadable;
  }

  // A part that was set anew after this very request was packed, or null.
  const std::string* replaced_part(const FreezeRequest& request) const {
    const auto stack = store_.find(request.name);
    if (stack == store_.end() || stack->second.parts != request.parts) {
      return nullptr;
    }
    for (std::size_t i = 0; i < request.parts.size(); ++i) {
      const auto part = store_.find(request.parts[i]);
      if (part != store_.end() && part->second.serial != stack->second.part_serials[i]) {
        return &request.parts[i];
      }
    }
    return nullptr;
  }

  template <class Body>
  static void for_each_read(const FreezeRequest& request, const Body& body) {
    for (const std::string& name : sources_of(request)) {
      body(name);
    }
    if (!request.scales.empty()) {
      body(request.scales);
    }
  }

  void check(const FreezeRequest& request) {
    require(!request.name.empty(), "a weight needs a name");
    if (!needs_packing(request)) {
      const Constant& constant = find_constant(store_, request.name);
      require(request.parts.empty() || constant.parts == request.parts,
              "cannot stack a weight called '", request.name,
              "': that name holds a constant of kind ", constant.kind());
      return;
    }
    if (const std::string* replaced = replaced_part(request)) {
      for (const std::string& name : request.parts) {
        require(store_.contains(name) && find_constant(store_, name).tensor.defined(), "'",
                *replaced, "' was replaced after '", request.name, "' was frozen from it, but '",
                name, "' is no longer a tensor: set all of the parts again");
      }
    }
    for_each_read(request, [&](const std::string& name) {
      find_tensor(store_, name);
      ++pending_[&find_constant(store_, name)];
    });
    for (const std::string& name : sources_of(request)) {
      const Tensor& tensor = find_tensor(store_, name);
      require(tensor.rank() == 2, "the weight '", name,
              "' must be [out_features, in_features], but has sizes ", tensor.sizes());
    }
  }

  FrozenWeight packed(const FreezeRequest& request) const {
    std::vector<Tensor> tensors;
    for (const std::string& name : sources_of(request)) {
      tensors.push_back(find_tensor(store_, name));
    }
    FreezeOptions options = options_;
    if (!request.scales.empty()) {
      options.scales = find_tensor(store_, request.scales);
    }
    try {
      return FrozenWeight::freeze(tensors, options);
    } catch (const Error& error) {
      fail(error.code(), "cannot freeze '", request.name, "': ", error.what());
    }
  }

  // No original counts as packed before its weight is in the store.
  void pack(const FreezeRequest& request) {
    FrozenWeight weight = packed(request);
    report_.packed_bytes += weight.bytes();
    std::vector<std::string> parts = request.parts;
    std::vector<std::string> marks(sources_of(request).size(), request.name);
    std::vector<std::uint64_t> serials(parts.size());
    std::ranges::transform(parts, serials.begin(), [&](const std::string& name) {
      return find_constant(store_, name).serial;
    });
    Constant& target = store_[request.name];

    // From here on nothing throws.
    target.other = std::move(weight);
    target.parts = std::move(parts);
    target.part_serials = std::move(serials);
    for (std::size_t i = 0; i < marks.size(); ++i) {
      Constant& source = store_.find(sources_of(request)[i])->second;
      // A weight's own mark outlasts that of a stack which it is a part of.
      if (&source == &target || source.kind() != ConstantKind::frozen) {
        source.packed_into = std::move(marks[i]);
      }
    }
    for_each_read(request, [&](const std::string& name) {
      const auto reads = pending_.find(&store_.find(name)->second);
      if (--reads->second == 0) {
        pending_.erase(reads);
      }
    });
  }

  FreezeReport::Entry& line_for(const std::string& name) {
    const auto [line, added] = lines_.try_emplace(name, report_.entries.size());
    if (added) {
      report_.entries.push_back({.name = name, .reason = {}});
    }
    return report_.entries[line->second];
  }

  void record(const Store::value_type& original, FreezeOutcome outcome) {
    FreezeReport::Entry& line = line_for(original.first);
    const Tensor& tensor = original.second.tensor;
    line.outcome = outcome;
    line.reason.clear();
    line.bytes = static_cast<std::size_t>(tensor.numel()) * size_of(tensor.dtype());
  }

  // Frees the entry's original if it can be freed now.
  void settle(const std::string& name) {
    const auto entry = store_.find(name);
    if (entry != store_.end() && entry->second.tensor.defined() &&
        !entry->second.packed_into.empty()) {
      record(*entry, FreezeOutcome::kept);
      try_to_free(*entry);
    } else if (!lines_.contains(name)) {
      const ConstantKind kind = entry != store_.end() ? entry->second.kind() : ConstantKind::pruned;
      line_for(name).reason =
          is_mod_or_mask(kind) ? concat("a ", kind, " is no tensor") : "it was frozen before";
    }
  }

  // Returns what stands in the way.
  Sharers try_to_free(Store::value_type& original) {
    Sharers sharers = find_sharers(store_, original, pending_);
    if (sharers.obstacle.empty()) {
      report_.freed_bytes += spanned_bytes(sharers.originals);
      for (const Store::value_type* sharer : sharers.originals) {
        record(*sharer, FreezeOutcome::freed);
      }
      // All or none: a sharer that stayed could view memory which another one owns.
      for (Store::value_type* sharer : sharers.originals) {
        sharer->second.tensor = {};
      }
      return_freed_memory();
    }
    return sharers;
  }

  // Only now are the reasons final.
  void explain_kept() {
    std::vector<Store::value_type*> kept;
    // By index, since freeing can add lines.
    for (std::size_t index = 0; index < report_.entries.size(); ++index) {
      if (report_.entries[index].outcome != FreezeOutcome::kept) {
        continue;
      }
      Store::value_type& original = *store_.find(report_.entries[index].name);
      if (report_.entries[index].reason.empty()) {
        const Sharers sharers = try_to_free(original);
        for (const Store::value_type* sharer : sharers.originals) {
          if (lines_.contains(sharer->first)) {
            line_for(sharer->first).reason = sharers.obstacle;
          }
        }
      }
      if (original.second.tensor.defined()) {
        kept.push_back(&original);
      }
    }
    report_.kept_bytes = spanned_bytes(kept);
  }

  Store& store_;
  const FreezeOptions& options_;
  PendingReads pending_;
  FreezeReport report_;
  std::map<std::string, std::size_t> lines_;  // Into the report's entries.
};

}  // namespace

FreezeReport freeze_constants(Store& store, std::span<const FreezeRequest> requests,
                              const FreezeOptions& options) {
  return Freezer(store, options).run(requests);
}

}  // namespace flexattn::weights
