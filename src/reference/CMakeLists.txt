target_sources(flexattn_objects PRIVATE backend.cc)
