flexattn_add_test(plan schedule_test.cc)
