# The Python package. The build tree holds an importable one in python/, and the install component
# `python` is the content of the wheel.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind 3.1 REQUIRED CONFIG)

set(package ${PROJECT_BINARY_DIR}/python/flexattn)

# The domain keeps its types apart from those of other extensions that use the library.
nanobind_add_module(flexattn_python NB_DOMAIN flexattn NB_SUPPRESS_WARNINGS
  activation.cc attention.cc cache.cc describer.cc digest.cc gil.cc layer.cc mod_cache.cc mods.cc
  module.cc norm.cc projection.cc repeats.cc room.cc step_arrays.cc step_attention.cc tensors.cc
  torch_views.cc weights.cc)
target_link_libraries(flexattn_python PRIVATE flexattn_objects hwy::hwy)
# nanobind optimizes for size, but these take time in every call.
set_source_files_properties(activation.cc describer.cc digest.cc norm.cc repeats.cc torch_views.cc
  PROPERTIES COMPILE_OPTIONS "$<$<NOT:$<CONFIG:Debug>>:-O3>;-fno-strict-aliasing")
set_target_properties(flexattn_python PROPERTIES
  OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY $<1:${package}>)
set_source_files_properties(module.cc PROPERTIES
  COMPILE_DEFINITIONS FLEXATTN_VERSION="${PROJECT_VERSION}")
# The process may also hold a libflexattn of another version, so none of this one is exported.
target_link_options(flexattn_python PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

# Links, so that an edit needs no build.
file(GLOB entries CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/flexattn flexattn/*)
list(REMOVE_ITEM entries __pycache__)
file(GLOB old_links ${package}/*)
foreach(link IN LISTS old_links)
  if(IS_SYMLINK ${link})
    file(REMOVE ${link})
  endif()
endforeach()
file(MAKE_DIRECTORY ${package})
foreach(entry IN LISTS entries)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/flexattn/${entry} ${package}/${entry} SYMBOLIC)
endforeach()

set(component COMPONENT python EXCLUDE_FROM_ALL)
install(TARGETS flexattn_python LIBRARY DESTINATION flexattn ${component})
install(DIRECTORY flexattn DESTINATION . ${component} PATTERN __pycache__ EXCLUDE)
install(FILES flexattn_vllm.py DESTINATION . ${component})

# A header of each library that is compiled in, by which bundle.py finds its licence.
set(headers)
foreach(pair IN ITEMS "hwy::hwy;hwy/highway.h" "Eigen3::Eigen;Eigen/Core"
    "nlohmann_json::nlohmann_json;nlohmann/json.hpp")
  list(POP_FRONT pair target header)
  get_target_property(folders ${target} INTERFACE_INCLUDE_DIRECTORIES)
  unset(found)
  find_file(found ${header} HINTS ${folders} NO_CACHE REQUIRED)
  string(APPEND headers " [[${found}]]")
endforeach()
install(CODE "execute_process(COMMAND_ERROR_IS_FATAL ANY
  COMMAND [[${Python_EXECUTABLE}]] [[${CMAKE_CURRENT_SOURCE_DIR}/bundle.py]]
    [[$<TARGET_FILE:flexattn_python>]] \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/flexattn\" ${headers})"
  ${component})
