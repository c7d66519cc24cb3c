# Writes OUTPUT, which defines cuda::templates() for the .cuh files in FOLDER.
file(GLOB names RELATIVE ${FOLDER} ${FOLDER}/*.cuh)
set(entries "")
foreach(name ${names})
  file(READ ${FOLDER}/${name} text)
  string(APPEND entries "    {\"${name}\", R\"embedded(${text})embedded\"},\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"cuda/templates.h\"

std::span<const flexattn::cuda::Template> flexattn::cuda::templates() {
  static constexpr Template kTemplates[] = {
${entries}  };
  return kTemplates;
}
")
