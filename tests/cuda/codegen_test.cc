// Generated mods, run on the host against the graph's own evaluation, and the compiler's caches.

#include "cuda/codegen.h"

#include <dlfcn.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <thread>

#include "core/check.h"
#include "cuda/compiler.h"
#include "flexattn/masks.h"
#include "flexattn/scores.h"
#include "io/scratch_folder.h"
#include "support/errors.h"
#include "support/operations.h"
#include "support/random_mod.h"

namespace flexattn::test {
namespace {

using cuda::ModKind;

constexpr expr::Box kBox = {{0, 2}, {0, 4}, {0, 64}, {0, 64}};

struct Case {
  template <class Mod>
  explicit Case(const Mod& mod, expr::Box where = kBox, DType dtype = DType::f32)
      : graph(detail::Access::graph(mod)),
        tables(expr::live_tables(*graph)),
        box(where),
        kind(std::is_same_v<Mod, ScoreMod> ? ModKind::score : ModKind::mask),
        code(cuda::generate({kind, graph.get(), tables, box, dtype})),
        text(to_string(mod)) {}

  std::shared_ptr<const expr::Graph> graph;
  std::vector<expr::Table> tables;
  expr::Box box;
  ModKind kind;
  cuda::ModCode code;
  std::string text;
};

// Each case has a namespace, and a function `modN`.
std::string source_of(std::span<const Case> cases, const char* qualifier) {
  std::string source = "#include \"mod_ops.cuh\"\n";
  for (std::size_t i = 0; i < cases.size(); ++i) {
    const bool scores = cases[i].kind == ModKind::score;
    const std::string at = concat(scores ? "(*value, " : "(", "at[0], at[1], at[2], at[3]);\n");
    source += concat("namespace case", i, " {\n", cases[i].code.text, "extern \"C\" ", qualifier,
                     " void mod", i, "(const ", scores ? "ScoreMod" : "MaskMod",
                     "* mod, const long long* at, float* value, int* fault) {\n",
                     "  *fault = mod->fault", at, "  *value = mod->value", at, "}\n}\n");
  }
  return source;
}

void compare(const Case& c, void* symbol) {
  SCOPED_TRACE(c.text.substr(0, 2000));
  ASSERT_NE(symbol, nullptr);
  const auto function =
      reinterpret_cast<void (*)(const void*, const expr::Position*, float*, int*)>(symbol);
  std::vector<std::byte> fields(c.code.fields.size());
  c.code.write(c.tables, c.code.spilled.data(), fields.data());
  std::vector<expr::Value> values(c.graph->nodes.size());
  Random random(1);
  const auto within = [&](Span span) { return random.between(span.begin, span.end - 1); };
  for (int sample = 0; sample < 400; ++sample) {
    const expr::Position at = {within(c.box.b), within(c.box.h), within(c.box.q), within(c.box.kv)};
    auto value = static_cast<float>(3 * random.bell());
    expr::evaluate(*c.graph, c.tables, at, value, values);
    int fault = 0;
    function(fields.data(), &at, &value, &fault);
    SCOPED_TRACE(concat("at ", at.b, ", ", at.h, ", ", at.q, ", ", at.kv));
    ASSERT_EQ(fault != 0, values[c.graph->fault].i != 0);
    const expr::Value expected = values[c.graph->result];
    if (fault != 0) {
      ASSERT_TRUE(c.code.may_fault);
      ASSERT_EQ(fault & 3, static_cast<int>(c.kind));
    } else if (c.kind == ModKind::mask) {
      ASSERT_EQ(value != 0, expected.i != 0);
    } else {
      ASSERT_NEAR(value, expected.f, 2e-5 * (1 + std::abs(expected.f)));
    }
    // Padding may lie anywhere. The sanitizer traps if anything there is undefined.
    const auto any = [&] {
      return static_cast<std::int64_t>(random.next()) >> random.between(0, 63);
    };
    const expr::Position outside = {any(), any(), any(), any()};
    function(fields.data(), &outside, &value, &fault);
  }
}

void expect_right(const std::vector<Case>& cases) {
  const ScratchFolder folder;
  const std::string root = FLEXATTN_ROOT;
  for (const char* name : {"mod_ops.cuh", "mod_rounding.cuh"}) {
    std::filesystem::copy(root + "/templates/cuda/" + name, folder.path(name));
  }
  std::filesystem::copy(root + "/tests/cuda/host/mod_intrinsics.cuh",
                        folder.path("mod_intrinsics.cuh"));
  std::ofstream(folder.path("mods.cc")) << source_of(cases, "");
  const std::string command =
      concat("'" FLEXATTN_HOST_COMPILER "' -std=c++20 -shared -fPIC -ffp-contract=off ",
             "-fsanitize=signed-integer-overflow,shift,integer-divide-by-zero ",
             "-fsanitize-undefined-trap-on-error '", folder.path("mods.cc"), "' -o '",
             folder.path("mods.so"), "'");
  ASSERT_EQ(std::system(command.c_str()), 0);  // NOLINT(cert-env33-c): the build's own compiler.
  void* const library = dlopen(folder.path("mods.so").c_str(), RTLD_NOW);
  ASSERT_NE(library, nullptr) << dlerror();
  for (std::size_t i = 0; i < cases.size(); ++i) {
    compare(cases[i], dlsym(library, concat("mod", i).c_str()));
  }
}

std::vector<Case> random_cases(std::uint64_t count) {
  std::vector<Case> cases;
  for (std::uint64_t seed = 0; seed < count; ++seed) {
    RandomMods mods(seed, {.faults = seed % 2 == 1});
    cases.emplace_back(mods.mask());
    cases.emplace_back(mods.score(), kBox, seed % 3 == 0 ? DType::f32 : DType::bf16);
  }
  return cases;
}

// Every operation at its edges, in 32 bits and in 64.
std::vector<Case> edge_cases() {
  std::vector<Case> cases;
  const std::vector<Captured> tables = {
      Captured(Tensor(std::vector<float>{0.5F, -1, 2, 3, 4, 7}).view({2, 3}), "t"),
      Captured(std::vector<std::int64_t>{INT64_MIN, -1, 0, 5, INT64_MAX}, "big"),
      Captured(std::vector<std::int32_t>{INT32_MIN, -1, 0, 5, INT32_MAX}, "small"),
      Captured(Tensor::zeros(DType::f32, {0, 3}), "none")};
  for (const std::int64_t reach : {40L, 2147483647L, 1L << 47}) {
    const expr::Box box = {{0, 2}, {0, 4}, {-reach, reach}, {-70, 70}};
    for (const char* text :
         {"q // 7 % 64 + q % 1000 + q // 2147483647 % 9 + q // 1024 % 5", "q // kv % 101",
          "q % kv + q % -3 + q // -5 % 11", "(q >> kv) % 97 + (h << kv % 5)", "(q << kv) % 89",
          "(kv % 5 - 2) ** (h * 3 - 2) + abs(kv) + min(~kv, h) + max(-kv, h)",
          "(q * q * q) // 3000000019 % 77", "big[kv % 5] // big[q % 5] % 13",
          "small[kv % 5] // small[q % 5] % 13", "(small[kv % 5] == small[q % 5]) + t[b, q]",
          "t[kv, h] + where(kv > 0, none[q, 1] + dot(none[q], t[b]), dot(t[b], t[-1]))",
          "int(kv / h) % 1000 + int(log(kv)) % 7", "floor(kv / 7) + kv / 4 % 1.5 + (kv / 3) // 2.5",
          "(sin(kv) < cos(h)) + (exp(kv) < exp2(h)) + (tanh(kv) < sigmoid(h))",
          "(sqrt(kv) < log2(h)) + (pow(1.5, kv) < max(h / 3, min(kv / 2, 0.5)))"}) {
      cases.emplace_back(ScoreMod::parse(concat("score + (", text, ")"), tables), box);
    }
  }
  std::string many = "score";
  for (int term = 0; term < 150; ++term) {
    many += concat(" + (q % ", term + 2, " == 1)");
  }
  cases.emplace_back(ScoreMod::parse(many));
  EXPECT_FALSE(cases.back().code.spilled.empty());
  return cases;
}

// Each row of the table: on integers, and on both floats where they are exact and where not.
std::vector<Case> table_cases() {
  std::vector<Case> cases;
  for (const std::string& text : integer_calls("q % 9 - 4", "kv % 7 - 1")) {
    cases.emplace_back(ScoreMod::parse(text));
  }
  for (const DType dtype : {DType::f32, DType::f64}) {
    const Captured x(Tensor(std::vector<double>{0.3, 0.71, 1.13, 1.9}).to(dtype), "x");
    std::string sum = "score";
    for (const std::string& text : float_calls("x[q % 4] + x[h]", "x[kv % 4]")) {
      sum += " + " + text;
    }
    for (const std::string& text : float_calls("x[q % 4] * x[h]", "x[kv % 4] * 1.1")) {
      sum += " + (" + text + " < x[b])";
    }
    cases.emplace_back(ScoreMod::parse(sum, {x}));
  }
  const Captured far(std::vector<double>{-1e300, 1e300, 1.7e9 + 0.5, std::nan("")}, "far");
  cases.emplace_back(ScoreMod::parse("score + far[q % 3]", {far}));
  cases.emplace_back(ScoreMod::parse("int(far[q % 4]) % 101", {far}));
  return cases;
}

TEST(Codegen, EveryRowOfTheTableMatchesTheGraph) { expect_right(table_cases()); }

TEST(Codegen, RandomModsMatchTheGraph) { expect_right(random_cases(100)); }

TEST(Codegen, EdgeCasesMatchTheGraph) { expect_right(edge_cases()); }

TEST(Codegen, NvrtcTakesItWithoutWarnings) {
  std::vector<Case> cases = random_cases(6);
  const std::vector<Case> edges = edge_cases();
  cases.insert(cases.end(), edges.begin(), edges.begin() + 15);
  std::ranges::copy(table_cases(), std::back_inserter(cases));
  const auto program = cuda::compile({source_of(cases, "__global__"), "sm_80", {"mod0"}});
  EXPECT_TRUE(program->cubin().starts_with("\177ELF"));
  EXPECT_EQ(program->log(), "");
}

TEST(Codegen, TheTextDependsOnTheStructureAlone) {
  const auto texts = [](std::int64_t n, const std::string& name) {
    const expr::Box box = {{0, n}, {0, n}, {0, 1000 * n}, {0, 2000 * n}};
    const Captured table(Tensor::zeros(DType::f32, {n, 3 * n}), name);
    const std::string text =
        concat("score / ", n, " + ", name, "[h, (q + 5) // ", n, " % 7] * 0.", n);
    return std::vector{
        Case(ScoreMod::parse(text, {table}), box).code.text,
        Case(scores::bias_table(table), box).code.text,
        Case(scores::softcap(10.0 * static_cast<double>(n)), box, DType::f16).code.text,
        Case(masks::sliding_window(n) | masks::chunked(n + 1), box).code.text,
        Case(masks::neighborhood_2d({20 * n, 30 * n, n + 2, 7}), box).code.text};
  };
  const std::vector<std::string> first = texts(3, "secret");
  for (const std::int64_t n : {5, 7, 16}) {
    EXPECT_EQ(texts(n, "other"), first) << n;
  }
  EXPECT_EQ(first[0].find("secret"), std::string::npos);
}

TEST(Codegen, IsCheapOnlyWhereThatIsRight) {
  const auto has = [](const Case& c, const char* word) {
    return c.code.text.find(word) != std::string::npos;
  };
  EXPECT_TRUE(has(Case(scores::softcap(50), kBox, DType::bf16), "fast_tanh"));
  EXPECT_FALSE(has(Case(scores::softcap(50), kBox, DType::f32), "fast_tanh"));
  EXPECT_FALSE(has(Case(scores::softcap(1e6), kBox, DType::bf16), "fast_tanh"));
  EXPECT_FALSE(has(Case(masks::chunked(9), {{0, 1}, {0, 1}, {0, 1 << 30}, {0, 1 << 30}}), "i64"));
  const Tensor ids = Tensor::zeros(DType::i32, {64});
  EXPECT_FALSE(Case(masks::document(ids)).code.may_fault);
  EXPECT_TRUE(Case(masks::document(ids.slice(0, 0, 63))).code.may_fault);
}

cuda::Source trivial(std::int64_t n) {
  return {concat("extern \"C\" __global__ void set(int* x) { *x = ", n, "; }"), "sm_80", {"set"}};
}

TEST(Compiler, CompilesOnceForManyThreadsAndShowsTheLog) {
  const std::int64_t before = cuda::compilations();
  {
    std::vector<std::jthread> threads(4);
    std::ranges::generate(threads, [] { return std::jthread([] { cuda::compile(trivial(-1)); }); });
  }
  EXPECT_EQ(cuda::compilations(), before + 1);
  EXPECT_TRUE(fails_with(ErrorCode::device_failure, {"nonsense"},
                         [] { cuda::compile({"int x = nonsense;", "sm_80", {}}); }));
}

TEST(Compiler, ForgetsTheOldestAndChecksWhatItReadsFromDisk) {
  const ScratchFolder folder;
  const std::string cache = folder.path("new/cache");
  setenv("FLEXATTN_CUDA_CACHE", cache.c_str(), 1);
  const std::string cubin = cuda::compile(trivial(-2))->cubin();
  const std::filesystem::path file = *std::filesystem::directory_iterator(cache);
  const auto written = std::filesystem::last_write_time(file);

  const auto recompile = [&] {
    // A failure takes a place in the cache too, and an unknown architecture fails at once.
    for (std::size_t i = 0; i < cuda::kCachedPrograms; ++i) {
      EXPECT_THROW(cuda::compile({concat(i), "none", {}}), Error);
    }
    const std::int64_t before = cuda::compilations();
    EXPECT_EQ(cuda::compile(trivial(-2))->cubin(), cubin);
    EXPECT_EQ(cuda::compilations(), before + 1);
  };
  recompile();
  EXPECT_EQ(std::filesystem::last_write_time(file), written);
  std::fstream(file).seekp(-100, std::ios::end) << "damage";
  recompile();
  std::filesystem::resize_file(file, 10);
  recompile();
  EXPECT_GT(std::filesystem::file_size(file), cubin.size());
  unsetenv("FLEXATTN_CUDA_CACHE");
}

}  // namespace
}  // namespace flexattn::test
