// Runs the tool as a user does.

#include <gtest/gtest.h>
#include <sys/wait.h>

#include <cmath>
#include <cstdlib>
#include <limits>
#include <random>

#include "cli/accuracy.h"
#include "core/check.h"
#include "flexattn/safetensors.h"
#include "io/printable.h"
#include "io/scratch_folder.h"

namespace flexattn {
namespace {

using Tensors = std::map<std::string, Tensor>;

struct Outcome {
  int status = 0;
  std::string out;
  std::string err;
};

testing::AssertionResult has(const std::string& text, const std::string& part) {
  return testing::AssertionResult(text.find(part) != std::string::npos)
         << '"' << part << "\" in: " << text;
}

Tensor normal(DType dtype, const Dims& sizes, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> distribution;
  const Tensor values = Tensor::empty(DType::f32, sizes);
  for (float& value : std::span(values.data_as<float>(), values.numel())) {
    value = distribution(random);
  }
  return values.to(dtype);
}

// With q = 0 and v[j] = j, the output is the weighted mean of the visible positions.
Tensors positions(const Dims& sizes) {
  return {{"q", Tensor::zeros(DType::f32, sizes)},
          {"k", Tensor::zeros(DType::f32, sizes)},
          {"v", Tensor(std::vector<float>{0, 1, 2, 3}).view(sizes)}};
}

class Tool : public testing::Test {
 protected:
  // Runs in `files_`. `arguments` and `before` are for the shell.
  Outcome tool(const std::string& arguments, const std::string& before = "") const {
    const std::string command =
        concat("cd '", files_.path(), "' && (", before, " '" FLEXATTN_TOOL "' ", arguments, ") >'",
               streams_.path("out"), "' 2>'", streams_.path("err"), "'");
    const int status = std::system(command.c_str());
    return {WEXITSTATUS(status), streams_.read("out"), streams_.read("err")};
  }

  std::string output_of(const std::string& arguments, const std::string& before = "") const {
    const Outcome outcome = tool(arguments, before);
    EXPECT_EQ(outcome.status, 0) << arguments;
    EXPECT_EQ(outcome.err, "") << arguments;
    return outcome.out;
  }

  void expect_refusal(const std::string& arguments, const std::string& part,
                      const std::string& before = "") const {
    SCOPED_TRACE(arguments.substr(0, 100));
    const auto names = files_.names();
    const Outcome outcome = tool(arguments, before);
    EXPECT_TRUE(outcome.status == 1 || outcome.status == 2) << outcome.status;
    EXPECT_EQ(outcome.out, "");
    EXPECT_TRUE(outcome.err.starts_with("flexattn: "));
    EXPECT_TRUE(has(outcome.err, part));
    EXPECT_EQ(outcome.err, io::printable(outcome.err.substr(0, outcome.err.size() - 1)) + "\n");
    EXPECT_EQ(files_.names(), names);
  }

  void save(const std::string& name, const Tensors& tensors) const {
    save_safetensors(files_.path(name), tensors);
  }
  Tensor result(const char* name) const {
    return SafetensorsFile::open(files_.path("out")).read(name);
  }

