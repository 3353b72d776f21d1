# Runs the demo, and checks from its output that it learns and that it scores every sample exactly once.
execute_process(COMMAND ${LAUNCHER} run -n ${RANKS} -- ${DEMO} OUTPUT_VARIABLE output COMMAND_ERROR_IS_FATAL ANY)
message("${output}")

# Sets `name` to what the pattern's group matches.
function(read name pattern)
  if(NOT output MATCHES "${pattern}")
    message(FATAL_ERROR "nothing in the output matches: ${pattern}")
  endif()
  set(${name} ${CMAKE_MATCH_1} PARENT_SCOPE)
endfunction()

read(first_class_loss "\n +1 +([0-9.]+) ")
read(last_class_loss "\n +300 +([0-9.]+) ")
read(position_error "position error of ([0-9.]+)")
read(accuracy "accuracy ([0-9.]+)%")
if(first_class_loss LESS 0.6 OR last_class_loss GREATER 0.3 OR position_error GREATER 0.3 OR accuracy LESS 95)
  message(FATAL_ERROR "the model has not learned")
endif()

read(rows "([0-9]+) predictions")
read(distinct "([0-9]+) different samples")
if(NOT rows EQUAL 1003 OR NOT distinct EQUAL 1003)
  message(FATAL_ERROR "each of the 1003 samples should be scored once")
endif()

if(RANKS GREATER 1 AND NOT output MATCHES " [1-3] of ${RANKS}\n")
  message(FATAL_ERROR "no step shows a loss that only some ranks have")
endif()

# The survivors of a kill train on the same samples, and so come to the same model.
function(check_kill)
  execute_process(COMMAND ${LAUNCHER} run -n ${RANKS} --min-ranks 3 -- ${DEMO} --kill ${ARGN}
    OUTPUT_VARIABLE killed COMMAND_ERROR_IS_FATAL ANY)
  if(NOT killed MATCHES "From step 12[45] on, 3 of the ranks.* 300 +${last_class_loss} .* 1003 different.*${accuracy}%")
    message(FATAL_ERROR "after a kill the figures should be the same, but are:\n${killed}")
  endif()
endfunction()
if(RANKS EQUAL 4)
  check_kill()
endif()

if(DEFINED ENV{ON_DEVICE_TOO})
  check_kill(--device)
  execute_process(COMMAND ${LAUNCHER} run -n ${RANKS} -- ${DEMO} --device OUTPUT_VARIABLE on_device COMMAND_ERROR_IS_FATAL ANY)
  string(FIND "${on_device}" "${output}\nThe tensors of rank 0 were on cuda:0" position)
  if(NOT position EQUAL 0)
    message(FATAL_ERROR "on devices the figures should be the same, but are:\n${on_device}")
  endif()
endif()
