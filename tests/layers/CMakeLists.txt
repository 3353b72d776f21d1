set(check bash ${CMAKE_CURRENT_SOURCE_DIR}/check.sh)
add_test(NAME Layers.IncludesPointOneWay COMMAND ${check} ${PROJECT_SOURCE_DIR})

set(tree ${CMAKE_CURRENT_BINARY_DIR}/wrong)
file(WRITE ${tree}/include/a.hpp "#include <cuda.h>\n")
file(WRITE ${tree}/base/b.cpp "#include \"base/b.hpp\"\n")
file(WRITE ${tree}/serialization/c.cpp "#include \"runtime/state.hpp\"\n")
file(WRITE ${tree}/transports/bootstrap/d.cpp "#include \"transports/membership/link.hpp\"\n")
file(WRITE ${tree}/runtime/collectives/e.cpp "#include \"runtime/device/probe.hpp\"\n")
add_test(NAME Layers.WrongIncludesAreNamed COMMAND ${check} ${tree})
set_tests_properties(Layers.WrongIncludesAreNamed PROPERTIES PASS_REGULAR_EXPRESSION
  "^include/a.hpp may[^\n]*\nserialization/c.cpp may[^\n]*\ntransports/bootstrap/d.cpp may[^\n]*\nruntime/collectives/e.cpp may")
