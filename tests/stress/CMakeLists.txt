# CTest runs the quick form of each check, and docs/developing.md has the targets of the full ones.
flexattn_add_test(stress stress_test.cc)
target_link_libraries(stress_test PRIVATE flexattn_test_support)
flexattn_add_test(allocation allocation_test.cc)
target_link_libraries(allocation_test PRIVATE flexattn_failing_new)
target_compile_options(allocation_test PRIVATE -O0)
