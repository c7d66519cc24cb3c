target_sources(flexattn_objects PRIVATE check.cc memory.cc overlap.cc scalar.cc tensor.cc threads.cc)
