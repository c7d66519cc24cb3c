flexattn_add_vector_sources(head_loops.cc kernels.cc lines.cc)
target_sources(flexattn_objects PRIVATE
  builtin.cc checks.cc linear.cc onednn.cc pages.cc product.cc prune.cc source.cc strips.cc
  constants.cc freeze_store.cc sharing.cc
  head_pass.cc layer.cc layer_load.cc layer_plan.cc layer_step.cc)
