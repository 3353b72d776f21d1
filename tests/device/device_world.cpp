#include "tests/device/device_world.hpp"

#include <cstdio>
#include <cstdlib>

#include "transports/cuda/gpu.hpp"
#include "transports/ucx/ucx_transport.hpp"

namespace dictcomm::test {
namespace {

constexpr int kSkipped = 77;

std::map<std::string, Group> groups;  // by route

class DeviceEnvironment : public testing::Environment {
  void SetUp() override {
    const char* wanted = std::getenv("DICTCOMM_TEST_DEVICE");
    if (wanted != nullptr) {
      ASSERT_STREQ(on_stand_in() ? "stand-in" : "cuda", wanted) << "see LD_LIBRARY_PATH";
    }
    if (detail::device_count() == 0) {
      // After a GTEST_SKIP here, the summary would say that every test has passed.
      std::fprintf(stderr, "No GPU to test: %s\n", detail::describe_devices().c_str());
      std::_Exit(kSkipped);
    }
    ASSERT_TRUE(std::getenv("DICTCOMM_TEST_DIRECT") == nullptr || can_go_direct());
    setenv("DICTCOMM_DIRECT_SPEED", "0", 1);  // so that no test but those of the race depends on its winner
    if (rank() != 0) return;
    std::printf("Testing on %s (%s), with %d ranks and %d devices\n", api().name().c_str(),
                detail::describe_devices().c_str(), size(), detail::device_count());
  }
  void TearDown() override { groups.clear(); }
};

[[maybe_unused]] const testing::Environment* const kEnvironment =
    testing::AddGlobalTestEnvironment(new DeviceEnvironment);

/// On a stream of its own, so that it waits for no other.
void copy_now(detail::Accelerator& device, void* to, const void* from, std::size_t size) {
  const detail::DeviceStream stream(device);
  device.copy(to, from, size, stream.get());
  detail::wait_outside_call(device.end_of(stream.get()));
}

int fresh_salt() {
  static int salt = 0;
  return ++salt;
}

Tensor copy_span(const Tensor& tensor, Device to) {
  if (tensor.numel() == 0) return Tensor::empty(tensor.dtype(), tensor.shape(), to);
  const auto item = static_cast<std::int64_t>(item_size(tensor.dtype()));
  const Strides strides = tensor.strides();
  std::int64_t low = 0, high = item;
  for (std::size_t axis = 0; axis < strides.size(); ++axis)
    (strides[axis] < 0 ? low : high) += (tensor.shape()[axis] - 1) * strides[axis] * item;
  const auto storage = std::make_shared<Tensor>(Tensor::empty(DType::u8, {high - low}, to));
  copy_now(api(to.is_host() ? tensor.device() : to), storage->raw_data(),
           static_cast<const std::byte*>(tensor.raw_data()) + low, high - low);
  return Tensor::view(static_cast<std::byte*>(storage->raw_data()) - low, tensor.dtype(), tensor.shape(), strides, to,
                      storage);
}

Communicator connect_with(const Variables& variables, Config config, std::vector<std::string>& warnings) {
  const ScopedVariables scope(variables);
  config.on_warning = [&warnings](std::string_view warning) { warnings.emplace_back(warning); };
  config.timeout = std::chrono::seconds(60);
  return Communicator::connect(config);
}

Variables with(Variables variables, const char* name, const char* value) {
  variables[name] = value;
  return variables;
}

INSTANTIATE_TEST_SUITE_P(
    Routes, OnEveryRoute,
    testing::Values(Route{"Default", DevicePath::automatic, {}}, Route{"Direct", DevicePath::automatic, kSmallChunks},
                    Route{"Mapped", DevicePath::staged, with(kSmallChunks, "DICTCOMM_DIRECT_RANKS", "1")},
                    Route{"Tcp", DevicePath::staged, with(kSmallChunks, "UCX_TLS", "tcp")}),
    testing::PrintToStringParamName());

}  // namespace

Device own_device() {
  static const Device kOwn = Device::cuda(world().local_rank() % detail::device_count());
  return kOwn;
}

detail::Accelerator& api(Device device) { return detail::Gpu::open(device).api(); }

bool can_go_direct() {
  static const bool kCan = [] {
    const detail::DeviceScope scope(api());
    bool can = false;
    detail::make_cuda_transport({.ranks = size(), .single_host = true}, [&can] {
      can = true;
      return std::span<std::byte>();
    });
    return can;
  }();
  return kCan;
}

Value map_tensors(const Value& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.kind() == Value::Kind::tensor) return change(value.as<Tensor>());
  if (value.kind() == Value::Kind::tagged) return Value::tagged(value.tag(), map_tensors(value.untagged(), change));
  Value copy = value;
  if (value.kind() == Value::Kind::list) {
    for (Value& item : copy.as<List>()) item = map_tensors(item, change);
  } else if (value.kind() == Value::Kind::dict) {
    for (auto& [key, item] : copy.as<Dict>()) item = map_tensors(item, change);
  }
  return copy;
}

