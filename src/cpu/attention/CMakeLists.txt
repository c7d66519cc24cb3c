flexattn_add_vector_sources(decode.cc dropout.cc merge.cc prefill.cc row_sizes.cc)
target_sources(flexattn_objects PRIVATE
  backend.cc context.cc key_stream.cc panels.cc visibility.cc finite_copy.cc value_filter.cc
  byte_choice.cc explain.cc negligible.cc selected_blocks.cc selected_walk.cc task.cc
  backward_regroup.cc backward_staging.cc
  add_order.cc backward.cc backward_item.cc backward_schedule.cc backward_scratch.cc row_softmaxes.cc)
