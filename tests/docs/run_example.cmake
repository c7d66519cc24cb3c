# Runs PROGRAM, which must succeed and print the text of each `// Prints: ` comment in SOURCE.
execute_process(COMMAND ${PROGRAM} OUTPUT_VARIABLE output COMMAND_ERROR_IS_FATAL ANY)

file(STRINGS ${SOURCE} promises REGEX "// Prints: ")
foreach(promise IN LISTS promises)
  string(REGEX REPLACE ".*// Prints: " "" expected "${promise}")
  string(FIND "${output}" "${expected}" found)
  if(found EQUAL -1)
    message(FATAL_ERROR "${SOURCE} promises\n  ${expected}\nbut printed\n  ${output}")
  endif()
endforeach()
