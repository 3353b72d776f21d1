// Direct links that lose or damage data.
#include "tests/device/device_world.hpp"
#include "tests/support/stopwatch.hpp"

namespace dictcomm::test {
namespace {

using namespace std::chrono_literals;
using stand_in::LinkFault;
using Kind = LinkFault::Kind;

// With these, the probe's largest message lies between the two sizes, and every payload's is above both.
const Variables kVariables{{"DICTCOMM_EAGER_BYTES", "0"}, {"DICTCOMM_CHUNK_BYTES", "16384"}};
constexpr std::size_t kSeenByProbe = 32 << 10;
constexpr std::size_t kMissedByProbe = 96 << 10;
int payload_count() { return 32'000 * size(); }

void expect_gather_right(Communicator& comm) { test::expect_gather_right(comm, payload_count()); }
void expect_reduce_right(Communicator& comm) { test::expect_reduce_right(comm, payload_count()); }

/// Each rank has the device of its number.
void break_link(const LinkFault& fault) { stand_in::control()->change({.fault = fault}); }

/// Short only where a test has to sit it out.
Timeout patience(Kind kind) { return kind != Kind::nothing ? 20s : 500ms; }

class FaultyLink : public testing::Test {
  void SetUp() override {
    NEEDS_STAND_IN();
    NEEDS_DIRECT_PATH();
  }
  void TearDown() override {
    if (on_stand_in()) break_link({});
  }
};

struct Scenario {
  const char* name;
  LinkFault fault;
  const char* reason;
  /// If set, the link is sound until this call, which comes after the probe.
  enum Onset { from_the_start, in_gather, in_reduce } onset = from_the_start;
};
// NOLINTNEXTLINE(readability-identifier-naming)
void PrintTo(const Scenario& scenario, std::ostream* out) { *out << scenario.name; }

class EveryFault : public FaultyLink, public testing::WithParamInterface<Scenario> {};

TEST_P(EveryFault, EndsInTheRightResultAndOneWarning) {
  const auto& [name, fault, reason, onset] = GetParam();
  Group group(kVariables, {.device_path = DevicePath::automatic, .device_timeout = patience(fault.kind)});
  if (onset != Scenario::from_the_start) {
    expect_gather_right(group.comm);
    EXPECT_TRUE(path_to_next(group.comm).starts_with("direct"));
    EXPECT_TRUE(group.warnings.empty());
  }
  break_link(fault);
  if (onset == Scenario::in_reduce) expect_reduce_right(group.comm);
  expect_gather_right(group.comm);
  const std::int64_t spoiled = counts().spoiled_copies;
  expect_reduce_right(group.comm);
  for (const int count : {5, 64, 16384}) test::expect_gather_right(group.comm, count);
  EXPECT_EQ(counts().spoiled_copies, spoiled) << "the faulty link is still in use";

  const std::vector<std::string> paths = group.comm.stats().device_paths;
  for (const int peer : ranks_from(0)) {
    if (peer == rank()) continue;
    const bool faulty = fault.from.value_or(rank()) == rank() && fault.to.value_or(peer) == peer;
    EXPECT_TRUE(faulty ? paths.at(peer).starts_with("staged: ") && paths[peer].find(reason) != std::string::npos
                       : paths.at(peer).starts_with("direct"))
        << "to rank " << peer << ": " << paths[peer];
  }
  EXPECT_EQ(group.warnings.size(), rank() == 0 ? 1U : 0U);
  for (const std::string& warning : group.warnings) {
    for (const char* word : {reason, "IOMMU", "from rank 1 to rank 0"})
      EXPECT_NE(warning.find(word), std::string::npos) << word << " is not in: " << warning;
  }
}

constexpr const char* kInFlight = "damaged in flight";
constexpr Scenario kScenarios[] = {
    {"Zeros", {Kind::zeros}, "arrived as zeros"},
    {"Garbage", {Kind::garbage}, "arrived damaged"},
    {"OneBit", {.kind = Kind::one_bit, .above = kSeenByProbe}, "arrived damaged"},
    {"Stale", {Kind::stale}, "did not arrive"},
    {"Nothing", {Kind::nothing}, "did not arrive"},
    {"NothingOneWay", {Kind::nothing, 1, 0}, "did not arrive"},
    {"ZerosOneWay", {Kind::zeros, 1, 0}, "arrived as zeros"},
    {"ZerosAboveASize", {.kind = Kind::zeros, .above = kSeenByProbe}, "arrived as zeros"},
    {"ZerosAboveTheProbesSize", {.kind = Kind::zeros, .above = kMissedByProbe}, kInFlight},
    {"LaterZeros", {Kind::zeros}, kInFlight, Scenario::in_reduce},
    {"LaterGarbageOneWay", {Kind::garbage, 1, 0}, kInFlight, Scenario::in_reduce},
    {"LaterOneBit", {Kind::one_bit}, kInFlight, Scenario::in_gather},
    {"LaterStale", {Kind::stale}, kInFlight, Scenario::in_gather}};
INSTANTIATE_TEST_SUITE_P(Faults, EveryFault, testing::ValuesIn(kScenarios), testing::PrintToStringParamName());

TEST_F(FaultyLink, OneThatStrikesOnlyKernelsEndsTheirReadsWithOneWarning) {
  for (const Kind kind : {Kind::zeros, Kind::garbage, Kind::one_bit, Kind::stale, Kind::nothing}) {
    for (const bool later : {false, true}) {
      if (later && kind == Kind::nothing) continue;  // see below
      SCOPED_TRACE(testing::Message() << static_cast<int>(kind) << (later ? ", later" : ""));
      break_link({});
      Group group(kVariables, {.device_timeout = patience(kind)});
      if (later) expect_reduce_right(group.comm);
      EXPECT_TRUE(!later || path_to_next(group.comm).ends_with("peer reads)"));
      break_link({.kind = kind, .from = 1, .spares_copies = true});
      test::expect_reduce_right(group.comm, 700'000);  // in several slabs
      const std::int64_t spoiled = counts().spoiled_copies;
      expect_reduce_right(group.comm);
      EXPECT_EQ(counts().spoiled_copies, spoiled);
      const std::string path = path_to_next(group.comm);
      EXPECT_TRUE(path.starts_with("direct") && !path.ends_with("peer reads)")) << path;
      EXPECT_EQ(group.warnings.size(), rank() == 0 ? 1U : 0U);
      for (const std::string& warning : group.warnings) EXPECT_TRUE(warning.starts_with("kernels cannot")) << warning;
      break_link({});
    }
  }
}

// In place, the inputs are partly gone by then.
TEST_F(FaultyLink, ResultsThatAreDamagedOnTheirWayBackAreSentAgain) {
  Group group(kVariables);
  Dict dict{{"x", on_device(ramp(payload_count(), rank()))}};
  expect_reduce_right(group.comm);
  const std::int64_t spoiled = counts().spoiled_copies;
  break_link({.kind = Kind::garbage, .spared_launches = 1});
  EXPECT_TRUE(group.comm.all_reduce_in_place(dict).non_finite_ranks("x").empty());
  EXPECT_ON_DEVICE(dict["x"], ramp_sum(payload_count()));
  EXPECT_GT(counts().spoiled_copies, spoiled);
}

TEST_F(FaultyLink, AKernelThatGetsNothingInMidCallIsADeviceError) {
  Group group(kVariables, {.device_timeout = patience(Kind::nothing)});
  expect_reduce_right(group.comm);
  const detail::DeviceStream stream(api());
  const Dict dict{{"x", on_device(ramp(payload_count(), rank()))}};
  break_link({Kind::nothing, 0, 1});
  EXPECT_ERROR(group.comm.all_reduce(dict, {.stream = stream.get()}), Errc::device, "never finished on rank 1");
  break_link({});
  detail::wait_outside_call(api().end_of(stream.get()));
}

TEST_F(FaultyLink, ASecondFaultGivesNoSecondWarning) {
  Group group(kVariables, {.device_path = DevicePath::automatic});
  break_link({Kind::zeros, 1, 0});
  expect_gather_right(group.comm);
  break_link({Kind::garbage});
  expect_reduce_right(group.comm);
  EXPECT_TRUE(path_to_next(group.comm).starts_with("staged"));
  EXPECT_EQ(group.warnings.size(), rank() == 0 ? 1U : 0U);
}

TEST_F(FaultyLink, NothingArrivingInMidCallIsADeviceErrorOnAllRanks) {
  Group group(kVariables, {.device_path = DevicePath::automatic, .device_timeout = patience(Kind::nothing)});
  expect_gather_right(group.comm);
  break_link({Kind::nothing, 0, 1});
  const Dict dict{{"x", on_device(ramp(payload_count(), rank()))}};
  const Stopwatch stopwatch;
  EXPECT_ALL_FAIL(group.comm.gather(mine({dict}), 1), Errc::device, (Ranks{0, 1}), "never finished",
                  "DICTCOMM_DEVICE_PATH=staged");
  EXPECT_TRUE(stopwatch.is_at(*patience(Kind::nothing)));
  EXPECT_ERROR(group.comm.barrier(), Errc::device, "never finished");
}

TEST_F(FaultyLink, TheDirectSettingFailsInsteadOfFallingBack) {
  const Dict dict{{"x", on_device(ramp(payload_count(), rank()))}};
  for (const bool later : {false, true}) {
    break_link({});
    Group group(kVariables, {.device_path = DevicePath::direct});
    if (later) expect_reduce_right(group.comm);
    break_link({Kind::zeros, 1, 0});
    EXPECT_ALL_FAIL(group.comm.all_reduce(dict), Errc::device, (Ranks{0, 1}), "set to direct", "from rank 1 to rank 0",
                    later ? kInFlight : "arrived as zeros");
  }
}

TEST_F(FaultyLink, OneRankThatAsksForStagingKeepsAllOffTheLink) {
  Group group(kVariables, {.device_path = is_last() ? DevicePath::staged : DevicePath::direct});
  break_link({Kind::zeros});
  const std::int64_t spoiled = counts().spoiled_copies;
  expect_reduce_right(group.comm);
  EXPECT_EQ(counts().spoiled_copies, spoiled);
  EXPECT_TRUE(group.warnings.empty());
}

TEST_F(FaultyLink, AUcxWithoutCudaIsStagedQuietlyUnlessDirectIsRequired) {
  const ScopedVariables without_cuda(Variables{{"UCX_TLS", "^cuda"}});
  Group group(kVariables, {.device_path = DevicePath::automatic});
  expect_gather_right(group.comm);
  expect_reduce_right(group.comm);
  EXPECT_TRUE(path_to_next(group.comm).ends_with("cannot carry CUDA memory"));
  EXPECT_TRUE(group.warnings.empty());

  Group strict(kVariables, {.device_path = DevicePath::direct});
  EXPECT_ALL_FAIL(strict.comm.all_gather({{"x", on_device(ramp(5, 0))}}), Errc::device, ranks_from(0),
                  "cannot carry CUDA memory");
}

}  // namespace
}  // namespace dictcomm::test
