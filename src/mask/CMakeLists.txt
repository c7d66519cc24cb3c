flexattn_add_joined_sources(flexattn_objects
  additive_mask.cc additive_scan.cc block_judge.cc block_mask.cc bound_row.cc build.cc drawing.cc
  indices.cc run_forecast.cc scanner.cc)
