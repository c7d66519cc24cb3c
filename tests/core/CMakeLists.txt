flexattn_add_test(core convert_test.cc fork_test.cc scalar_test.cc tensor_test.cc threads_test.cc)
