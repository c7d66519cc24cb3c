flexattn_add_test(plan schedule_test.cc ${PROJECT_SOURCE_DIR}/bench/makespan.cc)
