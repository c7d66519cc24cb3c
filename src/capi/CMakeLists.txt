target_sources(flexattn_objects PRIVATE
  attention.cc boundary.cc cache.cc convert.cc layer.cc masks.cc system.cc weights.cc)
set_source_files_properties(system.cc TARGET_DIRECTORY flexattn_objects
  PROPERTIES COMPILE_DEFINITIONS FLEXATTN_VERSION="${PROJECT_VERSION}")
