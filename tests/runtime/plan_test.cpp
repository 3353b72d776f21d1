// What is kept from one call to the next, and the loops that only common inputs reach.
#include "tests/runtime/reference.hpp"
#include "tests/runtime/world.hpp"
#include "tests/support/random_values.hpp"

namespace dictcomm::test {
namespace {

Dict expected_from(const std::function<Dict(int)>& make, const ReduceOptions& options, bool in_place) {
  std::vector<RankInput> inputs;
  for (const int other : ranks_from(0)) inputs.push_back({make(other), options});
  return reference_reduce(inputs, in_place);
}

Ranks sources_in(const Value& leaf) {
  Ranks ranks;
  for (const Value& source : leaf.at("non_finite_ranks").as<List>()) ranks.push_back(source.as<int>());
  return ranks;
}

/// Changes a dict as a trainer might between two steps. Most steps change only the values.
void mutate(Dict& dict, Random& alike, Random& own) {
  Random& random = alike.one_in(4) ? own : alike;
  const Key key = std::string(random.one_of({1, 60}), 'k') + std::to_string(random.below(12));
  if (random.one_in(3)) dict.erase(key);
  if (random.one_in(3)) dict[key] = 0.0;
  const bool to_integers = random.one_in(12);
  for (auto& [name, value] : dict) value = to_integers ? Value(own.below(100)) : Value(own.below(1000) / 7.0);
}

TEST(Plan, ADictThatIsKeptAndChangedGivesTheReferenceAtEachStep) {
  std::vector<Dict> dicts(size());
  Reduced earlier;
  Dict earlier_expected;
  for (int step = 0; step < 300; ++step) {
    for (const int other : ranks_from(0)) {
      Random alike(step), own(step * 100 + other + 7);
      // Now and then all start afresh, and hold the same keys again.
      if (step % 20 == 0) dicts[other] = {{"a", 0.0}, {"b", 0.0}, {"c", 0.0}, {"d", 0.0}, {"e", 0.0}};
      mutate(dicts[other], alike, own);
    }
    const ReduceOptions options{.op = step % 50 < 30 ? Op::mean : Op::sum};
    const Dict expected = expected_from([&](int other) { return dicts[other]; }, options, false);
    Reduced result = world().all_reduce(dicts[rank()], options);
    ASSERT_TRUE(identical(result.values, expected.at("values"))) << "at step " << step;
    for (const Value& leaf : expected.at("leaves").as<List>())
      EXPECT_EQ(result.count(leaf.at("path").as<List>()[0].as<std::string>()), leaf.at("count").as<int>());
    EXPECT_IDENTICAL(earlier.values, earlier_expected) << "a result that was kept has changed";
    if (step % 7 != 0) continue;
    earlier = std::move(result);
    earlier_expected = expected.at("values").as<Dict>();
  }
}

TEST(Plan, WhatTheCallerDidToOneResultDoesNotShowInTheNext) {
  const Dict ones{{"a", 1.0}, {"b", 1.0}, {"c", 1.0}, {"d", 1.0}};
  const double sum = size();
  const std::function<void(Dict&)> changes[] = {[](Dict& result) { result["b"] = true; },
                                                [](Dict& result) { result["b"] = std::string(100, 'x'); },
                                                [](Dict& result) { result["extra"] = 1.0; },
                                                [](Dict& result) { result.erase("a"); },
                                                [](Dict& result) { result.erase("a"), result["a"] = 1.0; },
                                                [](Dict& result) {
                                                  result = Dict{{"z", 1.0}};
                                                }};
  for (const auto& change : changes) {
    for (int call = 0; call < 3; ++call) {
      Reduced result = world().all_reduce(ones);
      EXPECT_IDENTICAL(result.values, Dict{{"a", sum}, {"b", sum}, {"c", sum}, {"d", sum}});
      if (call == 1) change(result.values);
    }
  }
}

TEST(Plan, ResultsAndCopiesMayBeReducedInTheirTurn) {
  Dict dict;
  for (int key = 0; key < 40; ++key) dict[key] = 0.0;
  std::vector<Dict> inputs;
  inputs.reserve(4);
  for (int call = 0; call < 3; ++call) inputs.push_back(world().all_reduce(dict, {.op = Op::max}).values);
  inputs.push_back(dict);
  for (int call = 0; call < 12; ++call) {
    Dict& input = inputs[call % inputs.size()];
    for (auto& [key, value] : input) value = static_cast<double>(100 * call + key.integer());
    EXPECT_IDENTICAL(world().all_reduce(input, {.op = Op::max}).values, input);
  }
}

TEST(Plan, SumsOfEvery16BitFloatMatchTheReference) {
  if (size() > 3) GTEST_SKIP() << "the reference is slow, and more ranks add no case";
  for (const auto& [type, infinity] : {std::pair{DType::f16, 0x7c00}, {DType::bf16, 0x7f80}}) {
    const auto make = [dtype = type, limit = infinity](int other) {
      const Tensor tensor = Tensor::empty(dtype, {2 * limit});
      auto* bits = static_cast<std::uint16_t*>(tensor.raw_data());
      // Each rank has every finite value, near to the others' so that sums need rounding.
      for (int i = 0; i < 2 * limit; ++i)
        bits[i] = (i + other * (i % 700)) % limit | ((i < limit) == (other * i % 3 == 0) ? 0 : 0x8000);
      return Dict{{"t", tensor}};
    };
    for (const Op op : {Op::sum, Op::mean})
      EXPECT_IDENTICAL(world().all_reduce(make(rank()), {.op = op}).values,
                       expected_from(make, {.op = op}, false).at("values"));
  }
}

TEST(Plan, GradientsInPlaceMatchTheReferenceWhereverANanIs) {
  for (int seed = 0; seed < 60; ++seed) {
    const auto make = [seed](int other) {
      Random alike(seed / 4), own(seed * 100 + other);  // four calls in a row have the same keys and shapes
      Dict dict;
      for (int i = 0; i < 4; ++i) {
        const int count = 2 + alike.below(70);
        std::vector<Exact> values(count);
        for (Exact& value : values) value = (own.below(2001) - 1000) / 7.0L;
        if (own.one_in(2 * size())) values[own.below(count)] = own.one_of({kNan, kInf});
        dict[i] = tensor_of(alike.one_of({DType::f32, DType::f64, DType::f16, DType::bf16}), {count}, values);
      }
      return dict;
    };
    const ReduceOptions options{.op = seed / 4 % 2 == 0 ? Op::sum : Op::mean};
    const Dict expected = expected_from(make, options, true);
    Dict dict = make(rank());
    const Contributions who = world().all_reduce_in_place(dict, options);
    EXPECT_IDENTICAL(dict, expected.at("values")) << "seed " << seed;
    for (int i = 0; i < 4; ++i) {
      EXPECT_EQ(who.count(i), size());
      EXPECT_EQ(who.non_finite_ranks(i), sources_in(expected.at("leaves").as<List>()[i])) << "seed " << seed;
    }
  }
}

TEST(Plan, GradientsThatChangeUnderTheSameKeysAreCheckedAgain) {
  NEEDS_RANKS(2);
  const auto ones = [](int count) { return tensor_of(DType::f32, {count}, {1}); };
  Dict dict{{"a", ones(40)}, {"b", ones(40)}};
  for (int call = 0; call < 3; ++call) world().all_reduce_in_place(dict, {.op = Op::mean});

  if (is_last()) dict["b"] = ones(41);
  EXPECT_ALL_FAIL(world().all_reduce_in_place(dict, {.op = Op::mean}), Errc::schema_mismatch, Ranks{last_rank()},
                  "f32[41]");
  const Tensor whole = ones(60);
  dict["a"] = Tensor::view(whole.raw_data(), DType::f32, {40});
  dict["b"] = Tensor::view(whole.data<float>().data() + 20, DType::f32, {40});
  EXPECT_ALL_FAIL(world().all_reduce_in_place(dict, {.op = Op::mean}), Errc::invalid_argument, ranks_from(0),
                  "overlaps");

  // One rank has strides, where the others can write straight to their tensors.
  const Tensor gapped = tensor_of(DType::f32, {80}, {2, -1});
  dict["a"] = tensor_of(DType::f32, {40}, {2});
  dict["b"] = is_last() ? Tensor::view(gapped.raw_data(), DType::f32, {40}, {2}) : tensor_of(DType::f32, {40}, {2});
  for (int call = 0; call < 2; ++call) world().all_reduce_in_place(dict, {.op = Op::mean});
  EXPECT_IDENTICAL(dict.at("b"), tensor_of(DType::f32, {40}, {2}));
  EXPECT_IDENTICAL(gapped, tensor_of(DType::f32, {80}, {2, -1}));
}

TEST(Plan, TensorsThatCameToShareMemoryBeforeARefusedCallAreStillNoticed) {
  constexpr int kCount = 1000;
  for (const int shift : {0, kCount / 2}) {
    std::vector<float> memory(std::size_t{3} * kCount);
    const auto at = [&](int offset) { return Tensor::view(&memory[offset], DType::f32, {kCount}); };
    Dict dict{{"a", at(0)}, {"b", at(kCount)}, {"c", at(2 * kCount)}};
    for (int call = 0; call < 2; ++call) world().all_reduce_in_place(dict);

    dict["a"] = at(kCount - shift);
    dict["c"] = Tensor::view(static_cast<const void*>(at(2 * kCount).raw_data()), DType::f32, {kCount});
    EXPECT_ALL_FAIL(world().all_reduce_in_place(dict), Errc::invalid_argument, ranks_from(0), "const memory");
    dict["c"] = at(2 * kCount);
    std::ranges::fill(memory, 1.0F);
    if (shift != 0) {
      EXPECT_ALL_FAIL(world().all_reduce_in_place(dict), Errc::invalid_argument, ranks_from(0), "overlaps");
    } else {
      world().all_reduce_in_place(dict);
      EXPECT_EQ(memory[kCount], size());
    }
  }
}

TEST(Plan, MessagesOfEverySizeAroundABufferArriveWhoeverSends) {
  if (size() > 5) GTEST_SKIP() << "more ranks add no case";
  const auto make = [](int bytes) {
    Bytes data(bytes);
    for (int i = 0; i < bytes; ++i) data[i] = static_cast<std::byte>(i * 7 + bytes + i / 256);
    return Dict{{"data", std::move(data)}};
  };
  // One root sends many times in a row, so that all the buffers of a link end up on one side.
  for (const int root : {0, last_rank()}) {
    for (const int edge : {4 << 10, 72 << 10}) {
      for (int bytes = edge - 110; bytes < edge - 50; ++bytes)
        ASSERT_EQ(world().broadcast(make(bytes), root), make(bytes));
    }
  }
}

}  // namespace
}  // namespace dictcomm::test
