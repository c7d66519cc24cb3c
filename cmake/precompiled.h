// What nearly every file includes. See precompiled.cmake.

// clang-tidy does without, so it still finds a file that lacks an include of its own.
#ifndef __clang_analyzer__
#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <span>
#include <sstream>
#include <string>
#include <vector>

#ifdef FLEXATTN_PRECOMPILE_GTEST
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#elif defined(__x86_64__)
#include <immintrin.h>
#endif
#endif
