include(${CMAKE_CURRENT_LIST_DIR}/dictcomm-targets.cmake)
