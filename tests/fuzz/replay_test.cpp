#include <filesystem>
#include <fstream>
#include <iterator>

#include "tests/fuzz/targets.hpp"
#include "tests/support/checks.hpp"

namespace dictcomm::fuzz {
namespace {

const std::pair<std::string, const Target*> kTargets[] = {
    {"frames", &frames},     {"agreement", &agreement}, {"rendezvous", &rendezvous},
    {"start_up", &start_up}, {"roll_call", &roll_call}, {"calls", &calls},
};

TEST(Fuzz, AcceptsItsSeedsAndSurvivesEachOfThemCutShort) {
  for (const auto& [name, target] : kTargets) {
    int number = 0;
    for (const Bytes& input : target->seeds()) {
      SCOPED_TRACE(name + " seed " + std::to_string(number++));
      const auto run = target->run;
      const auto error = test::error_from([&] { run(input); });
      EXPECT_FALSE(error) << error->what();
      for (std::size_t size = 0; size < input.size(); size += 1 + input.size() / 32) {
        EXPECT_NO_THROW(test::error_from([&] { run(copy_of(ByteView(input).first(size))); })) << size << " bytes";
      }
    }
  }
}

TEST(Fuzz, RefusesEachFinding) {
  int replayed = 0;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(FINDINGS)) {
    for (const auto& [name, target] : kTargets) {
      if (entry.path().parent_path().filename() != name) continue;
      SCOPED_TRACE(entry.path().string());
      std::ifstream file(entry.path(), std::ios::binary);
      const Bytes input = copy_of(detail::bytes_of(std::string(std::istreambuf_iterator<char>(file), {})));
      const auto run = target->run;
      if (name == "rendezvous" || entry.path().extension() == ".text") {  // parsers of text refuse by giving nothing
        EXPECT_NO_THROW(run(input));
      } else {
        EXPECT_ERROR(run(input), Errc::corrupt_data);
      }
      ++replayed;
    }
  }
  EXPECT_GT(replayed, 0);
}

}  // namespace
}  // namespace dictcomm::fuzz
