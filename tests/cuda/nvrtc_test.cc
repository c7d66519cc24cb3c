// Which NVRTC is taken for a GPU, and what `info` says of it. The GPUs are the fake driver's.

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <iostream>

#include "core/check.h"
#include "cuda/compiler.h"
#include "cuda/fake_driver.h"
#include "flexattn/flexattn.h"

namespace flexattn::test {
namespace {

// A process chooses once, so each case is a new one, with GPUs that only the fake NVRTC knows.
// NOLINTNEXTLINE(readability-function-cognitive-complexity): the macro's.
void expect_info(const std::function<void()>& arrange, bool available, const char* pattern) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto report = [&] {
    unsetenv("FLEXATTN_NVRTC");
    fake_driver().version = 13000;
    fake_driver().major_capability = 99;
    arrange();
    const std::vector<BackendInfo> backends = system_info().backends;
    const BackendInfo& cuda = *std::ranges::find(backends, Backend::cuda, &BackendInfo::backend);
    std::cerr << cuda.detail;
    std::_Exit(cuda.available ? 0 : 1);
  };
  EXPECT_EXIT(report(), testing::ExitedWithCode(available ? 0 : 1), pattern);
}

TEST(Nvrtc, OneThatKnowsTheGpuIsTakenBeforeThoseFoundEarlier) {
  expect_info([] { setenv("CUDA_PATH", FLEXATTN_FAKE_TOOLKIT, 1); }, true,
              R"(\(sm_990, 81920 MiB\).*NVRTC 13\.99)");
}

TEST(Nvrtc, WithoutSuchAOneTheDriverCompilesPtx) {
  expect_info([] {}, true, "sm_990, through PTX");
  const auto program = cuda::compile({"extern \"C\" __global__ void f() {}", "sm_990", {"f"}});
  EXPECT_NE(program->cubin().find(".entry f("), std::string::npos);
}

TEST(Nvrtc, InfoSaysWhyNeitherWorks) {
  expect_info([] { fake_driver().compiles_ptx = false; }, false,
              "NVRTC does not know it, and its PTX does not load");
}

TEST(Nvrtc, OneThatIsNewerThanTheDriverIsRefused) {
  expect_info(
      [] {
        fake_driver().version = 12040;
        setenv("FLEXATTN_NVRTC", FLEXATTN_FAKE_TOOLKIT "/lib/libnvrtc.so.13", 1);
      },
      false, R"(FLEXATTN_NVRTC is NVRTC 13\.99, but .* 12)");
}

// On sm_89, NVRTC 12.0 refuses the instruction that later ones use.
TEST(Nvrtc, TheOldestWidensFp8WithoutTheInstruction) {
  const auto cubin = [](const char* minor, const char* widened) {
    const std::string text =
        concat("#undef __CUDACC_VER_MAJOR__\n#undef __CUDACC_VER_MINOR__\n",
               "#define __CUDACC_VER_MAJOR__ 12\n#define __CUDACC_VER_MINOR__ ", minor,
               "\n#include \"elements.cuh\"\nusing namespace flexattn::cuda::kernel;\n",
               "extern \"C\" __global__ void f(float* x, u32 word) { *x = ", widened, "; }");
    return cuda::compile({text, "sm_89", {"f"}})->cubin();
  };
  EXPECT_TRUE(cubin("0", "widen_byte<Fp8>(word, 0)") ==
              cubin("0", "mod_ops::fp8_to_float(word & 0xff)"));
}

}  // namespace
}  // namespace flexattn::test
