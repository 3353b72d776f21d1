// Device tensors outside collectives, their streams, and which device is used.
#include "base/settings.hpp"
#include "tests/device/device_world.hpp"
#include "tests/support/random_values.hpp"
#include "transports/cuda/gpu.hpp"

namespace dictcomm::test {
namespace {

using namespace std::chrono_literals;

void expect_copies_right(const Tensor& host) {
  const Tensor device = on_device(host), copy = device.to(own_device()), back = device.to({});
  EXPECT_TRUE(copy.is_contiguous() && back.is_contiguous() && back.device().is_host());
  EXPECT_TRUE(host.numel() == 0 || copy.raw_data() != device.raw_data());
  EXPECT_IDENTICAL(back, host);
  EXPECT_ON_DEVICE(copy, host);
  EXPECT_ON_DEVICE(host.to(own_device()), host);
}

TEST(DeviceTensor, EveryDTypeAndLayoutIsCopiedEachWay) {
  Random random(rank());
  for (const Format& format : formats()) {
    for (const Shape& shape : {Shape(), Shape(0, 3), Shape(5, 4, 3), Shape(2, 3, 2, 2, 2, 2, 2, 3)})
      expect_copies_right(random.tensor(format.dtype, shape));
  }
}

TEST(DeviceTensor, LargeRepeatedMisalignedAndDeepViewsAreCopied) {
  const Tensor storage = ramp(600'000, rank());
  float* data = storage.data<float>().data();
  expect_copies_right(storage);
  expect_copies_right(Tensor::view(data, DType::f32, {600, 500}, {2, 1200 - 1}));
  expect_copies_right(Tensor::view(data, DType::f32, {3, 4}, {0, 1}));
  expect_copies_right(
      Tensor::view(data + 9999, DType::f32, {2, 2, 2, 2, 2, 2, 2, 2, 2}, {-1, 3, -9, 27, -81, 243, -729, 2187, -6561}));
  const Tensor device = on_device(storage);
  for (const int offset : {1, 2, 4, 8, 16}) {
    const auto bytes_of = [offset](const Tensor& tensor) {
      return Tensor::view(static_cast<std::byte*>(tensor.raw_data()) + offset, DType::u8, {70'001}, {},
                          tensor.device());
    };
    EXPECT_ON_DEVICE(bytes_of(device).to(own_device()), bytes_of(storage));
  }
}

TEST(DeviceTensor, ItIsReadAsANumberOrAVectorButGivesNoSpan) {
  EXPECT_EQ(Value(on_device(tensor_of(DType::bf16, {}, {2.5}))).as<double>(), 2.5);
  EXPECT_EQ(Value(on_device(tensor_of(DType::i16, {1}, {-7}))).as<int>(), -7);
  EXPECT_EQ(on_device(tensor_of(DType::f16, {2}, {1, -3})).to_vector<float>(), (std::vector<float>{1, -3}));
  EXPECT_ERROR(on_device(ramp(2, 0)).data<float>(), Errc::invalid_argument);
}

TEST(DeviceTensor, EncodeGivesTheHostsFrame) {
  for (int seed = 0; seed < 8; ++seed) {
    const Dict host{{"any", Random(seed).dict()}, {"x", ramp(9, seed)}};
    Dict dict = on_device(host);
    EXPECT_EQ(encode(dict), encode(host));
    EXPECT_ON_DEVICE(dict, host);
    dict["x"] = host.at("x");
    EXPECT_IDENTICAL(decode(encode(dict)), host);
  }
}

TEST(DeviceTensor, ConcatAndMergeGiveTheHostsRowsOnTheDevice) {
  Random random(3);
  const auto part = [&random](const std::vector<Exact>& ids) {
    return Dict{{"id", ids.empty() ? Tensor::empty(DType::i64, {0}) : tensor_of(DType::i64, {ids.size()}, ids)},
                {"box", random.tensor(DType::f16, {ids.size(), 3})}};
  };
  const std::vector<Dict> host{part({0, 2, 4}), part({}), part({1, 3, 0}), part({5})};
  const std::vector<Dict> parts{on_device(host[0]), on_device(host[1]), host[2], on_device(host[3])};
  for (const ConcatOptions& options : {ConcatOptions{}, {.unique_by = "id"}, {.interleave = true, .limit = 5}})
    EXPECT_ON_DEVICE(concat(parts, options), concat(host, options));
  EXPECT_ON_DEVICE(merge(parts), host[0]);

  const Dict loss{{"loss", tensor_of(DType::f32, {}, {1.5})}}, plain{{"loss", 2.0}};
  EXPECT_ON_DEVICE(concat({on_device(loss), on_device(loss)}), concat({loss, loss}));
  EXPECT_IDENTICAL(on_host(concat({plain, on_device(loss)})), concat({plain, loss}));
}

/// A tensor that gets its elements only after slow work on a stream of its own.
class LateTensor {
 public:
  explicit LateTensor(const Tensor& host)
      : source_(on_device(host)),
        tensor_(on_device(tensor_of(host.dtype(), host.shape(), {-1}))),
        ballast_(Tensor::empty(DType::u8, {2, on_stand_in() ? 16 : 64 << 20}, own_device())) {
    auto* const ballast = static_cast<std::byte*>(ballast_.raw_data());
    const std::size_t half = ballast_.byte_size() / 2;
    for (int i = 0; i < 100; ++i) api().copy(ballast, ballast + half, half, stream());
    api().copy(tensor_.raw_data(), source_.raw_data(), host.byte_size(), stream());
  }
  LateTensor(const LateTensor&) = delete;
  LateTensor& operator=(const LateTensor&) = delete;
  ~LateTensor() { detail::wait_outside_call(api().end_of_all_streams()); }

  Stream stream() const { return stream_.get(); }
  Dict dict() const { return {{"x", tensor_}}; }

 private:
  detail::DeviceStream stream_{api()};
  Tensor source_, tensor_, ballast_;
};

TEST(DeviceStreams, ReadsWaitForPendingWork) {
  const Tensor host = ramp(1777, rank());
  const std::function<Value(const LateTensor&)> reads[] = {
      [](const LateTensor& late) { return late.dict().at("x").as<Tensor>().to({}, late.stream()); },
      [](const LateTensor& late) { return late.dict().at("x").as<Tensor>().to(own_device(), late.stream()); },
      [](const LateTensor& late) { return concat({late.dict()}, {.stream = late.stream()}).at("x"); },
      [](const LateTensor& late) { return merge({late.dict()}).at("x"); },
      [](const LateTensor& late) { return decode(encode(late.dict())).at("x"); },
      [](const LateTensor& late) { return Tensor::from(late.dict().at("x").as<Tensor>().to_vector<float>()); }};
  for (const auto& read : reads) {
    const LateTensor late(host);
    EXPECT_IDENTICAL(on_host(read(late)), host);
  }
  EXPECT_EQ(LateTensor(ramp(1, 0)).dict().at("x").as<double>(), 1);
}

TEST(DeviceStreams, AnUploadWaitsForTheStreamThatFillsItsSource) {
  const Tensor host = ramp(1000, rank());
  const LateTensor late(host);
  const detail::Memory pinned = detail::Gpu::open(own_device()).pinned(host.byte_size());
  std::memset(pinned.get(), 0, host.byte_size());
  api().copy(pinned.get(), late.dict().at("x").as<Tensor>().raw_data(), host.byte_size(), late.stream());
  EXPECT_ON_DEVICE(Tensor::view(pinned.get(), host.dtype(), host.shape()).to(own_device(), late.stream()), host);
}

TEST_P(OnEveryRoute, AsyncCallsComeAfterTheWorkThatWasInTheirStream) {
  for (const int count : {1, 7001}) {
    const auto check = [&](const std::function<Dict(Dict&, Stream)>& call, const Tensor& expected) {
      const LateTensor late(ramp(count, rank()));
      Dict dict = late.dict();
      EXPECT_ON_DEVICE(call(dict, late.stream()), Dict{{"x", expected}});
    };
    check([](Dict& dict, Stream stream) { return comm().all_reduce_async(dict, {.stream = stream}).get().values; },
          ramp_sum(count));
    check([](Dict& dict, Stream stream) { return comm().all_gather_async(dict, {.stream = stream}).get().at(0); },
          ramp(count, 0));
    check([](Dict& dict,
             Stream stream) { return comm().all_reduce_in_place_async(dict, {.stream = stream}).get(), dict; },
          ramp_sum(count));
    check([](Dict& dict, Stream stream) { return comm().broadcast_in_place(dict, 0, {.stream = stream}), dict; },
          ramp(count, 0));
  }
}

TEST_P(OnEveryRoute, CallsComeAfterTheWorkInTheirStream) {
  for (const int count : {1, 7001}) {
    for (const std::string call : {"reduce", "skip", "in place", "gather"}) {
      SCOPED_TRACE(call + " of " + std::to_string(count));
      const LateTensor late(ramp(count, rank()));
      Dict dict = late.dict();
      if (call == "gather") {
        dict = comm().all_gather(dict, {.stream = late.stream()}).back();
      } else if (call == "in place") {
        comm().all_reduce_in_place(dict, {.stream = late.stream()});
      } else {
        const NonFinite policy = call == "skip" ? NonFinite::skip : NonFinite::propagate;
        dict = comm().all_reduce(dict, {.non_finite = policy, .stream = late.stream()}).values;
      }
      EXPECT_ON_DEVICE(dict.at("x"), call == "gather" ? ramp(count, last_rank()) : ramp_sum(count));
    }
  }
}

TEST(DeviceChoice, HostValuesNeverTouchADevice) {
  NEEDS_STAND_IN();
  const stand_in::Counts before = counts();
  {
    Group group;
    Dict dict{{"loss", 1.5}, {"small", ramp(3, rank())}, {"large", ramp(50'000, rank())}};
    EXPECT_IDENTICAL(group.comm.all_reduce(dict, {.non_finite = NonFinite::skip}).values["large"], ramp_sum(50'000));
    group.comm.all_reduce_in_place(dict);
    EXPECT_IDENTICAL(merge(group.comm.all_gather(dict, {.place = Place::host})), dict);
    EXPECT_EQ(concat(group.comm.all_gather(dict)).size(), dict.size());
    EXPECT_IDENTICAL(decode(encode(group.comm.broadcast(dict, 0))), dict);
    EXPECT_TRUE(group.comm.stats().device_paths.empty());
  }
  EXPECT_EQ(counts().calls, before.calls);
  EXPECT_EQ(counts().contexts, before.contexts);
}

TEST(DeviceChoice, ATensorOnASecondDeviceIsRefusedButCanBeMoved) {
  if (detail::device_count() < 2) GTEST_SKIP() << "needs 2 devices";
  const Device second = Device::cuda((own_device().index() + 1) % detail::device_count());
  const Tensor host = ramp(9, rank()), stray = on_device(host, second);
  Group group;
  const Dict dict{{"a", on_device(host)}, {"b", is_last() ? stray : on_device(host)}};
  const std::string named = "cuda:" + std::to_string((last_rank() + 1) % detail::device_count());
  EXPECT_ALL_FAIL(group.comm.all_reduce(dict), Errc::invalid_argument, Ranks{last_rank()}, named);
  EXPECT_ALL_FAIL(group.comm.all_gather(dict), Errc::invalid_argument, Ranks{last_rank()}, named);
  EXPECT_ON_DEVICE(group.comm.all_reduce({{"b", stray.to(own_device())}}).values["b"], ramp_sum(9));
  EXPECT_IDENTICAL(decode(encode(dict)), Dict{{"a", host}, {"b", host}});
  EXPECT_ON_DEVICE(concat({{{"x", on_device(host)}}, {{"x", stray}}}), concat({{{"x", host}}, {{"x", host}}}));

  Group chosen({}, {.device = second.index()});
  EXPECT_TRUE(lies_on(chosen.comm.broadcast({{"x", host}}, 0, {.place = Place::device}), second));
  EXPECT_ALL_FAIL(chosen.comm.all_reduce({{"x", on_device(host)}}), Errc::invalid_argument, ranks_from(0),
                  "Config::device");
}

TEST(DeviceChoice, ADeviceThatDoesNotExistIsNamed) {
  EXPECT_ERROR(ramp(1, 0).to(Device::cuda(999)), Errc::invalid_argument, "cuda:999");
}

TEST(DeviceChoice, ARankWithoutOneGetsItsResultsOnTheHost) {
  NEEDS_RANKS(2);
  NEEDS_STAND_IN();
  const StandInScope scope({.devices = is_last() ? 0 : stand_in::kDevices});
  constexpr int kCount = 20'000;
  const Device here = is_last() ? Device() : own_device();
  for (const bool tcp : {false, true}) {
    Variables variables{{"DICTCOMM_CHUNK_BYTES", "2048"}};
    if (tcp) variables["UCX_TLS"] = "tcp";
    Group group(variables, {.device_path = tcp ? DevicePath::staged : DevicePath::automatic});
    const Dict host{{"x", ramp(kCount, rank())}};
    Dict dict = is_last() ? host : on_device(host);
    const std::vector<Dict> all = group.comm.all_gather(dict);
    for (const int other : ranks_from(0)) {
      EXPECT_IDENTICAL(on_host(all.at(other)), Dict{{"x", ramp(kCount, other)}});
      EXPECT_TRUE(lies_on(all.at(other), other == last_rank() ? Device() : here));
    }
    if (rank() == 0) dict["only"] = on_device(ramp(kCount, 0));
    const Dict sum = group.comm.all_reduce(dict).values;
    EXPECT_IDENTICAL(on_host(sum), Dict{{"x", ramp_sum(kCount)}, {"only", ramp(kCount, 0)}});
    EXPECT_TRUE(lies_on(sum, here));
    EXPECT_EQ(group.comm.stats().device_paths.at(is_last() ? 0 : last_rank()), "staged: a rank has no GPU");
    EXPECT_ALL_FAIL(group.comm.all_gather(dict, {.place = Place::device}), Errc::invalid_argument, Ranks{last_rank()},
                    "needs a GPU");
    EXPECT_TRUE(group.warnings.empty());
  }
}

detail::Settings settings_with(const char* name, const char* value, const Config& config = {}) {
  const ScopedVariables scope(Variables{{name, value}});
  return detail::read_settings(config);
}

TEST(DeviceSettings, ConfigComesBeforeVariablesAndThoseBeforeDefaults) {
  const char* path = "DICTCOMM_DEVICE_PATH";
  EXPECT_EQ(settings_with(path, "").shared.device_path, DevicePath::automatic);
  EXPECT_EQ(settings_with(path, "auto").shared.device_path, DevicePath::automatic);
  EXPECT_EQ(settings_with(path, "STAGED").shared.device_path, DevicePath::staged);
  EXPECT_EQ(settings_with(path, "direct").shared.device_path, DevicePath::direct);
  EXPECT_EQ(settings_with(path, "direct", {.device_path = DevicePath::staged}).shared.device_path, DevicePath::staged);
  EXPECT_EQ(settings_with("DICTCOMM_DEVICE", "").device, std::nullopt);
  EXPECT_EQ(settings_with("DICTCOMM_DEVICE", "0").device, 0);
  EXPECT_EQ(settings_with("DICTCOMM_DEVICE", "3", {.device = 1}).device, 1);
  EXPECT_EQ(settings_with("DICTCOMM_DEVICE_TIMEOUT", "").device_timeout, 10s);
  EXPECT_EQ(settings_with("DICTCOMM_DEVICE_TIMEOUT", "250ms").device_timeout, 250ms);
  EXPECT_EQ(settings_with("DICTCOMM_DEVICE_TIMEOUT", "250ms", {.device_timeout = 2s}).device_timeout, 2s);
}

TEST(DeviceSettings, NonsenseIsRefusedByName) {
  for (const char* name : {"DICTCOMM_DEVICE_PATH", "DICTCOMM_DEVICE", "DICTCOMM_DEVICE_TIMEOUT"}) {
    for (const char* value : {"fast", "-1"})
      EXPECT_ERROR(settings_with(name, value), Errc::invalid_argument, name, value);
  }
  EXPECT_ERROR(detail::read_settings({.device = -1}), Errc::invalid_argument, "Config::device");
  EXPECT_ERROR(detail::read_settings({.device_timeout = -1s}), Errc::invalid_argument, "device_timeout");
}

}  // namespace
}  // namespace dictcomm::test
