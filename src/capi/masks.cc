// Mods and block masks.

#include <array>

#include "capi/convert.h"

using namespace flexattn;
using namespace flexattn::capi;

namespace {

struct IndexField {
  const char* name;
  flexattn_tensor flexattn_block_indices::* c;
  Tensor BlockIndices::* cpp;
};

#define FLEXATTN_FIELD(name) \
  IndexField { #name, &flexattn_block_indices::name, &BlockIndices::name }
constexpr std::array kIndexFields = {
    FLEXATTN_FIELD(kv_num_blocks),      FLEXATTN_FIELD(kv_indices),
    FLEXATTN_FIELD(full_kv_num_blocks), FLEXATTN_FIELD(full_kv_indices),
    FLEXATTN_FIELD(q_num_blocks),       FLEXATTN_FIELD(q_indices),
    FLEXATTN_FIELD(full_q_num_blocks),  FLEXATTN_FIELD(full_q_indices)};
#undef FLEXATTN_FIELD

static_assert(static_cast<int>(BlockKind::partial) == FLEXATTN_BLOCK_PARTIAL &&
              static_cast<int>(BlockKind::full) == FLEXATTN_BLOCK_FULL);

std::vector<Captured> to_captures(const flexattn_capture* captures, std::int64_t count) {
  std::vector<Captured> result;
  for (const flexattn_capture& capture : array(captures, count, "captures")) {
    std::string name(string(capture.name, "a capture's name"));
    result.emplace_back(required(&capture.values, capture.name), std::move(name));
  }
  return result;
}

BlockMaskOptions to_options(const flexattn_block_mask_options* options) {
  const flexattn_block_mask_options given = read(options, "options");
  const BlockMaskOptions defaults;
  return {.batch = unless_zero(given.batch),
          .heads = unless_zero(given.heads),
          .q_len = given.q_len,
          .kv_len = given.kv_len,
          .q_block = unless_zero(given.q_block).value_or(defaults.q_block),
          .kv_block = unless_zero(given.kv_block).value_or(defaults.kv_block),
          .execution = to_execution(given.execution)};
}

}  // namespace

flexattn_status flexattn_mask_mod_parse(const char* text, const flexattn_capture* captures,
                                        int64_t capture_count, flexattn_mask_mod** mod,
                                        flexattn_error* error) {
  return create(mod, error, [&] {
    return MaskMod::parse(string(text, "text"), to_captures(captures, capture_count));
  });
}

flexattn_status flexattn_mask_mod_print(const flexattn_mask_mod* mod, char** text,
                                        flexattn_error* error) {
  return give(text, error, [&] { return new_string(to_string(deref(mod, "mod").value)); });
}

void flexattn_mask_mod_free(flexattn_mask_mod* mod) { delete mod; }

flexattn_status flexattn_score_mod_parse(const char* text, const flexattn_capture* captures,
                                         int64_t capture_count, flexattn_score_mod** mod,
                                         flexattn_error* error) {
  return create(mod, error, [&] {
    return ScoreMod::parse(string(text, "text"), to_captures(captures, capture_count));
  });
}

flexattn_status flexattn_score_mod_print(const flexattn_score_mod* mod, char** text,
                                         flexattn_error* error) {
  return give(text, error, [&] { return new_string(to_string(deref(mod, "mod").value)); });
}

void flexattn_score_mod_free(flexattn_score_mod* mod) { delete mod; }

flexattn_status flexattn_block_mask_create(const flexattn_mask_mod* mod,
                                           const flexattn_block_mask_options* options,
                                           flexattn_block_mask** mask, flexattn_error* error) {
  return create(mask, error,
                [&] { return BlockMask::create(deref(mod, "mod").value, to_options(options)); });
}

flexattn_status flexattn_block_mask_from_indices(const flexattn_block_indices* indices,
                                                 const flexattn_mask_mod* mod,
                                                 const flexattn_block_mask_options* options,
                                                 flexattn_block_mask** mask,
                                                 flexattn_error* error) {
  return create(mask, error, [&] {
    BlockIndices lists;
    for (const IndexField& field : kIndexFields) {
      lists.*field.cpp = to_tensor(deref(indices, "indices").*field.c, field.name);
    }
    return BlockMask::from_indices(lists, value_or_none(mod, "mod"), to_options(options));
  });
}

flexattn_status flexattn_block_mask_to_indices(const flexattn_block_mask* mask,
                                               flexattn_block_indices* indices,
                                               flexattn_error* error) {
  flexattn_block_indices made{};
  const flexattn_status status = give(indices, error, [&] {
    const BlockIndices lists = deref(mask, "mask").value.to_indices();
    for (const IndexField& field : kIndexFields) {
      made.*field.c = owned(lists.*field.cpp);
    }
    return made;
  });
  if (status != FLEXATTN_OK) {
    flexattn_block_indices_release(&made);
  }
  return status;
}

void flexattn_block_indices_release(flexattn_block_indices* indices) {
  if (indices != nullptr) {
    for (const IndexField& field : kIndexFields) {
      flexattn_tensor_release(&(indices->*field.c));
    }
  }
}

flexattn_status flexattn_block_mask_slice(const flexattn_block_mask* mask, int64_t begin,
                                          int64_t end, flexattn_block_mask** result,
                                          flexattn_error* error) {
  return create(result, error, [&] { return deref(mask, "mask").value.slice(begin, end); });
}

flexattn_status flexattn_block_mask_with_mod(const flexattn_block_mask* mask,
                                             const flexattn_mask_mod* mod,
                                             flexattn_block_mask** result, flexattn_error* error) {
  return create(result, error,
                [&] { return deref(mask, "mask").value.with_mask_mod(value_or_none(mod, "mod")); });
}

flexattn_status flexattn_block_mask_with_live_mod(const flexattn_block_mask* mask,
                                                  const flexattn_mask_mod* mod,
                                                  flexattn_block_mask** result,
                                                  flexattn_error* error) {
  return create(result, error, [&] {
    return deref(mask, "mask").value.with_live_mask_mod(value_or_none(mod, "mod"));
  });
}

flexattn_status flexattn_block_mask_get_info(const flexattn_block_mask* mask,
                                             flexattn_block_mask_info* info,
                                             flexattn_error* error) {
  return call(error, [&] {
    const BlockMask& blocks = deref(mask, "mask").value;
    write(info, "info",
          {.struct_size = 0,
           .batch = blocks.batch().value_or(0),
           .heads = blocks.heads().value_or(0),
           .q_len = blocks.q_len(),
           .kv_len = blocks.kv_len(),
           .q_block = blocks.q_block(),
           .kv_block = blocks.kv_block(),
           .q_blocks = blocks.q_blocks(),
           .kv_blocks = blocks.kv_blocks(),
           .sparsity = blocks.sparsity(),
           .bytes = blocks.bytes()});
  });
}

flexattn_status flexattn_block_mask_block(const flexattn_block_mask* mask, int64_t b, int64_t h,
                                          int64_t q_block, int64_t kv_block, uint32_t* kind,
                                          flexattn_error* error) {
  return give(kind, error, [&] {
    return static_cast<std::uint32_t>(deref(mask, "mask").value.block(b, h, q_block, kv_block));
  });
}

void flexattn_block_mask_free(flexattn_block_mask* mask) { delete mask; }
