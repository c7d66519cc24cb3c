flexattn_add_vector_sources(head_loops.cc)
target_sources(flexattn_objects PRIVATE checks.cc head_pass.cc layer.cc load.cc plan.cc step.cc)
