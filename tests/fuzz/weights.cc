// The steps on frozen weights and a model's constants.

#include <algorithm>

#include "fuzz/steps.h"

namespace flexattn::fuzz {
namespace {

const char* some_name(Session& s) { return s.text(s.pick({"a", "b", "c"})); }

const flexattn_freeze_options* freeze_options(Session& s, const flexattn_tensor& scales = {}) {
  flexattn_freeze_options options{};
  options.dtype =
      s.uint64(s.pick<int>({0, 0, FLEXATTN_F32, FLEXATTN_BF16, FLEXATTN_F16, FLEXATTN_I8}));
  options.execution = s.execution();
  options.scales = scales;
  return s.tagged(options);
}

flexattn_constants* some_constants(Session& s) {
  if (!s.constants && FLEXATTN_MAKE(s, s.constants, constants_create)) {
    for (const char* name : {"a", "b"}) {
      const flexattn_tensor value = s.tensor(s.float_dtype(), {s.size(5), 9});
      FLEXATTN_CALL(s, constants_set_tensor, s.constants.get(), name, s.pointer(value));
    }
  }
  return s.constants.get();
}

// Stores the session's handle under a name, and then takes whatever has that name, or another.
#define FLEXATTN_STORE_AND_FETCH(kind)                                   \
  FLEXATTN_CALL(s, constants_set_##kind, constants, name, s.kind.get()); \
  FLEXATTN_MAKE(s, s.kind, constants_##kind, constants, s.one_in(3) ? "a" : name)

void store_handle(Session& s, flexattn_constants* constants, const char* name) {
  switch (s.between(0, 3)) {
    case 0:
      freeze_weight(s);
      FLEXATTN_STORE_AND_FETCH(weight);
      break;
    case 1:
      make_mask_mod(s);
      FLEXATTN_STORE_AND_FETCH(mask_mod);
      break;
    case 2:
      make_score_mod(s);
      FLEXATTN_STORE_AND_FETCH(score_mod);
      break;
    default:
      make_block_mask(s, 1, 1, 9, 9);
      FLEXATTN_STORE_AND_FETCH(block_mask);
  }
}

void list_names(Session& s, const flexattn_constants* constants) {
  char** names = s.result<char*>();
  auto* total = s.result<std::int64_t>();
  if (!FLEXATTN_CALL(s, constants_names, constants, names, total)) {
    return;
  }
  s.string.reset(*names);
  const char* name = *names;
  for (std::int64_t i = 0; i < *total; ++i, name += std::strlen(name) + 1) {
    std::uint32_t kind = FLEXATTN_CONSTANT_MISSING;
    flexattn_constants_kind(constants, name, &kind, nullptr);
    expect(kind != FLEXATTN_CONSTANT_MISSING, "a listed constant is missing:", name);
  }
}

}  // namespace

void freeze_weight(Session& s) {
  const bool quantized = s.one_in(5);
  const std::uint32_t dtype = quantized ? std::uint32_t{FLEXATTN_I8} : s.float_dtype();
  const std::int64_t columns = s.size(s.pick({3, 1, 16, 33, 130}));
  std::vector<flexattn_tensor> parts(s.pick({1, 1, 2}));
  const std::int64_t rows = s.pick({5, 1, 16, 33, 70});
  for (flexattn_tensor& part : parts) {
    part = s.tensor(dtype, {s.size(rows), columns});
  }
  const flexattn_freeze_options* options = freeze_options(
      s, quantized ? s.tensor(FLEXATTN_F32, {rows * std::ssize(parts)}) : flexattn_tensor{});
  FLEXATTN_MAKE(s, s.weight, weight_freeze, s.array(parts), s.length_of(parts.size()), options);
}

void use_weight(Session& s) {
  if (!s.weight) {
    freeze_weight(s);
  }
  const flexattn_weight* weight = s.weight.get();
  auto* given = s.tagged(flexattn_weight_info{}, Use::output);
  if (!FLEXATTN_CALL(s, weight_get_info, weight, given)) {
    return;
  }
  const flexattn_weight_info info = Caller::untagged(given);
  if (auto* values = s.result<flexattn_tensor>();
      s.one_in(4) && FLEXATTN_CALL(s, weight_unpack, weight, values)) {
    consume(values);
  }
  const std::int64_t count = s.size(s.pick({1, 2, 5, 7, 20}));
  const Numbers rows = s.one_in(3) ? Numbers{1, count} : Numbers{count};
  flexattn_linear_options options{};
  options.execution = s.execution();
  if (auto* bytes = s.result<std::uint64_t>();
      !s.one_in(3) &&
      FLEXATTN_CALL(s, weight_workspace_bytes, weight, s.number(count), options.execution, bytes)) {
    s.memory(*bytes, options.workspace, options.workspace_bytes);
  }
  const flexattn_tensor x = s.tensor(s.float_dtype(), with(rows, info.in_features));
  const flexattn_tensor out = s.tensor(s.float_dtype(), with(rows, info.out_features), Use::output);
  if (s.one_in(2)) {
    options.bias = s.tensor(s.float_dtype(), {info.out_features});
  }
  if (s.one_in(2)) {
    options.residual = s.one_in(2) ? out : s.tensor(s.float_dtype(), with(rows, info.out_features));
  }
  FLEXATTN_CALL(s, linear, s.pointer(x), weight, s.pointer(out), s.tagged(options));
}

// The result is frozen, which gives later steps a weight with blocks left out.
void prune(Session& s) {
  const flexattn_tensor weight =
      s.tensor(s.float_dtype(), {s.size(s.pick({7, 33, 70})), s.size(s.pick({9, 64, 130}))});
  const flexattn_prune_options options{0, s.real(s.pick({50.0, 0.0, 100.0})),
                                       s.number(s.pick({0, 4, 16})), s.number(s.pick({0, 5, 32}))};
  auto* pruned = s.result<flexattn_tensor>();
  if (FLEXATTN_CALL(s, prune_blocks, s.pointer(weight), s.tagged(options), pruned)) {
    FLEXATTN_MAKE(s, s.weight, weight_freeze, pruned, 1, freeze_options(s));
    consume(pruned);
  }
}

void edit_constants(Session& s) {
  flexattn_constants* constants = some_constants(s);
  const char* name = some_name(s);
  switch (s.between(0, 6)) {
    case 0:
      FLEXATTN_CALL(s, constants_load, constants, s.twist() ? "" : weights_file().c_str(),
                    s.text(s.pick({"", "c"})));
      break;
    case 1:
      FLEXATTN_CALL(s, constants_erase, constants, name);
      break;
    case 2:
      FLEXATTN_CALL(s, constants_kind, constants, name, s.result<std::uint32_t>());
      if (auto* value = s.result<flexattn_tensor>();
          FLEXATTN_CALL(s, constants_tensor, constants, name, value)) {
        flexattn_tensor_release(value);
      }
      break;
    case 3:
      list_names(s, constants);
      break;
    default:
      store_handle(s, constants, name);
  }
}

void freeze_constants(Session& s) {
  flexattn_constants* constants = some_constants(s);
  std::vector<flexattn_freeze_request> requests(s.pick({1, 1, 2, 0}));
  for (flexattn_freeze_request& request : requests) {
    std::vector<const char*> parts(s.between(0, 2));
    std::ranges::generate(parts, [&] { return some_name(s); });
    request = {0, some_name(s), s.array(parts), s.length_of(parts.size()),
               s.one_in(6) ? s.text("c.scales") : nullptr};
  }
  const flexattn_freeze_request* given = s.tagged_array(requests);
  const flexattn_freeze_options* options = freeze_options(s);
  Handle<flexattn_freeze_report, flexattn_freeze_report_free> made;
  if (!FLEXATTN_MAKE(s, made, constants_freeze, constants, given, s.length_of(requests.size()),
                     options)) {
    return;
  }
  FLEXATTN_CALL(s, freeze_report_totals, made.get(),
                s.tagged(flexattn_freeze_totals{}, Use::output));
  auto* entry = s.tagged(flexattn_freeze_entry{}, Use::output);
  if (FLEXATTN_CALL(s, freeze_report_entry, made.get(), s.number(s.between(0, 1)), entry)) {
    const flexattn_freeze_entry found = Caller::untagged(entry);
    expect(found.outcome == FLEXATTN_FREEZE_FREED || std::strlen(found.reason) > 0,
           "an original was kept without a reason:", found.name != nullptr ? found.name : "");
  }
  if (FLEXATTN_MAKE(s, s.string, freeze_report_print, made.get())) {
    s.read_string();
  }
}

}  // namespace flexattn::fuzz
