cmake_minimum_required(VERSION 3.22)
project(train_digits LANGUAGES CXX)

find_package(dictcomm REQUIRED)
find_package(Torch REQUIRED)
find_package(ZLIB REQUIRED)

add_executable(train_digits train.cpp)
target_link_libraries(train_digits PRIVATE dictcomm::dictcomm torch ZLIB::ZLIB)
