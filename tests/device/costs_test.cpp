// How many launches, copies and waits a call takes, by the stand-in's counts.
#include "tests/device/device_world.hpp"
#include "transports/cuda/gpu.hpp"

namespace dictcomm::test {
namespace {

struct Cost {
  std::int64_t launches, copies, waits;

  friend bool operator==(const Cost&, const Cost&) = default;
  friend std::ostream& operator<<(std::ostream& out, const Cost& cost) {
    return out << cost.launches << " launches, " << cost.copies << " copies, " << cost.waits << " waits";
  }
};

using Call = std::function<Dict(Dict&)>;

/// Of a call with known keys, which is given this many elements as that many tensors.
Cost cost_of(const Call& call, int elements, int keys, bool sums = true) {
  Dict host, expected;
  for (int key = 0; key < keys; ++key) {
    const int count = elements / keys + (key < elements % keys ? 1 : 0);
    host[key] = ramp(count, rank(), key);
    expected[key] = sums ? ramp_sum(count, key) : ramp(count, last_rank(), key);
  }
  Dict first = on_device(host), dict = on_device(host);
  call(first);
  // A call looks, without waiting, whether dropped results are free. The stand-in would count that as a wait.
  detail::wait_outside_call([] { return detail::Gpu::open(own_device()).collect(); });
  const stand_in::Counts before = counts();
  const Dict result = call(dict);
  const stand_in::Counts after = counts();
  EXPECT_EQ(after.blocking_waits + after.device_waits, before.blocking_waits + before.device_waits);
  EXPECT_TRUE(lies_on(result, own_device()));
  for (const auto& [key, value] : result) EXPECT_TRUE(Value(value.as<Tensor>().to({}, Stream())) == expected.at(key));
  return {after.launches - before.launches, after.copies - before.copies, after.waits - before.waits};
}

class Costs : public testing::Test {
 protected:
  void SetUp() override { NEEDS_STAND_IN(); }

  Call reduce(bool stream_ordered = false) {
    return [=, this](Dict& dict) { return comm().all_reduce(dict, {.stream_ordered = stream_ordered}).values; };
  }
  Call in_place(bool stream_ordered = false) {
    return [=, this](Dict& dict) { return comm().all_reduce_in_place(dict, {.stream_ordered = stream_ordered}), dict; };
  }
  Communicator& comm() { return (group_ ? *group_ : group_.emplace()).comm; }

 private:
  std::optional<Group> group_;
};

TEST_F(Costs, SingleNumbersTakeOneKernelThereAndOneStepBack) {
  for (const int keys : {2, 32, 1000}) {
    SCOPED_TRACE(keys);
    EXPECT_EQ(cost_of(reduce(true), keys, keys), (Cost{1, 1, 1}));
    EXPECT_EQ(cost_of(in_place(true), keys, keys), (Cost{2, 0, 1}));
    EXPECT_EQ(cost_of(reduce(), keys, keys), (Cost{1, 1, 2}));
    EXPECT_EQ(cost_of(in_place(), keys, keys), (Cost{2, 0, 2}));
  }
}

TEST_F(Costs, StreamOrderedResultsSurviveLaterCallsOnOtherStreams) {
  const detail::DeviceStream other(api());
  std::vector<Dict> results;
  for (int salt = 0; salt < 100; ++salt) {
    const Dict dict{{"x", on_device(ramp(1500, rank(), salt))}};
    results.push_back(
        comm().all_reduce(dict, {.stream = salt == 0 ? other.get() : Stream(), .stream_ordered = true}).values);
  }
  for (int salt = 0; salt < 100; ++salt)
    EXPECT_IDENTICAL(results[salt].at("x").as<Tensor>().to({}, salt == 0 ? other.get() : Stream()),
                     ramp_sum(1500, salt));
}

TEST_F(Costs, ALargeReductionTakesThreeWaits) {
  NEEDS_DIRECT_PATH();
  constexpr int kElements = (64 << 20) / sizeof(float);
  EXPECT_EQ(cost_of(in_place(), kElements, 1), (Cost{4, 1, 3}));
  EXPECT_EQ(cost_of(reduce(), kElements, 160), (Cost{4, 1, 3}));
  EXPECT_TRUE(path_to_next(comm()).ends_with("peer reads)")) << path_to_next(comm());
}

TEST_F(Costs, AGatherPacksOnceHoweverManyTensorsItHas) {
  const Call gather = [this](Dict& dict) { return comm().all_gather(dict).back(); };
  EXPECT_EQ(cost_of(gather, 160'000, 2500, false), cost_of(gather, 160'000, 2, false));
}

}  // namespace
}  // namespace dictcomm::test
