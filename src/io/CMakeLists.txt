target_sources(flexattn_objects PRIVATE
  checkpoint.cc file.cc file_kind.cc header.cc json.cc printable.cc safetensors.cc)
