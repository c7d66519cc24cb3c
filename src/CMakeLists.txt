# The library's objects. The tests and the tool link them directly, to reach private symbols.
add_library(flexattn_objects OBJECT)
set_target_properties(flexattn_objects PROPERTIES
  POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
target_link_libraries(flexattn_objects
  PUBLIC flexattn_options
  PRIVATE OpenMP::OpenMP_CXX hwy::hwy Eigen3::Eigen nlohmann_json::nlohmann_json)

# A folder includes only from those before it.
foreach(folder core io expr mask cache plan cpu cuda reference dispatch weights)
  add_subdirectory(${folder})
endforeach()

add_library(flexattn $<TARGET_OBJECTS:flexattn_objects>)
add_library(flexattn::flexattn ALIAS flexattn)
target_compile_features(flexattn PUBLIC cxx_std_20)
target_include_directories(flexattn PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(flexattn PRIVATE OpenMP::OpenMP_CXX hwy::hwy)

if(FLEXATTN_HAS_ONEDNN)
  target_link_libraries(flexattn_objects PRIVATE ${ONEDNN_LIBRARY})
  target_link_libraries(flexattn PRIVATE ${ONEDNN_LIBRARY})
endif()

if(FLEXATTN_BUILD_PYTHON)
  add_subdirectory(python)
endif()
if(FLEXATTN_BUILD_TOOL)
  add_subdirectory(cli)
endif()
