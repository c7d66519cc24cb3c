flexattn_add_joined_sources(flexattn_objects
  backward.cc cached_step.cc checks.cc dense.cc key_split.cc listing.cc merges.cc page_table.cc
  prefixes.cc problem.cc ragged.cc schedule.cc selected_items.cc selection.cc status.cc turns.cc)
