# Uses the library as other projects do, from a temporary folder. Each script reuses this tree's
# objects, so none compiles the library. A sanitized or foreign library would not link there.
if(FLEXATTN_SANITIZE OR CMAKE_CROSSCOMPILING OR NOT FLEXATTN_ENABLE_INSTALL
    OR NOT PROJECT_IS_TOP_LEVEL)
  return()
endif()

# What the other builds must have in common with this one.
set(cache "")
foreach(name CMAKE_CXX_COMPILER CMAKE_PREFIX_PATH CMAKE_INSTALL_LIBDIR ONEDNN_ROOT)
  if(${name})
    string(APPEND cache "set(${name} [[${${name}}]] CACHE STRING \"\")\n")
  endif()
endforeach()
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/cache.cmake "${cache}")
file(GENERATE OUTPUT objects-$<CONFIG>.txt
  CONTENT "$<JOIN:$<TARGET_OBJECTS:flexattn_objects>,\n>\n")

set(environment
  BUILD=${PROJECT_BINARY_DIR} CONFIG=$<CONFIG> VERSION=${PROJECT_VERSION}
  CXX=${CMAKE_CXX_COMPILER} CMAKE_GENERATOR=${CMAKE_GENERATOR} LIBDIR=${CMAKE_INSTALL_LIBDIR}
  SHARED=$<BOOL:${BUILD_SHARED_LIBS}> TOOL=$<BOOL:${FLEXATTN_BUILD_TOOL}>
  ONEDNN=$<BOOL:${FLEXATTN_HAS_ONEDNN}>
  OBJECTS=${CMAKE_CURRENT_BINARY_DIR}/objects-$<CONFIG>.txt)

add_test(NAME package_static COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/installed.sh static)
add_test(NAME package_shared COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/installed.sh shared)
add_test(NAME package_subproject COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/subproject.sh)
set_tests_properties(package_static package_shared package_subproject PROPERTIES
  ENVIRONMENT "${environment}")

# The same with the library really compiled, for `make check-full`.
add_custom_target(check_subproject USES_TERMINAL VERBATIM
  COMMAND ${CMAKE_COMMAND} -E env ${environment} OBJECTS=
    bash ${CMAKE_CURRENT_SOURCE_DIR}/subproject.sh)
