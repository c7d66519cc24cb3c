# Stands in for the project in a wheel build: it installs what another build tree has compiled.
cmake_minimum_required(VERSION 3.22)
project(flexattn_prebuilt NONE)
add_custom_target(flexattn_python)
install(SCRIPT ${BUILT}/cmake_install.cmake COMPONENT python)
