target_sources(flexattn_objects PRIVATE
  additive_mask.cc additive_scan.cc block_judge.cc block_mask.cc build.cc classify.cc drawing.cc
  indices.cc run_forecast.cc scanner.cc)
