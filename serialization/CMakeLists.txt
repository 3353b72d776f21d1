add_library(dictcomm_serialization OBJECT
  describe.cpp dict.cpp frame_reader.cpp frame_writer.cpp key.cpp object.cpp packed.cpp print.cpp
  skeleton.cpp stack.cpp tensor.cpp value.cpp)
target_link_libraries(dictcomm_serialization PUBLIC dictcomm_base PRIVATE dictcomm_xxhash)
