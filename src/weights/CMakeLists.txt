flexattn_add_vector_sources(epilogue.cc)
target_sources(flexattn_objects PRIVATE
  builtin.cc checks.cc linear.cc onednn.cc pages.cc product.cc prune.cc source.cc strips.cc
  constants.cc freeze_store.cc sharing.cc)
