// Frozen weights, and the store of a model's constants.

#include "capi/weights.h"

#include "capi/convert.h"
#include "flexattn/constants.h"
#include "flexattn/linear.h"

using namespace flexattn;
using namespace flexattn::capi;

struct flexattn_weight {
  FrozenWeight value;
};
struct flexattn_constants {
  Constants value;
};
struct flexattn_freeze_report {
  FreezeReport value;
};

namespace {

static_assert(static_cast<int>(ConstantKind::unreadable) + 1 == FLEXATTN_CONSTANT_UNREADABLE);
static_assert(static_cast<int>(FreezeOutcome::skipped) == FLEXATTN_FREEZE_SKIPPED);

std::vector<FreezeRequest> to_requests(const flexattn_freeze_request* requests,
                                       std::int64_t count) {
  std::vector<FreezeRequest> result;
  for (const flexattn_freeze_request& given : read_array(requests, count, "requests")) {
    FreezeRequest& request = result.emplace_back();
    request.name = string(given.name, "a request's name");
    for (const char* part : array(given.parts, given.part_count, "parts")) {
      request.parts.emplace_back(string(part, "a part's name"));
    }
    request.scales = given.scales != nullptr ? given.scales : "";
  }
  return result;
}

template <class Handle>
auto& store(Handle* constants) {
  return deref(constants, "constants").value;
}

template <class Handle>
flexattn_status set(flexattn_constants* constants, const char* name, const Handle* value,
                    flexattn_error* error) {
  return call(error,
              [&] { store(constants).set(string(name, "name"), deref(value, "value").value); });
}

}  // namespace

FreezeOptions flexattn::capi::to_freeze_options(const flexattn_freeze_options* options) {
  const flexattn_freeze_options given = read_optional(options, "options");
  return {.dtype = given.dtype != 0 ? std::optional(to_dtype(given.dtype, "dtype")) : std::nullopt,
          .scales = to_tensor(given.scales, "scales"),
          .execution = to_execution(given.execution)};
}

flexattn_status flexattn_weight_freeze(const flexattn_tensor* parts, int64_t part_count,
                                       const flexattn_freeze_options* options,
                                       flexattn_weight** weight, flexattn_error* error) {
  return create(weight, error, [&] {
    std::vector<Tensor> tensors;
    for (const flexattn_tensor& part : array(parts, part_count, "parts")) {
      tensors.push_back(required(&part, "a part"));
    }
    return FrozenWeight::freeze(std::span<const Tensor>(tensors), to_freeze_options(options));
  });
}

flexattn_status flexattn_weight_get_info(const flexattn_weight* weight, flexattn_weight_info* info,
                                         flexattn_error* error) {
  return call(error, [&] {
    const FrozenWeight& frozen = deref(weight, "weight").value;
    write(info, "info",
          {.struct_size = 0,
           .out_features = frozen.out_features(),
           .in_features = frozen.in_features(),
           .dtype = number_of(frozen.dtype()),
           .gemm = static_cast<std::uint32_t>(frozen.provider()),
           .isa = number_of(frozen.isa()),
           .sparsity = frozen.sparsity(),
           .bytes = frozen.bytes()});
  });
}

flexattn_status flexattn_weight_unpack(const flexattn_weight* weight, flexattn_tensor* values,
                                       flexattn_error* error) {
  return give(values, error, [&] { return owned(deref(weight, "weight").value.unpack()); });
}

flexattn_status flexattn_weight_workspace_bytes(const flexattn_weight* weight, int64_t rows,
                                                const flexattn_execution* execution,
                                                uint64_t* bytes, flexattn_error* error) {
  return give(bytes, error, [&] {
    return deref(weight, "weight").value.workspace_bytes(rows, to_execution(execution));
  });
}

void flexattn_weight_free(flexattn_weight* weight) { delete weight; }

flexattn_status flexattn_linear(const flexattn_tensor* x, const flexattn_weight* weight,
                                const flexattn_tensor* out, const flexattn_linear_options* options,
                                flexattn_error* error) {
  return call(error, [&] {
    const flexattn_linear_options given = read_optional(options, "options");
    linear(required(x, "x"), deref(weight, "weight").value, required(out, "out"),
           {.bias = to_tensor(given.bias, "bias"),
            .residual = to_tensor(given.residual, "residual"),
            .workspace = buffer(given.workspace, given.workspace_bytes, "workspace"),
            .execution = to_execution(given.execution)});
  });
}

flexattn_status flexattn_prune_blocks(const flexattn_tensor* weight,
                                      const flexattn_prune_options* options,
                                      flexattn_tensor* pruned, flexattn_error* error) {
  return give(pruned, error, [&] {
    const flexattn_prune_options given = read_optional(options, "options");
    const PruneOptions defaults;
    return owned(prune_blocks(
        required(weight, "weight"),
        {.sparsity = given.sparsity,
         .block_rows = unless_zero(given.block_rows).value_or(defaults.block_rows),
         .block_columns = unless_zero(given.block_columns).value_or(defaults.block_columns)}));
  });
}

flexattn_status flexattn_constants_create(flexattn_constants** constants, flexattn_error* error) {
  return create(constants, error, [] { return Constants(); });
}

void flexattn_constants_free(flexattn_constants* constants) { delete constants; }

flexattn_status flexattn_constants_load(flexattn_constants* constants, const char* path,
                                        const char* prefix, flexattn_error* error) {
  return call(error, [&] {
    store(constants).load(SafetensorsFile::open(std::string(string(path, "path"))),
                          prefix != nullptr ? prefix : "");
  });
}

