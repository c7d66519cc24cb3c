flexattn_add_vector_sources(head_loops.cc)
target_sources(flexattn_objects PRIVATE
  checks.cc head_pass.cc layer.cc plan.cc step.cc
  agreement.cc config_fields.cc families.cc load.cc model_config.cc recipe_builder.cc
  rope_config.cc selection.cc)
