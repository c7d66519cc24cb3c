flexattn_add_vector_sources(epilogue.cc)
flexattn_add_joined_sources(flexattn_objects
  allocation.cc builtin.cc checks.cc constants.cc freeze_store.cc linear.cc onednn.cc product.cc
  prune.cc sharing.cc source.cc strips.cc)
