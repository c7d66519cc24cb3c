flexattn_add_test(expr widths_test.cc)
flexattn_add_joined_sources(expr_test
  operations_test.cc ranges_test.cc ready_made_test.cc small_stack_test.cc text_test.cc
  trace_test.cc)
target_link_libraries(expr_test PRIVATE flexattn_test_support)

# Passes if the compiler refuses `file` with `advice`. Built as it is, the file must compile.
function(flexattn_add_misuse_test name file macro advice)
  add_test(NAME ${name} COMMAND ${CMAKE_CXX_COMPILER} -std=c++20 -fsyntax-only -D${macro}
    -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src ${CMAKE_CURRENT_SOURCE_DIR}/${file})
  set_tests_properties(${name} PROPERTIES PASS_REGULAR_EXPRESSION "static.assert[^\n]*${advice}")
endfunction()
target_sources(expr_test PRIVATE missing_derivative.cc misuse.cc)
flexattn_add_misuse_test(expr_refuses_if misuse.cc MISUSE_IF "use flexattn::where")
flexattn_add_misuse_test(expr_refuses_integer_division misuse.cc MISUSE_DIVIDE
  "use flexattn::floor_div")
flexattn_add_misuse_test(expr_refuses_a_row_without_a_derivative missing_derivative.cc
  MISUSE_NO_DERIVATIVE "needs a derivative")
