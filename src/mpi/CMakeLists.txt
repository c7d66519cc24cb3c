# A library of its own, so that flexattn itself never depends on MPI.
add_library(flexattn_mpi group.cc)
flexattn_add_joined_sources(flexattn_mpi
  channel.cc checks.cc decode.cc masks.cc partial.cc prefill.cc)
add_library(flexattn::mpi ALIAS flexattn_mpi)
target_link_libraries(flexattn_mpi
  PUBLIC flexattn MPI::MPI_CXX
  PRIVATE $<BUILD_INTERFACE:flexattn_options> Threads::Threads)
set_source_files_properties(group.cc
  PROPERTIES COMPILE_DEFINITIONS FLEXATTN_VERSION="${PROJECT_VERSION}")
# The time goes to the kernels, which are not here.
target_compile_options(flexattn_mpi PRIVATE $<$<CONFIG:Release>:-O1>)
set_target_properties(flexattn_mpi PROPERTIES EXPORT_NAME mpi
  POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON
  VERSION ${PROJECT_VERSION} SOVERSION ${soversion})
if(BUILD_SHARED_LIBS)
  # The shared core library hides these.
  target_sources(flexattn_mpi PRIVATE ../core/check.cc ../core/operands.cc ../core/overlap.cc)
  if(NOT APPLE)
    target_link_options(flexattn_mpi PRIVATE
      LINKER:--version-script=${exports} $<$<NOT:$<BOOL:${FLEXATTN_SANITIZE}>>:LINKER:-z,defs>)
    set_target_properties(flexattn_mpi PROPERTIES LINK_DEPENDS ${exports})
  endif()
endif()
