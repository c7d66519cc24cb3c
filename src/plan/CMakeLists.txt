target_sources(flexattn_objects PRIVATE checks.cc dense.cc listing.cc prefixes.cc problem.cc ragged.cc
  backward.cc schedule.cc status.cc)
