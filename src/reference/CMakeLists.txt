target_sources(flexattn_objects PRIVATE backend.cc backward.cc row.cc)
