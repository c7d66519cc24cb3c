# Builds and runs examples/*.cc and the C and C++ of the manual, as it is today and as it was released.
# tests/python/test_docs.py has the rest of the manual, and fails if no test has a block.

function(add_example name source)
  add_executable(${name} ${source})
  # As a user's program does, it sees only the public headers and links the library.
  target_link_libraries(${name} PRIVATE flexattn::flexattn)
  target_compile_options(${name} PRIVATE -O0 -Wall
    $<$<BOOL:${FLEXATTN_WARNINGS_AS_ERRORS}>:-Werror>)
  add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -DPROGRAM=$<TARGET_FILE:${name}>
    -DSOURCE=${source} -P ${CMAKE_CURRENT_SOURCE_DIR}/run_example.cmake)
  # Programs write files of the same names, and run side by side.
  file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/work/${name})
  set_tests_properties(${name} PROPERTIES
    WORKING_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/work/${name})
endfunction()

# Writes the Nth block in `language` to FOLDER/PAGE_N.LANGUAGE, for tests to include, and appends the
# blocks that are whole programs to the list `programs`.
function(extract_blocks page language folder)
  cmake_path(GET page STEM stem)
  file(READ ${page} rest)
  set(fence "```${language}\n")
  string(LENGTH "${fence}" fence_length)
  set(count 0)
  while(TRUE)
    string(FIND "${rest}" "${fence}" begin)
    if(begin EQUAL -1)
      break()
    endif()
    math(EXPR begin "${begin} + ${fence_length}")
    string(SUBSTRING "${rest}" ${begin} -1 rest)
    string(FIND "${rest}" "```" length)
    string(SUBSTRING "${rest}" 0 ${length} code)

    math(EXPR count "${count} + 1")
    set(block ${CMAKE_CURRENT_BINARY_DIR}/${folder}/${stem}_${count}.${language})
    file(WRITE ${block}.new "${code}")
    file(COPY_FILE ${block}.new ${block} ONLY_IF_DIFFERENT)
    if(code MATCHES "int main\\(")
      list(APPEND programs ${block})
    endif()
  endwhile()
  set(programs ${programs} PARENT_SCOPE)
endfunction()

# Adds each of `programs` as PREFIX_NAME, unless its text has a test already.
macro(add_new_programs prefix)
  foreach(source IN LISTS programs)
    file(SHA1 ${source} hash)
    cmake_path(GET source STEM stem)
    string(MAKE_C_IDENTIFIER ${prefix}_${stem} name)
    if(NOT hash IN_LIST tested)
      list(APPEND tested ${hash})
      add_example(${name} ${source})
    endif()
  endforeach()
  set(programs "")
endmacro()

enable_language(C)
# tests/capi builds this one.
file(SHA1 ${PROJECT_SOURCE_DIR}/examples/quickstart.c tested)
file(GLOB programs CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/examples/*.cc)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${programs})
add_new_programs(example)

file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/docs/*.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${pages})
foreach(page IN LISTS pages)
  foreach(language cpp cmake sh)
    extract_blocks(${page} ${language} blocks)
  endforeach()
endforeach()
add_new_programs(docs)

add_example(docs_fragments ${CMAKE_CURRENT_SOURCE_DIR}/fragments.cc)
target_include_directories(docs_fragments PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/tests/released/manual/*.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${pages})
foreach(page IN LISTS pages)
  foreach(language cpp c)
    extract_blocks(${page} ${language} released/blocks)
  endforeach()
endforeach()
list(FILTER programs EXCLUDE REGEX "/mpi_[^/]*$")  # tests/mpi runs it.
add_new_programs(released)
target_include_directories(released_fragments_1 PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/released)
