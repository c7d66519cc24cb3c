flexattn_add_vector_sources(head_loops.cc)
flexattn_add_joined_sources(flexattn_objects
  agreement.cc checks.cc config_fields.cc families.cc head_pass.cc layer.cc load.cc model_config.cc
  plan.cc recipe_builder.cc rope_config.cc selection.cc step.cc)
