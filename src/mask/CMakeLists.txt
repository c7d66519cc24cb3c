target_sources(flexattn_objects PRIVATE
  block_mask.cc build.cc classify.cc drawing.cc indices.cc scanner.cc)
