set(sources backend.cc backward.cc row.cc)
target_sources(flexattn_objects PRIVATE ${sources})
set_property(SOURCE ${sources} TARGET_DIRECTORY flexattn_objects
  PROPERTY COMPILE_OPTIONS ${FLEXATTN_JUDGE_OPTIONS})
