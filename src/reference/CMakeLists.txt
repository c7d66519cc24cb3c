flexattn_add_joined_sources(flexattn_objects backend.cc backward.cc row.cc)
set_property(SOURCE ${joined} TARGET_DIRECTORY flexattn_objects
  PROPERTY COMPILE_OPTIONS ${FLEXATTN_JUDGE_OPTIONS})
