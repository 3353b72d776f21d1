// objects_version_1.hex was written by commit abd8fea.
#include "tests/serialization/stored_objects.hpp"

#include "tests/serialization/samples.hpp"
#include "tests/support/checks.hpp"

namespace dictcomm::test {
namespace {

void expect_stored_objects(const Dict& all) {
  EXPECT_EQ(all.size(), 14U);
  EXPECT_TRUE(all.at("progress").as<Progress>() == stored_progress());
  EXPECT_EQ(all.at("string").as<std::string>(), std::string(130, 's'));
  EXPECT_EQ(all.at("number").as<std::uint64_t>(), UINT64_MAX);
  EXPECT_TRUE(all.at("bool").as<bool>());
  const auto schedules = all.at("schedules").as<Schedules>();
  EXPECT_EQ(schedules, (Schedules{schedules.at(0), schedules.at(1), nullptr, schedules.at(0)}));
  EXPECT_EQ(schedules[0]->rate(2), 0.5);
  EXPECT_EQ(schedules[1]->rate(2), 0.1);
  EXPECT_TRUE(all.at("names").as<std::vector<NamesOurArchives>>() ==
              (std::vector<NamesOurArchives>{{{"a", "bc"}, 5}, {{}, 1ULL << 40}}));
  const auto asks = all.at("asks").as<AsksWhichArchive>();
  EXPECT_EQ(std::pair(asks.items, asks.was_loaded), std::pair(std::vector{1.5, -2.0}, true));
  const auto versioned = all.at("versioned").as<Versioned>();
  EXPECT_EQ(std::pair(versioned.version_seen, versioned.note), std::pair(7U, std::optional<std::string>("note")));
  EXPECT_EQ(all.at("defers").as<Defers<false>>().later.items, (std::vector{1, 2}));
  EXPECT_EQ(all.at("defers and runs").as<Defers<true>>().later.items, (std::vector{3, 4}));
  EXPECT_EQ(all.at("nothings").as<std::vector<Nothing>>().size(), 20U);
  EXPECT_EQ(all.at("defers after a run").as<DefersAfterARun>().last, 9);
  const auto [nothings, dict] = all.at("padded").as<Padded>();
  EXPECT_EQ(nothings.size(), 200U);
  EXPECT_IDENTICAL(dict, Dict{{"n", 1}});
  const auto ours = all.at("ours").as<HoldsOurs>();
  EXPECT_IDENTICAL(ours.dict, Dict{{"t", Tensor::from({1.F, 2.F})}});
  EXPECT_TRUE(ours.value.as<Progress>() == stored_progress());
}

TEST(StoredObjects, ThoseStoredInVersion1OpenWhole) {
  expect_stored_objects(decode(read_sample("objects_version_1.hex")));
}

TEST(StoredObjects, TheSampleOfVersion2IsReadAndWritten) {
  expect_stored_objects(decode(read_sample("objects_version_2.hex")));
  EXPECT_EQ(encode(stored_objects()), read_sample("objects_version_2.hex"));
}

}  // namespace
}  // namespace dictcomm::test
