foreach(folder engines mods attention)
  add_subdirectory(${folder})
endforeach()
