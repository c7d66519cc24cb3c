flexattn_add_vector_sources(convert.cc)
target_sources(flexattn_objects PRIVATE
  blocks.cc check.cc copy.cc cpus.cc crew.cc fork.cc isa.cc mapping.cc memory.cc numa.cc operands.cc
  overlap.cc room.cc scalar.cc team.cc tensor.cc thread_own.cc threads.cc user_pool.cc)
if(FLEXATTN_HAS_HWLOC)
  target_sources(flexattn_objects PRIVATE topology.cc)
  target_include_directories(flexattn_objects SYSTEM PRIVATE ${HWLOC_INCLUDE_DIR})
  target_link_libraries(flexattn_objects PRIVATE ${HWLOC_LIBRARY})
else()
  target_sources(flexattn_objects PRIVATE topology_absent.cc)
endif()
