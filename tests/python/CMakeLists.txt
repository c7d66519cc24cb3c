# Each test leaves the reasons for its skips in skipped/, which `make test` prints.
file(REMOVE_RECURSE ${CMAKE_CURRENT_BINARY_DIR}/skipped)

if(NOT FLEXATTN_BUILD_PYTHON)
  add_test(NAME python COMMAND ${CMAKE_COMMAND} -E echo "Skipped: FLEXATTN_BUILD_PYTHON is off")
  set_tests_properties(python PROPERTIES SKIP_REGULAR_EXPRESSION Skipped)
  return()
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

# test_GROUP*.py is one CTest test for each of these groups, since importing PyTorch takes seconds.
# The other files are the test `python`.
file(GLOB rest CONFIGURE_DEPENDS test_*.py)
foreach(group torch transformers wheel "")
  file(GLOB files test_${group}*.py)
  if(group)
    list(REMOVE_ITEM rest ${files} "")
    set(name python_${group})
  else()
    set(files ${rest})
    set(name python)
  endif()
  if(files)
    add_test(NAME ${name} COMMAND ${Python_EXECUTABLE} -m pytest --quiet ${files}
      --skip-report=${CMAKE_CURRENT_BINARY_DIR}/skipped/${name})
    # 5 is pytest's status for a run in which no test ran.
    set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 5 LABELS python ENVIRONMENT
      "PYTHONPATH=${PROJECT_BINARY_DIR}/python;FLEXATTN_BUILD_DIR=${PROJECT_BINARY_DIR}")
  endif()
endforeach()
