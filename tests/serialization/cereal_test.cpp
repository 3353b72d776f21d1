// Whatever goes through Cereal's own archives goes through ours, and the other way round.
#include <atomic>

#include <cereal/archives/json.hpp>
#include <cereal/archives/portable_binary.hpp>
#include <cereal/types/atomic.hpp>

#include "tests/serialization/zoo.hpp"
#include "tests/support/checks.hpp"
#include "tests/support/processes.hpp"
#include "tests/support/random_values.hpp"

namespace dictcomm::test {

struct OldName {
  int value = 0;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(value);
  }
};
struct NewName : OldName {};
struct NamedLater : OldName {};

}  // namespace dictcomm::test

template <>
inline constexpr std::string_view dictcomm::kObjectName<dictcomm::test::OldName> = "trainer.Step";
template <>
inline constexpr std::string_view dictcomm::kObjectName<dictcomm::test::NewName> = "trainer.Step";
template <>
inline constexpr std::string_view dictcomm::kObjectName<dictcomm::test::NamedLater> = "i";  // as int is mangled

namespace dictcomm::test {
namespace {

Value through_a_frame(const Value& value) { return decode(encode({{0, value}})).at(0); }

TEST(Cereal, RandomObjectsComeBackAsThroughItsOwnArchive) {
  for (int seed = 0; seed < 300; ++seed) {
    const auto loaded = through_a_frame(Value::object(zoo::random_zoo(seed))).as<zoo::Zoo>();
    ASSERT_EQ(zoo::fingerprint(loaded), zoo::fingerprint_through_cereal(seed)) << "seed " << seed;
  }
}

TEST(Cereal, SoDoThoseOfOtherRanks) {
  expect_ranks_pass(2, [](const Config& config) {
    Communicator comm = Communicator::connect(config);
    for (int seed = 1000; seed < 1200; seed += 2) {
      const std::vector<zoo::Zoo> all = comm.all_gather_object(zoo::random_zoo(seed + comm.rank()));
      for (const int rank : {0, 1})
        ASSERT_EQ(zoo::fingerprint(all.at(rank)), zoo::fingerprint_through_cereal(seed + rank)) << "seed " << seed;
    }
  });
}

TEST(Cereal, ATypeMayAskWhichArchiveItIsGiven) {
  EXPECT_EQ(Value::object(zoo::Matrix{2, {1.5, -3}}).as<zoo::Matrix>().memory, (std::vector{1.5, -3.0}));
}

TEST(Cereal, AClassMayBeRegisteredInALibraryThatKnowsNothingOfUs) {
  const auto layer = Value::object(foreign::make_linear({0.5})).as<std::shared_ptr<foreign::Layer>>();
  EXPECT_EQ(layer->describe(), "linear 0.500000");
}

TEST(Cereal, AListMayBeAsLongAsTheStackAllows) {
  int length = 0;
  const auto first = Value::object(zoo::linked_list(1000)).as<std::shared_ptr<zoo::Link>>();
  for (const zoo::Link* link = first.get(); link != nullptr; link = link->next.get()) EXPECT_EQ(link->item, ++length);
  EXPECT_EQ(length, 1000);

  std::shared_ptr<zoo::Link> endless = zoo::linked_list(300'000);
  EXPECT_ERROR(Value::object(endless), Errc::limit_exceeded, "nested");
  while (endless) endless = endless->next;
}

struct Immovable {
  std::atomic<int> count;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(count);
  }
};

TEST(Cereal, ATypeNeedsNoPublicDefaultConstructor) {
  EXPECT_EQ(Value::object(zoo::Private(7)).as<zoo::Private>().value(), 7);
  EXPECT_EQ(Value::object(zoo::Constructed("made")).as<zoo::Constructed>().name, "made");
  zoo::Constructed named("before");
  Value::object(zoo::Constructed("after")).load_into(named);
  EXPECT_EQ(named.name, "after");
  EXPECT_ERROR(Value::object(7).load_into(named), Errc::invalid_argument, "int", "Constructed");

  expect_ranks_pass(2, [](const Config& config) {
    Communicator comm = Communicator::connect(config);
    const int other = 1 - comm.rank();
    EXPECT_EQ(comm.all_gather_object(zoo::Private(comm.rank())).at(other).value(), other);
    EXPECT_EQ(comm.all_gather_object(zoo::Constructed(std::to_string(comm.rank()))).at(other).name,
              std::to_string(other));
    EXPECT_EQ(comm.all_gather_object(Immovable{comm.rank()}).at(other).count, other);
    EXPECT_EQ(comm.all_gather_object(comm.rank() == 1), (std::vector{false, true}));
  });
}

TEST(Cereal, AGivenNameOutlastsTheTypesOwn) {
  const Value stored = Value::object(OldName{5});
  EXPECT_EQ(stored.as<NewName>().value, 5);
  EXPECT_ERROR(stored.as<NamedLater>(), Errc::invalid_argument, "\"trainer.Step\"", "\"i\"");
  EXPECT_ERROR(Value::object(5).as<NamedLater>(), Errc::invalid_argument);
  const Value from_before = Value::tagged("cereal:N8dictcomm4test10NamedLaterE", stored.untagged());
  EXPECT_EQ(from_before.as<NamedLater>().value, 5);

  expect_ranks_pass(2, [](const Config& config) {
    Communicator comm = Communicator::connect(config);
    EXPECT_EQ(comm.rank() == 0 ? comm.all_gather_object(OldName{1}).at(1).value
                               : comm.all_gather_object(NewName{2}).at(0).value,
              2 - comm.rank());
  });
}

struct ReadByTheLibrary {
  void save(OutputArchive& archive) const { archive(cereal::make_size_tag(cereal::size_type{0})); }
  void load(InputArchive& archive) { foreign::read_size(archive); }  // NOLINT(*-to-static)
};

TEST(Cereal, CodeThatCannotReadVersion1SaysSo) {
  Value object = Value::object(ReadByTheLibrary{});
  object.as<ReadByTheLibrary>();
  object.as<Bytes>().assign(8, std::byte{0});
  EXPECT_ERROR(object.as<ReadByTheLibrary>(), Errc::invalid_argument, "version 1", "<dictcomm/archive.hpp>");
}

struct Checkpoint {
  Dict dict;
  Value value;
  Tensor tensor;
  List list;

  Value all() const { return List{dict, value, tensor, list}; }
  template <class Archive>
  void serialize(Archive& archive) {
    archive(CEREAL_NVP(dict), value, tensor, list);
  }
};

template <class Output, class Input>
void expect_round_trips() {
  for (int seed = 0; seed < 30; ++seed) {
    const Checkpoint saved{Random(seed).dict(), seed, Tensor::from({1.5, -2.0}), {"text", nullptr}};
    Checkpoint loaded;
    zoo::load_by_cereal<Input>(loaded, zoo::saved_by_cereal<Output>(saved));
    EXPECT_IDENTICAL(loaded.all(), saved.all());
  }
}

TEST(Cereal, OurTypesMayBeMembersInAnyOfItsArchives) {
  expect_round_trips<cereal::BinaryOutputArchive, cereal::BinaryInputArchive>();
  expect_round_trips<cereal::PortableBinaryOutputArchive, cereal::PortableBinaryInputArchive>();
  expect_round_trips<cereal::JSONOutputArchive, cereal::JSONInputArchive>();
  EXPECT_IDENTICAL(Value::object(Checkpoint{}).as<Checkpoint>().tensor, Tensor::empty(DType::f32, {0}));
}

}  // namespace
}  // namespace dictcomm::test
