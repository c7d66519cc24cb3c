// The steps on attention, its gradients, plans and merging.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "fuzz/steps.h"

namespace flexattn::fuzz {
namespace {

flexattn_tensor maybe(Session& s, std::uint32_t dtype, const Numbers& sizes, Use use) {
  return s.one_in(3) ? s.tensor(dtype, sizes, use) : flexattn_tensor{};
}

const flexattn_tensor* queries(Session& s, const Shape& shape) {
  return s.pointer(s.tensor(shape.dtype, with(shape.rows(), shape.qk_dim)));
}

const flexattn_tensor* output(Session& s, const Shape& shape) {
  return s.pointer(s.tensor(s.pick<std::uint32_t>({shape.dtype, FLEXATTN_F32}),
                            with(shape.rows(), shape.v_dim), Use::output));
}

// As many as there are batch entries, unless those are too many to store.
flexattn_tensor per_entry(Session& s, const Shape& shape, std::int64_t value) {
  return s.integers(Numbers(std::clamp<std::int64_t>(shape.batch, 0, 4), value));
}

const flexattn_gradients* gradients(Session& s, const Shape& shape, std::uint32_t out_dtype,
                                    const flexattn_attention_options& options) {
  flexattn_gradients given{};
  const int wanted = s.byte();
  const auto of = [&](int bit, const Numbers& sizes) {
    return (wanted & bit) == 0
               ? s.tensor((wanted & 8) != 0 ? std::uint32_t{FLEXATTN_F32} : shape.dtype, sizes,
                          Use::output)
               : flexattn_tensor{};
  };
  given.out = s.tensor(out_dtype, with(shape.rows(), shape.v_dim));
  given.lse = maybe(s, FLEXATTN_F32, shape.rows(), Use::input);
  given.q = of(1, with(shape.rows(), shape.qk_dim));
  given.k = of(2, with(shape.keys(), shape.qk_dim));
  given.v = of(4, with(shape.keys(), shape.v_dim));
  if (options.sinks.data != nullptr) {
    given.sinks = of(16, {shape.heads});
  }
  if (options.score_mod != nullptr) {
    const auto captures = captures_of(s, s.score_tables, Use::output);
    given.captures = s.array(captures);
    given.capture_count = s.length_of(captures.size());
  }
  return s.tagged(given);
}

// Only for a tensor that no twist has made too large.
std::vector<float> values_of(const flexattn_tensor& tensor, flexattn_tensor& view) {
  std::vector<float> values(std::accumulate(tensor.sizes, tensor.sizes + tensor.rank,
                                            std::int64_t{1}, std::multiplies()));
  view = {};
  view.data = values.data();
  view.dtype = FLEXATTN_F32;
  view.rank = tensor.rank;
  std::ranges::copy(tensor.sizes, view.sizes);
  expect(flexattn_tensor_copy(&tensor, &view, nullptr) == FLEXATTN_OK, "a copy failed");
  return values;
}

// Values are at most 1, so this catches a wrong key or stride, and leaves rounding to other tests.
void compare_with_reference(const flexattn_tensor* q, const flexattn_key_values& kv,
                            const flexattn_tensor* out, flexattn_attention_options options) {
  flexattn_tensor view;
  const std::vector<float> found = values_of(*out, view);
  const std::vector<float> expected = values_of(*out, view);
  flexattn_execution execution{};
  execution.struct_size = sizeof(execution);
  execution.backend = FLEXATTN_BACKEND_REFERENCE;
  execution.threads = 1;
  options.struct_size = sizeof(options);
  options.execution = &execution;
  flexattn_error error{};
  const flexattn_status status = flexattn_attention(q, &kv.k, &kv.v, &view, &options, &error);
  expect(status == FLEXATTN_OK, "the reference backend refuses a call:", error.message);
  expect(
      std::ranges::equal(found, expected, [](float x, float y) { return std::abs(x - y) < 0.03; }),
      "attention differs from the reference");
}

Numbers starts_of(const Numbers& lengths) {
  Numbers starts(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), starts.begin() + 1);
  return starts;
}

// Also sets the shape's lengths.
flexattn_ragged_batch choose_batch(Session& s, Shape& shape) {
  shape.ragged = true;
  shape.batch = s.between(1, 3);
  Numbers q_lens;
  Numbers kv_lens;
  for (std::int64_t request = 0; request < shape.batch; ++request) {
    q_lens.push_back(s.pick({1, 1, 0, 2, 4, 30}));
    kv_lens.push_back(q_lens.back() +
                      (q_lens.back() == 1 && s.one_in(32) ? 1700 : s.pick({0, 1, 9, 33, 140})));
  }
  flexattn_ragged_batch batch{};
  batch.q_starts = s.integers(starts_of(q_lens));
  shape.q_len = starts_of(q_lens).back();
  if (s.one_in(2)) {
    shape.kv_len = starts_of(kv_lens).back();
    batch.kv_starts = s.integers(starts_of(kv_lens));
  } else {
    make_paged(s, shape);
    const std::int64_t columns = *std::ranges::max_element(kv_lens) / shape.page_size + 1;
    Numbers pages(shape.batch * columns);
    for (std::int64_t i = 0; i < std::ssize(pages); ++i) {
      // Requests share their first pages.
      pages[i] = (i % columns < 5 ? i % columns : i) % shape.kv_len;
    }
    batch.kv_lens = s.integers(kv_lens);
    batch.page_table = s.integers(pages, {shape.batch, columns});
    batch.share_prefixes = s.uint64(s.between(0, 1));
  }
  batch.window = s.number(s.pick({0, 0, 1, 12}));
  Numbers parents;
  for (const std::int64_t length : q_lens) {
    for (std::int64_t token = 0; token < length; ++token) {
      parents.push_back((token + 1) / 2 - 1);
    }
  }
  batch.parents = s.one_in(4) ? s.integers(parents) : flexattn_tensor{};
  batch.positions = s.one_in(5) ? s.integers(Numbers(shape.q_len, 11)) : flexattn_tensor{};
  return batch;
}

flexattn_plan* some_plan(Session& s) {
  if (!s.plan) {
    FLEXATTN_MAKE(s, s.plan, plan_create);
  }
  return s.plan.get();
}

}  // namespace

