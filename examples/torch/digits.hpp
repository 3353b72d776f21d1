// Reads scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak, UCI Machine
// Learning Repository): a line for each image, with 64 pixels from 0 to 16 and then the digit.
#pragma once
#include <torch/types.h>
#include <zlib.h>

#include <memory>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

struct Digits {
  static constexpr int kCount = 1797;
  static constexpr int kPixels = 64;
  torch::Tensor images;
  torch::Tensor labels;
};

inline Digits read_digits(const std::string& path) {
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rb"), gzclose);
  if (!file) throw std::runtime_error("cannot open " + path);
  std::vector<float> numbers;
  for (char line[1024]; gzgets(file.get(), line, sizeof line) != nullptr;) {
    std::istringstream fields(line);
    for (float number = 0; fields >> number; fields.ignore()) numbers.push_back(number);
  }
  if (std::ssize(numbers) != Digits::kCount * (Digits::kPixels + 1)) {
    throw std::runtime_error(path + " is not scikit-learn's digits.csv.gz");
  }
  const torch::Tensor table = torch::from_blob(numbers.data(), {Digits::kCount, Digits::kPixels + 1});
  return {table.slice(1, 0, Digits::kPixels) / 16, table.select(1, Digits::kPixels).to(torch::kLong)};
}
