# Given as CMAKE_PROJECT_flexattn_INCLUDE, this puts the objects that the file $OBJECTS lists in
# place of the library's sources. Every other rule stays as it is.
function(flexattn_use_prebuilt_objects)
  file(STRINGS $ENV{OBJECTS} objects)
  file(TOUCH ${PROJECT_BINARY_DIR}/empty.cc)
  set_target_properties(flexattn_objects PROPERTIES SOURCES ${PROJECT_BINARY_DIR}/empty.cc)
  target_sources(flexattn PRIVATE ${objects})
endfunction()
cmake_language(DEFER CALL flexattn_use_prebuilt_objects)
