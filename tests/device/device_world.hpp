// Every rank runs every test, on the CUDA driver that it finds: a real one, or the stand-in.
#pragma once
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tests/device/driver.hpp"
#include "tests/runtime/world.hpp"
#include "transports/cuda/accelerator.hpp"

namespace dictcomm::test {

inline bool on_stand_in() { return stand_in::control() != nullptr; }
/// Each rank has its own, if there are enough.
Device own_device();
detail::Accelerator& api(Device device = own_device());
/// Whether UCX can carry the device's memory, so that a sound link must go direct.
bool can_go_direct();

/// The value with each of its tensors replaced.
Value map_tensors(const Value& value, const std::function<Tensor(const Tensor&)>& change);
// These copy all the memory that a tensor spans, and keep its strides. They use none of the code under test.
Tensor on_device(const Tensor& tensor, Device device = own_device());
Dict on_device(const Dict& dict);
Value on_host(const Value& value);
/// Whether all of the value's tensors are there.
testing::AssertionResult lies_on(const Value& value, Device device);

/// Floats that sum exactly, and differ by rank, by position and by salt; and their sum over the ranks.
Tensor ramp(int count, int of_rank, int salt = 0);
Tensor ramp_sum(int count, int salt = 0);

using Variables = std::map<std::string, std::string>;

/// Sets variables for a scope.
class ScopedVariables {
 public:
  explicit ScopedVariables(const Variables& variables);
  ScopedVariables(const ScopedVariables&) = delete;
  ScopedVariables& operator=(const ScopedVariables&) = delete;
  ~ScopedVariables();

 private:
  std::map<std::string, std::optional<std::string>> before_;
};

/// A further communicator of the same ranks, and the warnings that it has given on this one.
struct Group {
  explicit Group(const Variables& variables = {}, Config config = {});
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group() = default;

  std::vector<std::string> warnings;
  Communicator comm;
};

/// Variables with which small tensors take the paths of large ones.
inline const Variables kSmallChunks{{"DICTCOMM_EAGER_BYTES", "0"}, {"DICTCOMM_CHUNK_BYTES", "2048"}};

/// Gathers floats that no earlier call has had, and checks them.
void expect_gather_right(Communicator& comm, int count);
void expect_reduce_right(Communicator& comm, int count);
std::string path_to_next(const Communicator& comm);

/// Settings that send device memory one way.
struct Route {
  std::string name;
  DevicePath path;
  Variables variables;
};
// NOLINTNEXTLINE(readability-identifier-naming)
inline void PrintTo(const Route& route, std::ostream* out) { *out << route.name; }

/// Its tests run once for each route, on one communicator for each, and none may give a warning.
class OnEveryRoute : public testing::TestWithParam<Route> {
 protected:
  static Communicator& comm();
  void TearDown() override;
};

}  // namespace dictcomm::test

#define NEEDS_STAND_IN() \
  if (!::dictcomm::test::on_stand_in()) GTEST_SKIP() << "needs the stand-in"
#define NEEDS_DIRECT_PATH() \
  NEEDS_RANKS(2);           \
  if (!::dictcomm::test::can_go_direct()) GTEST_SKIP() << "this UCX cannot carry CUDA memory"

/// The value's tensors are all on this rank's device, and it is identical to a host value.
#define EXPECT_ON_DEVICE(actual, ...)                                                \
  do {                                                                               \
    const ::dictcomm::Value checked = (actual);                                      \
    EXPECT_TRUE(::dictcomm::test::lies_on(checked, ::dictcomm::test::own_device())); \
    EXPECT_IDENTICAL(::dictcomm::test::on_host(checked), __VA_ARGS__);               \
  } while (false)
