// concat and merge, and the other functions of the runtime that need no communicator.
#include "tests/support/checks.hpp"
#include "tests/support/elements.hpp"
#include "tests/support/random_values.hpp"

namespace dictcomm::test {
namespace {

using enum DType;

Value join(const List& values) {
  std::vector<Dict> parts;
  for (const Value& value : values) parts.push_back({{"val", Dict{{"x", value}}}});
  return concat(parts).at("val").at("x");
}

Dict rows(const std::vector<int>& ids) {
  std::vector<int> boxes;
  List names;
  for (const int id : ids) {
    boxes.insert(boxes.end(), {id, -id});
    names.emplace_back("image " + std::to_string(id));
  }
  return {{"id", Tensor::from(ids)}, {"out", Dict{{"box", Tensor::from(boxes, {ids.size(), 2})}}}, {"name", names}};
}

TEST(Concat, NoPartsGiveAnEmptyDict) {
  EXPECT_IDENTICAL(concat(std::vector<Dict>{}), Dict{});
  EXPECT_IDENTICAL(concat({Dict{}, Dict{}}, {.unique_by = "id"}), Dict{});
}

TEST(Concat, KeysComeInTheOrderFirstSeen) {
  EXPECT_IDENTICAL(concat({{{"b", "x"}}, {{"a", "y"}, {"b", "z"}}}), Dict{{"b", List{"x", "z"}}, {"a", List{"y"}}});
}

TEST(Concat, TensorsOfAnyStridesJoinAlongDimensionZero) {
  Random random(1);
  for (int round = 0; round < 100; ++round) {
    const DType dtype = random.dtype();
    const Tensor a = random.tensor(dtype, {2, 3, 2}), b = random.tensor(dtype, {1 + random.below(3), 3, 2});
    const Tensor joined = join({a, b}).as<Tensor>();
    EXPECT_EQ(joined.shape(), Shape(2 + b.shape()[0], 3, 2));
    EXPECT_IDENTICAL(Tensor::view(joined.raw_data(), dtype, a.shape()), a);
    EXPECT_IDENTICAL(Tensor::view(static_cast<std::byte*>(joined.raw_data()) + a.byte_size(), dtype, b.shape()), b);
  }
}

TEST(Concat, SingleNumbersAreOneRowEach) {
  EXPECT_IDENTICAL(join({0.5, 1.5}), Tensor::from({0.5, 1.5}));
  EXPECT_IDENTICAL(join({true, false}), Tensor::from({true, false}));
  EXPECT_IDENTICAL(join({INT64_MAX, true}), Tensor::from<std::int64_t>({INT64_MAX, 1}));
  EXPECT_IDENTICAL(join({2, tensor_of(f32, {}, {0.5}), tensor_of(bf16, {1}, {3})}), tensor_of(f32, {3}, {2, 0.5, 3}));
  EXPECT_IDENTICAL(join({tensor_of(f32, {1, 1}, {1}), 2.0}), tensor_of(f64, {2, 1}, {1, 2}));
  EXPECT_ERROR(join({tensor_of(u64, {}, {UINT64_MAX}), -1}), Errc::overflow, "\"x\"", "rank 0", "i64");
}

TEST(Concat, ASingleNumberTakesTheTypeOfALongerColumn) {
  EXPECT_IDENTICAL(join({0.1, Tensor::from({1.0F, 2.0F})}), Tensor::from({0.1F, 1.0F, 2.0F}));
  EXPECT_IDENTICAL(join({tensor_of(u8, {2, 1}, {1, 2}), 3}), tensor_of(u8, {3, 1}, {1, 2, 3}));
  EXPECT_ERROR(join({tensor_of(u8, {2}, {1}), 300}), Errc::overflow, "\"x\"", "rank 1", "u8");
  EXPECT_ERROR(join({tensor_of(i64, {2}, {1}), 0.5}), Errc::schema_mismatch, "i64[2]", "real");
  EXPECT_ERROR(join({tensor_of(f32, {2, 4}, {1}), 0.5}), Errc::schema_mismatch, "f32[2,4]", "real");
  EXPECT_ERROR(join({tensor_of(f32, {2}, {1}), 1e300}), Errc::overflow, "1e+300", "rank 1", "f32");
  EXPECT_ERROR(join({tensor_of(f32, {2}, {1}), tensor_of(f64, {1}, {1})}), Errc::schema_mismatch, "f32[2]", "f64[1]");
}

TEST(Concat, ListsJoinAndAnythingElseBecomesAnItem) {
  EXPECT_IDENTICAL(join({List{1, "a"}, List{Value(List{2})}, 3}), List{1, "a", List{2}, 3});
  const List others{"text", Bytes(2), Value::object(1), Value::tagged("enum", 2), 0.5};
  EXPECT_IDENTICAL(join(others), others);
}

TEST(Concat, ContainersKeepTheFirstHoldersTag) {
  EXPECT_IDENTICAL(join({nullptr, Value::tagged("tuple", List{1}), List{2}}), Value::tagged("tuple", List{1, 2}));
  EXPECT_IDENTICAL(join({Value::tagged("array", Tensor::from({1})), Value::tagged("other", Tensor::from({2, 3}))}),
                   Value::tagged("array", Tensor::from({1, 2, 3})));
}

TEST(Concat, ValuesWithoutRowsAddNothingWhateverTheirType) {
  const Tensor labels = tensor_of(i64, {2, 4}, {7}), none = Tensor::empty(f32, {0, 4});
  EXPECT_IDENTICAL(join({Tensor::empty(f32, {0}), nullptr, List{}, Dict{}, labels}), labels);
  EXPECT_IDENTICAL(join({nullptr, none, Tensor::empty(u8, {0})}), none);
  EXPECT_IDENTICAL(join({nullptr, List{}}), List{});
  EXPECT_IDENTICAL(join({nullptr, nullptr}), nullptr);
  EXPECT_IDENTICAL(join({Tensor::empty(f32, {2, 0}), Tensor::empty(f32, {3, 0})}), Tensor::empty(f32, {5, 0}));
}

TEST(Concat, AMismatchNamesTheKeyAndBothSides) {
  const Tensor boxes = tensor_of(f32, {3, 4}, {1});
  for (const auto& [other, type] : std::vector<std::pair<Value, std::string>>{{tensor_of(f32, {2, 5}, {1}), "f32[2,5]"},
                                                                              {tensor_of(f64, {2, 4}, {1}), "f64[2,4]"},
                                                                              {tensor_of(f32, {4}, {1}), "f32[4]"},
                                                                              {List{1}, "list[1]"},
                                                                              {Dict{{"a", 1}}, "dict"},
                                                                              {"text", "string"}}) {
    const List values{boxes, nullptr, other};
    EXPECT_ERROR(join(values), Errc::schema_mismatch, "\"val\"/\"x\"", "f32[3,4] on rank 0", type + " on rank 2");
  }
}

TEST(Concat, UniqueByKeepsEachIdOnceInOrder) {
  EXPECT_IDENTICAL(concat({rows({0, 2, 4}), {}, rows({}), rows({1, 3, 0})}, {.unique_by = "id"}),
                   rows({0, 1, 2, 3, 4}));
  EXPECT_IDENTICAL(concat({rows({10, -1}), rows({9, 10})}, {.unique_by = "id", .limit = 2}), rows({-1, 9}));
  EXPECT_IDENTICAL(concat({rows({9, 10}), rows({9})}, {.unique_by = "name"}), rows({10, 9}));
}

TEST(Concat, UniqueByKeepsAllOfAnIdsRowsFromTheLowestRank) {
  const auto part = [](const std::vector<int>& ids, const List& notes) {
    return Dict{{"id", Tensor::from(ids)}, {"note", notes}};
  };
  EXPECT_IDENTICAL(concat({part({7, 3, 7}, {"a", "b", "c"}), part({7, 5, 5}, {"d", "e", "f"})}, {.unique_by = "id"}),
                   part({3, 5, 5, 7, 7}, {"b", "e", "f", "a", "c"}));
}

TEST(Concat, UniqueByComparesWideIdsExactly) {
  const auto ids = [](const std::vector<std::uint64_t>& values) { return Dict{{"id", Tensor::from(values)}}; };
  EXPECT_IDENTICAL(concat({ids({UINT64_MAX, 1}), ids({UINT64_MAX - 1, 1})}, {.unique_by = "id"}),
                   ids({1, UINT64_MAX - 1, UINT64_MAX}));
  EXPECT_IDENTICAL(
      concat({{{"id", 2}, {"ok", true}}, {{"id", 1}, {"ok", false}}, {{"id", 2}, {"ok", false}}}, {.unique_by = "id"}),
      Dict{{"id", Tensor::from<std::int64_t>({1, 2})}, {"ok", Tensor::from({false, true})}});
}

TEST(Concat, InterleaveTakesRowsInTurnAndLimitCutsTheTail) {
  const std::vector<Dict> parts{rows({0, 3, 5}), rows({1}), {}, rows({2, 4, 0})};
  EXPECT_IDENTICAL(concat(parts, {.interleave = true, .limit = 6}), rows({0, 1, 2, 3, 4, 5}));
  EXPECT_IDENTICAL(concat(parts, {.interleave = true, .limit = 99}), rows({0, 1, 2, 3, 4, 5, 0}));
  EXPECT_IDENTICAL(concat(parts, {.limit = 5}), rows({0, 3, 5, 1, 2}));
  EXPECT_IDENTICAL(concat(parts, {.limit = 0}), rows({}));
}

TEST(Concat, ChoosingRowsNeedsColumnsOfOneLength) {
  Dict shorter = rows({1, 2}), lacking = rows({1, 2});
  shorter["out"]["box"] = tensor_of(i32, {1, 2}, {1});
  lacking.erase("name");
  for (const ConcatOptions& options :
       {ConcatOptions{.unique_by = "id"}, ConcatOptions{.interleave = true}, ConcatOptions{.limit = 1}}) {
    EXPECT_ERROR(concat({rows({0}), shorter}, options), Errc::invalid_argument, "rank 1", "\"id\" has 2",
                 "\"box\" has 1");
    EXPECT_ERROR(concat({rows({0}), lacking}, options), Errc::invalid_argument, "rank 1", "\"name\" has 0");
  }
}

TEST(Concat, BadIdsAreRefused) {
  const auto unique = [](const Value& ids) { return concat({Dict{{"id", ids}}}, {.unique_by = "id"}); };
  EXPECT_ERROR(unique(Tensor::from({0.5, 1.5})), Errc::invalid_argument, "\"id\"", "f64[2]");
  EXPECT_ERROR(unique(tensor_of(i64, {2, 2}, {1})), Errc::invalid_argument, "\"id\"", "i64[2,2]");
  EXPECT_ERROR(unique(List{nullptr}), Errc::invalid_argument, "\"id\"", "null");
  EXPECT_ERROR(concat({rows({1})}, {.unique_by = "idx"}), Errc::invalid_argument, "\"idx\"");
  EXPECT_ERROR(concat({rows({1})}, {.unique_by = "id", .interleave = true}), Errc::invalid_argument, "interleave");
}

TEST(Merge, TheLowestRankWinsEachTopLevelKey) {
  EXPECT_IDENTICAL(merge({{{"a", Dict{{"x", 1}}}, {"n", nullptr}}, {}, {{"b", 2}, {"a", Dict{{"y", 3}}}, {"n", 4}}}),
                   Dict{{"a", Dict{{"x", 1}}}, {"n", nullptr}, {"b", 2}});
}

TEST(Merge, NeitherItNorConcatSharesStorageWithTheParts) {
  const auto holding = [](const Tensor& t) {
    return Dict{{"t", t}, {"list", List{t, Value::tagged("array", t), Dict{{"t", t}}}}};
  };
  const Tensor input = Tensor::from({1, 2});
  const Dict merged = merge({holding(input)}), joined = concat({holding(input)});
  input.data<int>()[0] = 9;
  EXPECT_IDENTICAL(merged, holding(Tensor::from({1, 2})));
  EXPECT_IDENTICAL(joined, holding(Tensor::from({1, 2})));
}

TEST(TensorTo, AlwaysGivesAContiguousCopy) {
  Random random(2);
  for (int round = 0; round < 50; ++round) {
    const Tensor source = random.tensor(random.dtype(), {3, 2, 4});
    const Tensor copy = source.to(Device{});
    EXPECT_IDENTICAL(copy, source);
    EXPECT_TRUE(copy.is_contiguous());
    EXPECT_NE(copy.raw_data(), source.raw_data());
  }
}

struct Checkpoint {
  int step = 0;
  Dict state;
  Value note;

  template <class Archive>
  void serialize(Archive& archive) {
    archive(step, state, note);
  }
};

TEST(Encode, DictsComeBackAloneOrFromInsideAnObject) {
  for (int seed = 0; seed < 20; ++seed) {
    const Dict dict = Random(seed).dict();
    EXPECT_IDENTICAL(decode(encode(dict)), dict);
    const auto loaded = Value::object(Checkpoint{seed, dict, "best"}).as<Checkpoint>();
    EXPECT_IDENTICAL(List{loaded.step, loaded.state, loaded.note}, List{seed, dict, "best"});
  }
}

}  // namespace
}  // namespace dictcomm::test