Shape choose_shape(Session& s) {
  Shape shape;
  shape.dtype = shape.kv_dtype = s.float_dtype();
  shape.batch = s.size(s.between(1, 2));
  shape.kv_batch = s.one_in(4) ? 1 : shape.batch;
  shape.kv_heads = s.between(1, 2);
  shape.heads = s.size(shape.kv_heads * s.pick({1, 1, 2, 3}));
  shape.q_len = s.size(s.pick({1, 1, 2, 3, 7, 9, 25, 67}));
  shape.kv_len = s.size(s.pick({1, 2, 5, 8, 17, 33, 70, 130}));
  if (shape.q_len == 1 && s.one_in(16)) {
    shape.kv_len = 1700;  // Enough to be split between work items.
  }
  shape.qk_dim = s.size(s.pick({1, 2, 3, 8, 8, 16, 17, 33}));
  shape.v_dim = s.size(s.one_in(2) ? s.pick({1, 5, 8, 24}) : shape.qk_dim);
  return shape;
}

void make_paged(Session& s, Shape& shape) {
  shape.ragged = true;
  shape.page_size = s.pick({4, 1, 7, 32});
  shape.kv_len = s.between(1, 9);
  shape.kv_dtype = s.pick<std::uint32_t>(
      {shape.dtype, FLEXATTN_F32, FLEXATTN_BF16, FLEXATTN_F16, FLEXATTN_I8, FLEXATTN_FP8_E4M3});
}

