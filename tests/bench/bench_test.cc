#include <gtest/gtest.h>

#include <set>

#include "bench/attention_case.h"
#include "bench/ceiling_loops.h"
#include "bench/inputs.h"
#include "bench/layer_case.h"
#include "bench/mask_case.h"
#include "bench/measure.h"
#include "bench/paged_case.h"
#include "bench/report.h"
#include "bench/workloads.h"
#include "core/scalar.h"

namespace flexattn::bench {
namespace {

using Int = std::int64_t;

Workload named(const std::string& name) { return select_workloads({&name, 1}).at(0); }

TEST(Visible, MatchesBruteForce) {
  const struct {
    const char* text;
    bool (*sees)(Int b, Int h, Int q, Int kv);
  } masks[] = {
      {"q >= kv", [](Int, Int, Int q, Int kv) { return q >= kv; }},
      {"(q >= kv) & (q - kv < 20)", [](Int, Int, Int q, Int kv) { return q >= kv && q - kv < 20; }},
      {"kv % 3 == 0", [](Int, Int, Int, Int kv) { return kv % 3 == 0; }},
      {"kv < 30 + 40 * b", [](Int b, Int, Int, Int kv) { return kv < 30 + 40 * b; }},
      {"kv // 17 == h", [](Int, Int h, Int, Int kv) { return kv / 17 == h; }},
      {"kv + 9 * h < q + b", [](Int b, Int h, Int q, Int kv) { return kv + 9 * h < q + b; }},
  };
  const Shape shape{.batch = 2, .heads = 6, .kv_heads = 2, .q_len = 45, .kv_len = 101};
  for (const auto& [text, sees] : masks) {
    for (const Int offset : {0, 56}) {
      Int pairs = 0;
      std::set<Int> keys;
      Span range{101, 0};
      for (Int row = 0; row < 2 * 6 * 45; ++row) {
        const Int b = row / 45 / 6;
        const Int h = row / 45 % 6;
        for (Int kv = 0; kv < 101; ++kv) {
          if (sees(b, h, row % 45 + offset, kv)) {
            ++pairs;
            keys.insert((b * 2 + h / 3) * 101 + kv);
            range = hull(range, {kv, kv + 1});
          }
        }
      }
      const BlockMask mask = BlockMask::create(MaskMod::parse(text), {.batch = 2,
                                                                      .heads = 6,
                                                                      .q_len = offset + 45,
                                                                      .kv_len = 101,
                                                                      .q_block = 16,
                                                                      .kv_block = 8});
      EXPECT_EQ(count_visible(mask, shape, offset, {}), (Visible{pairs, std::ssize(keys), range}))
          << text;
    }
  }
}

TEST(Workloads, CountTheirWork) {
  const struct {
    std::string name;
    Int pairs;
    Int dim;
    Int rows_read;
  } cases[] = {
      {"bert", 8 * 12 * 384 * 384, 64, 8 * 12 * 384 * 3},
      {"llama", 32 * 2048 * 2049 / 2, 128, (32 + 2 * 8) * 2048},
      // The tree's tokens have the depths 1, 2, 2, 3, 3, 3, 4 and 4.
      {"verify", 4 * 32 * (8 * 4088 + 22), 128, 4 * (32 * 8 + 2 * 8 * 4096)},
      {"verify-paged", 4 * 32 * (8 * 4088 + 22), 128, 4 * (32 * 8 + 2 * 8 * 4096)},
      {"mixed", 32 * (48000 + 512 * 1536 + 512 * 513 / 2), 128, 32 * 527 + 2 * 8 * (48000 + 2048)},
      {"shared-prefix", 16 * 32 * 8256, 128, 16 * 32 + 2 * 8 * (8192 + 16 * 64)},
  };
  for (const auto& [name, pairs, dim, rows_read] : cases) {
    const Work work = named(name).make_case({})->work();
    EXPECT_EQ(work.flops, 4.0 * dim * pairs) << name;
    EXPECT_EQ(work.bytes, 2 * dim * rows_read) << name;
  }
}

TEST(Workloads, CountStoredBytes) {
  const std::string names[] = {"decode-int8", "decode-mla"};
  const std::vector<Workload> workloads = select_workloads(names);
  EXPECT_EQ(workloads.at(0).make_case({})->work().bytes, 8 * (32 * 256 + 2 * 8 * 8192 * (128 + 4)));
  const Work latent = workloads.at(1).make_case({})->work();
  EXPECT_EQ(latent.bytes, 4 * (16 + 8192) * 576 * 2);
  EXPECT_EQ(latent.flops, 2.0 * (576 + 512) * 4 * 16 * 8192);
}

TEST(Neighbours, ChangeOneThing) {
  const std::pair<const char*, const char*> cases[] = {
      {"llama.len-1", "1, 32/8, 2047 x 2047, 128, bf16; q >= kv"},
      {"llama.dim80", "1, 32/8, 2048 x 2048, 80, bf16; q >= kv"},
      {"llama.group3", "1, 30/10, 2048 x 2048, 128, bf16; q >= kv"},
      {"single-head.group7", "1, 7/1, 2048 x 2048, 128, bf16"},
      {"causal-f32.blhd", "1, 8/8, 2048 x 2048, 64, f32, blhd; q >= kv"},
      {"relative-bias.len+1", "2, 12/12, 1001 x 1001, 64, bf16; score + table[h, kv - q + 1000]"},
      {"decode-gqa.group7", "8, 56/8, 1 x 8192, 128, bf16"},
      {"verify.len+1", "4, 32/8, 8 x 4097, 128, bf16; (kv < 4089) | tree[q, max(kv - 4089, 0)]"},
      {"verify-paged.len-1", "4, 32/8, 8 x 4095, 128, bf16; bf16 pages; a tree"},
      {"decode-int8.dim96", "8, 32/8, 1 x 8192, 96, bf16; i8 pages"},
      {"decode-mqa-paged.group3", "1, 3/1, 1 x 131072, 128, bf16; bf16 pages"},
      {"mixed.len+1",
       "16, 32/8, 1 x 401 + ... + 1 x 6001 + 513 x 2049, 128, bf16; bf16 pages; q >= kv"},
  };
  for (const auto& [name, summary] : cases) {
    EXPECT_EQ(named(name).summary, summary);
  }
}

TEST(Neighbours, FollowTheirWorkloadOnce) {
  const std::string names[] = {"decode-mla.len+1", "linear-1", "decode-mla"};
  std::string order;
  for (const Workload& workload : with_neighbours(select_workloads(names))) {
    order += workload.name + " ";
  }
  EXPECT_EQ(order, "decode-mla decode-mla.len-1 decode-mla.len+1 linear-1 ");
  EXPECT_EQ(named("llama").neighbours.size(), 7);
  EXPECT_EQ(named("mixed").neighbours.size(), 6);
}

TEST(Neighbours, HaveTablesOfTheirShape) {
  const std::pair<const char*, Dims> cases[] = {
      {"relative-bias", {12, 1999}},       {"relative-bias.len+1", {12, 2001}},
      {"relative-bias.group7", {7, 1999}}, {"alibi.group3", {15}},
      {"document.len+1", {4097}},          {"user-mod.len+1", {2001}}};
  for (const auto& [name, sizes] : cases) {
    const std::unique_ptr<Case> subject = named(name).make_case({});
    EXPECT_EQ(dynamic_cast<AttentionCase&>(*subject).tables().at(0).values().sizes(), sizes);
  }
}

TEST(Neighbours, AreReportedAgainstTheirWorkload) {
  const auto result = [](const char* name, double seconds) {
    Result made{named(name), {}, {}};
    made.measurement.work = {.flops = 1, .bytes = 1};
    made.measurement.turns = {{seconds, {1, 1}}};
    return made;
  };
  const Result all[] = {result("bert", 8), result("vit", 2), result("vit.dim80", 4)};
  EXPECT_TRUE(table_row(all[2], all).ends_with("  0.50 of vit\n")) << table_row(all[2], all);
  EXPECT_EQ(table_row(all[1], all).find(" of "), std::string::npos);
  EXPECT_NE(to_json(all, {}).find(R"("relative_fraction": 0.5,)"), std::string::npos);
}

TEST(Inputs, AreUnitNormalForAnyThreadCount) {
  constexpr Int kCount = 300001;
  const Tensor one = normal_copies(DType::bf16, 1, {kCount}, 1, {.threads = 1});
  const Tensor two = normal_copies(DType::bf16, 2, {kCount}, 1, {.threads = 3});
  double moments[5] = {};
  for (Int i = 0; i < kCount; ++i) {
    const double x = one.get({0, i});
    ASSERT_EQ(x, two.get({1, i}));
    moments[1] += x / kCount;
    moments[2] += x * x / kCount;
    moments[4] += x * x * x * x / kCount;
  }
  EXPECT_NEAR(moments[1], 0, 0.01);
  EXPECT_NEAR(moments[2], 1, 0.03);
  EXPECT_NEAR(moments[4], 3, 0.2);
}

TEST(Ceiling, ReadLoopsReadEachWordOnce) {
  const Tensor buffer = normal(DType::f32, {300, 16}, 1);
  const auto* words = static_cast<const std::uint32_t*>(buffer.data());
  for (const Isa isa : system_info().isas) {
    for (const ReadLoop loop : read_loops(isa)) {
      std::uint32_t expected = 0;
      for (Int lines = 0; lines < 300; ++lines) {
        ASSERT_EQ(loop(words, lines), expected) << to_string(isa) << ", " << lines << " lines";
        for (Int i = 0; i < 16; ++i) {
          expected ^= load_as<std::uint32_t>(words, lines * 16 + i);
        }
      }
    }
  }
}

TEST(Measurement, TakesTheSlowerCeiling) {
  Measurement m;
  m.turns = {{.seconds = 4}};
  EXPECT_FALSE(m.ceiling_fraction());
  m.work = {.flops = 100, .bytes = 10};
  Ceilings& ceilings = m.turns[0].ceilings;
  ceilings = {.flops_per_second = 50, .bytes_per_second = 10};
  EXPECT_EQ(m.ceiling_fraction(), 0.5);
  EXPECT_FALSE(m.memory_bound());
  ceilings = {.flops_per_second = 200, .bytes_per_second = 10};
  EXPECT_EQ(m.ceiling_fraction(), 0.25);
  EXPECT_TRUE(m.memory_bound());
  EXPECT_FALSE(m.amx_fraction());
  ceilings = {.flops_per_second = 50, .bytes_per_second = 100, .amx_flops_per_second = 200};
  EXPECT_EQ(m.ceiling_fraction(), 0.5);
  EXPECT_EQ(m.amx_fraction(), 0.125);
}

// The best time and ceiling would give 1/8, and the median ones 1/4.
TEST(Measurement, IsTheMedianOfPairedRatios) {
  Measurement m;
  m.work = {.flops = 1, .bytes = 1};
  m.turns = {{1, {2, 100}}, {2, {8, 100}}, {4, {0.25, 100}}};
  EXPECT_EQ(m.seconds(), 2);
  EXPECT_EQ(m.ceiling_fraction(), 0.5);
}

TEST(Measurement, RotatesUnlessWarm) {
  for (const bool warm : {false, true}) {
    AttentionCase decode({.shape = {1, 2, 2, 1, 100, 64}, .warm = warm}, {});
    const Int bytes = decode.work().bytes;
    const Measurement m = measure(decode, {.seconds = 0, .rotation_bytes = 5 * bytes + 1});
    EXPECT_EQ(m.copies, warm ? 1 : 6);
    EXPECT_TRUE(m.accuracy.passed()) << m.accuracy.error;
  }
}

// Whole copies would take 275 GB.
TEST(Measurement, RotatesThroughANarrowWindowAlone) {
  for (const bool length_major : {false, true}) {
    AttentionCase decode({.shape = {2, 2, 2, 1, 1 << 14, 64},
                          .mask = "(q >= kv) & (q - kv < 3)",
                          .q_offset = 9000,
                          .length_major = length_major},
                         {});
    decode.set_up(1 << 14);
    for (const Int copy : {0, 1, (1 << 14) - 1}) {
      decode.run(copy);
      EXPECT_TRUE(decode.check().passed()) << copy;
    }
  }
}

TEST(Inputs, OverlapOnlyOutsideTheUsedPart) {
  const Tensor copies = overlapping_copies(DType::f32, 3, {2, 10, 4}, 1, {5, 8}, 1, {});
  EXPECT_EQ(copies.sizes(), Dims({3, 2, 10, 4}));
  EXPECT_EQ(copies.strides(), Dims({3 * 4, 16 * 4, 4, 1}));
  for (Int row = 5; row < 8; ++row) {
    EXPECT_EQ(copies.get({2, 1, row, 3}), copies.get({0, 1, row, 3}));
  }
}

TEST(Check, PassesALayerOnlyOnceItHasRun) {
  LayerCase subject({.width = 96, .heads = 2, .dim = 32, .cached_keys = 70}, {});
  EXPECT_EQ(subject.work().bytes, 2 * (96 + 4 * 96 * 64 + 2 * 70 * 64));
  subject.set_up(2);
  EXPECT_FALSE(subject.check().passed());
  subject.run(1);
  EXPECT_TRUE(subject.check().passed()) << subject.check().error;
}

TEST(Check, FindsAWrongOutput) {
  for (const DType dtype : {DType::bf16, DType::f16, DType::f32}) {
    AttentionCase subject({.shape = {2, 4, 2, 70, 90, 32},
                           .mask = "kv <= q + h - b",
                           .score = "score + 0.01 * (h + b) * (kv - q)",
                           .dtype = dtype,
                           .v_dim = 48,
                           .q_offset = 20,
                           .length_major = true},
                          {});
    subject.set_up(2);
    EXPECT_FALSE(subject.check().passed()) << "before any run";
    subject.run(1);
    EXPECT_TRUE(subject.check().passed()) << subject.check().error;
    const Dims last = {1, 3, 69, 47};
    subject.output().set(last, subject.output().get(last) + 0.125);
    EXPECT_FALSE(subject.check().passed()) << subject.check().error;
  }
}

TEST(Check, FindsAWrongPagedOutput) {
  PagedProblem problems[] = {
      {.requests = {{1, 100}, {40, 70}}, .storage = DType::i8, .causal = true},
      {.requests = {{4, 100}, {4, 70}}, .latent_dim = 48, .parents = {-1, 0, 0, 1}},
      {.requests = {{1, 100}, {1, 70}}, .storage = DType::fp8_e4m3, .shared_keys = 64}};
  for (PagedProblem& problem : problems) {
    problem.heads = 16;
    problem.kv_heads = 2;
    problem.dim = 64;
    SCOPED_TRACE(to_string(problem));
    PagedCase subject(problem, {});
    subject.set_up(2);
    EXPECT_FALSE(subject.check().passed()) << "before any run";
    subject.run(1);
    EXPECT_TRUE(subject.check().passed()) << subject.check().error;
    const Dims last = {subject.output().size(0) - 1, 15, 47};
    subject.output().set(last, subject.output().get(last) + 0.125);
    EXPECT_FALSE(subject.check().passed()) << subject.check().error;
  }
}

TEST(Check, FindsWrongBlocks) {
  const MaskMod window = MaskMod::parse("(q >= kv) & (q - kv < 64)");
  const BlockMaskOptions options{.q_len = 1000, .kv_len = 1000, .q_block = 16, .kv_block = 16};
  EXPECT_EQ(wrong_block_share(BlockMask::create(window, options), window, {}), 0);
  for (const char* other : {"(q >= kv) & (q - kv < 80)", "q >= kv", "kv < 0"}) {
    EXPECT_GT(wrong_block_share(BlockMask::create(MaskMod::parse(other), options), window, {}), 0);
  }
}

}  // namespace
}  // namespace flexattn::bench
