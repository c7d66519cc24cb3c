# The library's objects. The tests and the tool link them directly, to reach private symbols.
add_library(flexattn_objects OBJECT)
set_target_properties(flexattn_objects PROPERTIES
  POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
target_link_libraries(flexattn_objects
  PUBLIC flexattn_options
  PRIVATE OpenMP::OpenMP_CXX hwy::hwy Eigen3::Eigen nlohmann_json::nlohmann_json)
flexattn_precompile(flexattn_objects)
# Kernels keep floats, integers and pairs of bf16 in the same buffers.
target_compile_options(flexattn_objects PRIVATE -fno-strict-aliasing)

# Adds sources that Highway compiles for each target.
function(flexattn_add_vector_sources)
  target_sources(flexattn_objects PRIVATE ${ARGN})
  list(TRANSFORM ARGN PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/ OUTPUT_VARIABLE paths)
  set_property(TARGET flexattn_objects APPEND PROPERTY VECTOR_SOURCES ${paths})
  # GCC warns of its own intrinsics, and a precompiled header forgets the pragma that stops that.
  set_property(SOURCE ${ARGN} TARGET_DIRECTORY flexattn_objects PROPERTY COMPILE_OPTIONS
    -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>
    ${FLEXATTN_SKIP_DEAR_CHECKS})
  if(FLEXATTN_SKIP_DEAR_CHECKS)
    set_property(SOURCE ${ARGN} TARGET_DIRECTORY flexattn_objects PROPERTY SKIP_PRECOMPILE_HEADERS ON)
  endif()
endfunction()

# A folder includes only from those before it.
foreach(folder core io expr mask cache plan cpu cuda reference dispatch weights layer capi)
  add_subdirectory(${folder})
endforeach()

if(FLEXATTN_UNOPTIMISED)
  get_target_property(cold flexattn_objects SOURCES)
  get_target_property(kernels flexattn_objects VECTOR_SOURCES)
  list(FILTER cold INCLUDE REGEX "${FLEXATTN_UNOPTIMISED}")
  list(REMOVE_ITEM cold ${kernels})
  set_property(SOURCE ${cold} APPEND PROPERTY COMPILE_OPTIONS -O0)
endif()

# What users link: shared or static, as BUILD_SHARED_LIBS says. It links what its objects do. An
# installed archive's dependencies are listed in cmake/flexattn-config.cmake.in and pkg_config.cmake.
add_library(flexattn)
add_library(flexattn::flexattn ALIAS flexattn)
target_link_libraries(flexattn PRIVATE $<BUILD_INTERFACE:flexattn_objects>)
target_include_directories(flexattn INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
# A project without C++ cannot be asked for a C++ standard.
target_compile_features(flexattn INTERFACE $<$<BOOL:$<CXX_COMPILER_ID>>:cxx_std_20>)

# What a C compiler leaves out when it links C++ objects.
set(cxx_runtime ${CMAKE_CXX_IMPLICIT_LINK_LIBRARIES})
list(FILTER cxx_runtime INCLUDE REGEX "^(stdc\\+\\+|c\\+\\+|c\\+\\+abi|m)$")
list(REMOVE_DUPLICATES cxx_runtime)
set(cxx_runtime ${cxx_runtime} PARENT_SCOPE)
if(NOT BUILD_SHARED_LIBS)
  target_link_libraries(flexattn INTERFACE "$<$<LINK_LANGUAGE:C>:${cxx_runtime}>")
endif()

# Before 1.0 a minor release may break the ABI.
set(soversion ${PROJECT_VERSION_MAJOR})
if(PROJECT_VERSION_MAJOR EQUAL 0)
  string(APPEND soversion .${PROJECT_VERSION_MINOR})
endif()
set_target_properties(flexattn PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${soversion})
if(BUILD_SHARED_LIBS AND NOT APPLE)
  set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
  target_link_options(flexattn PRIVATE LINKER:--version-script=${exports})
  set_target_properties(flexattn PROPERTIES LINK_DEPENDS ${exports})
endif()

if(FLEXATTN_HAS_ONEDNN)
  target_link_libraries(flexattn_objects PRIVATE ${FLEXATTN_ONEDNN_LINKS})
endif()

if(FLEXATTN_WITH_MPI)
  add_subdirectory(mpi)
endif()
if(FLEXATTN_LLAMA_CPP_DIR)
  add_subdirectory(ggml)
endif()
if(FLEXATTN_BUILD_PYTHON)
  add_subdirectory(python)
endif()
if(FLEXATTN_BUILD_TOOL)
  add_subdirectory(cli)
  # To Ninja, `flexattn` is the tool's file. So this one name builds all that is installed.
  add_dependencies(flexattn_tool flexattn)
endif()
