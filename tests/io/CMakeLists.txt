flexattn_add_test(io safetensors_test.cc)
