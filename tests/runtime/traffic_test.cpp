// What calls cost, by the communicator's own counters, and sizes that pass the default thresholds.
// These tests are run with the default thresholds only.
#include <bit>
#include <numeric>

#include "tests/runtime/world.hpp"
#include "tests/support/random_values.hpp"

namespace dictcomm::test {
namespace {

Stats cost_of(const std::function<void()>& calls) {
  const Stats before = world().stats();
  calls();
  Stats cost = world().stats();
  for (const auto counter : {&Stats::calls, &Stats::rounds, &Stats::messages_sent, &Stats::bytes_sent,
                             &Stats::bytes_received, &Stats::negotiations}) {
    cost.*counter -= before.*counter;
  }
  return cost;
}

Dict losses(const std::string& prefix, int count) {
  Dict dict;
  for (int i = 0; i < count; ++i) dict[prefix + std::to_string(i)] = 1.0;
  return dict;
}

TEST(Traffic, KnownKeysCostTheRoundsOfABarrier) {
  NEEDS_RANKS(2);
  const Stats barrier = cost_of([] { world().barrier(); });
  EXPECT_EQ(barrier.calls, 1U);
  EXPECT_GE(barrier.rounds, 1U);
  EXPECT_LE(barrier.rounds, size() <= 8 ? 1U : 2 * std::bit_width(static_cast<unsigned>(size())));
  EXPECT_EQ(cost_of([] { (void)world().all_reduce(losses("ragged/", 32)); }).negotiations, 1U);

  Random random(rank());
  for (int step = 0; step < 20; ++step) {
    Dict dict = losses("ragged/", 32);
    for (int i = 24; i < 32; ++i) {
      if (random.one_in(2)) dict.erase("ragged/" + std::to_string(i));
    }
    const Stats cost = cost_of([&] { EXPECT_IDENTICAL(world().all_reduce(dict).values.at("ragged/0"), 1.0 * size()); });
    EXPECT_EQ(cost.rounds, barrier.rounds);
    EXPECT_EQ(cost.negotiations, 0U);
  }
}

TEST(Traffic, AKnownLayoutSendsItsNumbersAndAHeader) {
  NEEDS_RANKS(2);
  constexpr std::size_t kNumbers = 120, kHeaderBytes = 96;
  Dict nested, tagged;
  for (std::size_t i = 0; i < kNumbers; ++i) {
    tagged[i] = Value::tagged("torch", tensor_of(DType::f32, {}, {1}));
    if (i % 3 == 0) nested["layer" + std::to_string(i)] = Dict{{"norm", 1.0}, {"range", List{0.0, 1.0}}};
  }
  const Dict dicts[] = {losses("packed/", kNumbers), nested, tagged};
  const ReduceOptions options{.op = Op::mean, .weight = 1.0 + rank()};
  for (const Dict& dict : dicts) (void)world().all_reduce(dict, options);
  for (const Dict& dict : dicts) {
    const Stats cost = cost_of([&] { EXPECT_IDENTICAL(world().all_reduce(dict, options).values, dict); });
    EXPECT_LE(cost.bytes_sent, cost.messages_sent * (kNumbers * sizeof(double) + kHeaderBytes));
  }
}

TEST(Traffic, KeyTextIsSentOnlyWhenAKeyIsNew) {
  NEEDS_RANKS(2);
  constexpr std::size_t kKeys = 2000, kKeyLength = 200;
  Dict dict = losses(std::string(kKeyLength, 'k'), kKeys);
  std::vector<int> negotiated;
  for (int step = 0; step < 100; ++step) {
    if (step == 50 && is_last()) dict["late"] = 1.0;
    const Stats cost =
        cost_of([&] { EXPECT_EQ(world().all_reduce(dict).values.size(), kKeys + (step >= 50 ? 1 : 0)); });
    if (cost.negotiations != 0) {
      negotiated.push_back(step);
    } else {
      EXPECT_LT(cost.bytes_sent / last_rank(), kKeys * kKeyLength / 4) << "at step " << step;
    }
  }
  EXPECT_EQ(negotiated, (std::vector<int>{0, 50}));
}

TEST(Traffic, AGatherIsNotPaddedToTheLargestRank) {
  constexpr std::size_t kLarge = 3 << 20, kSmall = 1 << 10;
  const auto make = [](int sender) {
    std::vector<std::uint32_t> words((sender == 0 ? kLarge : kSmall) / 4);
    std::iota(words.begin(), words.end(), sender);
    return Dict{{"features", Tensor::from(std::move(words))}};
  };
  std::vector<Dict> all;
  const Stats cost = cost_of([&] { all = world().all_gather(make(rank())); });
  for (const int sender : ranks_from(0)) EXPECT_IDENTICAL(all.at(sender), make(sender));
  const std::size_t others = rank() == 0 ? kSmall * last_rank() : kLarge + kSmall * (size() - 2);
  EXPECT_GE(cost.bytes_received, others);
  EXPECT_LE(cost.bytes_received, others + (64 << 10));
}

TEST(Traffic, ALargeReductionSendsAboutTwiceItsSize) {
  constexpr int kElements = 700'001;
  const auto ramp = [](int scale) {
    std::vector<float> elements(kElements);
    for (int i = 0; i < kElements; ++i) elements[i] = static_cast<float>(i % 9973 * scale);
    return Dict{{"grad", Tensor::from(std::move(elements))}};
  };
  Dict dict = ramp(rank() + 1);
  const Stats cost = cost_of([&] { world().all_reduce_in_place(dict); });
  EXPECT_IDENTICAL(dict, ramp(size() * (size() + 1) / 2));
  EXPECT_LE(cost.bytes_sent, kElements * sizeof(float) * 5 / 2);
}

TEST(Traffic, NoRankReceivesAPartThatIsNotItsOwn) {
  constexpr std::size_t kHeaders = 1000;
  for (const std::size_t bytes : {std::size_t{3000}, std::size_t{300'000}}) {
    const std::vector parts(size(), Dict{{"t", Tensor::from(std::vector<std::uint8_t>(bytes))}});
    const auto expect_parts = [bytes](const Stats& cost, std::size_t count) {
      EXPECT_GE(cost.bytes_received, count * bytes);
      EXPECT_LE(cost.bytes_received, count * (bytes + 200) + kHeaders);
    };
    expect_parts(cost_of([&] { (void)world().scatter(parts, 0); }), rank() == 0 ? 0 : 1);
    expect_parts(cost_of([&] { (void)world().all_to_all(parts); }), last_rank());
    expect_parts(cost_of([&] { (void)world().gather(parts[0], 0); }), rank() == 0 ? last_rank() : 0);
  }
}

}  // namespace
}  // namespace dictcomm::test