flexattn_status flexattn_constants_erase(flexattn_constants* constants, const char* name,
                                         flexattn_error* error) {
  return call(error, [&] { store(constants).erase(string(name, "name")); });
}

flexattn_status flexattn_constants_kind(const flexattn_constants* constants, const char* name,
                                        uint32_t* kind, flexattn_error* error) {
  return give(kind, error, [&] {
    return store(constants).contains(string(name, "name"))
               ? static_cast<std::uint32_t>(constants->value.kind(name)) + 1
               : std::uint32_t{FLEXATTN_CONSTANT_MISSING};
  });
}

flexattn_status flexattn_constants_names(const flexattn_constants* constants, char** names,
                                         int64_t* count, flexattn_error* error) {
  return give(names, error, [&] {
    std::int64_t& total = deref(count, "count");
    const std::vector<std::string> list = store(constants).names();
    std::string joined;
    for (const std::string& name : list) {
      // A file can hold such a name, and it would shift all that follow.
      require(name.find('\0') == std::string::npos, "the name that starts with '", name.c_str(),
              "' holds a NUL");
      joined.append(name).push_back('\0');
    }
    char* const copy = new_string(joined);
    total = std::ssize(list);
    return copy;
  });
}

flexattn_status flexattn_constants_set_tensor(flexattn_constants* constants, const char* name,
                                              const flexattn_tensor* value, flexattn_error* error) {
  return call(error, [&] { store(constants).set(string(name, "name"), required(value, "value")); });
}

flexattn_status flexattn_constants_set_weight(flexattn_constants* constants, const char* name,
                                              const flexattn_weight* value, flexattn_error* error) {
  return set(constants, name, value, error);
}

flexattn_status flexattn_constants_set_mask_mod(flexattn_constants* constants, const char* name,
                                                const flexattn_mask_mod* value,
                                                flexattn_error* error) {
  return set(constants, name, value, error);
}

flexattn_status flexattn_constants_set_score_mod(flexattn_constants* constants, const char* name,
                                                 const flexattn_score_mod* value,
                                                 flexattn_error* error) {
  return set(constants, name, value, error);
}

flexattn_status flexattn_constants_set_block_mask(flexattn_constants* constants, const char* name,
                                                  const flexattn_block_mask* value,
                                                  flexattn_error* error) {
  return set(constants, name, value, error);
}

flexattn_status flexattn_constants_tensor(const flexattn_constants* constants, const char* name,
                                          flexattn_tensor* value, flexattn_error* error) {
  return give(value, error, [&] { return owned(store(constants).tensor(string(name, "name"))); });
}

flexattn_status flexattn_constants_weight(const flexattn_constants* constants, const char* name,
                                          flexattn_weight** value, flexattn_error* error) {
  return create(value, error, [&] { return store(constants).weight(string(name, "name")); });
}

flexattn_status flexattn_constants_mask_mod(const flexattn_constants* constants, const char* name,
                                            flexattn_mask_mod** value, flexattn_error* error) {
  return create(value, error, [&] { return store(constants).mask_mod(string(name, "name")); });
}

flexattn_status flexattn_constants_score_mod(const flexattn_constants* constants, const char* name,
                                             flexattn_score_mod** value, flexattn_error* error) {
  return create(value, error, [&] { return store(constants).score_mod(string(name, "name")); });
}

flexattn_status flexattn_constants_block_mask(const flexattn_constants* constants, const char* name,
                                              flexattn_block_mask** value, flexattn_error* error) {
  return create(value, error, [&] { return store(constants).block_mask(string(name, "name")); });
}

flexattn_status flexattn_constants_freeze(flexattn_constants* constants,
                                          const flexattn_freeze_request* requests,
                                          int64_t request_count,
                                          const flexattn_freeze_options* options,
                                          flexattn_freeze_report** report, flexattn_error* error) {
  const auto freeze = [&] {
    const std::vector<FreezeRequest> list = to_requests(requests, request_count);
    return store(constants).freeze(std::span(list), to_freeze_options(options));
  };
  return report != nullptr ? create(report, error, freeze) : call(error, freeze);
}

flexattn_status flexattn_freeze_report_totals(const flexattn_freeze_report* report,
                                              flexattn_freeze_totals* totals,
                                              flexattn_error* error) {
  return call(error, [&] {
    const FreezeReport& done = deref(report, "report").value;
    write(totals, "totals",
          {0, std::ssize(done.entries), done.freed_bytes, done.kept_bytes, done.packed_bytes});
  });
}

flexattn_status flexattn_freeze_report_entry(const flexattn_freeze_report* report, int64_t index,
                                             flexattn_freeze_entry* entry, flexattn_error* error) {
  return call(error, [&] {
    const auto& entries = deref(report, "report").value.entries;
    require(index >= 0 && index < std::ssize(entries), "the report has ", entries.size(),
            " entries, and so no entry ", index);
    const FreezeReport::Entry& found = entries[index];
    write(entry, "entry",
          {0, found.name.c_str(), found.reason.c_str(), static_cast<std::uint64_t>(found.outcome),
           found.bytes});
  });
}

flexattn_status flexattn_freeze_report_print(const flexattn_freeze_report* report, char** text,
                                             flexattn_error* error) {
  return give(text, error, [&] { return new_string(to_string(deref(report, "report").value)); });
}

void flexattn_freeze_report_free(flexattn_freeze_report* report) { delete report; }
