// all_gather, gather, broadcast and all_gather_object.
#include <bit>

#include "tests/runtime/world.hpp"
#include "tests/support/random_values.hpp"
#include "tests/support/user_types.hpp"

namespace dictcomm::test {
namespace {

void expect_from_each_rank(const std::vector<Dict>& received, const std::function<Dict(int)>& make) {
  ASSERT_EQ(std::ssize(received), size());
  for (int sender = 0; sender < size(); ++sender) EXPECT_IDENTICAL(received[sender], make(sender)) << "from " << sender;
}

void expect_all_gather(const std::function<Dict(int)>& make) {
  expect_from_each_rank(world().all_gather(make(rank())), make);
}

TEST(Gather, EmptyDictsTakePart) {
  expect_all_gather([](int) { return Dict{}; });
  expect_all_gather([](int sender) { return sender % 2 == 0 ? Dict{} : Dict{{"rank", sender}}; });
}

TEST(Gather, LossesConcatenateBitForBit) {
  const std::string key = "train-losses/mean/pos_l2";
  std::vector<float> all(std::size_t{5} * size());
  for (std::size_t i = 0; i < all.size(); ++i) all[i] = 1.0F / static_cast<float>(i + 3);
  const Dict losses{{key, Tensor::view(&all[std::size_t{5} * rank()], DType::f32, {5})}};
  EXPECT_IDENTICAL(concat(world().all_gather(losses)), Dict{{key, Tensor::from(all)}});
}

TEST(Gather, SizesPastOneAndTwoBytesArriveWhole) {
  for (const int bytes : {255, 256, 65536}) {
    const Tensor all = Random(bytes).tensor(DType::u8, {bytes + size()}).to({});
    expect_all_gather([&](int sender) {
      if (bytes > 256 && sender > 1) return Dict{};
      return Dict{{"raw", Tensor::view(all.data<std::uint8_t>().data() + sender, DType::u8, {bytes})}};
    });
  }
}

TEST(Gather, OrderTypesAndOddBitsArriveExactly) {
  expect_all_gather([](int sender) {
    return Dict{{"z", std::bit_cast<double>(0xfff0000000000001ULL + sender)},
                {std::string("\0\xff/", 3), -0.0},
                {-sender, Tensor::from({std::bit_cast<float>(0x7fc12345U), -0.0F})},
                {"a", List{true, 1, 1.0, "1", Bytes{std::byte{1}}, nullptr, Dict{}, List{}}},
                {"pair", Value::tagged("tuple", List{sender, "x"})}};
  });
}

TEST(Gather, TensorsKeepTheirOwnShapes) {
  const auto rows = [](int sender) { return std::vector{3, 0, 7}[sender % 3]; };
  const auto make = [&](int sender) { return Dict{{"boxes", tensor_of(DType::f32, {rows(sender), 4}, {1, 2, 3, 4})}}; };
  const std::vector<Dict> received = world().all_gather(make(rank()));
  expect_from_each_rank(received, make);
  int total = 0;
  for (const int sender : ranks_from(0)) total += rows(sender);
  EXPECT_IDENTICAL(concat(received), Dict{{"boxes", tensor_of(DType::f32, {total, 4}, {1, 2, 3, 4})}});
}

TEST(Gather, ATransposedViewArrivesTransposed) {
  const int matrix[] = {1, 2, 3, 4, 5, 6};
  expect_from_each_rank(world().all_gather({{"t", Tensor::view(matrix, DType::i32, {3, 2}, {1, 3})}}), [](int) {
    return Dict{{"t", Tensor::from({1, 4, 2, 5, 3, 6}, {3, 2})}};
  });
}

TEST(Gather, ASamplersPaddingIsUndone) {
  // With two ranks, the ids are {0, 2, 4} and {1, 3, 0}.
  const int samples = 2 * size() + 1;
  const auto rows = [](const std::vector<int>& ids) {
    std::vector<int> squares(ids);
    for (int& id : squares) id *= id;
    return Dict{{"id", Tensor::from(ids)}, {"square", Tensor::from(squares)}};
  };
  std::vector<int> every(samples);
  for (int id = 0; id < samples; ++id) every[id] = id;
  const std::vector<Dict> shards = world().all_gather(rows({rank(), rank() + size(), (rank() + 2 * size()) % samples}));
  EXPECT_IDENTICAL(concat(shards, {.unique_by = "id"}), rows(every));
  EXPECT_IDENTICAL(concat(shards, {.interleave = true, .limit = samples}), rows(every));
}

TEST(Gather, ResultsShareNothingWithTheInputOrWithLaterCalls) {
  for (const int count : {3, 3000}) {
    const Tensor input = tensor_of(DType::f32, {count}, {1});
    const Dict dict = is_last() ? Dict{{"t", input}} : Dict{};
    std::vector<Dict> results{world().all_gather(dict).back(), world().broadcast(dict, last_rank())};
    if (const std::vector<Dict> at_root = world().gather(dict, last_rank()); is_last())
      results.push_back(at_root.back());
    EXPECT_IDENTICAL(input, tensor_of(DType::f32, {count}, {1}));

    for (float& element : input.data<float>()) element = 2;
    (void)world().all_gather(dict);
    for (const Dict& result : results) EXPECT_IDENTICAL(result.at("t"), tensor_of(DType::f32, {count}, {1}));
  }
}

TEST(Gather, ARepeatedStructureTravelsOnce) {
  NEEDS_RANKS(2);
  constexpr int kImages = 300;
  const std::string word(100, 'k');
  Dict images;
  for (int id = 0; id < kImages; ++id) images[id] = Dict{{word, Value::tagged(word, id)}};
  const std::uint64_t before = world().stats().bytes_received;
  EXPECT_IDENTICAL(world().broadcast(images, 0), images);
  // An id, a number and their kinds take 20 bytes, and a rank may be sent an eager frame once in each round.
  EXPECT_LT(world().stats().bytes_received - before, kImages * word.size());
}

TEST(Gather, OnlyTheRootReceives) {
  const auto make = [](int sender) { return Dict{{"t", tensor_of(DType::i32, {sender * 300}, {1.0L * sender})}}; };
  for (const int root : {0, size() / 2, last_rank()}) {
    const std::vector<Dict> received = world().gather(make(rank()), root);
    if (rank() == root) {
      expect_from_each_rank(received, make);
    } else {
      EXPECT_TRUE(received.empty());
    }
  }
}

TEST(Gather, BroadcastGivesEveryRankTheRootsDict) {
  const auto make = [](int sender) { return Dict{{sender, tensor_of(DType::i32, {sender * 300}, {1.0L * sender})}}; };
  for (const int root : ranks_from(0)) EXPECT_IDENTICAL(world().broadcast(make(rank()), root), make(root));
}

TEST(Gather, ARootOutsideTheWorldIsRefused) {
  for (const int root : {-1, size()}) {
    EXPECT_ALL_FAIL(world().gather({}, root), Errc::invalid_argument, ranks_from(0), "root", std::to_string(root));
    EXPECT_ALL_FAIL(world().broadcast({}, root), Errc::invalid_argument, ranks_from(0), "root", std::to_string(root));
  }
}

TEST(Gather, RandomDictsArriveExactly) {
  for (int seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    const auto make = [&](int sender) { return Random(seed * 100 + sender).dict(); };
    const Dict input = make(rank());
    const int root = seed / 3 % size();
    if (seed % 3 == 0) {
      expect_from_each_rank(world().all_gather(input), make);
    } else if (seed % 3 == 1) {
      EXPECT_IDENTICAL(world().broadcast(input, root), make(root));
    } else if (const std::vector<Dict> received = world().gather(input, root); rank() == root) {
      expect_from_each_rank(received, make);
    }
    EXPECT_IDENTICAL(input, make(rank()));
  }
}

Progress progress_of(int sender) {
  return {sender, sender == 1, std::string(sender, 'n'), {{"loss", std::vector<float>(sender, 0.5F)}}};
}

TEST(GatherObjects, CerealTypesArriveAloneOrInsideADict) {
  const std::vector<Progress> alone = world().all_gather_object(progress_of(rank()));
  const std::vector<Dict> inside = world().all_gather({{"progress", Value::object(progress_of(rank()))}});
  ASSERT_EQ(std::ssize(alone), size());
  for (const int sender : ranks_from(0)) {
    EXPECT_TRUE(alone[sender] == progress_of(sender));
    EXPECT_TRUE(inside[sender].at("progress").as<Progress>() == progress_of(sender));
  }
}

TEST(GatherObjects, PolymorphicTypesKeepTheirClass) {
  std::unique_ptr<Schedule> schedule = std::make_unique<ConstantSchedule>(rank());
  if (rank() % 2 == 1) schedule = std::make_unique<WarmUpSchedule>(rank());
  const std::vector<std::unique_ptr<Schedule>> all = world().all_gather_object(schedule);
  for (const int sender : ranks_from(0)) EXPECT_EQ(all.at(sender)->rate(6), sender % 2 == 1 ? 6.0 / sender : sender);
}

TEST(GatherObjects, DifferentTypesAreAMismatch) {
  NEEDS_RANKS(2);
  const auto call = [site = CallSite::here()](const auto& object) {
    (void)world().all_gather_object(object, {}, site);
  };
  EXPECT_ALL_FAIL(is_last() ? call(Fragile{}) : call(Progress{}), Errc::schema_mismatch, Ranks{last_rank()}, "Fragile",
                  "Progress");
}

TEST(GatherObjects, ASerializeThatThrowsOnOneRankFailsAll) {
  EXPECT_ALL_FAIL(world().all_gather_object(Fragile{is_last()}), Errc::invalid_argument, Ranks{last_rank()},
                  "an open file cannot be saved", "rank " + std::to_string(last_rank()));
}

struct Picky {
  int id = 0;
  template <class Archive>
  void save(Archive& archive) const {
    archive(id);
  }
  template <class Archive>
  void load(Archive& archive) {
    archive(id);
    if (id < 0) throw std::runtime_error("bad id");
  }
};

TEST(GatherObject, AnObjectThatCannotBeLoadedIsItsSendersFault) {
  EXPECT_ALL_FAIL(world().all_gather_object(Picky{is_last() ? -1 : 1}), Errc::invalid_argument, Ranks{last_rank()},
                  "bad id");
}

struct LoadsOnlyOnSomeRanks {
  template <class Archive>
  void serialize(Archive& /*archive*/) {
    if (Archive::is_loading::value && is_last()) throw 7;  // NOLINT(*-exception-baseclass)
  }
};

TEST(GatherObject, ARankThatCannotLoadWhatOthersCanIsNamed) {
  EXPECT_ALL_FAIL(world().all_gather_object(LoadsOnlyOnSomeRanks{}), Errc::invalid_argument, Ranks{last_rank()},
                  "on rank " + std::to_string(last_rank()) + ", loading the object of rank 0 threw");
}

TEST(Gather, ADictTooDeepForTheStackIsRefusedByEveryCall) {
  Dict deep;
  for (int level = 0; is_last() && level < 300'000; ++level) {
    Dict outer;
    outer[0] = std::move(deep);
    deep = std::move(outer);
  }
  EXPECT_ALL_FAIL(world().all_gather(deep), Errc::limit_exceeded, Ranks{last_rank()}, "nested");
  EXPECT_ALL_FAIL(world().broadcast_in_place(deep, 0), Errc::limit_exceeded, Ranks{last_rank()}, "nested");
  EXPECT_ALL_FAIL(world().all_reduce_in_place_async(deep).get(), Errc::limit_exceeded, Ranks{last_rank()}, "nested");
  if (is_last()) {
    EXPECT_ERROR(concat(std::span(&deep, 1)), Errc::limit_exceeded, "nested");
    EXPECT_ERROR(merge(std::span(&deep, 1)), Errc::limit_exceeded, "nested");
  }
}

}  // namespace
}  // namespace dictcomm::test
