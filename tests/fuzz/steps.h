#pragma once

// The steps that an input of the C API's target is a list of. Each makes the handles that it lacks.

#include "fuzz/caller.h"

namespace flexattn::fuzz {

// Of an attention call. A ragged one has `q_len` tokens and `kv_len` packed keys or pages.
struct Shape {
  bool ragged = false;
  std::int64_t batch = 1;
  std::int64_t kv_batch = 1;
  std::int64_t heads = 1;
  std::int64_t kv_heads = 1;
  std::int64_t q_len = 1;
  std::int64_t kv_len = 1;
  std::int64_t qk_dim = 1;
  std::int64_t v_dim = 1;
  std::int64_t page_size = 0;
  std::uint32_t dtype = FLEXATTN_F32;
  std::uint32_t kv_dtype = FLEXATTN_F32;

  // Of q, out and lse, without the head size.
  Numbers rows() const { return ragged ? Numbers{q_len, heads} : Numbers{batch, heads, q_len}; }
  // Of k, v and their scales, likewise.
  Numbers keys() const {
    return !ragged         ? Numbers{kv_batch, kv_heads, kv_len}
           : page_size > 0 ? Numbers{kv_len, kv_heads, page_size}
                           : Numbers{kv_len, kv_heads};
  }
};

inline Numbers with(Numbers sizes, std::int64_t last) {
  sizes.push_back(last);
  return sizes;
}

// A table that mods read.
struct Table {
  const char* name;
  std::uint32_t dtype;
  Numbers sizes;
};

// A step replaces or frees a handle while others still use it.
struct Session : Caller {
  using Caller::Caller;

  Handle<flexattn_mask_mod, flexattn_mask_mod_free> mask_mod;
  Handle<flexattn_score_mod, flexattn_score_mod_free> score_mod;
  std::vector<Table> score_tables;
  Handle<flexattn_block_mask, flexattn_block_mask_free> block_mask;
  Handle<flexattn_plan, flexattn_plan_free> plan;
  Shape planned;
  Handle<flexattn_cache, flexattn_cache_free> cache;
  std::vector<flexattn_sequence> sequences;
  Handle<flexattn_weight, flexattn_weight_free> weight;
  Handle<flexattn_constants, flexattn_constants_free> constants;

  // Takes a string from a call, and reads all of it.
  Handle<char, flexattn_string_free> string;
  void read_string() const { expect(std::strlen(string.get()) > 0, "an empty string"); }
};

// Reads all of a tensor that a call made, and releases it.
void consume(flexattn_tensor* made);

// masks.cc
void make_mask_mod(Session& s);
void make_score_mod(Session& s);
void make_block_mask(Session& s, std::int64_t batch, std::int64_t heads, std::int64_t q_len,
                     std::int64_t kv_len);
void use_block_mask(Session& s);
std::vector<flexattn_capture> captures_of(Session& s, const std::vector<Table>& tables, Use use);

// attention.cc
Shape choose_shape(Session& s);
void make_paged(Session& s, Shape& shape);
flexattn_key_values key_values(Session& s, const Shape& shape, Use use = Use::input);
flexattn_attention_options attention_options(Session& s, const Shape& shape);
void attend_dense(Session& s);
void attend_ragged(Session& s);
void run_plan(Session& s);
void merge(Session& s);

// cache.cc
void move_slots(Session& s);
void step_cache(Session& s);
void edit_cache(Session& s);

// weights.cc
void freeze_weight(Session& s);
void use_weight(Session& s);
void prune(Session& s);
void edit_constants(Session& s);
void freeze_constants(Session& s);

}  // namespace flexattn::fuzz
