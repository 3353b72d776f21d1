// Users' Cereal types inside values.
#include "serialization/frame.hpp"
#include "tests/support/checks.hpp"
#include "tests/support/user_types.hpp"

namespace dictcomm::test {
namespace {

template <class T>
T through_a_frame(const T& object) {
  return decode(detail::encode_frame({{"object", Value::object(object)}})).at("object").template as<T>();
}

struct Unregistered : Schedule {
  double rate(int /*step*/) const override { return 0; }
};

struct Chain {
  std::vector<Chain> next;

  template <class Archive>
  void serialize(Archive& archive) {  // NOLINT(misc-no-recursion)
    archive(next);
  }
};

TEST(Object, ComesBackEqual) {
  const Progress progress{3, true, std::string("a\0b", 3), {{"loss", {1, 0.5}}, {"none", {}}}};
  EXPECT_TRUE(through_a_frame(progress) == progress);
  EXPECT_EQ(through_a_frame(std::string("text")), "text");
  EXPECT_EQ(through_a_frame(UINT64_MAX), UINT64_MAX);
  EXPECT_EQ(through_a_frame(std::vector{true, false}), (std::vector{true, false}));
}

TEST(Object, PolymorphicPointersKeepTheirClassAndSharing) {
  const auto shared = std::make_shared<WarmUpSchedule>(4);
  const auto loaded = through_a_frame(
      std::vector<std::shared_ptr<Schedule>>{shared, std::make_shared<ConstantSchedule>(0.1), nullptr, shared});
  ASSERT_EQ(loaded.size(), 4U);
  EXPECT_EQ(loaded[0]->rate(2), 0.5);
  EXPECT_EQ(loaded[1]->rate(2), 0.1);
  EXPECT_EQ(loaded[2], nullptr);
  EXPECT_EQ(loaded[3], loaded[0]);
}

TEST(Object, AnUnregisteredClassIsNamed) {
  const std::shared_ptr<Schedule> schedule = std::make_shared<Unregistered>();
  EXPECT_ERROR(Value::object(schedule), Errc::invalid_argument, "Unregistered");
}

TEST(Object, ReadingAnotherTypeNamesBoth) {
  EXPECT_ERROR(Value::object(Fragile{}).as<Progress>(), Errc::invalid_argument, "Fragile", "Progress");
  EXPECT_ERROR(Value(Bytes(4)).as<Progress>(), Errc::invalid_argument, "bytes", "Progress");
}

TEST(Object, WhatSerializeThrowsReachesTheCaller) { EXPECT_THROW(Value::object(Fragile{true}), std::runtime_error); }

TEST(Object, BytesThatAreCutShortOrTooLongAreCorrupt) {
  const Value whole = Value::object(Progress{3, true, "note", {{"loss", {1, 2}}}});
  for (std::size_t size = 0; size < whole.as<Bytes>().size() + 3; ++size) {
    if (size == whole.as<Bytes>().size()) continue;
    Value damaged = whole;
    damaged.as<Bytes>().resize(size);
    EXPECT_ERROR(damaged.as<Progress>(), Errc::corrupt_data) << size;
  }
}

TEST(Object, AnyBitFlippedIsCorrupt) {
  const Value whole = Value::object(Progress{3, true, "note", {{"loss", {1, 2}}}});
  for (std::size_t bit = 0; bit < 8 * whole.as<Bytes>().size(); ++bit) {
    Value damaged = whole;
    damaged.as<Bytes>()[bit / 8] ^= std::byte{1} << bit % 8;
    EXPECT_ERROR(damaged.as<Progress>(), Errc::corrupt_data) << bit;
  }
}

TEST(Object, AFalseSizeOrBoolIsCorrupt) {
  Value numbers = Value::object(std::vector<double>{});
  numbers.as<Bytes>().assign(8, std::byte{0xff});
  numbers.as<Bytes>().push_back(std::byte{1});
  EXPECT_ERROR(numbers.as<std::vector<double>>(), Errc::corrupt_data, "more items");

  Value flag = Value::object(Fragile{});
  flag.as<Bytes>().at(0) = std::byte{2};
  EXPECT_ERROR(flag.as<Fragile>(), Errc::corrupt_data);
}

TEST(Object, EndlessNestingStopsBeforeTheStackDoes) {
  Value chain = Value::object(Chain{});
  chain.as<Bytes>().assign(1'000'000, std::byte{1});
  EXPECT_ERROR(chain.as<Chain>(), Errc::limit_exceeded, "nested");
}

}  // namespace
}  // namespace dictcomm::test
