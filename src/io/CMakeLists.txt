flexattn_add_joined_sources(flexattn_objects
  checkpoint.cc file.cc file_kind.cc header.cc json.cc printable.cc safetensors.cc)
