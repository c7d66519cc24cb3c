#include <gtest/gtest.h>

#include <memory>
#include <string>
#include <vector>

#include "flexattn/flexattn.h"
#include "io/scratch_folder.h"
#include "support/allocations.h"
#include "support/errors.h"
#include "support/random.h"

namespace flexattn {
namespace {

using Int = std::int64_t;
using Names = std::vector<std::string>;
using Requests = std::vector<FreezeRequest>;
using test::is_refused;

// Small integers, so that every product and sum is exact.
Tensor integers(const Dims& sizes, std::uint64_t seed) {
  Tensor result = Tensor::empty(DType::f32, sizes);
  test::Random random(seed);
  for (Int i = 0; i < result.numel(); ++i) {
    result.data_as<float>()[i] = static_cast<float>(random.between(-8, 8));
  }
  return result;
}

std::vector<float> values_of(const Tensor& tensor) {
  const Tensor copy = tensor.to(DType::f32);
  return {copy.data_as<float>(), copy.data_as<float>() + copy.numel()};
}

void expect_product(const FrozenWeight& frozen, const Tensor& weight, Int rows = 3) {
  const Tensor x = integers({rows, weight.size(1)}, 99);
  const Tensor out = Tensor::empty(DType::f32, {rows, weight.size(0)});
  linear(x, frozen, out);
  std::vector<float> expected;
  for (Int row = 0; row < rows; ++row) {
    for (Int feature = 0; feature < weight.size(0); ++feature) {
      double sum = 0;
      for (Int k = 0; k < weight.size(1); ++k) {
        sum += x.get({row, k}) * weight.get({feature, k});
      }
      expected.push_back(static_cast<float>(sum));
    }
  }
  EXPECT_EQ(values_of(out), expected);
}

// Adds a new tensor, and returns what shows whether its memory is still there.
std::weak_ptr<const void> add(Constants& store, const std::string& name, Tensor tensor) {
  std::weak_ptr<const void> memory = tensor.owner();
  store.set(name, std::move(tensor));
  return memory;
}

std::string line_of(const FreezeReport& report, const std::string& name) {
  for (const FreezeReport::Entry& entry : report.entries) {
    if (entry.name == name) {
      return std::string(to_string(entry.outcome)) + ": " + entry.reason;
    }
  }
  return "no line";
}

TEST(Constants, FreesOriginalsAndServesEveryRowCountFromOneCopy) {
  Constants store;
  const auto memory = add(store, "w", integers({37, 21}, 1));
  const FreezeReport report = store.freeze(Names{"w"});
  EXPECT_TRUE(memory.expired());
  EXPECT_EQ(store.kind("w"), ConstantKind::frozen);
  const std::size_t packed = store.weight("w").bytes();
  EXPECT_EQ(to_string(report), "freed 'w' (3108 bytes)\npacked " + std::to_string(packed) +
                                   " bytes, freed 3108, kept 0\n");
  for (const Int rows : {8, 1, 500}) {
    expect_product(store.weight("w"), integers({37, 21}, 1), rows);
  }
  EXPECT_EQ(store.weight("w").bytes(), packed);
  EXPECT_TRUE(is_refused({"'w' was pruned"}, [&] { store.tensor("w"); }));
  EXPECT_EQ(line_of(store.freeze(Names{"w"}), "w"), "skipped: it was frozen before");
}

TEST(Constants, KeepsWhatAnythingElseShares) {
  Constants store;
  const Dims sizes{12, 10};
  const Names weights{"tied", "sliced", "viewed", "scored", "masked", "blocked", "held", "alone"};
  std::vector<std::weak_ptr<const void>> memory(weights.size());
  for (std::size_t i = 0; i < weights.size(); ++i) {
    memory[i] = add(store, weights[i], integers(sizes, i));
  }
  store.set("embedding", store.tensor("tied"));
  store.set("rows", store.tensor("sliced").slice(0, 2, 5));
  store.set("raw", Tensor(store.tensor("viewed").data_as<float>() + 7, {5}));
  {
    const Captured bias(store.tensor("scored"));
    const Captured raw_table(Tensor(store.tensor("masked").data_as<float>(), {12}));
    const Captured table(store.tensor("blocked"));
    store.set("bias", ScoreMod([&](auto s, auto, auto, auto q, auto k) { return s + bias(q, k); }));
    store.set("mask", MaskMod([&](auto, auto, auto q, auto) { return raw_table(q) > 0; }));
    const MaskMod positive([&](auto, auto, auto q, auto kv) { return table(q, kv) > 0; });
    store.set("blocks", BlockMask::create(positive, {.q_len = 12, .kv_len = 10}));
  }
  Tensor held = store.tensor("held");

  Names all = weights;
  all.insert(all.end(), {"bias", "mask", "blocks"});
  const FreezeReport report = store.freeze(all);
  const Names lines{"kept: it shares its memory with 'embedding'",
                    "kept: it shares its memory with 'rows'",
                    "kept: it shares its memory with 'raw'",
                    "kept: the score_mod 'bias' captures its memory",
                    "kept: the mask_mod 'mask' captures its memory",
                    "kept: the block_mask 'blocks' captures its memory",
                    "kept: a tensor or a mod outside the store shares its memory",
                    "freed: ",
                    "skipped: a score_mod is no tensor",
                    "skipped: a mask_mod is no tensor",
                    "skipped: a block_mask is no tensor"};
  for (std::size_t i = 0; i < all.size(); ++i) {
    EXPECT_EQ(line_of(report, all[i]), lines[i]);
  }
  EXPECT_EQ(report.kept_bytes, 7 * 480);
  EXPECT_EQ(report.freed_bytes, 480);
  for (std::size_t i = 0; i < weights.size(); ++i) {
    expect_product(store.weight(weights[i]), integers(sizes, i));
    ASSERT_EQ(memory[i].expired(), weights[i] == "alone");
    if (!memory[i].expired()) {
      EXPECT_EQ(values_of(store.tensor(weights[i])), values_of(integers(sizes, i)));
    }
  }
  EXPECT_EQ(values_of(store.tensor("embedding")), values_of(integers(sizes, 0)));
  EXPECT_EQ(store.block_mask("blocks").q_len(), 12);
  EXPECT_EQ(store.score_mod("bias").captures().size(), 1);
  EXPECT_EQ(store.mask_mod("mask").captures().size(), 1);

  held = {};
  store.erase("embedding");
  EXPECT_EQ(store.freeze(Names{"tied", "held"}).freed_bytes, 2 * 480);
  EXPECT_TRUE(memory[0].expired() && memory[6].expired());
}

TEST(Constants, FreesSharedMemoryWithItsLastWeight) {
  Constants store;
  const auto columns = [](Int begin) { return integers({9, 30}, 1).slice(1, begin, begin + 10); };
  const auto memory = add(store, "all", integers({9, 30}, 1));
  for (const Int i : {0, 1, 2}) {
    store.set(std::to_string(i), store.tensor("all").slice(1, 10 * i, 10 * i + 10));
  }
  store.erase("all");
  EXPECT_EQ(line_of(store.freeze(Names{"0", "1"}), "0"), "kept: it shares its memory with '2'");
  EXPECT_FALSE(memory.expired());
  const FreezeReport report = store.freeze(Names{"2"});
  EXPECT_TRUE(memory.expired());
  EXPECT_EQ(report.freed_bytes, 9 * 30 * 4);
  for (const Int i : {0, 1, 2}) {
    EXPECT_EQ(line_of(report, std::to_string(i)), "freed: ");
    expect_product(store.weight(std::to_string(i)), columns(10 * i));
  }
}

TEST(Constants, NeverFreesBorrowedMemory) {
  std::vector<float> values = values_of(integers({4, 6}, 1));
  Constants store;
  store.set("w", Tensor(values.data(), {4, 6}));
  EXPECT_EQ(line_of(store.freeze(Names{"w"}), "w"),
            "kept: the store only borrows the memory of 'w'");
  EXPECT_EQ(store.tensor("w").data(), values.data());
}

TEST(Constants, StacksPartsThatSeveralWeightsUse) {
  const Tensor whole = integers({15, 8}, 1);
  Constants store;
  const auto first = add(store, "a", whole.slice(0, 0, 5).to(DType::f32));
  const auto second = add(store, "b", whole.slice(0, 5, 9).to(DType::f32));
  add(store, "c", whole.slice(0, 9, 15).to(DType::f32));
  const Requests requests{{.name = "ab", .parts = {"a", "b"}}, {.name = "bc", .parts = {"b", "c"}}};
  EXPECT_EQ(store.freeze(requests).freed_bytes, 15 * 8 * 4);
  EXPECT_TRUE(first.expired() && second.expired());
  expect_product(store.weight("ab"), whole.slice(0, 0, 9));
  expect_product(store.weight("bc"), whole.slice(0, 5, 15));
  EXPECT_EQ(store.kind("a"), ConstantKind::pruned);
  EXPECT_TRUE(is_refused({"'a' was pruned", "'ab'"}, [&] { store.tensor("a"); }));
  EXPECT_TRUE(is_refused({"'a' was pruned", "'ab'"}, [&] { store.weight("a"); }));

  EXPECT_EQ(store.freeze(requests).packed_bytes, 0);

  // New values under a part's name are in no weight, and the old ones must not pass for them.
  const Tensor newer = integers({15, 8}, 2);
  store.set("a", newer.slice(0, 0, 5).to(DType::f32));
  EXPECT_TRUE(is_refused({"'a' was replaced", "'ab'", "'b'"}, [&] { store.freeze(requests); }));
  expect_product(store.weight("ab"), whole.slice(0, 0, 9));
  store.set("b", newer.slice(0, 5, 9).to(DType::f32));
  store.set("c", newer.slice(0, 9, 15).to(DType::f32));
  EXPECT_EQ(store.freeze(requests).freed_bytes, 15 * 8 * 4);
  expect_product(store.weight("ab"), newer.slice(0, 0, 9));
  expect_product(store.weight("bc"), newer.slice(0, 5, 15));
}

TEST(Constants, KeepsAPartWhoseWeightWasErased) {
  Constants store;
  store.set("a", integers({8, 8}, 1));
  store.set("b", store.tensor("a").slice(0, 0, 4));
  store.freeze(Requests{{.name = "stack", .parts = {"a"}}});
  store.erase("stack");
  EXPECT_EQ(line_of(store.freeze(Names{"b"}), "b"), "kept: it shares its memory with 'a'");
  EXPECT_EQ(values_of(store.tensor("a")), values_of(integers({8, 8}, 1)));
}

TEST(Constants, TakesTheScalesOfAnInt8Weight) {
  Constants store;
  store.set("w", integers({2, 3}, 1).to(DType::i8));
  store.set("scales", Tensor(std::vector<float>{2, 0.5F}));
  store.freeze(Requests{{.name = "w", .scales = "scales"}});
  const Tensor expected = integers({2, 3}, 1);
  for (Int k = 0; k < 3; ++k) {
    expected.set({0, k}, 2 * expected.get({0, k}));
    expected.set({1, k}, 0.5 * expected.get({1, k}));
  }
  expect_product(store.weight("w"), expected);
}

TEST(Constants, ChecksEveryNameBeforeItFreezesAny) {
  Constants store;
  store.set("w", integers({4, 4}, 1));
  store.set("vector", integers({4}, 2));
  store.set("causal", masks::causal());
  const std::pair<FreezeRequest, Names> cases[] = {
      {{.name = "missing"}, {"no constant", "'missing'"}},
      {{.name = "w"}, {"'w'", "twice"}},
      {{.name = "vector"}, {"'vector'", "[4]"}},
      {{.name = "stack", .parts = {"w", "causal"}}, {"'causal'", "mask_mod"}},
      {{.name = "vector", .parts = {"w"}}, {"cannot stack", "'vector'"}},
      {{.name = "stack", .parts = {"w"}, .scales = "gone"}, {"'gone'"}},
      {{.parts = {"w"}}, {"needs a name"}},
  };
  for (const auto& [request, words] : cases) {
    const Requests requests{{.name = "w"}, request};
    EXPECT_TRUE(is_refused(words, [&] { store.freeze(requests); }));
    EXPECT_EQ(store.kind("w"), ConstantKind::tensor);
  }
  EXPECT_TRUE(is_refused({"'w'", "tensor", "frozen"}, [&] { store.weight("w"); }));
  EXPECT_TRUE(is_refused({"'x'", "not defined"}, [&] { store.set("x", Tensor()); }));
  EXPECT_TRUE(is_refused({"'x'"}, [&] { store.erase("x"); }));
  EXPECT_EQ(store.names(), (Names{"causal", "vector", "w"}));
}

TEST(Constants, NamesTheWeightThatCannotBePacked) {
  Constants store;
  store.set("a", integers({4, 4}, 1));
  store.set("b", integers({4, 4}, 2).to(DType::i32));
  EXPECT_TRUE(is_refused({"'b'", "i32"}, [&] { store.freeze(Names{"a", "b"}); }));
  expect_product(store.weight("a"), integers({4, 4}, 1));
  EXPECT_EQ(values_of(store.tensor("b")), values_of(integers({4, 4}, 2)));
}

TEST(Constants, LosesNoWeightWhicheverAllocationFails) {
  const Requests requests{{.name = "o"}, {.name = "qk", .parts = {"q", "k"}}, {.name = "tied"}};
  const FreezeOptions options{.execution = {.threads = 1, .gemm = GemmProvider::builtin}};
  const Tensor qk = integers({10, 7}, 1);
  Int failures = 0;
  for (bool failed = true; failed;) {
    Constants store;
    const auto memory = add(store, "o", integers({6, 7}, 2));
    store.set("tied", store.tensor("o"));
    store.set("q", qk.slice(0, 0, 4).to(DType::f32));
    store.set("k", qk.slice(0, 4, 10).to(DType::f32));
    try {
      const test::FailingAllocations failing(failures);
      store.freeze(requests, options);
      failed = false;
    } catch (const Error& error) {
      ASSERT_EQ(error.code(), ErrorCode::out_of_memory) << error.what();
      ++failures;
    }
    store.freeze(requests, options);
    EXPECT_TRUE(memory.expired()) << failures;
    EXPECT_EQ(store.kind("q"), ConstantKind::pruned) << failures;
    EXPECT_EQ(values_of(store.weight("qk").unpack()), values_of(qk)) << failures;
    EXPECT_EQ(values_of(store.weight("o").unpack()), values_of(integers({6, 7}, 2))) << failures;
    EXPECT_EQ(values_of(store.weight("tied").unpack()), values_of(integers({6, 7}, 2))) << failures;
  }
  EXPECT_GT(failures, 20);
}

TEST(Constants, LoadsACheckpointByPrefix) {
  const test::ScratchFolder folder;
  save_safetensors(
      folder.path("model"),
      {{"0.w", integers({3, 4}, 1)}, {"1.w", integers({3, 4}, 2)}, {"1.bias", integers({3}, 3)}});
  const SafetensorsFile file = SafetensorsFile::open(folder.path("model"));
  Constants store;
  store.set("1.w", masks::causal());
  store.load(file, "1.");
  EXPECT_EQ(store.names(), (Names{"1.bias", "1.w"}));
  EXPECT_EQ(line_of(store.freeze(Names{"1.w"}), "1.w"), "freed: ");
  expect_product(store.weight("1.w"), integers({3, 4}, 2));
  EXPECT_TRUE(is_refused({"'2.'"}, [&] { store.load(file, "2."); }));
}

}  // namespace
}  // namespace flexattn
