find_package(Boost CONFIG REQUIRED COMPONENTS context)

# The checks and the serial loop are compiled again here, with the optimiser, as a sweep spends much of its time in them.
add_executable(dictcomm_simulator
  bulk_steps.cpp cluster.cpp control_links.cpp data_links.cpp layout.cpp main.cpp network.cpp promises.cpp run.cpp scenario.cpp
  scheduler.cpp steps.cpp training.cpp training_promises.cpp transfer_steps.cpp ../runtime/reference.cpp ../support/checks.cpp
  ../support/elements.cpp ../support/random_values.cpp)
target_link_libraries(dictcomm_simulator
  PRIVATE dictcomm_options dictcomm_serialization dictcomm_transports dictcomm_runtime Boost::context GTest::gtest)
target_compile_options(dictcomm_simulator PRIVATE -O1)
target_precompile_headers(dictcomm_simulator PRIVATE <fmt/format.h> <dictcomm/dictcomm.hpp>)

add_test(NAME Simulator COMMAND dictcomm_simulator seeds 0 500)
# A rank stalls in the last call, and goes on after all its control neighbours have finished and left.
add_test(NAME Simulator.last_to_know COMMAND dictcomm_simulator replay 76180)
add_test(NAME Simulator.training COMMAND dictcomm_simulator training 0 600)
# Rare orders: most ranks pass the last commit and leave; a refusal meets a failure; a rank comes to a commit just after
# its answer to a roll call.
foreach(seed 181 2473 38396)
  add_test(NAME Simulator.training.${seed} COMMAND dictcomm_simulator replay-training ${seed})
endforeach()
add_test(NAME Simulator.placements COMMAND dictcomm_simulator placements 0 64)
add_test(NAME Simulator.scale COMMAND dictcomm_simulator scale 4096)
set_tests_properties(Simulator.placements Simulator.scale PROPERTIES LABELS long)
