flexattn_add_test(core fork_test.cc scalar_test.cc tensor_test.cc threads_test.cc)
