flexattn_add_vector_sources(convert.cc)
flexattn_add_joined_sources(flexattn_objects
  blocks.cc check.cc copy.cc cpus.cc fork.cc isa.cc mapping.cc memory.cc numa.cc operands.cc
  overlap.cc room.cc scalar.cc tensor.cc thread_own.cc threads.cc)
target_sources(flexattn_objects PRIVATE crew.cc team.cc user_pool.cc)
if(FLEXATTN_HAS_HWLOC)
  target_sources(flexattn_objects PRIVATE topology.cc)
  target_include_directories(flexattn_objects SYSTEM PRIVATE ${HWLOC_INCLUDE_DIR})
  target_link_libraries(flexattn_objects PRIVATE ${HWLOC_LIBRARY})
else()
  target_sources(flexattn_objects PRIVATE topology_absent.cc)
endif()
