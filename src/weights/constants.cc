#include "flexattn/constants.h"

#include <atomic>
#include <utility>

#include "core/check.h"
#include "io/header.h"
#include "weights/store.h"

namespace flexattn {
namespace weights {

std::uint64_t next_serial() {
  static std::atomic<std::uint64_t> last{0};
  return ++last;
}

ConstantKind Constant::kind() const {
  if (std::holds_alternative<FrozenWeight>(other)) {
    return ConstantKind::frozen;
  }
  if (std::holds_alternative<MaskMod>(other)) {
    return ConstantKind::mask_mod;
  }
  if (std::holds_alternative<ScoreMod>(other)) {
    return ConstantKind::score_mod;
  }
  if (std::holds_alternative<BlockMask>(other)) {
    return ConstantKind::block_mask;
  }
  if (!unreadable.empty()) {
    return ConstantKind::unreadable;
  }
  return tensor.defined() ? ConstantKind::tensor : ConstantKind::pruned;
}

const Constant& find_constant(const Store& store, std::string_view name) {
  const auto found = store.find(name);
  require(found != store.end(), "there is no constant called '", name, "'");
  return found->second;
}

const Tensor& find_tensor(const Store& store, std::string_view name) {
  const Constant& constant = find_constant(store, name);
  if (!constant.unreadable.empty()) {
    fail(ErrorCode::unsupported, constant.unreadable);
  }
  if (!constant.tensor.defined()) {
    require(constant.packed_into.empty(), "the tensor '", name,
            "' was pruned: it was frozen into the weight '", constant.packed_into,
            "', and its memory freed");
    fail(ErrorCode::invalid_argument, "the constant '", name, "' is of kind ", constant.kind(),
         ", not tensor");
  }
  return constant.tensor;
}

namespace {

template <class Value>
Value find_other(const Store& store, std::string_view name, ConstantKind kind) {
  const Constant& constant = find_constant(store, name);
  require(constant.kind() != ConstantKind::pruned, "the constant '", name,
          "' was pruned: it was frozen into the weight '", constant.packed_into, "'");
  require(constant.kind() == kind, "the constant '", name, "' is of kind ", constant.kind(),
          ", not ", kind);
  return std::get<Value>(constant.other);
}

// A kept part of a weight that goes away is the only copy of its values again.
void forget_weight(Store& store, const Store::value_type& entry) noexcept {
  for (const std::string& name : entry.second.parts) {
    const auto part = store.find(name);
    if (part != store.end() && part->second.tensor.defined() &&
        part->second.packed_into == entry.first) {
      part->second.packed_into.clear();
    }
  }
}

// Moves every entry of `added` into `store`. It allocates nothing.
void put_all(Store& store, Store& added) noexcept {
  store.merge(added);
  for (auto& [name, constant] : added) {
    const auto replaced = store.find(name);
    forget_weight(store, *replaced);
    replaced->second = std::move(constant);
  }
}

template <class Value>
void put(Store& store, std::string_view name, Value value) {
  guarded([&] {
    require(!name.empty(), "a constant needs a name");
    require(value.defined(), "the value for the constant '", name, "' is not defined");
    Store added;
    Constant& constant = added[std::string(name)];
    if constexpr (std::is_same_v<Value, Tensor>) {
      constant.tensor = std::move(value);
    } else {
      constant.other = std::move(value);
    }
    put_all(store, added);
  });
}

}  // namespace
}  // namespace weights

struct Constants::State {
  weights::Store store;
};

Constants::Constants() : state_(guarded([] { return std::make_unique<State>(); })) {}
Constants::Constants(Constants&& other) noexcept = default;
Constants& Constants::operator=(Constants&& other) noexcept = default;
Constants::~Constants() = default;

Constants::State& Constants::state() const {
  require(state_ != nullptr, "the constants were moved from");
  return *state_;
}

void Constants::set(std::string_view name, Tensor value) {
  weights::put(state().store, name, std::move(value));
}
void Constants::set(std::string_view name, FrozenWeight value) {
  weights::put(state().store, name, std::move(value));
}
void Constants::set(std::string_view name, MaskMod value) {
  weights::put(state().store, name, std::move(value));
}
void Constants::set(std::string_view name, ScoreMod value) {
  weights::put(state().store, name, std::move(value));
}
void Constants::set(std::string_view name, BlockMask value) {
  weights::put(state().store, name, std::move(value));
}

void Constants::load(const SafetensorsFile& file, std::string_view prefix) {
  guarded([&] {
    weights::Store& store = state().store;
    weights::Store added;
    for (const StoredTensor& stored : file.tensors()) {
      if (stored.name.starts_with(prefix)) {
        require(!stored.name.empty(), file.path(), " has a tensor without a name");
        weights::Constant& constant = added[stored.name];
        constant.folder = file.folder();
        constant.unreadable = io::why_unreadable(stored);
        if (constant.unreadable.empty()) {
          constant.tensor = file.read(stored.name);
        }
      }
    }
    require(prefix.empty() || !added.empty(), file.path(),
            " has no tensor whose name starts with '", prefix, "'");
    weights::put_all(store, added);
  });
}

void Constants::erase(std::string_view name) {
  guarded([&] {
    weights::Store& store = state().store;
    weights::find_constant(store, name);
    const auto entry = store.find(name);
    weights::forget_weight(store, *entry);
    store.erase(entry);
  });
}

bool Constants::contains(std::string_view name) const { return state().store.contains(name); }

std::vector<std::string> Constants::names() const {
  return guarded([&] {
    std::vector<std::string> names;
    for (const auto& entry : state().store) {
      names.push_back(entry.first);
    }
    return names;
  });
}

ConstantKind Constants::kind(std::string_view name) const {
  return guarded([&] { return weights::find_constant(state().store, name).kind(); });
}

std::string Constants::folder(std::string_view name) const {
  return guarded([&] { return weights::find_constant(state().store, name).folder; });
}

Tensor Constants::tensor(std::string_view name) const {
  return guarded([&] { return weights::find_tensor(state().store, name); });
}

FrozenWeight Constants::weight(std::string_view name) const {
  return guarded(
      [&] { return weights::find_other<FrozenWeight>(state().store, name, ConstantKind::frozen); });
}

MaskMod Constants::mask_mod(std::string_view name) const {
  return guarded(
      [&] { return weights::find_other<MaskMod>(state().store, name, ConstantKind::mask_mod); });
}

ScoreMod Constants::score_mod(std::string_view name) const {
  return guarded(
      [&] { return weights::find_other<ScoreMod>(state().store, name, ConstantKind::score_mod); });
}

BlockMask Constants::block_mask(std::string_view name) const {
  return guarded([&] {
    return weights::find_other<BlockMask>(state().store, name, ConstantKind::block_mask);
  });
}

FreezeReport Constants::freeze(std::span<const FreezeRequest> requests,
                               const FreezeOptions& options) {
  return guarded([&] { return weights::freeze_constants(state().store, requests, options); });
}

FreezeReport Constants::freeze(const std::vector<std::string>& names,
                               const FreezeOptions& options) {
  return guarded([&] {
    std::vector<FreezeRequest> requests;
    requests.reserve(names.size());
    for (const std::string& name : names) {
      requests.push_back({.name = name});
    }
    return freeze(requests, options);
  });
}

std::string_view to_string(ConstantKind kind) {
  switch (kind) {
    case ConstantKind::tensor:
      return "tensor";
    case ConstantKind::frozen:
      return "frozen";
    case ConstantKind::pruned:
      return "pruned";
    case ConstantKind::mask_mod:
      return "mask_mod";
    case ConstantKind::score_mod:
      return "score_mod";
    case ConstantKind::block_mask:
      return "block_mask";
    case ConstantKind::unreadable:
      return "unreadable";
  }
  fail(ErrorCode::invalid_argument, "unknown constant kind ", static_cast<int>(kind));
}

std::string_view to_string(FreezeOutcome outcome) {
  switch (outcome) {
    case FreezeOutcome::freed:
      return "freed";
    case FreezeOutcome::kept:
      return "kept";
    case FreezeOutcome::skipped:
      return "skipped";
  }
  fail(ErrorCode::invalid_argument, "unknown freeze outcome ", static_cast<int>(outcome));
}

std::string to_string(const FreezeReport& report) {
  return guarded([&] {
    std::string text;
    for (const FreezeReport::Entry& entry : report.entries) {
      text += concat(entry.outcome, " '", entry.name, "'");
      if (entry.outcome != FreezeOutcome::skipped) {
        text += concat(" (", entry.bytes, " bytes)");
      }
      text += entry.reason.empty() ? "\n" : concat(": ", entry.reason, "\n");
    }
    return concat(text, "packed ", report.packed_bytes, " bytes, freed ", report.freed_bytes,
                  ", kept ", report.kept_bytes, "\n");
  });
}

}  // namespace flexattn