  const test::ScratchFolder files_;
  const test::ScratchFolder streams_;
};

TEST_F(Tool, DescribesItself) {
  for (const char* arguments : {"", "--help", "run --help", "mask -h"}) {
    EXPECT_TRUE(has(output_of(arguments), "Examples:\n  flexattn "));
  }
  const SystemInfo info = system_info();
  EXPECT_EQ(output_of("--version"), "flexattn " + info.version + "\n");
  EXPECT_TRUE(has(output_of("info"), concat("instruction set: ", info.isas.front())));
  EXPECT_TRUE(has(output_of("info"), "\n  reference: "));
  EXPECT_TRUE(has(output_of("info", "FLEXATTN_MAX_ISA=portable"), "instruction set: portable\n"));
  for (const GemmProvider gemm : info.gemm_providers) {
    EXPECT_TRUE(has(output_of("info", concat("FLEXATTN_GEMM=", gemm)), concat("gemm: ", gemm)));
  }
  expect_refusal("info", "FLEXATTN_GEMM is 'mkl'", "FLEXATTN_GEMM=mkl");
}

TEST_F(Tool, RunAppliesEachOption) {
  Tensors tensors = positions({1, 1, 4, 1});
  tensors["doc"] = std::vector<std::int64_t>{0, 0, 1, 1};
  tensors["model.weights"] = std::vector<float>{1, 0, 0, 3};
  tensors["sink"] = std::vector<float>{0};
  tensors["lens"] = std::vector<int>{2};
  save("in", tensors);

  const std::vector<std::pair<std::string, std::vector<double>>> cases = {
      {"", {1.5, 1.5, 1.5, 1.5}},
      {"--mask 'q >= kv'", {0, 0.5, 1, 1.5}},
      {"--mask 'q >= kv' --q-offset 2", {1, 1.5, 1.5, 1.5}},
      {"--mask 'q >= kv' --q-offset -2", {0, 0, 0, 0.5}},
      {"--mask '(q >= kv) & (doc[q] == doc[kv])' --threads 1", {0, 0.5, 2, 2.5}},
      {"--score 'log(w[kv])' --capture w=model.weights", {2.25, 2.25, 2.25, 2.25}},
      {"--sinks sink", {1.2, 1.2, 1.2, 1.2}},
      {"--kv-lens lens", {0.5, 0.5, 0.5, 0.5}},
  };
  for (const auto& [flags, expected] : cases) {
    EXPECT_TRUE(has(output_of("run in -o out --check " + flags), "check passed")) << flags;
    for (int row = 0; row < 4; ++row) {
      EXPECT_NEAR(result("out").get({0, 0, row, 0}), expected[row], 1e-5) << flags;
    }
  }

  tensors["q"] = Tensor(std::vector<float>{1}).view({1, 1, 1, 1});
  tensors["k"] = tensors["v"];
  save("in", tensors);
  output_of("run in -o out --scale 0.693147180560");
  EXPECT_NEAR(result("lse").get({0, 0, 0}), std::log(1 + 2 + 4 + 8), 1e-5);
}

TEST_F(Tool, RunTakesOtherNamesAndLayouts) {
  const Tensor q = normal(DType::f32, {2, 4, 9, 8}, 1);
  const Tensor k = normal(DType::f32, {2, 2, 9, 8}, 2);
  const Tensor v = normal(DType::f32, {2, 2, 9, 8}, 3);
  save("in", {{"q", q}, {"k", k}, {"v", v}});
  output_of("run in -o out --mask 'q >= kv'");
  const Tensor out = result("out");
  const Tensor lse = result("lse");

  // As a checkpoint's shards.
  std::filesystem::create_directory(files_.path("model"));
  save("model/a", {{"layers.0.q", q.transpose(1, 2)}});
  save("model/b", {{"K", k.transpose(1, 2)}, {"value", v.transpose(1, 2)}});
  files_.write("model/model.safetensors.index.json",
               R"({"weight_map": {"layers.0.q": "a", "K": "b", "value": "b"}})");
  const std::string run = "run model --q layers.0.q --k K --v value --mask 'q >= kv'";
  expect_refusal("run model -o out", "--q names another");
  expect_refusal(run + " -o out", "9 KV heads of only 2 keys: give --layout");
  expect_refusal(run + " -o out --layout lbhd", "bhld or blhd");
  expect_refusal(run + " -o model/b --layout blhd", "would replace the input");
  output_of(run + " -o out --layout blhd --check");
  EXPECT_EQ(result("out").sizes(), Dims({2, 9, 4, 8}));
  EXPECT_NEAR(result("out").get({1, 7, 3, 5}), out.get({1, 3, 7, 5}), 1e-5);
  EXPECT_NEAR(result("lse").get({1, 7, 3}), lse.get({1, 3, 7}), 1e-5);

  save("in", positions({4, 1, 1}));
  output_of("run in -o out --layout blhd");
  EXPECT_NEAR(result("out").get({3, 0, 0}), 1.5, 1e-5);
  output_of("run in -o out --layout bhld");
  EXPECT_NEAR(result("out").get({3, 0, 0}), 3, 1e-5);
}

TEST_F(Tool, RunKeepsTheRank) {
  for (const Dims& sizes : {Dims{4, 1}, Dims{1, 4, 1}, Dims{2, 2, 1}}) {
    save("in", positions(sizes));
    output_of("run in -o out");
    EXPECT_EQ(result("out").sizes(), sizes);
    EXPECT_EQ(result("lse").sizes(), result("out").select(-1, 0).sizes());
    EXPECT_NEAR(result("out").view({4}).get({3}), sizes[0] == 2 ? 2.5 : 1.5, 1e-5);
  }
  const Tensor none = Tensor::zeros(DType::f16, {0, 8});
  save("in", {{"q", none}, {"k", none}, {"v", none}});
  EXPECT_TRUE(has(output_of("run in -o out --check"), "wrote out f16 [0, 8] and lse f32 [0]"));
}

TEST_F(Tool, RunPassesItsCheckInEveryDtype) {
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
    save("in", {{"q", normal(dtype, {2, 4, 150, 24}, 1)},
                {"k", normal(dtype, {2, 2, 150, 24}, 2)},
                {"v", normal(dtype, {2, 2, 150, 16}, 3)},
                {"slopes", std::vector<float>{0.5F, 0.25F, 0.125F, 0.0625F}}});
    const std::string run = "run in -o out --mask 'q > kv' --score 'score + slopes[h] * (kv - q)'";
    const std::string text = output_of(run + " --check --explain");
    EXPECT_TRUE(has(text, "check passed: relative L2 error"));
    EXPECT_TRUE(has(text, concat(system_info().isas.front())));
    const GemmProvider gemm = system_info().gemm_providers.back();
    EXPECT_TRUE(
        has(output_of(concat(run, " --check --explain --gemm ", gemm)), concat("gemm: ", gemm)));
    EXPECT_EQ(result("out").dtype(), dtype);
    EXPECT_EQ(result("out").sizes(), Dims({2, 4, 150, 16}));
    output_of(run + " --out-f32");
    EXPECT_EQ(result("out").dtype(), DType::f32);
  }
}

TEST_F(Tool, RunReadsOnlyTheTablesThatAreNamed) {
  Tensors tensors = positions({4, 1});
  tensors["odd"] = std::vector<std::int64_t>{1};
  save("in", tensors);
  std::string bytes = files_.read("in");
  files_.write("in", bytes.replace(bytes.find("I64"), 3, "C64"));
  output_of("run in -o out --mask 'q >= kv'");
  expect_refusal("run in -o out --mask 'odd[0] > kv'", "'odd' has the unsupported dtype 'C64'");
}

TEST_F(Tool, RunWritesToStandardOutput) {
  save("in", positions({4, 1}));
  const Outcome outcome = tool("run in -o /dev/stdout | cat");
  EXPECT_TRUE(has(outcome.err, "wrote out"));
  files_.write("out", outcome.out);
  EXPECT_NEAR(result("lse").get({0}), std::log(4), 1e-5);
}

TEST_F(Tool, AddsToAFileThatStandardOutputIsRedirectedTo) {
  files_.write("page", "before\n");
  EXPECT_EQ(tool("mask 'q >= kv' --len 8 --svg /dev/stdout >>page").status, 0);
  const std::string page = files_.read("page");
  EXPECT_TRUE(page.starts_with("before\n<svg")) << page;
  EXPECT_TRUE(page.ends_with("</svg>\n")) << page;
}

TEST_F(Tool, RefusesBadInputInOneLineAndWritesNothing) {
  Tensors tensors = positions({4, 1});
  tensors["short"] = std::vector<int>{1, 1};
  save("in", tensors);
  const std::string whole = files_.read("in");
  files_.write("cut", whole.substr(0, whole.size() - 1));
  files_.write("text", "not a tensor file\n");
  save("no_v", {{"q", tensors["q"]}, {"k", tensors["k"]}, {"\x1b[2J\nv", tensors["v"]}});
  save("ranks", {{"q", tensors["q"].unsqueeze(0)}, {"k", tensors["k"]}, {"v", tensors["v"]}});
  save("lens", {{"q", tensors["q"]}, {"k", tensors["k"].slice(0, 0, 3)}, {"v", tensors["v"]}});
  save("mixed", {{"q", tensors["q"].to(DType::i64)}, {"k", tensors["k"]}, {"v", tensors["v"]}});
  files_.write("out", "old");

  const std::vector<std::pair<std::string, std::string>> cases = {
      {"frobnicate", "frobnicate"},
      {"run in", "--output"},
      {"run 'miss\ning' -o out", "miss\\x0aing: cannot open"},
      {"run cut -o out", "cut: is truncated"},
      {"run text -o out", "no safetensors file"},
      {"run no_v -o out", "has no tensor 'v'; it has '\\x1b[2J\\x0av', 'k', 'q'"},
      {"run ranks -o out", "[1, 4, 1], [4, 1] and [4, 1]"},
      {"run lens -o out", "[1, 1, 3, 1]"},
      {"run mixed -o out", "i64"},
      {"run in -o ./in", "would replace the input"},
      {"run in -o nowhere/out", "nowhere/out: cannot write"},
      {"run in -o out --mask 'q >= )'", "column 6"},
      {"run in -o out --mask ''", "mask: "},
      {"run in -o out --score 'score + bias[h]'", "in has 'k', 'q', 'short', 'v'"},
      {"run in -o out --mask 'short[kv] > 0'", "short"},
      {"run in -o out --mask '" + std::string(5000, '(') + "'", "mask: "},
      {"run in -o out --score 'q >= kv'", "--mask"},
      {"run in -o out --score '(score > 0) & (short[0] > 0)'", "--mask"},
      {"bench --score 'q >= kv'", "--mask"},
      {"run in -o out --scale nan", "--scale needs a number"},
      {"run in -o out --threads -1", "--threads needs an integer from 0"},
      {"run in -o out --sinks sink", "no tensor 'sink'"},
      {"run in -o out --capture q=short", "NAME=TENSOR"},
      {"mask 'doc[q] > 0' --len 2", "--tables FILE"},
      {"mask 'q >= kv'", "give --len"},
      {"mask 'q >= kv' --len 1e3", "--len needs an integer"},
      {"mask 'q >= kv' --len 10 --block 0", "--block needs an integer from 1"},
      {"mask 'q >= kv' --len 1000000000000 --svg out", "1000000000000"},
      {"mask 'q + kv' --len 10 --svg out", "mask: "},
      {"mask 'short[q] > 0' --len 10 --tables in --svg out", "short"},
      {"mask 'short[q] > 0' --len 2 --tables in --svg in", "would replace the input"},
      {"info >&-", "cannot write to standard output"},
  };
  for (const auto& [arguments, part] : cases) {
    expect_refusal(arguments, part);
  }
  // LLVM's OpenMP needs a file of 1 KB to start.
  expect_refusal("mask 'q >= kv' --len 20000 --svg out", "File too large", "ulimit -f 2;");
  EXPECT_EQ(files_.read("out"), "old");
  EXPECT_EQ(files_.read("in"), whole);
}

TEST_F(Tool, SaysWhyItCannotUseAGpu) {
  const std::string hidden = "CUDA_VISIBLE_DEVICES=";
  const std::string info = output_of("info", hidden);
  const std::string mark = "cuda: not available: ";
  ASSERT_TRUE(has(info, mark));
  const std::string reason = info.substr(info.find(mark) + mark.size(), 20);
  save_safetensors(files_.path("in"), positions({4, 1}));
  expect_refusal("run in -o out --device cuda", reason, hidden);
  expect_refusal("bench --device cuda", reason, hidden);
  expect_refusal("run in -o out --device tpu", "cpu or cuda");
  expect_refusal("bench gpu-full", "needs --device cuda");
  EXPECT_TRUE(has(output_of("bench --device cuda --list"), "gpu-softcap"));
}

TEST_F(Tool, MaskDrawsBlocks) {
  EXPECT_EQ(output_of("mask 'q >= kv' --len 384"),
            "  0 ░░· · \n"
            "128 ██░░· \n"
            "256 ████░░\n"
            "\n"
            "·  empty   ░░ partial   ██ full\n"
            "384 queries (down) x 384 keys (across), blocks of 128 x 128\n"
            "3 full, 3 partial and 3 empty blocks; sparsity 33.33%\n");

  save("in", {{"limit", Tensor(std::vector<int>{0, 1, 2, 3, 4, 5}).view({2, 3})}});
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"'q >= kv' --q-len 1 --kv-len 4 --block 1 --q-offset 2", "0 ██████· \n\n"},
      {"'q >= kv' --len 4 --q-block 4 --kv-block 2", "0 ░░░░\n\n"},
      {"'kv == limit[b, h]' --tables in --batch 1 --head 1 --q-len 1 --len 6 --block 1",
       "0 · · · · ██· \n\n"},
      // Scaling down keeps a lone block in sight, and a ragged last cell can be full.
      {"'(q >= 3) | ((q == 0) & (kv == 4))' --len 5 --block 1 --cells 2", "0 · ░░\n3 ████\n\n"},
  };
  for (const auto& [arguments, grid] : cases) {
    EXPECT_EQ(output_of("mask " + arguments).substr(0, grid.size()), grid) << arguments;
  }

  const std::string large = output_of("mask 'q >= kv' --len 1048576");
  EXPECT_TRUE(has(large, "33550336 full, 8192 partial"));
  EXPECT_TRUE(has(large, "a cell is 256 x 256 blocks"));
}

