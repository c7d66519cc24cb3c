target_sources(flexattn_objects PRIVATE backward.cc attention.cc dispatcher.cc merge.cc
  recent_plans.cc workspace.cc)
set_source_files_properties(dispatcher.cc TARGET_DIRECTORY flexattn_objects
  PROPERTIES COMPILE_DEFINITIONS FLEXATTN_VERSION="${PROJECT_VERSION}")
