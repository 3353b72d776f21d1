#pragma once
#include <fstream>
#include <string>

#include <dictcomm/bytes.hpp>

namespace dictcomm::test {

/// A frame that is kept in this folder, in hexadecimal.
inline Bytes read_sample(const std::string& name) {
  std::ifstream file(SAMPLES + name);
  Bytes frame;
  for (char digits[3] = {}; file >> digits[0] >> digits[1];) {
    frame.push_back(static_cast<std::byte>(std::stoi(digits, nullptr, 16)));
  }
  return frame;
}

}  // namespace dictcomm::test
