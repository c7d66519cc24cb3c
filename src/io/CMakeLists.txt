target_sources(flexattn_objects PRIVATE file.cc header.cc printable.cc safetensors.cc)
