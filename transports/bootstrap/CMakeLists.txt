target_sources(dictcomm_transports PRIVATE
  address.cpp
  bootstrap.cpp
  card.cpp
  contact.cpp
  host.cpp
  invitation.cpp
  launchers.cpp
  messages.cpp
  nesting.cpp
  pmi.cpp
  rendezvous_hub.cpp
  rendezvous_listeners.cpp
  rendezvous_node.cpp
  rendezvous_spoke.cpp
  seating.cpp
  socket.cpp
  table.cpp)

# Only the header is needed to build. The library is loaded by the jobs that use it.
option(DICTCOMM_PMIX "Meet between hosts through PMIx, where pmix.h is found" ON)
find_path(DICTCOMM_PMIX_INCLUDE_DIR pmix.h PATHS /usr/lib/${CMAKE_LIBRARY_ARCHITECTURE}/pmix2/include)
if(DICTCOMM_PMIX AND DICTCOMM_PMIX_INCLUDE_DIR)
  find_path(DICTCOMM_PMIX_LIBRARY_DIR libpmix.so.2 NO_DEFAULT_PATH PATHS ${DICTCOMM_PMIX_INCLUDE_DIR}/..
    PATH_SUFFIXES lib lib64 lib/${CMAKE_LIBRARY_ARCHITECTURE})
  target_sources(dictcomm_transports PRIVATE pmix.cpp)
  # Searched last, as that folder may hold another UCX or {fmt}.
  set_source_files_properties(pmix.cpp TARGET_DIRECTORY dictcomm_transports PROPERTIES
    COMPILE_OPTIONS -idirafter${DICTCOMM_PMIX_INCLUDE_DIR}
    COMPILE_DEFINITIONS DICTCOMM_PMIX_LIBRARY_DIR="$<$<BOOL:${DICTCOMM_PMIX_LIBRARY_DIR}>:${DICTCOMM_PMIX_LIBRARY_DIR}>")
  target_link_libraries(dictcomm_transports PUBLIC ${CMAKE_DL_LIBS})
else()
  message(STATUS "Building without PMIx: between hosts, mpirun will need DICTCOMM_RENDEZVOUS")
  target_sources(dictcomm_transports PRIVATE no_pmix.cpp)
endif()
