// Which path device memory takes over sound links, and what it costs there.
#include "tests/device/device_world.hpp"

namespace dictcomm::test {
namespace {

std::int64_t over_all_ranks(std::int64_t mine) { return world().all_reduce(mine).as<std::int64_t>(); }

/// Whether a payload of device memory goes in the messages between ranks, and not through memory that they share.
bool sends_payloads(Communicator& comm) {
  constexpr int kCount = 50'000;
  expect_gather_right(comm, kCount);  // with the probe
  const std::uint64_t before = comm.stats().bytes_sent;
  expect_gather_right(comm, kCount);
  return comm.stats().bytes_sent - before >= kCount * sizeof(float);
}

TEST_P(OnEveryRoute, DataGoesTheWayThatTheRouteIsNamedFor) {
  NEEDS_RANKS(2);
  const bool is_sent = sends_payloads(comm());
  const std::string path = path_to_next(comm());
  if (GetParam().path == DevicePath::staged) {
    EXPECT_EQ(path, "staged: the device path is set to staged");
    EXPECT_EQ(is_sent, GetParam().name == "Tcp");
  } else if (on_stand_in()) {
    EXPECT_EQ(path.starts_with("direct"), can_go_direct()) << path;
  }
}

TEST(Paths, CudaIpcCarriesEveryByteOfADirectPayload) {
  NEEDS_STAND_IN();
  NEEDS_DIRECT_PATH();
  constexpr int kCount = 120'000;
  const std::int64_t payload = kCount * sizeof(float);
  for (const char* reads : {"off", "on"}) {  // UCX reads over NVLink, and otherwise writes
    const ScopedVariables scope(Variables{{"UCX_CUDA_IPC_ENABLE_GET_ZCOPY", reads}});
    Group group;
    expect_gather_right(group.comm, kCount);
    EXPECT_NE(path_to_next(group.comm).find("cuda_ipc"), std::string::npos) << path_to_next(group.comm);
    std::int64_t before = counts().ipc_bytes;
    expect_gather_right(group.comm, kCount);
    EXPECT_EQ(over_all_ranks(counts().ipc_bytes - before), payload * size() * last_rank());
    before = counts().ipc_bytes;
    expect_reduce_right(group.comm, kCount);
    EXPECT_EQ(over_all_ranks(counts().ipc_bytes - before), 2 * payload * last_rank());
  }
}

TEST(Paths, GpusWithoutPeerAccessAreStagedInFewCopies) {
  NEEDS_STAND_IN();
  if (size() != 2) GTEST_SKIP() << "is for 2 ranks";
  constexpr int kCount = (64 << 20) / sizeof(float);
  const Device device = is_last() ? Device::cuda(stand_in::kDeviceWithoutPeers) : own_device();
  const std::array hosts{ramp(kCount, 0), ramp(kCount, 1)};
  const Dict dict{{"x", on_device(hosts.at(rank()), device)}};
  Group group;
  const stand_in::Counts before = counts();
  const std::vector<Dict> all = group.comm.all_gather(dict);
  EXPECT_LT(counts().copies - before.copies, 60) << "with the probe's";
  EXPECT_EQ(counts().blocking_waits, before.blocking_waits);
  EXPECT_EQ(path_to_next(group.comm), "staged: the GPUs have no peer access");
  EXPECT_TRUE(group.warnings.empty());
  for (const int other : {0, 1}) EXPECT_TRUE(on_host(all.at(other).at("x")) == hosts.at(other));
}

TEST(Paths, DirectIsChosenOnlyWhereItIsFaster) {
  NEEDS_STAND_IN();
  NEEDS_DIRECT_PATH();
  const auto choice = [](const stand_in::Settings& speeds, DevicePath path) {
    const StandInScope scope(speeds);
    Group group({{"DICTCOMM_DIRECT_SPEED", ""}, {"DICTCOMM_CHUNK_BYTES", "4096"}}, {.device_path = path});
    expect_gather_right(group.comm, 3000);
    EXPECT_TRUE(group.warnings.empty());
    return path_to_next(group.comm);
  };
  constexpr double kSlow = 600e3;  // a tenth of a second for the probe
  EXPECT_EQ(choice({.peer_link_speed = kSlow}, DevicePath::automatic), "staged: the direct path is slower");
  EXPECT_TRUE(choice({.host_link_speed = kSlow}, DevicePath::automatic).starts_with("direct"));
  EXPECT_TRUE(choice({.peer_link_speed = kSlow}, DevicePath::direct).starts_with("direct"));
}

TEST(Paths, ADirectPathThatIsSlowToStartCarriesOnlyLargePayloads) {
  NEEDS_STAND_IN();
  NEEDS_DIRECT_PATH();
  // Staging takes 6 ms for the probe's 2 KiB, and about 200 ms for its 62 KiB.
  const StandInScope scope({.host_link_speed = 600e3, .peer_link_latency = 0.04});
  Group group({{"DICTCOMM_DIRECT_SPEED", ""}, {"DICTCOMM_CHUNK_BYTES", "8192"}, {"DICTCOMM_EAGER_BYTES", "0"}});
  expect_gather_right(group.comm, 4);
  for (const int count : {1000, 6000}) {
    const std::int64_t before = counts().ipc_bytes;
    expect_gather_right(group.comm, count);
    EXPECT_EQ(over_all_ranks(counts().ipc_bytes - before) != 0, count == 6000);
  }
}

TEST(Paths, StagingNeverBlocksEvenIfSharedMemoryCannotBePinned) {
  NEEDS_STAND_IN();
  const StandInScope scope({.can_register = false});
  Group group(kSmallChunks, {.device_path = DevicePath::staged});
  const Dict dict{{"x", on_device(ramp(50'000, rank()))}};
  const std::int64_t before = counts().blocking_waits;
  const Dict sum = group.comm.all_reduce(dict).values;
  EXPECT_EQ(counts().blocking_waits, before);
  EXPECT_ON_DEVICE(sum.at("x"), ramp_sum(50'000));
  EXPECT_EQ(sends_payloads(group.comm), size() > 1);
}

TEST(Paths, AReceiverNeedsNothingOfASenderThatHasReturned) {
  NEEDS_DIRECT_PATH();
  // Over TCP, an eager send is done while its last bytes still lie in the sender's buffers.
  for (const auto& [transports, threshold] :
       {std::pair{"all", "0"}, {"tcp,cuda_copy", "0"}, {"tcp,cuda_copy", "inf"}}) {
    const ScopedVariables scope(
        {{"UCX_TLS", transports}, {"UCX_RNDV_THRESH", threshold}, {"UCX_TCP_SNDBUF", "8k"}, {"UCX_TCP_RCVBUF", "8k"}});
    Group group({{"DICTCOMM_CHUNK_BYTES", "16384"}},
                {.device_path = DevicePath::direct, .device_timeout = std::chrono::seconds(5)});
    for (const int count : {3000, 30'000}) {
      const Dict received = group.comm.broadcast({{"x", on_device(ramp(count, rank()))}}, 0);
      world().barrier();  // in which the sender leaves the group's workers alone
      EXPECT_ON_DEVICE(received.at("x"), ramp(count, 0));
    }
  }
}

}  // namespace
}  // namespace dictcomm::test