TEST_F(Tool, MaskWritesSvg) {
  output_of("mask '(kv <= q) & (q > -1)' --len 256 --svg mask.svg");
  const std::string svg = files_.read("mask.svg");
  EXPECT_TRUE(svg.starts_with("<svg ") && svg.ends_with("</svg>\n"));
  EXPECT_TRUE(has(svg, "<title>(kv &lt;= q) &amp; (q &gt; -1)</title>"));
  EXPECT_EQ(svg.find("<="), std::string::npos);
  // The one full block is the lower left.
  EXPECT_TRUE(has(svg, "x='96' y='390' width='320' height='320' fill='#25599c'"));
}

TEST_F(Tool, BenchReportsJson) {
  save("in", {{"doc", Tensor(std::vector<std::int32_t>{0, 0, 0, 1, 1})}});
  const Outcome custom = tool(
      "bench --json --seconds 0 --warm --heads 4 --kv-heads 2 --len 5 --dim 8 --v-dim 16 "
      "--dtype f32 --order blhd --block 2 "
      "--mask 'doc[q] == doc[kv]' --score 'score + doc[kv]' --tables in");
  EXPECT_EQ(custom.status, 0) << custom.err;
  EXPECT_TRUE(custom.out.starts_with("[\n") && custom.out.ends_with("]\n"));
  EXPECT_TRUE(has(custom.err, "[1/1] custom"));
  for (const char* part :
       {R"("name": "custom")", R"("seconds": )", R"("ceiling_fraction": )", R"("error": )",
        R"("correct": true)", R"("pairs": 52)", R"("flops": 2496.0)", R"("bytes": 1600)"}) {
    EXPECT_TRUE(has(custom.out, part));
  }
  EXPECT_FALSE(has(custom.out, R"("ceiling_fraction": null)"));

  const Outcome mask = tool("bench mask-document --json --seconds 0");
  EXPECT_TRUE(has(mask.out, R"("ceiling_fraction": null)"));
  EXPECT_TRUE(has(mask.out, R"("error": 0.0,)"));
}

