# Advice and printing know nothing of UCX or devices.
add_library(dictcomm_doctor_report STATIC advice.cpp json.cpp text.cpp)
target_link_libraries(dictcomm_doctor_report PUBLIC dictcomm_options PRIVATE nlohmann_json::nlohmann_json)

add_library(dictcomm_doctor_objects OBJECT examine.cpp machine.cpp main.cpp measure.cpp output.cpp)
target_link_libraries(dictcomm_doctor_objects PUBLIC dictcomm_doctor_report dictcomm_transports)
set_property(SOURCE machine.cpp PROPERTY COMPILE_DEFINITIONS DICTCOMM_VERSION="${PROJECT_VERSION}")

add_executable(dictcomm_doctor)
target_link_libraries(dictcomm_doctor PRIVATE
  dictcomm_doctor_objects dictcomm_serialization dictcomm_transports dictcomm_runtime)
set_target_properties(dictcomm_doctor PROPERTIES OUTPUT_NAME dictcomm-doctor)
