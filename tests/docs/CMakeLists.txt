# Builds and runs examples/*.cc and the C++ of the manual. tests/python/test_docs.py has the rest of
# the manual, and fails if no test has a block.

function(add_example name source)
  add_executable(${name} ${source})
  # As a user's program does, it sees only the public headers and links the library.
  target_link_libraries(${name} PRIVATE flexattn::flexattn)
  target_compile_options(${name} PRIVATE -O0 -Wall
    $<$<BOOL:${FLEXATTN_WARNINGS_AS_ERRORS}>:-Werror>)
  add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -DPROGRAM=$<TARGET_FILE:${name}>
    -DSOURCE=${source} -P ${CMAKE_CURRENT_SOURCE_DIR}/run_example.cmake)
endfunction()

# Writes the Nth block in `language` to blocks/PAGE_N.LANGUAGE, for tests to include. A whole program
# becomes a test, unless it is a copy of a file in examples/.
function(extract_blocks page language)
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
    set(block ${CMAKE_CURRENT_BINARY_DIR}/blocks/${stem}_${count}.${language})
    file(WRITE ${block}.new "${code}")
    file(COPY_FILE ${block}.new ${block} ONLY_IF_DIFFERENT)
    if(code MATCHES "int main\\(" AND NOT code MATCHES "^// examples/")
      string(MAKE_C_IDENTIFIER docs_${stem}_${count} name)
      add_example(${name} ${block})
    endif()
  endwhile()
endfunction()

file(GLOB examples CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/examples/*.cc)
foreach(source IN LISTS examples)
  cmake_path(GET source STEM name)
  add_example(example_${name} ${source})
endforeach()

file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/docs/*.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${pages})
foreach(page IN LISTS pages)
  foreach(language cpp cmake sh)
    extract_blocks(${page} ${language})
  endforeach()
endforeach()

add_example(docs_fragments ${CMAKE_CURRENT_SOURCE_DIR}/fragments.cc)
target_include_directories(docs_fragments PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
