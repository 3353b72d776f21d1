// Where device memory comes from, when it goes back, and what happens without it.
#include <deque>

#include "tests/device/device_world.hpp"

namespace dictcomm::test {
namespace {

// The stand-in ends a process that frees memory which another still maps.
TEST(Arena, GrowingGathersMapNothingMore) {
  NEEDS_STAND_IN();
  NEEDS_DIRECT_PATH();
  const std::int64_t mapped_before = counts().mapped_bytes;
  Group group(Variables{{"DICTCOMM_CHUNK_BYTES", "16384"}});
  expect_gather_right(group.comm, 4000);
  const stand_in::Counts first = counts();
  for (int count = 4000, step = 0; step < 40; ++step) expect_gather_right(group.comm, count += count / 7);
  EXPECT_TRUE(path_to_next(group.comm).starts_with("direct"));
  EXPECT_EQ(counts().mappings, first.mappings);
  EXPECT_LE(counts().mapped_bytes - mapped_before, last_rank() * 66 * 16384) << "one arena of each peer";
}

TEST(Arena, ItServesTheNextCommunicatorEvenWhileTheDeviceIsBusy) {
  NEEDS_STAND_IN();
  NEEDS_DIRECT_PATH();
  const auto connect_and_gather = [] {
    Group group;
    expect_gather_right(group.comm, 4000);
  };
  connect_and_gather();
  const HeldStream held(own_device());
  const std::int64_t before = counts().device_bytes;
  for (int turn = 0; turn < 2; ++turn) connect_and_gather();
  EXPECT_LT(counts().device_bytes - before, 64 << 20);
}

TEST(Pool, ItsSizeIsAChoiceAndReleasingWaitsForNoKernel) {
  NEEDS_STAND_IN();
  constexpr std::int64_t kMiB = 1 << 20;
  const auto drop_two_tensors = [] {
    const std::array tensors{Tensor::empty(DType::u8, {8 * kMiB}, own_device()),
                             Tensor::empty(DType::u8, {8 * kMiB}, own_device())};
  };
  drop_two_tensors();
  release_memory();
  const std::int64_t before = counts().device_bytes;
  {
    const HeldStream held(own_device());
    drop_two_tensors();
    release_memory();
    EXPECT_EQ(counts().device_bytes - before, 16 * kMiB);
  }
  const auto is_down_to = [before](std::int64_t bytes) {
    return detail::wait_briefly([&] { return counts().device_bytes - before <= bytes; }, std::chrono::seconds(10));
  };
  release_memory();
  EXPECT_TRUE(is_down_to(0));

  const Group small(Variables{{"DICTCOMM_POOL_BYTES", "0"}});
  drop_two_tensors();
  EXPECT_TRUE(is_down_to(0));
  const Group usual(Variables{{"DICTCOMM_POOL_BYTES", "512MiB"}});
}

TEST(Results, OneThatAKernelStillReadsIsNotReused) {
  constexpr int kCount = 7003;
  const Tensor copy = on_device(ramp(kCount, 9));
  Group group;
  const auto reduce = [&](int salt) {
    return group.comm.all_reduce({{"x", on_device(ramp(kCount, rank(), salt))}}).values.at("x").as<Tensor>();
  };
  (void)reduce(0);
  HeldStream held(own_device());
  api().copy(copy.raw_data(), reduce(1).raw_data(), copy.byte_size(), held.get());
  for (int salt = 2; salt < 8; ++salt) EXPECT_ON_DEVICE(reduce(salt), ramp_sum(kCount, salt));
  EXPECT_TRUE(held.release());
  EXPECT_IDENTICAL(copy.to({}, held.get()), ramp_sum(kCount, 1));
}

/// Like torch's, it hands out memory that earlier work in the stream has yet to finish with.
class EagerAllocator {
 public:
  DeviceAllocator get() {
    return [this](std::size_t bytes, Device device, Stream stream) {
      const Tensor& block = blocks_.emplace_back(Tensor::empty(DType::u8, {2, (bytes + 15) / 16 * 16}, device));
      auto* const data = static_cast<std::byte*>(block.raw_data());
      api().copy(data, data + block.byte_size() / 2, bytes, stream);
      return std::shared_ptr<void>(data, [given_back = given_back_](void* /*data*/) { ++*given_back; });
    };
  }
  bool holds(const Value& value) const {
    const auto* data = static_cast<const std::byte*>(value.as<Tensor>().raw_data());
    return std::ranges::any_of(blocks_, [data](const Tensor& block) {
      const auto* first = static_cast<const std::byte*>(block.raw_data());
      return first <= data && data < first + block.byte_size();
    });
  }
  int in_use() const { return static_cast<int>(blocks_.size()) - *given_back_; }

