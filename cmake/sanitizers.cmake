# FLEXATTN_SANITIZE=ON checks everything. QUICK builds in a third of the time: it checks the library
# alone, on one instruction set, and leaves out the checks that take longest to compile.
# THREAD is ThreadSanitizer in their place, on one instruction set.
# FUZZ is for libFuzzer, which needs Clang: every check, on one instruction set, with coverage.

# These keep every inlined lambda and vector in memory, which makes the kernels take many minutes to
# compile. Without them, out-of-bounds accesses and integer overflow are still found.
set(FLEXATTN_SKIP_DEAR_CHECKS "")
# For code that only judges the library: the tests and the reference backend.
set(FLEXATTN_JUDGE_OPTIONS "")
if(NOT FLEXATTN_SANITIZE)
  return()
endif()

# -g1 gives reports their line numbers, without the bulk of full debug information.
set(sanitizers -fsanitize=address,undefined,float-cast-overflow)
if(FLEXATTN_SANITIZE STREQUAL "THREAD")
  set(sanitizers -fsanitize=thread)
endif()
add_compile_options(${sanitizers} -fno-sanitize-recover=all -fno-omit-frame-pointer -O1 -g1)
add_link_options(${sanitizers})
set(FLEXATTN_SKIP_DEAR_CHECKS -fno-sanitize-address-use-after-scope
  -fno-sanitize=alignment,null,object-size,pointer-overflow,vptr)

if(FLEXATTN_SANITIZE STREQUAL "QUICK")
  add_compile_options(${FLEXATTN_SKIP_DEAR_CHECKS})
  set(FLEXATTN_SKIP_DEAR_CHECKS "")
  # Optimising checked code takes three times as long as compiling it, which only inner loops repay.
  set(FLEXATTN_UNOPTIMISED "/src/(cache|capi|cuda|dispatch|io|layer|plan|weights)/|/src/cpu/attention/(backend|backward|explain)\\.cc")
  # The macro tells the tests that ASan still owns malloc.
  set(FLEXATTN_JUDGE_OPTIONS -fno-sanitize=all -g0 -D__SANITIZE_ADDRESS__)
  # Every fifth case of the long loops.
  set(FLEXATTN_TEST_ENVIRONMENT FLEXATTN_TEST_PARTS=5)
elseif(FLEXATTN_SANITIZE STREQUAL "FUZZ")
  if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
    message(FATAL_ERROR "FLEXATTN_SANITIZE=FUZZ needs Clang, not ${CMAKE_CXX_COMPILER_ID}")
  endif()
  # ASan sees no overrun inside one struct or workspace, but the checks of std::span and the like do.
  add_compile_options(-fsanitize=fuzzer-no-link -D_GLIBCXX_ASSERTIONS)
  # The kernels compare only loop counters, and tracing those would take most of their time.
  list(APPEND FLEXATTN_SKIP_DEAR_CHECKS -fno-sanitize-coverage=trace-cmp)
endif()

if(FLEXATTN_SANITIZE MATCHES "^(QUICK|THREAD|FUZZ)$")
  if(EXISTS /proc/cpuinfo)
    file(STRINGS /proc/cpuinfo avx2 REGEX "^flags.* avx2" LIMIT_COUNT 1)
  endif()
  if(avx2)
    add_compile_options(-march=haswell -maes -DHWY_COMPILE_ONLY_STATIC)
    list(APPEND FLEXATTN_TEST_ENVIRONMENT FLEXATTN_TEST_TARGETS=avx2)
  endif()
endif()
