# Writes and installs flexattn.pc.

# Adds linker flags for libraries, given by name or by file, to `libs`.
function(flexattn_append_libs)
  foreach(library IN LISTS ARGN)
    if(IS_ABSOLUTE ${library})
      cmake_path(GET library PARENT_PATH folder)
      if(NOT folder IN_LIST CMAKE_CXX_IMPLICIT_LINK_DIRECTORIES)
        string(APPEND libs " -L${folder}")
      endif()
      cmake_path(GET library STEM library)
      string(REGEX REPLACE "^lib" "" library ${library})
    endif()
    string(APPEND libs " -l${library}")
  endforeach()
  set(libs "${libs}" PARENT_SCOPE)
endfunction()

# An archive is installed alone, so its dependencies are needed with or without --static.
set(libs "")
set(requires "")
if(NOT BUILD_SHARED_LIBS)
  set(requires "libhwy >= ${hwy_VERSION}")
  if(FLEXATTN_HAS_ONEDNN)
    flexattn_append_libs(${ONEDNN_LIBRARY})
  endif()
  flexattn_append_libs(${OpenMP_CXX_LIBRARIES} ${CMAKE_DL_LIBS} ${cxx_runtime})
endif()

set(prefix ${CMAKE_INSTALL_PREFIX})
if(NOT IS_ABSOLUTE ${CMAKE_INSTALL_LIBDIR})
  string(REGEX REPLACE "[^/]+" ".." prefix ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
  set(prefix "\${pcfiledir}/${prefix}")
endif()
# Appending an absolute path replaces the prefix.
set(libdir "")
set(includedir "")
cmake_path(APPEND libdir "\${prefix}" ${CMAKE_INSTALL_LIBDIR})
cmake_path(APPEND includedir "\${prefix}" ${CMAKE_INSTALL_INCLUDEDIR})

configure_file(cmake/flexattn.pc.in ${generated}/flexattn.pc @ONLY)
install(FILES ${generated}/flexattn.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