TEST_F(Tool, BenchComparesNeighbours) {
  const Outcome all = tool("bench decode-short --neighbours --seconds 0");
  EXPECT_EQ(all.status, 0) << all.err;
  EXPECT_TRUE(has(all.err, "[8/8] decode-short.blhd"));
  EXPECT_TRUE(has(all.out, " of decode-short\ndecode-short.dim80 "));

  const std::string one = "bench decode-short-paged.group7 --json --seconds 0";
  const std::string alone = tool(one).out;
  EXPECT_TRUE(has(alone, R"("neighbour_of": "decode-short-paged")"));
  EXPECT_TRUE(has(alone, R"("relative_fraction": null)"));
  EXPECT_TRUE(has(alone, R"("correct": true)"));
  const std::string both = tool(one + " decode-short-paged").out;
  EXPECT_TRUE(has(both, R"("relative_fraction": )"));
  EXPECT_FALSE(has(both, R"("relative_fraction": null)"));
}

TEST_F(Tool, BenchFailsOnAnErrorPastTheLimit) {
  // Near 1e6, float32 scores are multiples of 1/16.
  const Outcome outcome =
      tool("bench --seconds 0 --warm --len 40 --dim 8 --dtype f32 --score 'score + 1e6'");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(has(outcome.out, "WRONG"));
  EXPECT_TRUE(has(outcome.err, "flexattn: wrong result: custom"));
}

