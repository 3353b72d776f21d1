#include "tests/runtime/world.hpp"
#include "tests/support/random_values.hpp"

namespace dictcomm::test {
namespace {

Tensor filled(int count, Exact value) { return tensor_of(DType::f32, {count}, {value}); }

/// The same keys and shapes for every seed, with other bits and strides.
Dict model(int seed) {
  Random random(seed);
  Dict dict{{"step", seed}, {"name", std::string(seed, 'x')}, {"large", random.tensor(DType::f32, {300, 101})}};
  for (const Format& format : formats())
    dict["layers"][static_cast<int>(format.dtype)] = random.tensor(format.dtype, {3, 5});
  dict["moments"] =
      Value::tagged("tuple", List{random.tensor(DType::f64, {}), seed, Tensor::empty(DType::f32, {0, 4})});
  dict["history"] = List(seed, 1.5);
  return dict;
}

TEST(BroadcastInPlace, WritesTheRootsValuesIntoTheStorageThatEachRankHas) {
  for (const int root : {0, last_rank()}) {
    Dict dict = model(rank());
    const Dict same_storage = dict;
    world().broadcast_in_place(dict, root);
    EXPECT_IDENTICAL(dict, model(root));
    EXPECT_IDENTICAL(same_storage.at("layers"), model(root).at("layers"));
    EXPECT_IDENTICAL(same_storage.at("large"), model(root).at("large"));
  }
}

TEST(BroadcastInPlace, WritesNothingAnywhereUnlessItFitsEverywhere) {
  NEEDS_RANKS(2);
  const float constant[4] = {};
  const Tensor whole = filled(6, 9);
  const auto part = [&whole](int first) { return Tensor::view(whole.data<float>().data() + first, DType::f32, {4}); };
  const std::tuple<std::function<void(Dict&)>, Errc, std::string> faults[] = {
      {[](Dict& dict) { dict["b"] = filled(5, 9); }, Errc::schema_mismatch,
       R"("b" is f32[5], but the root's is f32[4])"},
      {[](Dict& dict) { dict["b"] = tensor_of(DType::f64, {4}, {9}); }, Errc::schema_mismatch, "f64[4]"},
      {[](Dict& dict) { dict["b"] = 1.0; }, Errc::schema_mismatch, R"("b")"},
      {[](Dict& dict) { dict["b"] = Value::tagged("old", dict["b"]); }, Errc::schema_mismatch, R"("old" f32[4])"},
      {[](Dict& dict) { dict.erase("b"); }, Errc::missing_key, R"("b" is missing)"},
      {[](Dict& dict) { dict["c"] = 1; }, Errc::missing_key, R"("c" is there, but the root lacks it)"},
      {[&](Dict& dict) { dict["b"] = Tensor::view(constant, DType::f32, {4}); }, Errc::invalid_argument, "const"},
      {[&](Dict& dict) { dict["a"] = part(0), dict["b"] = part(2); }, Errc::invalid_argument, "overlaps"},
      {[](Dict& dict) { dict["b"] = dict["a"]; }, Errc::schema_mismatch, "same tensor"}};
  for (const auto& [spoil, code, words] : faults) {
    Dict dict{{"step", rank()}, {"a", filled(4, rank())}, {"b", filled(4, -1)}};
    if (is_last()) spoil(dict);
    const Dict before = decode(encode(dict));
    EXPECT_ALL_FAIL(world().broadcast_in_place(dict, 0), code, Ranks{last_rank()}, words);
    EXPECT_IDENTICAL(dict, before);
  }
}

TEST(BroadcastInPlace, KeepsTiedWeightsTied) {
  const Tensor weights = filled(4, rank() + 1);
  Dict dict{{"embedding", weights}, {"head", weights}};
  world().broadcast_in_place(dict, 0);
  EXPECT_IDENTICAL(weights, filled(4, 1));
}

TEST(BroadcastInPlace, IsAnotherCallThanBroadcast) {
  NEEDS_RANKS(2);
  Dict dict;
  EXPECT_ALL_FAIL(is_last() ? world().broadcast_in_place(dict, 0) : (void)world().broadcast(dict, 0),
                  Errc::call_mismatch, Ranks{last_rank()}, "broadcast_in_place with root 0");
  EXPECT_ALL_FAIL(world().broadcast_in_place(dict, size()), Errc::invalid_argument, ranks_from(0), "root");
}

TEST(BroadcastInPlace, CutsTensorsOfAnyStridesAlike) {
  // Only with small chunks are there many cuts, and only without are such tensors quick to send.
  const int rows = std::getenv("DICTCOMM_CHUNK_BYTES") != nullptr ? 3 : 701;
  const auto make = [rows](int seed) {
    Random random(seed);
    return Dict{{"odd", random.tensor(DType::u8, {77})},
                {"cube", random.tensor(DType::f64, {rows, 11, 1, 71})},
                {"wide", random.tensor(DType::c128, {2, 19})}};
  };
  Dict dict = make(rank());
  world().broadcast_in_place(dict, 0);
  EXPECT_EQ(dict, make(0));
}

TEST(BroadcastInPlace, TiesTensorsThatAreEqualOnTheRootButNotOne) {
  const Tensor weights = filled(300, rank() + 1);
  Dict dict{{"embedding", weights}, {"head", rank() == 0 ? filled(300, 1) : weights}};
  world().broadcast_in_place(dict, 0);
  EXPECT_IDENTICAL(weights, filled(300, 1));
}

}  // namespace
}  // namespace dictcomm::test
