// That a reduction of known keys runs from its plan: it then allocates nothing, where walking the dict, making a plan
// or building the result would. This is a program of its own, since it replaces operator new.
#include <cstdlib>
#include <new>

#include "tests/runtime/world.hpp"

namespace {
thread_local std::size_t allocations = 0;
}  // namespace

[[gnu::noinline]] void* operator new(std::size_t size, const std::nothrow_t& /*tag*/) noexcept {
  ++allocations;
  return std::malloc(std::max<std::size_t>(size, 1));
}
[[gnu::noinline]] void* operator new(std::size_t size) {
  if (void* memory = operator new(size, std::nothrow)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*size*/) noexcept { std::free(memory); }

namespace dictcomm::test {
namespace {

/// Those of a third round of calls, after two that may allocate.
std::size_t allocations_when_warm(const std::function<void()>& call) {
  constexpr int kCalls = 8;
  for (int i = 0; i < 2 * kCalls; ++i) call();
  const std::size_t before = allocations;
  for (int i = 0; i < kCalls; ++i) call();
  return allocations - before;
}

Dict twenty(const std::string& prefix, const std::function<Value()>& make) {
  Dict dict;
  for (int i = 0; i < 20; ++i) dict[prefix + std::to_string(i)] = make();
  return dict;
}

Value one() { return 1.0; }
Value tagged_one() { return Value::tagged("torch", tensor_of(DType::f32, {}, {1})); }
Value nested_ones() { return Dict{{"sum", 1.0}, {"parts", List{1, tagged_one()}}}; }
Value gradient() { return Dict{{"bias", Value::tagged("torch", tensor_of(DType::f32, {4}, {1}))}}; }

TEST(Allocations, AreSeenWhereKeysAreNew) {
  int call = 0;
  Dict dict = twenty("new", one);
  EXPECT_GT(allocations_when_warm([&] {
              dict.erase(call);
              dict[++call] = 1.0;
              (void)world().all_reduce(dict);
            }),
            0U);
}

TEST(Allocations, NoneForFlatTaggedNestedOrWeightedDicts) {
  for (const auto& [name, make] :
       {std::pair{"flat", &one}, {"tagged", &tagged_one}, {"nested", &nested_ones}, {"tensors", &gradient}}) {
    const Dict dict = twenty(name, make);
    const Path first = name + std::string("0");
    for (const ReduceOptions& options :
         {ReduceOptions{}, ReduceOptions{.op = Op::mean, .weight = 1.0 + rank(), .rules = {{first, Op::max}}}}) {
      std::size_t keys = 0;
      EXPECT_EQ(allocations_when_warm([&] { keys = world().all_reduce(dict, options).values.size(); }), 0U) << name;
      EXPECT_EQ(keys, dict.size());
    }
  }
}

TEST(Allocations, NoneForLayoutsUsedInTurn) {
  const Dict dicts[] = {twenty("train", one), twenty("valid", tagged_one), twenty("timing", nested_ones)};
  EXPECT_EQ(allocations_when_warm([&] {
              for (const Dict& dict : dicts) (void)world().all_reduce(dict);
            }),
            0U);
}

TEST(Allocations, NoneForKeysThatOneRankLacks) {
  Dict dict = twenty("ragged", one);
  if (is_last()) dict.erase("ragged7");
  double sum = 0;
  const Key key = "ragged7";
  EXPECT_EQ(allocations_when_warm([&] { sum = world().all_reduce(dict).values.at(key).as<double>(); }), 0U);
  EXPECT_EQ(sum, size() - 1);
}

TEST(Allocations, NoneForNestedTaggedTensorsInPlace) {
  Dict dict = twenty("layer", gradient);
  const ReduceOptions options{.op = Op::mean};
  EXPECT_EQ(allocations_when_warm([&] { world().all_reduce_in_place(dict, options); }), 0U);
  EXPECT_IDENTICAL(dict, twenty("layer", gradient));
}

}  // namespace
}  // namespace dictcomm::test
