target_sources(flexattn_objects PRIVATE checks.cc dense.cc listing.cc problem.cc schedule.cc)
