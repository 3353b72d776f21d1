// Tests that start ranks of their own, to set limits or to leave the communicator unusable.
#include <csignal>
#include <cstdlib>
#include <ctime>
#include <numeric>
#include <thread>

#include "tests/support/checks.hpp"
#include "tests/support/elements.hpp"
#include "tests/support/processes.hpp"

namespace dictcomm::test {
namespace {

using namespace std::chrono_literals;

TEST(Harness, ReportsHowEachRankEnded) {
  const std::vector<Outcome> outcomes = run_ranks(
      4,
      [](const Config& config) {
        if (config.rank == 1) throw Error(Errc::overflow, "too large", {2, 3});
        if (config.rank == 2) std::_Exit(7);
        if (config.rank == 3) std::this_thread::sleep_for(60s);
      },
      1s);
  EXPECT_TRUE(!outcomes[0].error && outcomes[0].exit_code == 0 && outcomes[0].signal == 0);
  EXPECT_TRUE(is_error(outcomes[1].error, Errc::overflow, {"too large"}));
  EXPECT_EQ(outcomes[1].error.value_or(Error(Errc::overflow, "")).ranks(), (std::vector{2, 3}));
  EXPECT_EQ(outcomes[2].exit_code, 7);
  EXPECT_EQ(outcomes[3].signal, SIGKILL);
}

TEST(Connect, WithNoLauncherTheWorldIsOneRank) {
  expect_ranks_pass(1, [](const Config& /*unused*/) {
    Communicator comm = Communicator::connect();
    EXPECT_EQ(comm.size(), 1);
    EXPECT_IDENTICAL(comm.all_reduce({{"n", 3}}, {.op = Op::mean}).values, Dict{{"n", 3.0}});
  });
}

TEST(Connect, TwoCommunicatorsInOneProcessKeepApart) {
  expect_ranks_pass(3, [](Config config) {
    Communicator first = Communicator::connect(config);
    config.rendezvous += "-second";
    config.rank = 2 - first.rank();
    Communicator second = Communicator::connect(config);
    EXPECT_IDENTICAL(first.broadcast({{"from", first.rank()}}, 0), Dict{{"from", 0}});
    EXPECT_IDENTICAL(second.broadcast({{"from", first.rank()}}, 0), Dict{{"from", 2}});

    Communicator moved = std::move(first);
    EXPECT_IDENTICAL(moved.all_reduce(1), 3);
  });
}

// Rank 1 alone sets the limit, and rank 2 alone passes it.
void expect_limit(void (*set)(Config&), const Dict& within, const Dict& beyond, const std::string& limit) {
  expect_ranks_pass(3, [&](Config config) {
    if (config.rank == 1) set(config);
    Communicator comm = Communicator::connect(config);
    const Dict& dict = comm.rank() == 2 ? beyond : Dict{};
    Dict copy = dict;
    EXPECT_ERROR(comm.all_gather(dict), Errc::limit_exceeded, limit, "rank 2");
    EXPECT_ERROR(comm.broadcast(dict, 2), Errc::limit_exceeded, limit, "rank 2");
    EXPECT_ERROR(comm.all_reduce(dict), Errc::limit_exceeded, limit, "rank 2");
    EXPECT_ERROR(comm.all_reduce_in_place(copy, {.missing = Missing::skip}), Errc::limit_exceeded, limit, "rank 2");
    EXPECT_IDENTICAL(comm.all_gather(within).at(2), within);
    EXPECT_IDENTICAL(comm.all_reduce(within, {.op = Op::max}).values, within);
  });
}

TEST(Limits, TheSmallestDepthAppliesOnAllRanks) {
  const Dict three{{"a", List{Dict{{"b", 1}}}}};
  expect_limit([](Config& config) { config.max_depth = 3; }, three, {{"more", three}}, "max_depth");
}

TEST(Limits, TheSmallestEntryCountAppliesOnAllRanks) {
  expect_limit([](Config& config) { config.max_entries = 100; }, {{"l", List(20, 1)}}, {{"l", List(101, 1)}},
               "max_entries");
}

TEST(Limits, TheSmallestByteCountAppliesOnAllRanks) {
  const auto floats = [](int count) { return Dict{{"t", tensor_of(DType::f32, {count}, {1})}}; };
  expect_limit([](Config& config) { config.max_bytes = 100'000; }, floats(1000), floats(26'000), "max_bytes");
}

TEST(Limits, AGatherCountsTheBytesOfAllRanks) {
  expect_ranks_pass(3, [](Config config) {
    config.max_bytes = 100'000;
    Communicator comm = Communicator::connect(config);
    EXPECT_ERROR(comm.all_gather({{"t", tensor_of(DType::u8, {40'000}, {1})}}), Errc::limit_exceeded, "max_bytes");
    comm.barrier();
  });
}

TEST(Limits, AGathersSendersNeedRoomOnlyForTheirOwnPart) {
  expect_ranks_pass(3, [](Config config) {
    config.max_bytes = config.rank == 1 ? 200'000 : 50'000;
    config.max_entries = config.rank == 1 ? 200 : 50;
    Communicator comm = Communicator::connect(config);
    const auto part = [](int bytes, int items) {
      return Dict{{"t", tensor_of(DType::u8, {bytes}, {1})}, {"l", List(items, 1)}};
    };
    EXPECT_EQ(comm.gather(part(40'000, 40), 1), std::vector<Dict>(comm.rank() == 1 ? 3 : 0, part(40'000, 40)));
    EXPECT_EQ(comm.gather(comm.rank() == 1 ? part(150'000, 150) : Dict{}, 1).size(), comm.rank() == 1 ? 3U : 0U);
    EXPECT_ERROR(comm.gather(part(40'000, 1), 2), Errc::limit_exceeded, "max_bytes is 50000 on rank 2");
    EXPECT_ERROR(comm.gather(part(1, 40), 0), Errc::limit_exceeded, "max_entries is 50 on rank 0");
    EXPECT_ERROR(comm.gather(part(comm.rank() == 0 ? 60'000 : 1, 1), 1), Errc::limit_exceeded, "max_bytes", "rank 0");
    EXPECT_ERROR(comm.all_gather(part(40'000, 1)), Errc::limit_exceeded, "max_bytes");
  });
}

TEST(Limits, MoreThanTheHostsMemoryIsRefusedByDefault) {
  expect_ranks_pass(2, [](const Config& config) {
    Communicator comm = Communicator::connect(config);
    const float one = 1;
    const Dict petabytes{{"t", Tensor::view(&one, DType::f32, {1LL << 50}, {0})}};
    EXPECT_ERROR(comm.all_gather(petabytes), Errc::limit_exceeded, "max_bytes");
    EXPECT_ERROR(comm.all_reduce(petabytes), Errc::limit_exceeded, "max_bytes");
    comm.barrier();
  });
}

TEST(Rules, OneThatNamesNoKeyGivesOneWarning) {
  for (const char* direct_ranks : {"8", "1"}) {
    expect_ranks_pass(3, [&](Config config) {
      setenv("DICTCOMM_DIRECT_RANKS", direct_ranks, 1);
      std::string warnings;
      config.on_warning = [&warnings](std::string_view warning) { (warnings += warning) += '\n'; };
      Communicator comm = Communicator::connect(config);
      Dict dict{{"len_max", comm.rank()}, {"val", Dict{{"acc", 1}}}};
      if (comm.rank() == 2) dict["rare"] = 1;
      ReduceOptions options{.missing = Missing::zero,
                            .rules = {{"len_mx", Op::max, 2}, {"rare", Op::max}, {{"val", "acc"}, Op::min}}};
      if (comm.rank() == 1) options.rules.push_back({{"val", "ac"}, Op::min});
      for (int step = 0; step < 3; ++step) EXPECT_IDENTICAL(comm.all_reduce(dict, options).values.at("len_max"), 3);
      dict.erase("rare");  // a key that comes and goes is no mistake
      (void)comm.all_reduce(dict, options);
      EXPECT_EQ(std::ranges::count(warnings, '\n'), comm.rank() == 2 ? 0 : 1) << warnings;
      const char* const kRuleNamed[] = {R"(the rule for "len_mx")", R"(the rule for "val"/"ac")", ""};
      EXPECT_NE(warnings.find(kRuleNamed[comm.rank()]), std::string::npos) << warnings;

      const auto rounds_of = [&comm](const std::function<void()>& call) {
        const std::uint64_t before = comm.stats().rounds;
        call();
        return comm.stats().rounds - before;
      };
      EXPECT_EQ(rounds_of([&] { (void)comm.all_reduce(dict, options); }), rounds_of([&] { comm.barrier(); }));
    });
  }
}

TEST(Limits, OfPersonalPartsApplyToWhatEachRankGivesAndReceives) {
  expect_ranks_pass(3, [](Config config) {
    config.max_bytes = config.rank == 2 ? 25'000 : 100'000;
    Communicator comm = Communicator::connect(config);
    const Dict part{{"text", std::string(10'000, 'x')}}, large{{"text", std::string(30'000, 'x')}};
    EXPECT_IDENTICAL(comm.scatter({large, large, part}, 0), comm.rank() == 2 ? part : large);
    EXPECT_ERROR(comm.scatter({part, part, large}, 0), Errc::limit_exceeded, "on rank 2, the parts for it", "25000");
    EXPECT_ERROR(comm.scatter({part, part, part}, 2), Errc::limit_exceeded, "rank 2 gives", "25000");
    EXPECT_ERROR(comm.all_to_all({{}, {}, part}), Errc::limit_exceeded, "on rank 2, the parts for it");
    const auto drop = [](int /*from*/, const Dict& /*dict*/) {};
    comm.gather_each(part, 2, drop);
    EXPECT_ERROR(comm.gather_each(comm.rank() == 1 ? large : part, 2, drop), Errc::limit_exceeded, "rank 1",
                 "25000 on rank 2");
    if (comm.rank() == 0) return;
    EXPECT_ERROR(comm.rank() == 1 ? comm.send(large, 2) : (void)comm.recv(1), Errc::limit_exceeded,
                 "most of all rank 1", "25000 on rank 2");
  });
}

void expect_timeout(Timeout configured, Timeout for_the_call) {
  expect_ranks_pass(3, [&](Config config) {
    config.timeout = configured;
    config.connect_timeout = 30s;
    Communicator comm = Communicator::connect(config);
    comm.barrier({.timeout = 30s});
    if (comm.rank() == 2) return std::this_thread::sleep_for(1500ms);

    const auto start = std::chrono::steady_clock::now();
    const std::optional<Error> first =
        error_from([&] { (void)comm.all_gather({}, {.label = "val", .timeout = for_the_call}); });
    EXPECT_GE(std::chrono::steady_clock::now() - start, 200ms);
    EXPECT_TRUE(is_error(first, Errc::timeout, {"all_gather", "val", "rank 2"}));
    if (!first) return;
    EXPECT_FALSE(first->recoverable());
    EXPECT_EQ(first->ranks(), std::vector{2});
    EXPECT_ERROR(comm.barrier(), Errc::timeout, first->what());
    EXPECT_ERROR(comm.all_reduce(1), Errc::timeout, first->what());
  });
}

TEST(Deadline, ALateRankIsNamedAndTheErrorSticks) { expect_timeout(200ms, {}); }

TEST(Deadline, ACallMayHaveItsOwn) { expect_timeout({}, 200ms); }

TEST(Waiting, ARankSleeps) {
  expect_ranks_pass(2, [](const Config& config) {
    Communicator comm = Communicator::connect(config);
    comm.barrier();
    if (comm.rank() == 1) std::this_thread::sleep_for(1s);
    const std::clock_t before = std::clock();
    EXPECT_IDENTICAL(comm.all_reduce(1), 2);
    EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 5);
  });
}

// Every word differs from every other, so that a piece that is lost, repeated or misplaced shows.
Tensor counting(std::size_t bytes) {
  const Tensor words = Tensor::empty(DType::u64, {bytes / 8});
  std::iota(words.data<std::uint64_t>().begin(), words.data<std::uint64_t>().end(), 1);
  return Tensor::view(words.raw_data(), DType::u8, {bytes}, {}, {}, std::make_shared<Tensor>(words));
}

void expect_counting(const Value& value, std::size_t bytes) {
  ASSERT_EQ(value.as<Tensor>().numel(), bytes);
  const auto* words = static_cast<const std::uint64_t*>(value.as<Tensor>().raw_data());
  std::size_t wrong = 0;
  for (std::size_t i = 0; i < bytes / 8; ++i) wrong += words[i] != i + 1 ? 1 : 0;
  EXPECT_EQ(wrong, 0U);
}

constexpr std::size_t kPast32Bits = (std::size_t{1} << 32) + 16;

TEST(Long, ATensorOfMoreThan4GiBArrivesIntact) {
  expect_ranks_pass(
      2,
      [](const Config& config) {
        Communicator comm = Communicator::connect(config);
        const std::vector<Dict> all = comm.all_gather(comm.rank() == 0 ? Dict{{"t", counting(kPast32Bits)}} : Dict{});
        expect_counting(all.at(0).at("t"), kPast32Bits);
      },
      500s);
}

// A strided tensor travels inside the frame, where a contiguous one goes beside it.
TEST(Long, AFrameOfMoreThan4GiBArrivesIntact) {
  expect_ranks_pass(
      2,
      [](const Config& config) {
        constexpr std::size_t kRows = 1 << 14, kColumns = (1 << 15) + 1;
        Communicator comm = Communicator::connect(config);
        const Tensor line = counting(8 * (kRows + kColumns));
        const Dict windows{{"t", Tensor::view(line.raw_data(), DType::u64, {kRows, kColumns}, {1, 1})}};
        const std::vector<Dict> all = comm.gather(comm.rank() == 0 ? windows : Dict{}, 1);
        if (comm.rank() == 0) return;
        const auto words = all.at(0).at("t").as<Tensor>().data<std::uint64_t>();
        ASSERT_EQ(words.size(), kRows * kColumns);
        std::size_t wrong = 0;
        for (std::size_t i = 0; i < words.size(); ++i) wrong += words[i] != i / kColumns + i % kColumns + 1 ? 1 : 0;
        EXPECT_EQ(wrong, 0U);
      },
      500s);
}

TEST(Long, AReductionOfMoreThan4GiBIsRight) {
  expect_ranks_pass(
      2,
      [](const Config& config) {
        Communicator comm = Communicator::connect(config);
        const Tensor tensor = counting(kPast32Bits);
        const std::span words(static_cast<std::uint64_t*>(tensor.raw_data()), kPast32Bits / 8);
        for (std::size_t i = comm.rank(); i < words.size(); i += 2) words[i] = 0;
        Dict dict{{"t", Tensor::view(words.data(), DType::u64, {words.size()})}};
        comm.all_reduce_in_place(dict);
        expect_counting(tensor, kPast32Bits);
      },
      500s);
}

TEST(Long, OneLargeRankDoesNotPadSevenSmallOnes) {
  expect_ranks_pass(
      8,
      [](const Config& config) {
        const auto bytes_of = [](int rank) -> std::size_t { return rank == 0 ? 256 << 20 : 1 << 10; };
        Communicator comm = Communicator::connect(config);
        const std::vector<Dict> all = comm.all_gather({{"t", counting(bytes_of(comm.rank()))}});
        for (int sender = 0; sender < 8; ++sender) expect_counting(all.at(sender).at("t"), bytes_of(sender));
        EXPECT_LE(comm.stats().bytes_received, std::size_t{257} << 20);
      },
      500s);
}

}  // namespace
}  // namespace dictcomm::test