flexattn_key_values key_values(Session& s, const Shape& shape, Use use) {
  flexattn_key_values kv{};
  kv.k = s.tensor(shape.kv_dtype, with(shape.keys(), shape.qk_dim), use);
  const bool latent =
      shape.v_dim >= 0 && kv.k.rank == 4 && shape.v_dim == kv.k.sizes[3] && s.one_in(4);
  kv.v = latent ? kv.k : s.tensor(shape.kv_dtype, with(shape.keys(), shape.v_dim), use);
  if ((shape.kv_dtype > FLEXATTN_F16) != s.twist()) {
    kv.k_scales = s.tensor(FLEXATTN_F32, shape.keys(), use);
    kv.v_scales = latent ? kv.k_scales : s.tensor(FLEXATTN_F32, shape.keys(), use);
  }
  return kv;
}

flexattn_attention_options attention_options(Session& s, const Shape& shape) {
  flexattn_attention_options options{};
  if (s.one_in(2)) {
    if (!s.score_mod) {
      make_score_mod(s);
    }
    options.score_mod = s.score_mod.get();
  }
  const int masks = s.twist() ? 3 : s.byte() % 3;
  if ((masks & 1) != 0) {
    if (!s.mask_mod) {
      make_mask_mod(s);
    }
    options.mask_mod = s.mask_mod.get();
  }
  const bool placed = !shape.ragged && s.one_in(3);
  if ((masks & 2) != 0) {
    if (!s.block_mask) {
      const bool covers = placed || shape.ragged;
      make_block_mask(s, shape.batch, covers ? 8 : shape.heads, covers ? 180 : shape.q_len,
                      covers ? 180 : shape.kv_len);
    }
    options.block_mask = s.block_mask.get();
  }
  if (placed || s.twist()) {
    options.q_offset = s.number(s.between(0, 20));
    options.kv_offset = s.number(s.between(0, 20));
    options.head_offset = s.number(s.between(0, 1));
    options.q_offsets = s.one_in(2) ? per_entry(s, shape, 3) : flexattn_tensor{};
    options.kv_lens = s.one_in(2) ? per_entry(s, shape, shape.kv_len / 2) : flexattn_tensor{};
  }
  options.given = s.uint64(placed ? FLEXATTN_GIVEN_Q_OFFSET : 0);
  options.scale = s.real(s.pick({0.0, 0.25}));
  options.sinks = maybe(s, FLEXATTN_F32, {shape.heads}, Use::input);
  options.lse = s.one_in(3) ? flexattn_tensor{} : s.tensor(FLEXATTN_F32, shape.rows(), Use::output);
  options.max_scores = maybe(s, FLEXATTN_F32, shape.rows(), Use::output);
  options.status = s.twist() ? s.tensor(FLEXATTN_I32, {1}, Use::output) : flexattn_tensor{};
  options.execution = s.execution(s.one_in(16) ? FLEXATTN_BACKEND_REFERENCE : 0);
  return options;
}

void attend_dense(Session& s) {
  const int form = s.byte() % 4;
  const Shape shape = choose_shape(s);
  const flexattn_tensor* q = queries(s, shape);
  const flexattn_key_values kv = key_values(s, shape);
  const flexattn_tensor* k = s.pointer(kv.k);
  const flexattn_tensor* v = s.pointer(kv.v);
  const flexattn_tensor* out = output(s, shape);
  const flexattn_attention_options options = attention_options(s, shape);
  const flexattn_attention_options* given = s.tagged(options);
  if (form == 3) {
    s.planned = shape;
    FLEXATTN_CALL(s, plan_prepare, some_plan(s), q, k, v, given);
    run_plan(s);
    return;
  }
  const bool worked = FLEXATTN_CALL(s, attention, q, k, v, out, given);
  if (form == 2) {
    FLEXATTN_CALL(s, attention_backward, q, k, v, out, gradients(s, shape, out->dtype, options),
                  given);
  } else if (form == 1 && worked && !s.twisted() && options.score_mod == nullptr) {
    compare_with_reference(q, kv, out, options);
  }
}

