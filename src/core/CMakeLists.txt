target_sources(flexattn_objects PRIVATE
  check.cc mapping.cc memory.cc operands.cc overlap.cc scalar.cc tensor.cc threads.cc)