TEST_F(Tool, BenchSimulatesThreads) {
  const std::string table =
      output_of("bench --simulate 1,192 --seconds 0 --warm --heads 1 --q-len 1 --kv-len 3072");
  EXPECT_TRUE(has(table, "custom                           1     1     12"));
  EXPECT_TRUE(has(table, "    1.000"));
  EXPECT_TRUE(has(table, "custom                         192    12     12"));
  EXPECT_TRUE(has(output_of("bench decode-short --simulate 8 --seconds 0 --json"), "\"balance\""));
}

TEST_F(Tool, BenchDrawsTheRealScaling) {
  const std::string table =
      output_of("bench decode-short --scaling chart.svg --threads 7 --seconds 0");
  for (const char* threads : {"1", "2", "4", "6", "7"}) {
    EXPECT_TRUE(has(table, concat("decode-short                     ", threads, " ")));
  }
  const std::string chart = files_.read("chart.svg");
  EXPECT_TRUE(has(chart, "<polyline"));
  EXPECT_TRUE(has(chart, ">decode-short: "));
}

TEST_F(Tool, BenchListsAndExports) {
  const std::string list = output_of("bench --list masks vit");
  EXPECT_TRUE(has(list, "mask-million"));
  EXPECT_TRUE(has(list, "8, 12/12, 197 x 197, 64, bf16"));
  EXPECT_FALSE(has(list, "llama"));

  output_of("bench decode-short --export .");
  const auto file = SafetensorsFile::open(files_.path("decode-short.safetensors"));
  EXPECT_EQ(file.read("k").sizes(), Dims({1, 8, 128, 128}));
  EXPECT_TRUE(has(file.metadata().at("problem"), R"("heads": 32)"));
}

