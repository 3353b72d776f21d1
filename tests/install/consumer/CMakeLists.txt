cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES CXX)

find_package(dictcomm 0.1 REQUIRED)
add_executable(consumer main.cpp)
target_link_libraries(consumer PRIVATE dictcomm::dictcomm)
add_custom_target(launch COMMAND dictcomm::launcher run -n 2 $<TARGET_FILE:consumer>)
