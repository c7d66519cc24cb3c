# The install rules. Nothing that they write holds the prefix, so an installation can be moved.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(installed flexattn)
install(TARGETS flexattn EXPORT flexattn INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/flexattn TYPE INCLUDE FILES_MATCHING PATTERN *.h)
if(FLEXATTN_BUILD_TOOL)
  list(APPEND installed flexattn_tool)
  install(TARGETS flexattn_tool)
endif()
if(FLEXATTN_WITH_MPI)
  list(APPEND installed flexattn_mpi)
  install(TARGETS flexattn_mpi EXPORT flexattn-mpi)
  if(BUILD_SHARED_LIBS AND NOT APPLE)
    # A program's own search path does not serve its libraries' needs.
    set_property(TARGET flexattn_mpi APPEND PROPERTY INSTALL_RPATH $ORIGIN)
  endif()
endif()
# Dependencies from outside the system's folders, such as conda's, must still be found at run time.
if(NOT DEFINED CMAKE_INSTALL_RPATH_USE_LINK_PATH)
  set_target_properties(${installed} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
endif()

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/flexattn)
set(generated ${PROJECT_BINARY_DIR}/package)
configure_file(cmake/flexattn-config.cmake.in ${generated}/flexattn-config.cmake @ONLY)
# A minor release changes the soname, but compiles the programs of the ones before it.
write_basic_package_version_file(${generated}/flexattn-config-version.cmake
  COMPATIBILITY SameMajorVersion)
install(EXPORT flexattn NAMESPACE flexattn:: FILE flexattn-targets.cmake
  DESTINATION ${package_folder})
if(FLEXATTN_WITH_MPI)
  install(EXPORT flexattn-mpi NAMESPACE flexattn:: FILE flexattn-mpi-targets.cmake
    DESTINATION ${package_folder})
endif()
install(FILES ${generated}/flexattn-config.cmake ${generated}/flexattn-config-version.cmake
  DESTINATION ${package_folder})

include(cmake/pkg_config.cmake)
