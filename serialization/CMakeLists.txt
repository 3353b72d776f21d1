add_library(dictcomm_serialization OBJECT
  buffer_pool.cpp describe.cpp dict.cpp frame_reader.cpp frame_writer.cpp hash.cpp key.cpp object.cpp print.cpp
  stack.cpp tensor.cpp value.cpp)
target_link_libraries(dictcomm_serialization PUBLIC dictcomm_options cereal::cereal PRIVATE dictcomm_xxhash)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  target_sources(dictcomm_serialization PRIVATE hash_avx2.cpp)
  set_source_files_properties(hash_avx2.cpp PROPERTIES COMPILE_OPTIONS -mavx2 SKIP_PRECOMPILE_HEADERS ON)
endif()
