target_sources(flexattn_objects PRIVATE
  builder.cc compile.cc differentiate.cc evaluate.cc fault.cc lexer.cc masks.cc mods.cc
  names.cc narrow.cc operations.cc parse.cc print.cc scalar_ops.cc scope.cc scores.cc simplify.cc
  tangent.cc term.cc typing.cc)
target_sources(flexattn_objects PRIVATE labels.cc ranges.cc ranges_float.cc snapshot.cc stray_character.cc
  table_summary.cc)