TEST_F(Tool, BenchRefusesBadArguments) {
  const std::pair<const char*, const char*> cases[] = {
      {"lama", "no workload or group is named 'lama'; choose from all; prefill: single-head"},
      {"decode-mla.dim80", "decode-mla has decode-mla.len-1, decode-mla.len+1\n"},
      {"linear-1.len+1", "linear-1 has none"},
      {"--len 64 --neighbours", "attention on the CPU have neighbours"},
      {"llama --dim 64", "not both"},
      {"--heads 9 --kv-heads 7", "heads (9) must be a multiple of kv-heads (7)"},
      {"--len 0", "--len needs an integer"},
      {"--len 2000000000 --batch 2000000000", "the tensors need"},
      {"--dtype i8", "one of bf16, f16, f32, not 'i8'"},
      {"--order lbhd", "bhld or blhd"},
      {"--gemm mkl", "--gemm must be one of"},
      {"--isa sse2", "--isa must be one of"},
      {"--simulate 64,", "--simulate needs an integer from 1 to 4096, not ''"},
      {"--simulate 64 --threads 2", "excludes"},
      {"linear-1 --simulate 64", "--simulate takes one call of attention"},
      {"--seconds -1", "--seconds needs"},
      {"--mask 'q >= '", "column"},
      {"--mask 'kv < 0'", "hides every key"},
      {"--mask 'doc[q] > 0' --tables absent", "absent"},
  };
  for (const auto& [arguments, part] : cases) {
    expect_refusal(concat("bench ", arguments), part);
  }
  const Outcome scattered = tool("bench --q-len 1 --kv-len 8192 --mask 'kv % 8000 == 0'");
  EXPECT_EQ(scattered.status, 1);
  EXPECT_TRUE(has(scattered.err, "GB of copies; --warm"));
  expect_refusal("bench --isa avx2", "not available here", "FLEXATTN_MAX_ISA=portable");
}

TEST(Check, FindsOneWrongElement) {
  const Tensor x = normal(DType::bf16, {1, 2, 40, 8}, 4);
  const Tensor out = Tensor::empty(DType::f32, x.sizes());
  const AttentionOptions options = {
      .score_mod = ScoreMod::parse("where(kv <= q, score, -1e9)"),
      .lse = Tensor::empty(DType::f32, {1, 2, 40}),
  };
  attention(x, x, x, out, options);
  const auto passes = [&] { return cli::measure_accuracy(x, x, x, out, options).ok(); };
  ASSERT_TRUE(passes());

  using Limits = std::numeric_limits<double>;
  for (const Tensor& row : {out.select(2, 0).select(1, 1), options.lse.select(1, 1)}) {
    const double right = row.get({0, 7});
    for (const double wrong : {right * 1.03, Limits::quiet_NaN(), Limits::infinity()}) {
      row.set({0, 7}, wrong);
      EXPECT_FALSE(passes()) << wrong;
    }
    row.set({0, 7}, right);
  }
}

}  // namespace
}  // namespace flexattn
