# `cpack` makes a tarball and, where Debian's tools are, a .deb. Each holds what is installed.

set(CPACK_GENERATOR TGZ)
find_program(FLEXATTN_DPKG_SHLIBDEPS dpkg-shlibdeps)
mark_as_advanced(FLEXATTN_DPKG_SHLIBDEPS)
if(FLEXATTN_DPKG_SHLIBDEPS)
  list(APPEND CPACK_GENERATOR DEB)
endif()

if(NOT CPACK_PACKAGE_CONTACT)
  set(CPACK_PACKAGE_CONTACT "The flexattn maintainers")
endif()
set(CPACK_PACKAGE_VENDOR flexattn)
set(CPACK_PACKAGE_DESCRIPTION "A library, with C++ and C headers, that turns a mask function and a
score function into a fused attention kernel. It also has a paged KV cache
and prepacked weights.")
string(TOLOWER flexattn-${PROJECT_VERSION}-${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR}
  CPACK_PACKAGE_FILE_NAME)
set(CPACK_STRIP_FILES ON)
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_SOURCE_GENERATOR TGZ)
set(CPACK_SOURCE_IGNORE_FILES "/\\.git" "/\\.venv" "^${PROJECT_SOURCE_DIR}/build")

set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION libdevel)
# dpkg-shlibdeps finds what the tool and the shared library need. An archive says nothing of that.
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
if(BUILD_SHARED_LIBS)
  # This also makes the package run ldconfig.
  set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
else()
  string(REGEX MATCH "^[0-9]+" compiler_major ${CMAKE_CXX_COMPILER_VERSION})
  set(depends "libhwy-dev (>= ${hwy_VERSION})")
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # It brings libgomp too.
    list(APPEND depends libstdc++-${compiler_major}-dev)
  else()
    list(APPEND depends libstdc++-dev libomp-${compiler_major}-dev)
  endif()
  if(FLEXATTN_HAS_ONEDNN)
    list(APPEND depends libdnnl-dev)
  endif()
  if(FLEXATTN_HAS_HWLOC)
    list(APPEND depends libhwloc-dev)
  endif()
  list(JOIN depends ", " CPACK_DEBIAN_PACKAGE_DEPENDS)
endif()

include(CPack)
