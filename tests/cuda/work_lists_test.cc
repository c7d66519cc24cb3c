// The kernels' shapes and work lists, against brute force. It needs no GPU.

#include "cuda/work_lists.h"

#include <gtest/gtest.h>

#include <map>
#include <tuple>

#include "cuda/codegen.h"
#include "cuda/kernels.h"
#include "dispatch/ragged_batch.h"
#include "plan/ragged.h"
#include "support/errors.h"

namespace flexattn::test {
namespace {

namespace kernel = cuda::kernel;

// Each as a mod and as C++.
struct Mask {
  const char* text;
  bool (*shows)(Int b, Int h, Int q, Int kv);
};

constexpr Mask kMasks[] = {
    {nullptr, [](Int, Int, Int, Int) { return true; }},
    {"q >= kv", [](Int, Int, Int q, Int kv) { return q >= kv; }},
    {"(kv < 3) | (q - kv < 200 * (1 + b))",
     [](Int b, Int, Int q, Int kv) { return kv < 3 || q - kv < 200 * (1 + b); }},
    {"kv // 256 == h", [](Int, Int h, Int, Int kv) { return kv / 256 == h; }}};

struct Listed {
  Listed(const Batch& batch, const cuda::Tiling& tiling) {
    const Call call(batch, {.page_size = 0});
    plan::describe_ragged(call.q, call.kv, call.ragged, call.options, problem);
    lists = cuda::list_work(problem, tiling);
  }

