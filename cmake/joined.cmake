# flexattn_add_joined_sources(TARGET SOURCE...) compiles some sources of one folder as one unit. That
# reads their headers, and instantiates their templates, once for all of them. It nearly halves the
# time of the compiler and of clang-tidy. The names in their unnamed namespaces must differ.
#
# CMake's own unity builds leave out every source that has flags of its own, as the sanitized ones do.
function(flexattn_add_joined_sources target)
  file(RELATIVE_PATH folder ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR})
  set(includes "")
  foreach(source IN LISTS ARGN)
    string(APPEND includes "#include \"${folder}/${source}\"\n")
  endforeach()
  # .ci/lint finds it by this name.
  set(joined ${CMAKE_CURRENT_BINARY_DIR}/joined_${target}.cc)
  file(CONFIGURE OUTPUT ${joined} CONTENT "${includes}")
  target_sources(${target} PRIVATE ${joined})
  set(joined ${joined} PARENT_SCOPE)
endfunction()
