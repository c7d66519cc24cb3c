// Stored types other than the queries', through the C API.

#include <vector>

#include "capi/helpers.h"

namespace flexattn::test {
namespace {

constexpr Shape kBlockShape{
    .heads = 4, .kv_heads = 2, .q_len = 40, .kv_len = 40, .qk_dim = 64, .v_dim = 32};

TEST(CApi, SelectedBlocksOfStoredKeys) {
  Problem p(DType::f32, kBlockShape, {.selected_block = 16});
  p.k = p.k.to(DType::q8_0);
  p.options.selected =
      tabulate(DType::i32, {1, 2, 40, 1}, [](const Dims& at) { return (at[1] + at[2]) % 3; });
  const Outputs outputs(p);
  const View selected(p.options.selected);
  Options options = writing(outputs);
  options.selected = selected;
  options.selected_block = 16;
  OK(attend, p, outputs, &options);
  EXPECT_TRUE(Oracle(p).accepts(outputs));
  options.selected_block = 20;
  INVALID("selected[", attend, p, outputs, &options);
}

TEST(CApi, DenseAttentionOverBlocks) {
  Problem p(DType::f32, kBlockShape);
  p.k = p.k.to(DType::q8_0);
  p.v = p.v.to(DType::q4_0);
  const Outputs outputs(p);
  Options options = writing(outputs);
  OK(attend, p, outputs, &options);
  EXPECT_TRUE(Oracle(p).accepts(outputs));

  p.q = p.q.to(DType::bf16).to(DType::f32);
  options.products = FLEXATTN_PRODUCTS_BF16;
  OK(attend, p, outputs, &options);
  EXPECT_TRUE(Oracle(p, DType::bf16, DType::q8_0, DType::q4_0).accepts(outputs));
  options.products = 3;
  INVALID("products is 3", attend, p, outputs, &options);

  View k(p.k);
  k.sizes[3] = 48;
  INVALID("multiple of 32", flexattn_attention, View(p.q), k, View(p.v), View(outputs.out),
          nullptr);
}

TEST(CApi, DenseAttentionOverScaledCodes) {
  Problem p(DType::f32, kBlockShape);
  const Tensor codes = p.k.to(DType::i8);
  const Tensor scales = p.v.select(3, 0).to(DType::f32);
  p.k = codes;
  p.options.k_scales = scales;
  const Outputs outputs(p);
  Options options = writing(outputs);
  INVALID("k_scales", attend, p, outputs, &options);
  options.k_scales = View(scales);
  OK(attend, p, outputs, &options);
  EXPECT_TRUE(Oracle(p).accepts(outputs));
}

TEST(CApi, SwapsASequenceOfBlocks) {
  const std::int32_t layer = 0;
  const flexattn_layer_group group{sizeof group, &layer, 1, 2, 0, 0};
  auto options = sized<flexattn_cache_options>();
  options.groups = &group;
  options.group_count = 1;
  options.kv_heads = 2;
  options.qk_dim = 64;
  options.v_dim = 32;
  options.dtype = FLEXATTN_Q8_0;
  options.v_dtype = FLEXATTN_Q4_0;
  options.plain_keys = 1;
  Handle<flexattn_cache, flexattn_cache_free> cache;
  OK(flexattn_cache_create, &options, cache.reset());
  auto info = sized<flexattn_cache_info>();
  OK(flexattn_cache_get_info, cache, &info);
  EXPECT_TRUE(info.dtype == FLEXATTN_Q8_0 && info.v_dtype == FLEXATTN_Q4_0 && info.plain_keys == 1);

  const Problem p(DType::f32, kBlockShape);
  flexattn_append step{0, 40};
  OK(flexattn_cache_add, cache, &step.sequence);
  OK(flexattn_cache_reserve, cache, &step, 1);
  OK(flexattn_cache_write, cache, 0, View(as_ragged(p.k)), View(as_ragged(p.v)), nullptr);
  std::uint64_t bytes = 0;
  OK(flexattn_cache_saved_bytes, cache, step.sequence, &bytes);
  std::vector<std::byte> saved(bytes);
  INVALID("bytes", flexattn_cache_save, cache, step.sequence, saved.data(), bytes - 1);
  OK(flexattn_cache_save, cache, step.sequence, saved.data(), bytes);
  flexattn_sequence restored = 0;
  FAILS(FLEXATTN_CACHE_FULL, "pages", flexattn_cache_restore, cache, saved.data(), bytes,
        &restored);
  OK(flexattn_cache_release, cache, step.sequence);
  OK(flexattn_cache_restore, cache, saved.data(), bytes, &restored);

  const Tensor k = Tensor::empty(DType::f32, {40, 2, 64});
  const Tensor v = Tensor::empty(DType::f32, {40, 2, 32});
  OK(flexattn_cache_read, cache, restored, 0, 0, View(k), View(v), nullptr);
  EXPECT_TRUE(same_bits(k, as_ragged(p.k).to(DType::q8_0).to(DType::f32)));
  EXPECT_TRUE(same_bits(v, as_ragged(p.v).to(DType::q4_0).to(DType::f32)));
}

}  // namespace
}  // namespace flexattn::test
