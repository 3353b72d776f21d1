// Processes in which CUDA has yet to start, on the stand-in.
#include <cstdlib>

#include "tests/device/driver.hpp"
#include "tests/recovery/survivors.hpp"

namespace dictcomm::test {
namespace {

using namespace std::chrono_literals;

Tensor filled(float value) { return Tensor::from(std::vector(50'000, value)); }

void use_host_values(Communicator& comm) {
  const Dict dict{{"loss", 1.5}, {"grad", filled(1)}};
  EXPECT_IDENTICAL(comm.all_reduce_async(dict).get().values.at("grad"), filled(2));
  EXPECT_IDENTICAL(merge(comm.all_gather(dict, {.place = Place::host})), dict);
  comm.split(0).barrier();
}

/// Gives the path to the other rank.
std::string use_device_values(Communicator& comm) {
  const Dict sum = comm.all_reduce({{"grad", filled(1).to(Device::cuda(comm.rank()))}}).values;
  EXPECT_IDENTICAL(sum.at("grad").as<Tensor>().to({}), filled(2));
  return comm.stats().device_paths.at(1 - comm.rank());
}

TEST(Start, HostValuesNeverStartTheDriverAndDeviceValuesStillGoDirect) {
  expect_ranks_pass(2, [](const Config& config) {
    setenv("DICTCOMM_DIRECT_SPEED", "0", 1);
    Communicator comm = Communicator::connect(config);
    use_host_values(comm);
    EXPECT_EQ(counts().inits, 0);
    const std::string path = use_device_values(comm);
    EXPECT_EQ(path.find("cuda_ipc") != std::string::npos, std::getenv("DICTCOMM_TEST_DIRECT") != nullptr) << path;
    decltype(counts().contexts) own_alone{};
    own_alone.at(comm.rank()) = 1;
    EXPECT_EQ(counts().contexts, own_alone);
  });
}

TEST(Start, SurvivorsKeepTheirDevicesAndGoDirectAgain) {
  const auto body = [](const Config& config) {
    setenv("DICTCOMM_DIRECT_SPEED", "0", 1);
    Communicator comm = Communicator::connect(config);
    const Device device = Device::cuda((comm.rank() + 1) % 2);
    const Dict dict{{"grad", filled(1).to(device)}};
    EXPECT_IDENTICAL(comm.all_reduce(dict).values.at("grad").as<Tensor>().to({}), filled(3));
    comm.commit();
    if (comm.rank() == 0) raise(SIGKILL);
    EXPECT_ERROR(comm.all_reduce(dict), Errc::peer_failed, "rank 0");
    comm = comm.recover();
    EXPECT_EQ(comm.broadcast({{"t", filled(1)}}, 0, {.place = Place::device}).at("t").as<Tensor>().device(), device);
    const std::string path = use_device_values(comm);
    EXPECT_EQ(path.find("cuda_ipc") != std::string::npos, std::getenv("DICTCOMM_TEST_DIRECT") != nullptr) << path;
  };
  expect_killed(run_ranks(3, body), {0});
}

TEST(Start, HostValuesLeaveTheProgramsContextAlone) {
  expect_ranks_pass(2, [](const Config& config) {
    const CurrentDevice current(Device::cuda(1));
    const stand_in::Counts before = counts();
    Communicator comm = Communicator::connect(config);
    use_host_values(comm);
    EXPECT_EQ(counts().flag_changes, 0);
    EXPECT_EQ(counts().calls, before.calls);
    EXPECT_EQ(counts().contexts, before.contexts);
  });
}

TEST(Start, LoadingTheKernelsHasADeadlineAndSaysWhatItWaitsFor) {
  expect_ranks_pass(1, [](const Config& config) {
    Communicator comm = Communicator::connect(config);
    const Dict dict{{"x", Tensor::empty(DType::f32, {4}, Device::cuda(0))}};
    HeldStream held(Device::cuda(0));
    EXPECT_ERROR(comm.all_reduce(dict, {.timeout = 200ms}), Errc::timeout, "loads dictcomm's kernels");
    EXPECT_TRUE(held.release());
    EXPECT_IDENTICAL(filled(1).to(Device::cuda(0)).to({}), filled(1));
  });
}

TEST(Start, KernelsThatCannotReachPinnedMemoryGiveTheRightResultsAndOneWarning) {
  expect_ranks_pass(2, [](Config config) {
    setenv("DICTCOMM_DIRECT_SPEED", "0", 1);
    const StandInScope scope({.kernels_reach_pinned = false});
    std::vector<std::string> warnings;
    config.on_warning = [&warnings](std::string_view warning) { warnings.emplace_back(warning); };
    Communicator comm = Communicator::connect(config);
    const auto on_device = [&comm](const Tensor& tensor) { return tensor.to(Device::cuda(comm.rank())); };
    Dict small{{"a", on_device(Tensor::from({1.0F}))}, {"b", on_device(Tensor::from({2.0F, 3.0F}))}};
    comm.all_reduce_in_place(small, {.stream_ordered = true});
    EXPECT_IDENTICAL(small["a"].as<Tensor>().to({}), Tensor::from({2.0F}));
    EXPECT_IDENTICAL(small["b"].as<Tensor>().to({}), Tensor::from({4.0F, 6.0F}));
    use_device_values(comm);
    Dict large{{"n", on_device(Tensor::from(std::vector(50'000, INT32_MAX)))}};
    EXPECT_ERROR(comm.all_reduce_in_place(large), Errc::overflow, "\"n\"");
    ASSERT_EQ(warnings.size(), 1U);
    EXPECT_TRUE(warnings[0].starts_with("kernels cannot reach pinned")) << warnings[0];
  });
}

TEST(Start, AGpuThatTheBuildLacksCodeForIsNamed) {
  expect_ranks_pass(1, [](const Config& /*config*/) {
    setenv("STAND_IN_SM", "35", 1);
    EXPECT_ERROR(filled(1).to(Device::cuda(0)), Errc::device, "stand-in device 0", "no kernel image", "CUDAARCHS");
  });
}

TEST(DefaultBuild, HasMachineCodeFromTuringToBlackwell) {
  for (const int architecture : {75, 80, 86, 89, 90, 100, 103, 120}) {
    if (architecture >= 100 && CUDA_VERSION < 12080) break;
    expect_ranks_pass(1, [architecture](const Config& /*config*/) {
      setenv("STAND_IN_SM", std::to_string(architecture).c_str(), 1);
      setenv("CUDA_DISABLE_PTX_JIT", "1", 1);
      EXPECT_IDENTICAL(filled(1).to(Device::cuda(0)).to({}), filled(1));
    });
  }
}

// A libcudart that cannot be loaded comes first on this one's LD_LIBRARY_PATH.
TEST(WithoutRuntime, UcxIsPassedOverAtOnceAndTheWarningSaysWhy) {
  expect_ranks_pass(2, [](Config config) {
    std::vector<std::string> warnings;
    config.on_warning = [&warnings](std::string_view warning) { warnings.emplace_back(warning); };
    config.device_timeout = 1h;  // so that a stall outlasts the test
    Communicator comm = Communicator::connect(config);
    EXPECT_TRUE(use_device_values(comm).starts_with("staged: "));
    ASSERT_EQ(warnings.size(), comm.rank() == 0 ? 1U : 0U);
    for (const std::string& warning : warnings) {
      EXPECT_NE(warning.find("cannot load the CUDA runtime ("), std::string::npos) << warning;
      EXPECT_EQ(warning.find("IOMMU"), std::string::npos) << warning;
    }
  });
}

}  // namespace
}  // namespace dictcomm::test