 private:
  std::deque<Tensor> blocks_;
  std::shared_ptr<std::atomic<int>> given_back_ = std::make_shared<std::atomic<int>>();
};

TEST_P(OnEveryRoute, ResultsComeFromTheCallersAllocatorAndGoBackToIt) {
  const detail::DeviceStream own(api());
  const Stream stream = own.get();
  EagerAllocator allocator;
  const Tensor last_input = on_device(ramp(3, 0));
  for (const int count : {1, 6, 20'000}) {
    const Dict host{{"x", ramp(count, rank())}}, dict = on_device(host);
    const auto check = [&](const Dict& result, const Tensor& expected) {
      EXPECT_TRUE(allocator.holds(result.at("x")));
      EXPECT_IDENTICAL(result.at("x").as<Tensor>().to({}, stream), expected);
    };
    const GatherOptions options{.stream = stream, .allocator = allocator.get()};
    check(comm().all_reduce(dict, {.stream = stream, .allocator = allocator.get()}).values, ramp_sum(count));
    check(comm().broadcast(dict, last_rank(), options), ramp(count, last_rank()));
    check(comm().all_gather_async(dict, options).get().at(0), ramp(count, 0));
    check(comm().broadcast(host, 0, {.place = Place::device, .stream = stream, .allocator = allocator.get()}),
          ramp(count, 0));
    check(concat({dict}, {.stream = stream, .allocator = allocator.get()}), ramp(count, rank()));
  }
  EXPECT_GT(allocator.in_use(), 0);
  Dict kept{{"x", last_input}};
  for (int call = 0; call < 20; ++call) comm().all_reduce_in_place(kept, {.op = Op::max});  // which allocates nothing
  EXPECT_EQ(allocator.in_use(), 0);
}

TEST(Results, AnAllocatorThatThrowsOnOneRankFailsTheCallOnAll) {
  const DeviceAllocator allocator = [](std::size_t, Device, Stream) -> std::shared_ptr<void> {
    return is_last() ? throw std::runtime_error("the cache is full") : nullptr;
  };
  Group group;
  const Dict dict{{"x", on_device(ramp(20'000, rank()))}};
  EXPECT_ALL_FAIL(group.comm.all_reduce(dict, {.allocator = allocator}), Errc::limit_exceeded, Ranks{last_rank()},
                  "the cache is full");
  EXPECT_ALL_FAIL(group.comm.all_gather(dict, {.allocator = allocator}), Errc::limit_exceeded, Ranks{last_rank()},
                  "the cache is full");
  expect_reduce_right(group.comm, 20'000);
}

/// From here on, the last rank has no idle memory, and gets only so many more blocks.
stand_in::Settings leave_allocations(int count) {
  if (!is_last()) return {};
  const StandInScope none({.allocations_left = 0});
  EXPECT_ERROR(Tensor::empty(DType::u8, {1 << 30}, own_device()), Errc::limit_exceeded, "no room");
  return {.allocations_left = count};
}

/// Lets each of the call's allocations fail in turn, from a communicator's first. It must fail on all ranks, leave the
/// dict as it was and the communicator sound; or else be right.
void expect_recovery(const Dict& given, const Dict& host, const std::function<Value(Communicator&, Dict&)>& call,
                     const Value& expected, const char* chunk_bytes = "4096") {
  Group group({{"DICTCOMM_CHUNK_BYTES", chunk_bytes}}, {.device = own_device().index()});
  Dict dict = on_device(given);
  for (const auto& [key, value] : host) dict[key] = value;
  const Value before = decode(encode(dict));
  int failures = 0;
  for (int allocations = 0; allocations < 20; ++allocations) {
    Value result;
    std::optional<Error> error;
    {
      const StandInScope scope(leave_allocations(allocations));
      error = error_from([&] { result = call(group.comm, dict); });
    }
    if (!error) {
      EXPECT_GT(failures, 0);
      EXPECT_TRUE(on_host(result) == expected);
      return;
    }
    ++failures;
    EXPECT_ALL_FAIL(throw Error(*error), Errc::limit_exceeded, Ranks{last_rank()}, "has no room");
    EXPECT_TRUE(on_host(dict) == before);
  }
  ADD_FAILURE() << "the call never had enough";
}

TEST(OutOfMemory, AnyAllocationThatFailsIsRecoverableAndNamesTheRank) {
  NEEDS_STAND_IN();
  const auto reduce = [](Communicator& comm, Dict& dict) { return comm.all_reduce(dict).values; };
  const auto in_place = [](Communicator& comm, Dict& dict) {
    return Reduced{comm.all_reduce_in_place(dict, {.missing = Missing::skip}), dict}.values;
  };
  constexpr int kLarge = 30'000, kHuge = 300'000;  // the second is written back through device memory
  for (const int count : {1, 5, kLarge}) {
    SCOPED_TRACE(count);
    const Dict mine{{"x", ramp(count, rank())}}, first{{"x", ramp(count, 0)}};
    expect_recovery(mine, {}, reduce, Dict{{"x", ramp_sum(count)}});
    expect_recovery(rank() == 0 ? mine : Dict(), {}, in_place, first);
    expect_recovery(
        mine, {}, [](Communicator& comm, Dict& dict) { return comm.all_gather(dict).at(0); }, first);
    expect_recovery(
        mine, {}, [](Communicator& comm, Dict& dict) { return comm.all_to_all(std::vector(size(), dict)).at(0); },
        first);
    expect_recovery(
        {}, mine, [](Communicator& comm, Dict& dict) { return comm.broadcast(dict, 0, {.place = Place::device}); },
        first);
  }
  const auto every_other = [](const Tensor& all) {
    return Tensor::view(all.raw_data(), DType::f32, {all.numel() / 2}, {2}, {}, std::make_shared<Tensor>(all));
  };
  expect_recovery({{"n", ramp(1, rank())}, {"x", every_other(ramp(kLarge, rank()))}}, {}, in_place,
                  Dict{{"n", ramp_sum(1)}, {"x", every_other(ramp_sum(kLarge))}});
  if (size() == 1) return;
  const auto with_host_on_rank_0 = [](const std::function<Value(Communicator&, Dict&)>& call, const Tensor& expected,
                                      const char* chunk_bytes) {
    const Dict huge{{"x", ramp(kHuge, rank())}};
    expect_recovery(rank() == 0 ? Dict() : huge, rank() == 0 ? huge : Dict(), call, Dict{{"x", expected}}, chunk_bytes);
  };
  with_host_on_rank_0(in_place, ramp_sum(kHuge), "4096");
  with_host_on_rank_0([](Communicator& comm, Dict& dict) { return comm.broadcast_in_place(dict, 0), dict; },
                      ramp(kHuge, 0), "1MiB");  // in one chunk, as a small one takes no device memory
}

TEST(OutOfMemory, ASmallReductionIsSafeFromItInOneRound) {
  NEEDS_STAND_IN();
  Group group;
  const Dict host{{"loss", ramp(1, rank())}, {"hist", ramp(9, rank())}}, dict = on_device(host);
  const auto rounds_of = [&](const Dict& values) {
    (void)group.comm.all_reduce(values);
    const auto before = group.comm.stats().rounds;
    (void)group.comm.all_reduce(values);
    return group.comm.stats().rounds - before;
  };
  EXPECT_EQ(rounds_of(dict), rounds_of(host));
  Dict sum;
  {
    const StandInScope scope(leave_allocations(0));
    sum = group.comm.all_reduce(dict).values;
    EXPECT_ALL_FAIL(group.comm.all_reduce(dict), Errc::limit_exceeded, Ranks{last_rank()}, "has no room");
  }
  EXPECT_ON_DEVICE(sum, Dict{{"loss", ramp_sum(1)}, {"hist", ramp_sum(9)}});
}

TEST(OutOfMemory, WithoutAnArenaTheRanksStageAndSayWhy) {
  NEEDS_STAND_IN();
  NEEDS_DIRECT_PATH();
  Group group(Variables{{"DICTCOMM_CHUNK_BYTES", "7168"}});  // for an arena of a size that none has had
  const Dict dict{{"x", on_device(ramp(5000, rank()))}};
  {
    const StandInScope scope(leave_allocations(1));  // the probe's
    EXPECT_ALL_FAIL(group.comm.all_gather(dict), Errc::limit_exceeded, Ranks{last_rank()}, "has no room");
  }
  expect_gather_right(group.comm, 5000);
  EXPECT_EQ(group.warnings.size(), rank() == 0 ? 1U : 0U);
  const std::string path = group.comm.stats().device_paths.at(is_last() ? 0 : last_rank());
  EXPECT_NE(path.find("no room for a buffer"), std::string::npos) << path;
}

}  // namespace
}  // namespace dictcomm::test
