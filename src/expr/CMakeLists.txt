flexattn_add_joined_sources(flexattn_objects
  builder.cc compile.cc differentiate.cc evaluate.cc fault.cc labels.cc lexer.cc masks.cc mods.cc
  names.cc narrow.cc operations.cc parse.cc print.cc ranges.cc ranges_float.cc scalar_ops.cc
  scope.cc scores.cc simplify.cc snapshot.cc stray_character.cc table_summary.cc tangent.cc term.cc
  typing.cc widen.cc)