Tensor on_device(const Tensor& tensor, Device device) { return copy_span(tensor, device); }

Dict on_device(const Dict& dict) {
  return map_tensors(dict, [](const Tensor& tensor) { return on_device(tensor); }).as<Dict>();
}

Value on_host(const Value& value) {
  return map_tensors(value,
                     [](const Tensor& tensor) { return tensor.device().is_host() ? tensor : copy_span(tensor, {}); });
}

testing::AssertionResult lies_on(const Value& value, Device device) {
  testing::AssertionResult result = testing::AssertionSuccess();
  map_tensors(value, [&](const Tensor& tensor) {
    if (tensor.device() != device) {
      result = testing::AssertionFailure() << "a tensor of " << tensor.numel() << " elements is on device "
                                           << tensor.device().index() << ", not " << device.index();
    }
    return tensor;
  });
  return result;
}

Tensor ramp(int count, int of_rank, int salt) {
  std::vector<float> values(count);
  float* const data = values.data();
  for (int i = 0; i < count; ++i) data[i] = static_cast<float>(1 + i % 65521 + 1000 * of_rank + 7 * salt);
  return Tensor::from(std::move(values));
}

Tensor ramp_sum(int count, int salt) {
  Tensor sum = ramp(count, 0, salt);
  float* const total = sum.data<float>().data();
  for (int other = 1; other < size(); ++other) {
    const Tensor part = ramp(count, other, salt);
    const float* const data = part.data<float>().data();
    for (int i = 0; i < count; ++i) total[i] += data[i];
  }
  return sum;
}

void expect_gather_right(Communicator& comm, int count) {
  const int salt = fresh_salt();
  const Key key = "train-losses/mean/pos_l2";
  std::vector<Dict> expected;
  for (const int other : ranks_from(0)) expected.push_back({{key, ramp(count, other, salt)}});
  EXPECT_ON_DEVICE(concat(comm.all_gather(on_device(expected[rank()]))), concat(expected));
}

void expect_reduce_right(Communicator& comm, int count) {
  const int salt = fresh_salt();
  Dict dict{{"x", on_device(ramp(count, rank(), salt))}};
  comm.all_reduce_in_place(dict);
  EXPECT_ON_DEVICE(dict["x"], ramp_sum(count, salt));
}

std::string path_to_next(const Communicator& comm) { return comm.stats().device_paths.at((rank() + 1) % size()); }

ScopedVariables::ScopedVariables(const Variables& variables) {
  for (const auto& [name, value] : variables) {
    const char* before = std::getenv(name.c_str());
    before_[name] = before != nullptr ? std::optional<std::string>(before) : std::nullopt;
    setenv(name.c_str(), value.c_str(), 1);
  }
}

ScopedVariables::~ScopedVariables() {
  for (const auto& [name, value] : before_) value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
}

Group::Group(const Variables& variables, Config config) : comm(connect_with(variables, std::move(config), warnings)) {}

Communicator& OnEveryRoute::comm() {
  const Route& route = GetParam();
  return groups.try_emplace(route.name, route.variables, Config{.device_path = route.path}).first->second.comm;
}

void OnEveryRoute::TearDown() {
  if (const auto group = groups.find(GetParam().name); group != groups.end()) {
    EXPECT_EQ(std::exchange(group->second.warnings, {}), std::vector<std::string>());
  }
}

}  // namespace dictcomm::test
