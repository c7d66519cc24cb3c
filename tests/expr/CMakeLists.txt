flexattn_add_test(expr ready_made_test.cc text_test.cc trace_test.cc)
target_sources(expr_test PRIVATE ranges_test.cc)
target_link_libraries(expr_test PRIVATE flexattn_test_support)

# Passes if the compiler refuses misuse.cc with `advice`. Built as it is, the file must compile.
function(flexattn_add_misuse_test name macro advice)
  add_test(NAME ${name} COMMAND ${CMAKE_CXX_COMPILER} -std=c++20 -fsyntax-only -D${macro}
    -I${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR}/misuse.cc)
  set_tests_properties(${name} PROPERTIES PASS_REGULAR_EXPRESSION "static.assert[^\n]*${advice}")
endfunction()
target_sources(expr_test PRIVATE misuse.cc)
flexattn_add_misuse_test(expr_refuses_if MISUSE_IF "use flexattn::where")
flexattn_add_misuse_test(expr_refuses_integer_division MISUSE_DIVIDE "use flexattn::floor_div")
