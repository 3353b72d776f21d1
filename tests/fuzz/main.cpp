// libFuzzer's entry points. With --write-seeds=FOLDER, the program first stores its valid inputs there.
#include <fstream>
#include <string>

#include "tests/fuzz/targets.hpp"

#ifndef DICTCOMM_FUZZ_TARGET  // clang-tidy also reads this file in builds that leave it out
#define DICTCOMM_FUZZ_TARGET frames
#endif

// NOLINTBEGIN(readability-identifier-naming)
extern "C" int LLVMFuzzerInitialize(const int* count, char*** arguments) {
  constexpr std::string_view kFlag = "--write-seeds=";
  for (const std::string_view argument : std::span(*arguments, *count)) {
    if (!argument.starts_with(kFlag)) continue;
    int number = 0;
    for (const dictcomm::Bytes& seed : dictcomm::fuzz::DICTCOMM_FUZZ_TARGET.seeds()) {
      std::ofstream file(std::string(argument.substr(kFlag.size())) + "/seed-" + std::to_string(number++));
      dictcomm::fuzz::require(static_cast<bool>(file << dictcomm::detail::text_of(seed)), "cannot write a seed");
    }
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::byte* data, std::size_t size) {
  try {
    dictcomm::fuzz::DICTCOMM_FUZZ_TARGET.run({data, size});
  } catch (const dictcomm::Error&) {
    return 0;  // a refusal
  }
  return 0;
}
// NOLINTEND(readability-identifier-naming)
