flexattn_add_vector_sources(convert.cc)
target_sources(flexattn_objects PRIVATE
  blocks.cc check.cc copy.cc fork.cc isa.cc mapping.cc memory.cc operands.cc overlap.cc room.cc scalar.cc team.cc
  tensor.cc threads.cc user_pool.cc)
