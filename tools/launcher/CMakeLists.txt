add_compile_options(${DICTCOMM_COLD})

# The launcher does not load the library: UCX would take over some of its signals.
add_executable(dictcomm_cli
  console.cpp
  main.cpp
  processes.cpp
  rank_output.cpp
  run.cpp
  stand_in.cpp
  supervisor.cpp
  ${PROJECT_SOURCE_DIR}/transports/bootstrap/address.cpp
  ${PROJECT_SOURCE_DIR}/transports/bootstrap/messages.cpp
  ${PROJECT_SOURCE_DIR}/transports/bootstrap/socket.cpp)
target_link_libraries(dictcomm_cli PRIVATE dictcomm_base CLI11::CLI11)
target_compile_definitions(dictcomm_cli PRIVATE DICTCOMM_VERSION="${PROJECT_VERSION}")
set_target_properties(dictcomm_cli PROPERTIES OUTPUT_NAME dictcomm)

add_subdirectory(../doctor ${PROJECT_BINARY_DIR}/tools/doctor)
add_dependencies(dictcomm_cli dictcomm_doctor)