void attend_ragged(Session& s) {
  const int form = s.byte() % 3;
  Shape shape = choose_shape(s);
  const flexattn_ragged_batch* batch = s.tagged(choose_batch(s, shape));
  const flexattn_tensor* q = queries(s, shape);
  const flexattn_key_values* kv = s.tagged(key_values(s, shape));
  const flexattn_tensor* out = output(s, shape);
  const flexattn_attention_options options = attention_options(s, shape);
  const flexattn_attention_options* given = s.tagged(options);
  if (form == 2) {
    s.planned = shape;
    FLEXATTN_CALL(s, plan_prepare_ragged, some_plan(s), q, kv, batch, given);
    run_plan(s);
    return;
  }
  FLEXATTN_CALL(s, attention_ragged, q, kv, out, batch, given);
  if (form == 1) {
    FLEXATTN_CALL(s, attention_backward_ragged, q, kv, out, batch,
                  gradients(s, shape, out->dtype, options), given);
  }
}

void run_plan(Session& s) {
  const flexattn_plan* plan = some_plan(s);
  const Shape& shape = s.planned;
  flexattn_run_options options{};
  if (auto* info = s.tagged(flexattn_plan_info{}, Use::output);
      FLEXATTN_CALL(s, plan_get_info, plan, info) && !s.one_in(3)) {
    s.memory(Caller::untagged(info).workspace_bytes, options.workspace, options.workspace_bytes);
  }
  if (s.one_in(3)) {
    const auto captures = captures_of(s, s.score_tables, Use::input);
    options.captures = s.array(captures);
    options.capture_count = s.length_of(captures.size());
  }
  options.given = s.uint64(0);
  options.scale = s.real(0);
  options.sinks = maybe(s, FLEXATTN_BF16, {shape.heads}, Use::input);
  options.lse = maybe(s, FLEXATTN_F32, shape.rows(), Use::output);
  options.max_scores = maybe(s, FLEXATTN_F32, shape.rows(), Use::output);
  const flexattn_tensor* q = queries(s, shape);
  const flexattn_key_values kv = key_values(s, shape);
  const flexattn_tensor* out = output(s, shape);
  const flexattn_run_options* given = s.tagged(options);
  if (shape.ragged != s.twist()) {
    FLEXATTN_CALL(s, plan_run_ragged, plan, q, s.tagged(kv), out, given);
  } else {
    FLEXATTN_CALL(s, plan_run, plan, q, s.pointer(kv.k), s.pointer(kv.v), out, given);
  }
  if (s.one_in(4)) {
    FLEXATTN_CALL(s, plan_check_status, plan, s.int32(s.between(0, 3)));
    if (FLEXATTN_MAKE(s, s.string, plan_explain, plan)) {
      s.read_string();
    }
  }
}

void merge(Session& s) {
  Shape shape = choose_shape(s);
  shape.ragged = s.one_in(2);
  std::vector<flexattn_attention_state> parts(s.pick({2, 1, 0, 3}));
  for (flexattn_attention_state& part : parts) {
    part = {s.tensor(FLEXATTN_F32, with(shape.rows(), shape.v_dim), Use::output),
            s.tensor(FLEXATTN_F32, shape.rows(), Use::output)};
  }
  const bool in_place = !parts.empty() && s.one_in(3);
  if (!parts.empty() && s.one_in(8)) {
    parts.resize(17, flexattn_attention_state(parts.back()));
  }
  flexattn_merge_options options{};
  options.execution = s.execution();
  options.sinks = maybe(s, FLEXATTN_F16, {shape.heads}, Use::input);
  options.lse = in_place ? parts[0].lse : maybe(s, FLEXATTN_F32, shape.rows(), Use::output);
  const flexattn_tensor* out = in_place ? s.pointer(parts[0].out) : output(s, shape);
  const flexattn_merge_options* given = s.tagged(options);
  FLEXATTN_CALL(s, merge_states, s.array(parts), s.length_of(parts.size()), out, given);
}

}  // namespace flexattn::fuzz