  plan::Problem problem;
  cuda::WorkLists lists;
};

// What the lists say of one row: its parts, and each tile's checks.
struct RowLists {
  std::vector<int> parts;
  std::map<Int, int> checks;
};

std::map<std::tuple<Int, Int, Int>, RowLists> rows_of(const cuda::WorkLists& lists, Int group,
                                                      Int keys) {
  std::map<std::tuple<Int, Int, Int>, RowLists> found;
  for (const kernel::Work& work : lists.works) {
    const kernel::Band& band = lists.bands[work.band];
    EXPECT_LT(band.first_stretch, band.end_stretch);
    EXPECT_EQ(work.head / group, (work.head + band.heads - 1) / group);
    for (int index = 0; index < band.rows; ++index) {
      RowLists& row =
          found[{work.request, work.head + index % band.heads, band.token + index / band.heads}];
      row.parts.push_back(band.part);
      for (int at = band.first_stretch; at < band.end_stretch; ++at) {
        const kernel::Stretch& stretch = lists.stretches[at];
        for (Int tile = stretch.begin; tile < stretch.end && stretch.checks != kernel::kHidden;
             ++tile) {
          int checks = stretch.checks;
          if ((checks & kernel::kMarked) != 0) {
            const kernel::Mark& mark =
                lists.marks.at(checks / kernel::kMarkStep + tile - stretch.begin);
            EXPECT_EQ(lists.works[mark.work].band, work.band);
            EXPECT_EQ(mark.tile.key, tile * keys);
            checks = mark.tile.checks;
          }
          EXPECT_TRUE(row.checks.emplace(tile, checks).second) << "twice: " << tile;
        }
      }
    }
  }
  return found;
}

TEST(WorkLists, EveryVisiblePairIsListedOnceAndEveryHiddenOneIsChecked) {
  for (std::uint64_t seed = 0; seed < 48; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Int group = random.pick({1, 3, 70});
    const Int kv_heads = group == 70 ? 1 : 2;
    const Lengths few = {random.between(1, 3), random.between(0, 1500)};
    const Lengths many = {random.between(1, group == 70 ? 2 : 150), random.between(150, 400)};
    Batch batch({.heads = group * kv_heads, .kv_heads = kv_heads, .qk_dim = 1},
                {few, few, {}, many});
    const Mask& mask = kMasks[seed % 4];
    if (mask.text != nullptr && seed % 8 < 4 && few.q_len <= few.kv_len) {
      batch.options.block_mask = BlockMask::create(
          MaskMod::parse(mask.text),
          {4, batch.model.heads, 1500, 1500, random.pick({100, 128}), random.pick({50, 256})});
    } else if (mask.text != nullptr) {
      batch.options.mask_mod = MaskMod::parse(mask.text);
    }
    batch.window = random.pick<std::optional<Int>>({std::nullopt, 1, 128, 333});
    const cuda::Tiling tiling = {random.pick({64, 128}), random.pick({32, 128}), 64, 8, 1 << 12};
    const Listed listed(batch, tiling);

    auto found = rows_of(listed.lists, group, tiling.keys);
    EXPECT_EQ(std::ssize(found), (2 * few.q_len + many.q_len) * batch.model.heads);
    for (auto& [at, row] : found) {
      const auto [b, h, token] = at;
      const Sequence& sequence = batch.sequences[b];
      std::ranges::sort(row.parts);
      std::vector<int> every(listed.lists.requests[b].parts);
      std::iota(every.begin(), every.end(), 0);
      ASSERT_EQ(row.parts, every);
      const Int q = sequence.position(token);
      for (Int kv = 0; kv < round_up(sequence.kv_len, tiling.keys); ++kv) {
        const bool inside = kv < sequence.kv_len && (!batch.window || q - kv < *batch.window);
        const bool shown = mask.shows(b, h, q, kv);
        const auto tile = row.checks.find(kv / tiling.keys);
        const bool right = tile == row.checks.end() ? !(inside && shown)
                           : !inside                ? (tile->second & kernel::kClip) != 0
                                                    : shown || (tile->second & kernel::kAsk) != 0;
        ASSERT_TRUE(right) << "request " << b << ", head " << h << ", " << q << " x " << kv;
      }
    }
  }
}

TEST(WorkLists, FullTilesSkipTheMaskAndTheLongestStartFirst) {
  const Batch batch({.heads = 2, .kv_heads = 1, .qk_dim = 1}, {{1024, 1024}},
                    {.mask_mod = masks::causal()});
  const cuda::WorkLists lists = Listed(batch, {128, 128, 64, 8, 1 << 20}).lists;
  EXPECT_EQ(lists.counts.tiles, 2 * 36);
  EXPECT_EQ(lists.counts.checked_tiles, 2 * 8);
  ASSERT_EQ(lists.works.size(), 16);
  for (int index = 0; index < 16; ++index) {
    EXPECT_EQ(lists.bands[lists.works[index].band].token, (7 - index / 2) * 128);
  }
}

TEST(WorkLists, OnlyTilesThatAreTheSameManyTimesAreMarked) {
  const auto marks = [](const char* mask, Int heads) {
    const Batch batch({.heads = heads, .kv_heads = 1, .qk_dim = 1},
                      std::vector<Lengths>(4, {512, 512}), {.mask_mod = MaskMod::parse(mask)});
    return Listed(batch, {128, 128, 64, 4, 1 << 20}).lists.counts.marks;
  };
  EXPECT_EQ(marks("q >= kv", 4), 4);
  EXPECT_EQ(marks("q >= kv + b", 4), 4 * 4 + 2 * 3);
  EXPECT_EQ(marks("q >= kv + b", 2), 0);
  EXPECT_EQ(marks("q >= kv + h", 2), 2 * 4);
  EXPECT_EQ(marks("q >= kv + b + h", 4), 0);
}

TEST(WorkLists, KeysAreSplitByTheRequestAlone) {
  const auto cuts = [](const std::vector<Lengths>& lengths, Int multiprocessors) {
    const cuda::WorkLists lists =
        Listed(Batch({.qk_dim = 1}, lengths), {128, 128, 64, multiprocessors, 1 << 20}).lists;
    std::map<int, int> first_tiles;
    for (const kernel::Work& work : lists.works) {
      if (const kernel::Band& band = lists.bands[work.band]; work.request == 0) {
        first_tiles[band.part] = lists.stretches[band.first_stretch].begin;
      }
    }
    return first_tiles;
  };
  EXPECT_GT(cuts({{2, 5000}}, 132).size(), 4);
  EXPECT_EQ(cuts({{2, 5000}}, 132), cuts({{2, 5000}, {1, 9000}, {300, 300}}, 20));
  EXPECT_EQ(cuts({{1, 200000}}, 132).size(), 121);
}

TEST(KernelShapes, FitTheirGpusAtEveryHeadSize) {
  const cuda::DeviceProperties ampere = {"A10", 86, 72, 99 << 10};
  const cuda::DeviceProperties hopper = {"H100", 90, 132, 227 << 10};
  plan::Problem problem;
  for (const DType dtype : kDTypes) {
    problem.dtype = problem.k_dtype = dtype;
    for (problem.qk_dim = 0; problem.qk_dim < 1100; problem.qk_dim += 8) {
      for (const Int v_dim : {0, 64, 128, 200, 512, 65536}) {
        problem.v_dim = v_dim;
        for (const cuda::DeviceProperties& gpu : {ampere, hopper}) {
          const cuda::KernelShape shape = cuda::choose_kernel(problem, gpu, CudaKernel::automatic);
          ASSERT_LE(shape.shared_bytes(), gpu.shared_bytes_per_block);
          if (gpu.capability != 90 || dtype == DType::f32 || problem.qk_dim <= 576) {
            ASSERT_EQ(shape.kernel == CudaKernel::hopper,
                      gpu.capability == 90 && dtype != DType::f32);
          }
        }
      }
    }
  }
  EXPECT_TRUE(fails_with(ErrorCode::unsupported, {"hopper", "A10", "8.6"},
                         [&] { cuda::choose_kernel(problem, ampere, CudaKernel::hopper); }));
}

// Spills or serialized products would leave Hopper's results right, and its kernel much slower.
TEST(KernelShapes, CompileForAmpereAndCleanlyForHopper) {
  for (const auto& [capability, storage] : {std::pair(90, DType::bf16), {80, DType::fp8_e4m3}}) {
    plan::Problem problem;
    problem.dtype = DType::bf16;
    problem.k_dtype = storage;
    problem.qk_dim = problem.v_dim = 128;
    problem.page_size = 16;
    problem.mask_mod = masks::causal();
    const expr::Box box = {{0, 1}, {0, 1}, {0, 4096}, {0, 4096}};
    cuda::Source source = cuda::kernel_source(
        problem,
        cuda::choose_kernel(problem, {"", capability, 1, 227 << 10}, CudaKernel::automatic),
        capability,
        {cuda::generate({cuda::ModKind::score}).text +
         cuda::generate({cuda::ModKind::mask, problem.mask_graph(), {}, box}).text});
    source.options = {"--ptxas-options=-v", "--ptxas-options=--warn-on-spills"};
    const std::string log = cuda::compile(source)->log();
    EXPECT_NE(log.find("registers"), std::string::npos) << log;
    for (const char* word : {"warning", "serialized", "injected"}) {
      EXPECT_TRUE(capability != 90 || log.find(word) == std::string::npos) << log;
    }
  }
}

TEST(WorkLists, DecodeTakesFewRowsAndWholeRequestsIfTheyFillTheGpuEvenly) {
  const auto counts_of = [](const std::vector<Lengths>& lengths, cuda::Takes takes) {
    const Batch batch({DType::bf16, DType::bf16, 4, 1, 1}, lengths, {});
    return Listed(batch, {.rows = 16,
                          .keys = 32,
                          .columns = 32,
                          .multiprocessors = 4,
                          .cache_bytes = 1 << 20,
                          .takes = takes,
                          .resident_blocks = 2})
        .lists.counts;
  };
  std::vector<Lengths> lengths(6, {4, 600});
  const cuda::WorkCounts even = counts_of(lengths, cuda::Takes::few_rows);
  EXPECT_TRUE(even.whole && even.works == 6 && even.partial_slots == 0);
  lengths[0] = {1, 1200};
  const cuda::WorkCounts uneven = counts_of(lengths, cuda::Takes::few_rows);
  EXPECT_TRUE(!uneven.whole && uneven.split_requests == 6);
  lengths[1] = {5, 600};
  EXPECT_EQ(counts_of(lengths, cuda::Takes::few_rows).split_requests, 5);
  EXPECT_EQ(counts_of(lengths, cuda::Takes::many_rows).split_requests, 1);
}

}  // namespace
}  // namespace flexattn::test
