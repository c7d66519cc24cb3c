target_sources(flexattn_objects PRIVATE
  check.cc fork.cc isa.cc mapping.cc memory.cc operands.cc overlap.cc room.cc scalar.cc team.cc
  tensor.cc threads.cc user_pool.cc)
