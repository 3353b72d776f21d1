// For the tests of time limits. The right error alone proves little, since a default limit gives the same one later.
#pragma once
#include <chrono>

#include <gtest/gtest.h>

namespace dictcomm::test {

class Stopwatch {
 public:
  /// What a busy machine and the questions to a silent rank may add. The defaults that tests replace are all longer.
  static constexpr std::chrono::milliseconds kSlack{8000};

  /// For a wait that another rank's earlier deadline may have cut short.
  testing::AssertionResult is_within(std::chrono::milliseconds limit) const { return is_between({}, limit + kSlack); }
  testing::AssertionResult is_at(std::chrono::milliseconds limit) const { return is_between(limit, limit + kSlack); }

  testing::AssertionResult is_between(std::chrono::milliseconds least, std::chrono::milliseconds most) const {
    const auto time = std::chrono::ceil<std::chrono::milliseconds>(std::chrono::steady_clock::now() - start_);
    return testing::AssertionResult(time >= least && time <= most)
           << time.count() << " ms have passed, where " << least.count() << " to " << most.count() << " should";
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace dictcomm::test
