# flexattn_precompile(TARGET [REUSE_FROM OTHER]) gives a target a precompiled header, with GCC.
# Most files take longer over the standard headers than over their own code.
function(flexattn_precompile target)
  if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    return()
  endif()
  if(ARGN)
    target_precompile_headers(${target} ${ARGN})
  else()
    target_precompile_headers(${target} PRIVATE ${PROJECT_SOURCE_DIR}/cmake/precompiled.h)
  endif()
endfunction()

# GCC reads the header's text where a file's macros differ, which is no fault. It does not compare
# every flag, so a file whose code depends on a flag of its own sets SKIP_PRECOMPILE_HEADERS.
set(CMAKE_PCH_WARN_INVALID OFF)
