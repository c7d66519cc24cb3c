# Builds and runs examples/*.cc, and every ```cpp block of README.md and docs/*.md that has a `main`.
# A block that starts with `// examples/NAME.cc` must be that file, which is then built only once.

function(add_example name source)
  add_executable(${name} ${source})
  # As a user's program does, it sees only the public headers and links the library.
  target_link_libraries(${name} PRIVATE flexattn::flexattn)
  target_compile_options(${name} PRIVATE -O0 -Wall
    $<$<BOOL:${FLEXATTN_WARNINGS_AS_ERRORS}>:-Werror>)
  add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -DPROGRAM=$<TARGET_FILE:${name}>
    -DSOURCE=${source} -P ${CMAKE_CURRENT_SOURCE_DIR}/run_example.cmake)
endfunction()

function(add_examples_of page)
  file(RELATIVE_PATH stem ${PROJECT_SOURCE_DIR} ${page})
  string(REGEX REPLACE "\\.md$" "" stem ${stem})
  string(MAKE_C_IDENTIFIER ${stem} stem)
  file(READ ${page} rest)
  set(count 0)
  while(TRUE)
    string(FIND "${rest}" "```cpp\n" begin)
    if(begin EQUAL -1)
      break()
    endif()
    math(EXPR begin "${begin} + 7")
    string(SUBSTRING "${rest}" ${begin} -1 rest)
    string(FIND "${rest}" "```" length)
    string(SUBSTRING "${rest}" 0 ${length} code)
    if(NOT code MATCHES "int main\\(")
      continue()
    endif()

    math(EXPR count "${count} + 1")
    set(name ${stem}_${count})
    set(source ${CMAKE_CURRENT_BINARY_DIR}/${name}.cc)
    file(WRITE ${source}.new "${code}")
    file(COPY_FILE ${source}.new ${source} ONLY_IF_DIFFERENT)
    if(code MATCHES "^// (examples/[a-z0-9_]+\\.cc)")
      add_test(NAME ${name}_is_current
        COMMAND diff -u ${PROJECT_SOURCE_DIR}/${CMAKE_MATCH_1} ${source})
    else()
      add_example(${name} ${source})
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
  add_examples_of(${page})
endforeach()
