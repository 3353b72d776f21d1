// What the rest of the program may do with the device, and finds unchanged afterwards.
#include <thread>

#include "tests/device/device_world.hpp"
#include "transports/cuda/gpu.hpp"

namespace dictcomm::test {
namespace {

using namespace std::chrono_literals;

/// Every kind of call, with results that are dropped at once.
void make_every_call(Communicator& comm, Dict& dict, Dict& host, Stream stream) {
  (void)comm.all_reduce(dict, {.non_finite = NonFinite::skip, .stream = stream});
  (void)comm.all_reduce_async(dict, {.stream = stream}).get();
  comm.all_reduce_in_place(dict, {.op = Op::max, .stream = stream});
  (void)comm.all_gather(dict, {.place = Place::host, .stream = stream});
  (void)comm.all_gather(host, {.place = Place::device, .stream = stream});
  (void)concat(comm.all_gather(dict, {.stream = stream}), {.stream = stream});
  (void)concat(comm.all_gather({{"id", dict["id"]}}, {.stream = stream}), {.unique_by = "id", .stream = stream});
  comm.broadcast_in_place(rank() == 0 ? dict : host, 0, {.stream = stream});
  comm.broadcast_in_place(rank() == 0 ? host : dict, 0, {.stream = stream});
}

Dict step_values(int count) {
  return {{"id", tensor_of(DType::i32, {2}, {4, 2})}, {"loss", ramp(1, rank())}, {"grad", ramp(count, rank())}};
}

TEST_P(OnEveryRoute, CallsReturnWhileAnotherStreamWaitsForThem) {
  (void)ramp(1, 0).to(own_device());  // loads the kernels
  const detail::DeviceStream stream(api());
  HeldStream held(own_device());
  {
    Group group(GetParam().variables, {.device_path = GetParam().path});
    for (const int count : {3, 9001, 9001, 40'001}) {
      Dict host = step_values(count), dict = on_device(host);
      make_every_call(group.comm, dict, host, stream.get());
      EXPECT_ON_DEVICE(dict["grad"], ramp(count, rank() == 0 ? last_rank() : 0));
    }
  }
  EXPECT_TRUE(held.release());
}

TEST_P(OnEveryRoute, ASteadyLoopNeverWaitsForTheDeviceNorBlocksNorAllocates) {
  NEEDS_STAND_IN();
  const detail::DeviceStream stream(api());
  for (const int count : {3, 20'001}) {
    Dict host = step_values(count), dict = on_device(host);
    for (int step = 0; step < 4; ++step) make_every_call(comm(), dict, host, stream.get());
    const stand_in::Counts before = counts();
    for (int step = 0; step < 10; ++step) make_every_call(comm(), dict, host, stream.get());
    const stand_in::Counts after = counts();
    EXPECT_GT(after.launches, before.launches);
    EXPECT_EQ(after.device_waits, before.device_waits);
    EXPECT_EQ(after.blocking_waits, before.blocking_waits);
    EXPECT_EQ(after.allocations, before.allocations);
    EXPECT_EQ(after.flag_changes, before.flag_changes);
  }
}

TEST(Neighbour, AStreamThatNeverEndsTimesEveryWaitOut) {
  const Dict small{{"x", on_device(ramp(3, rank()))}}, large{{"x", on_device(ramp(50'000, rank()))}};
  const auto& tensor = small.at("x").as<Tensor>();
  (void)tensor.to({});
  HeldStream held(own_device());
  const ReduceOptions reduce{.timeout = 300ms, .stream = held.get()};
  const std::function<void(Communicator&)> calls[] = {
      [&](Communicator& comm) { (void)comm.all_reduce(small, reduce); },
      [&](Communicator& comm) { (void)comm.all_reduce(large, reduce); },
      [&](Communicator& comm) { (void)comm.all_reduce_async(small, reduce).get(); },
      [&](Communicator& comm) { (void)comm.all_gather(large, {.timeout = 300ms, .stream = held.get()}); }};
  for (const auto& call : calls) {
    Group group(kSmallChunks, {.device_path = DevicePath::staged});
    (void)group.comm.all_gather(large);
    EXPECT_ERROR(call(group.comm), Errc::timeout, "still busy");
  }
  const ScopedVariables scope(Variables{{"DICTCOMM_TIMEOUT", "100ms"}});
  EXPECT_ERROR(tensor.to({}, held.get()), Errc::timeout, "DICTCOMM_TIMEOUT");
  EXPECT_ERROR(tensor.to_vector<float>(), Errc::timeout, "DICTCOMM_TIMEOUT");
  EXPECT_ERROR(merge({small}), Errc::timeout, "DICTCOMM_TIMEOUT");
  EXPECT_TRUE(held.release());
}

TEST(Neighbour, ABusyStreamIsNoFaultyLinkOnARankThatGivesNothing) {
  NEEDS_STAND_IN();
  NEEDS_RANKS(2);
  Group group({}, {.device_timeout = std::chrono::milliseconds(500)});
  const Dict dict{{"x", on_device(ramp(50'000, 0))}};
  const Weight weight = is_last() ? 0 : 1;
  (void)group.comm.all_reduce(dict, {.op = Op::mean, .weight = weight});
  HeldStream held(own_device());
  auto releasing = std::async(std::launch::async, [&held] {
    if (is_last()) std::this_thread::sleep_for(std::chrono::seconds(1));
    return held.release();
  });
  EXPECT_ON_DEVICE(group.comm.all_reduce(dict, {.op = Op::mean, .weight = weight, .stream = held.get()}).values.at("x"),
                   ramp(50'000, 0));
  EXPECT_TRUE(releasing.get());
}

TEST(Neighbour, AGroupThatEndsBesideABusyStreamIsNotClosedBehindTheProgramsBack) {
  Group parent;
  expect_gather_right(parent.comm, 20'000);
  std::optional<HeldStream> first;
  {
    Communicator child = parent.comm.split(0);
    expect_gather_right(child, 20'000);
    first.emplace(own_device());
  }
  HeldStream second(own_device());
  EXPECT_TRUE(first->release());
  std::this_thread::sleep_for(50ms);
  expect_gather_right(parent.comm, 20'000);
  EXPECT_TRUE(second.release());
}

TEST(Neighbour, AStreamOfAnotherDeviceIsRefused) {
  if (detail::device_count() < 2) GTEST_SKIP() << "needs 2 devices";
  const detail::DeviceStream foreign(api(Device::cuda((own_device().index() + 1) % detail::device_count())));
  const Stream stream = is_last() ? foreign.get() : Stream();
  const Dict dict{{"x", on_device(ramp(5, rank()))}};
  Group group;
  EXPECT_ALL_FAIL(group.comm.all_reduce(dict, {.stream = stream}), Errc::invalid_argument, Ranks{last_rank()},
                  "stream");
  EXPECT_ALL_FAIL(group.comm.all_gather(dict, {.stream = stream}), Errc::invalid_argument, Ranks{last_rank()},
                  "stream");
  expect_reduce_right(group.comm, 5);
}

TEST(Neighbour, ACaptureOnAnotherStreamDoesNotFailACall) {
  NEEDS_STAND_IN();
  const detail::DeviceStream captured(api()), own(api());
  const CurrentDevice current(own_device());
  const Dict dict{{"x", on_device(ramp(5, rank()))}};
  Group group;
  (void)group.comm.all_reduce(dict);  // leaves a result to collect
  DRIVER(cuStreamBeginCapture)(captured.get().handle, CU_STREAM_CAPTURE_MODE_GLOBAL);
  Dict sum;
  EXPECT_NO_THROW(sum = group.comm.all_reduce(dict, {.stream = own.get()}).values);
  CUgraph graph = nullptr;
  EXPECT_ANY_THROW(DRIVER(cuStreamEndCapture)(captured.get().handle, &graph)) << "the docs say that it is spoiled";
  EXPECT_ON_DEVICE(sum, Dict{{"x", ramp_sum(5)}});
}

TEST(Neighbour, TheThreadsContextAndItsFlagsStayAsTheyWere) {
  const auto state = [] {
    std::pair<CUcontext, unsigned> found;
    DRIVER(cuCtxGetCurrent)(&found.first);
    const CurrentDevice current(own_device());
    DRIVER(cuCtxGetFlags)(&found.second);
    return found;
  };
  for (const bool is_current : {false, true}) {
    std::optional<CurrentDevice> current;
    {
      const CurrentDevice briefly(own_device());
      DRIVER(cuCtxSetFlags)(CU_CTX_SCHED_YIELD);
    }
    if (is_current) current.emplace(own_device());
    const auto before = state();
    {
      Group group;
      EXPECT_EQ(state(), before) << "after connecting";
      expect_gather_right(group.comm, 20'000);
      EXPECT_EQ(state(), before) << "after a call";
    }
    EXPECT_EQ(state(), before) << "after closing";
  }
}

TEST(Neighbour, AnAsyncCallUsesTheDeviceOfTheThreadThatMadeIt) {
  if (detail::device_count() < 2) GTEST_SKIP() << "needs 2 devices";
  const Device other = Device::cuda((own_device().index() + 1) % detail::device_count());
  const CurrentDevice current(other);
  Group group;
  const Dict first = group.comm.all_gather_async({{"x", ramp(5, rank())}}, {.place = Place::device}).get().at(0);
  EXPECT_TRUE(lies_on(first, other));
  EXPECT_IDENTICAL(on_host(first.at("x")), ramp(5, 0));
}

TEST(Neighbour, AnAsyncCallOfHostValuesLeavesTheCallersStreamAlone) {
  (void)ramp(1, 0).to(own_device());
  Group group({}, {.device = own_device().index()});
  HeldStream held(own_device());
  auto gathered = group.comm.all_gather_async({{"x", ramp(5, rank())}}, {.place = Place::device, .stream = held.get()});
  EXPECT_ON_DEVICE(gathered.get().at(0).at("x"), ramp(5, 0));
  EXPECT_TRUE(held.release());
}

TEST(Neighbour, AStreamUnderCaptureIsRefusedAndItsGraphUnharmed) {
  const detail::DeviceStream own(api());
  const Stream stream = own.get();
  const CurrentDevice current(own_device());
  const Ranks last{last_rank()};
  Group group;
  for (const int count : {1, 20'000}) {
    Dict dict{{"x", on_device(ramp(count, rank()))}};
    const Dict others = is_last() ? Dict() : dict;
    // On an old driver, a thread may still be about to wait for the device on behalf of dropped results.
    detail::wait_outside_call([] { return detail::Gpu::open(own_device()).collect(); });
    if (is_last()) DRIVER(cuStreamBeginCapture)(stream.handle, CU_STREAM_CAPTURE_MODE_GLOBAL);
    const auto expect_refused = [&](const std::function<void()>& call) {
      EXPECT_ALL_FAIL(call(), Errc::invalid_argument, last, "captured into a CUDA graph");
    };
    expect_refused([&] { (void)group.comm.all_reduce(dict, {.stream = stream}); });
    expect_refused([&] { group.comm.all_reduce_in_place(dict, {.stream = stream}); });
    expect_refused([&] { (void)group.comm.all_gather(dict, {.stream = stream}); });
    expect_refused([&] { (void)group.comm.all_reduce_async(dict, {.stream = stream}).get(); });
    if (size() > 1) expect_refused([&] { (void)group.comm.all_reduce(others, {.stream = stream}); });
    if (is_last()) {
      EXPECT_ERROR(dict["x"].as<Tensor>().to({}, stream), Errc::invalid_argument, "captured");
      CUgraph graph = nullptr;
      EXPECT_NO_THROW(DRIVER(cuStreamEndCapture)(stream.handle, &graph));
    }
    EXPECT_ON_DEVICE(group.comm.all_reduce(dict, {.stream = stream}).values.at("x"), ramp_sum(count));
  }
}

}  // namespace
}  // namespace dictcomm::test
