flexattn_add_test(linear linear_test.cc)
target_link_libraries(linear_test PRIVATE flexattn_test_support)
# A program of its own, since it replaces `new`.
flexattn_add_test(constants constants_test.cc)
target_link_libraries(constants_test PRIVATE flexattn_failing_new)
