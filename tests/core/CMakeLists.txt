flexattn_add_test(core scalar_test.cc tensor_test.cc threads_test.cc)
