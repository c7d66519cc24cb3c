#include "support/random_problem.h"

#include <utility>

#include "core/math.h"
#include "support/random_mod.h"

namespace flexattn::test {
namespace {

Shape random_shape(Random& random) {
  Shape shape = {.batch = random.between(1, 3), .kv_heads = random.between(1, 2)};
  shape.heads = shape.kv_heads * random.pick({1, 1, 2, 3, 5});
  shape.q_len = random.between(1, random.pick({1, 8, 70, 200}));
  const std::int64_t rows = shape.batch * shape.heads * shape.q_len;
  shape.kv_len = random.between(
      1, std::min<std::int64_t>(random.pick({20, 300, 300, 7000}), 20 + 150000 / rows));
  shape.qk_dim = random.pick<std::int64_t>({random.between(1, 40), 16, 64});
  shape.v_dim = random.one_in(2) ? shape.qk_dim : random.between(1, 70);
  shape.shared_kv = random.one_in(5);
  return shape;
}

}  // namespace

Problem random_problem(std::uint64_t seed) {
  Random random(seed);
  const Shape shape = random_shape(random);
  return random_problem(seed, shape, random);
}

Problem random_problem(std::uint64_t seed, const Shape& shape, Random& random) {
  const DType dtype = kDTypes[seed % kDTypes.size()];
  Problem problem(dtype, shape, {}, seed);
  problem.score_size.for_any_input = true;
  for (Tensor* input : {&problem.q, &problem.k, &problem.v}) {
    *input = guarded_copy(*input, dtype, random.pick(kLayouts));
  }
  problem.out_layout = random.pick(kLayouts);
  problem.out_dtype = random.pick({dtype, DType::f32});

  AttentionOptions& options = problem.options;
  const auto per_entry = [&](std::int64_t most) {
    return tabulate(random.pick({DType::i32, DType::i64}), {shape.batch},
                    [&](const Dims& /*index*/) { return random.between(0, most); });
  };
  BlockMaskOptions extent = {shape.batch, shape.heads, shape.q_len, shape.kv_len};
  if (random.one_in(3)) {
    extent.q_len += options.q_offset.emplace(random.between(0, shape.kv_len));
  }
  if (random.one_in(4)) {
    options.q_offsets = per_entry(150);
    extent.q_len += 150;
  }
  if (random.one_in(4)) {
    extent.kv_len += options.kv_offset.emplace(random.between(0, 150));
  }
  if (random.one_in(4)) {
    *extent.heads += options.head_offset.emplace(random.between(0, 3));
  }
  if (random.one_in(3)) {
    options.kv_lens = per_entry(shape.kv_len);
  }
  if (random.one_in(3)) {
    options.sinks = random_tensor(random.pick({dtype, DType::f32}), {shape.heads}, seed, 3);
  }
  if (random.one_in(4)) {
    options.scale = random.bell() / 2;
  }
  RandomMods mods(seed, {.batch = shape.batch,
                         .heads = *extent.heads,
                         .q_len = extent.q_len,
                         .kv_len = extent.kv_len,
                         .depth = random.pick({1, 2, 3})});
  options.score_mod = random.one_in(3) ? ScoreMod() : mods.score();
  options.mask_mod = random.one_in(5) ? MaskMod() : mods.mask();
  if (options.mask_mod.defined() && random.one_in(2)) {
    extent.q_block = random.pick<std::int64_t>({16, 64, 128, 256, random.between(16, 300)});
    extent.kv_block = random.pick<std::int64_t>({16, 64, 128, 256, random.between(16, 300)});
    options.block_mask = BlockMask::create(std::exchange(options.mask_mod, {}), extent);
  }
  return problem;
}

void add_random_selection(AttentionOptions& options, Dims q_sizes, std::int64_t kv_heads,
                          const std::function<std::int64_t(std::int64_t)>& keys_of,
                          std::uint64_t seed) {
  Random random(seed + 19);
  const std::int64_t block = random.pick<std::int64_t>({1, 1, 16, 32, 64, random.between(2, 300)});
  q_sizes[1] = random.pick<std::int64_t>({1, kv_heads, q_sizes[1]});
  q_sizes[q_sizes.size() - 1] = random.between(0, 4 + random.pick({0, 0, 300}) / block);
  options.selected_block = block;
  options.selected = tabulate(random.pick({DType::i32, DType::i64}), q_sizes, [&](const Dims& at) {
    return random.between(-1, ceil_div(keys_of(at[0]), block) - 1);
  });
  options.selected =
      guarded_copy(options.selected, options.selected.dtype(), random.pick(kLayouts));
}

}  // namespace flexattn::test
