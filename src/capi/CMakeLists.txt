flexattn_add_joined_sources(flexattn_objects
  attention.cc boundary.cc cache.cc convert.cc layer.cc masks.cc weights.cc)
target_sources(flexattn_objects PRIVATE system.cc)
set_source_files_properties(system.cc TARGET_DIRECTORY flexattn_objects
  PROPERTIES COMPILE_DEFINITIONS FLEXATTN_VERSION="${PROJECT_VERSION}")
