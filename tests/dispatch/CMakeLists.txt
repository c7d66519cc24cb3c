# The backend-neutral suites of the forward and the backward pass.
#   FLEXATTN_TEST_TARGETS    runs only these, for example "avx2,portable" or "cuda-hopper"
#   FLEXATTN_TEST_PROBLEMS   how many random problems to run
#   FLEXATTN_TEST_SEED       the first one's seed
flexattn_add_test(dispatch
  accuracy_test.cc values_test.cc mods_test.cc dear_mods_test.cc block_masks_test.cc plan_test.cc
  checks_test.cc merge_test.cc ragged_test.cc stored_test.cc hosted_test.cc int8_test.cc)
target_link_libraries(dispatch_test PRIVATE flexattn_test_support)
flexattn_add_test(gradients
  gradients_test.cc hidden_test.cc huge_bias_test.cc many_threads_test.cc negligible_test.cc
  selected_test.cc dropout_test.cc float64_test.cc
  ../reference/differences_test.cc)
target_link_libraries(gradients_test PRIVATE flexattn_test_support)
