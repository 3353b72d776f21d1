// all_reduce: which keys come out, who counts, and with what weight and operation.
#include "tests/runtime/world.hpp"

namespace dictcomm::test {
namespace {

Dict reduce(const std::vector<Dict>& dicts, const ReduceOptions& options = {}) {
  return world().all_reduce(mine(dicts), options).values;
}

TEST(ReduceKeys, EmptyDictsGiveAnEmptyDict) { EXPECT_IDENTICAL(reduce({}), Dict{}); }

TEST(ReduceKeys, ABareNumberNeedsNoDict) {
  EXPECT_IDENTICAL(world().all_reduce(rank() + 1), size() * (size() + 1) / 2);
  EXPECT_IDENTICAL(world().all_reduce(rank() * 0.5, {.op = Op::max}), last_rank() * 0.5);
  EXPECT_ALL_FAIL(world().all_reduce(is_last() ? UINT64_MAX : 0), Errc::overflow, ranks_from(0));
}

TEST(ReduceKeys, DifferentKeysAreNeverMixed) {
  NEEDS_RANKS(2);
  const Reduced mean = world().all_reduce(mine({{{"acc_cat", 0.2}}, {{"acc_dog", 0.8}}}), {.op = Op::mean});
  EXPECT_IDENTICAL(mean.values, Dict{{"acc_cat", 0.2}, {"acc_dog", 0.8}});
  EXPECT_EQ(mean.count("acc_cat"), 1);
  EXPECT_EQ(mean.count("acc_dog"), 1);
}

TEST(ReduceKeys, ValuesAreMatchedByKeyNotByPosition) {
  NEEDS_RANKS(2);
  EXPECT_IDENTICAL(reduce({{{"a", 1}, {"b", 100}}, {{"b", 300}, {"a", 3}}}, {.op = Op::mean}),
                   Dict{{"a", 2.0}, {"b", 200.0}});
}

TEST(ReduceKeys, OrderIsRankZerosThenEachLaterRanksNewKeys) {
  Dict expected{{"own 0", 1}, {"shared", size()}};
  for (int other = 1; other < size(); ++other) expected["own " + std::to_string(other)] = 1;
  EXPECT_IDENTICAL(world().all_reduce({{"own " + std::to_string(rank()), 1}, {"shared", 1}}).values, expected);
}

TEST(ReduceKeys, OrderFollowsThisCallNotEarlierOnes) {
  EXPECT_IDENTICAL(reduce({{{"x", 1}, {"y", 2}, {"z", 3}}}), Dict{{"x", 1}, {"y", 2}, {"z", 3}});
  EXPECT_IDENTICAL(reduce({{{"z", 3}, {"x", 1}, {"y", 2}}}), Dict{{"z", 3}, {"x", 1}, {"y", 2}});
  EXPECT_IDENTICAL(reduce({{{"y", 2}}}), Dict{{"y", 2}});
}

TEST(ReduceKeys, KeysThatLookAlikeStayApart) {
  const Dict dict{{7, 1},
                  {"7", 2},
                  {"a/b", 3},
                  {"a", Dict{{"b", 4}}},
                  {"", 5},
                  {std::string("a\0", 2), 6},
                  {std::string(5000, 'k'), 7},
                  {"list", List{8}},
                  {"dict", Dict{{0, 9}}}};
  EXPECT_IDENTICAL(world().all_reduce(dict, {.op = Op::max}).values, dict);
}

TEST(ReduceKeys, NestedDictsAreUnited) {
  NEEDS_RANKS(2);
  const Reduced sum = world().all_reduce(mine(
      {{{"train", Dict{{"a", 1}}}, {"none", Dict{}}}, {{"val", Dict{{"a", 5}}}, {"train", Dict{{"b", 2}, {"a", 3}}}}}));
  EXPECT_IDENTICAL(sum.values, Dict{{"train", Dict{{"a", 4}, {"b", 2}}}, {"none", Dict{}}, {"val", Dict{{"a", 5}}}});
  EXPECT_EQ(sum.count({"train", "a"}), 2);
  EXPECT_EQ(sum.count({"train", "b"}), 1);
}

TEST(ReduceKeys, ListsReduceByPositionAndAnEmptyOneIsAbsent) {
  NEEDS_RANKS(3);
  const Reduced sum = world().all_reduce(
      mine({{{"l", List{}}}, {{"l", List{1, nullptr, Dict{{"x", 0.5}}}}}, {{"l", List{10, 20, Dict{{"x", 0.25}}}}}}));
  EXPECT_IDENTICAL(sum.values, Dict{{"l", List{11, 20, Dict{{"x", 0.75}}}}});
  EXPECT_EQ(sum.count({"l", 0}), 2);
  EXPECT_EQ(sum.count({"l", 1}), 1);
  EXPECT_EQ(sum.count({"l", 2, "x"}), 2);
}

TEST(ReduceKeys, ListsOfDifferentLengthsAreRefused) {
  NEEDS_RANKS(2);
  const Dict dict{{"per_class", List(is_last() ? 3 : 2, 1.0)}};
  EXPECT_ALL_FAIL(world().all_reduce(dict), Errc::schema_mismatch, Ranks{last_rank()}, "per_class", "2", "3");
}

TEST(ReduceKeys, ANumberDoesNotMixWithAContainer) {
  NEEDS_RANKS(2);
  const auto odd_one_out = [](const Value& odd, const Value& usual) { return Dict{{"loss", is_last() ? odd : usual}}; };
  for (const Dict& dict :
       {odd_one_out(Dict{{"a", 1}}, 1), odd_one_out(1, List{1}), odd_one_out(Dict{{0, 1}}, List{1})}) {
    EXPECT_ALL_FAIL(world().all_reduce(dict), Errc::schema_mismatch, Ranks{last_rank()}, "loss");
  }
}

TEST(ReduceKeys, TheLowestHoldersTagsAreKept) {
  NEEDS_RANKS(3);
  EXPECT_IDENTICAL(reduce({{{"plain", 1}},
                           {{"pair", Value::tagged("tuple", List{1, Value::tagged("meters", 2)})},
                            {"plain", Value::tagged("late", 1)}},
                           {{"pair", Value::tagged("other", List{10, 20})}}}),
                   Dict{{"plain", 2}, {"pair", Value::tagged("tuple", List{11, Value::tagged("meters", 22)})}});
}

TEST(ReduceKeys, TextAndBytesAreRefusedByName) {
  for (const Value& bad : {Value("run-7"), Value(Bytes(3)), Value::object(3)}) {
    const Dict dict{{"loss", 1.0}, {"meta", Dict{{"run_name", is_last() ? bad : Value()}}}};
    EXPECT_ALL_FAIL(world().all_reduce(dict), Errc::invalid_argument, Ranks{last_rank()}, "all_reduce", "run_name",
                    "reduce_keys_test.cpp", "rank " + std::to_string(last_rank()));
  }
}

TEST(ReduceKeys, AKeyThatNobodyHadHasNoContributors) {
  const Reduced sum = world().all_reduce({{"loss", 1}});
  EXPECT_EQ(sum.count("denoise"), 0);
  EXPECT_EQ(sum.weight({"loss", "inner"}), 0);
}

TEST(ReduceKeys, AResultOutlivesLaterCalls) {
  const Reduced first = world().all_reduce(mine({{{"early", Tensor::from({1.0F, 2.0F})}}}));
  for (int step = 0; step < 4; ++step) (void)world().all_reduce({{step, Tensor::from({7.0F, 8.0F})}});
  EXPECT_IDENTICAL(first.values, Dict{{"early", Tensor::from({1.0F, 2.0F})}});
  EXPECT_EQ(first.count("early"), 1);
}

TEST(ReduceMissing, ASkippedLossCountsAsZeroOnRequest) {
  NEEDS_RANKS(2);
  const Reduced mean = world().all_reduce(mine({{{"box", 2}, {"denoise", 4}}, {{"box", 4}}}),
                                          {.op = Op::mean, .missing = Missing::zero});
  EXPECT_IDENTICAL(mean.values, Dict{{"box", 6.0 / size()}, {"denoise", 4.0 / size()}});
  EXPECT_EQ(mean.count("denoise"), 1);
  EXPECT_EQ(mean.weight("denoise"), size());
}

TEST(ReduceMissing, ARankWithoutAMetricDoesNotFalsifyIt) {
  NEEDS_RANKS(2);
  const int without = size() - 2;
  for (const Dict& nothing : {Dict{}, Dict{{"acc", nullptr}}, Dict{{"acc", List{}}}}) {
    const Dict dict = rank() == without ? nothing : Dict{{"acc", 1}};
    const Reduced mean = world().all_reduce(dict, {.op = Op::mean});
    EXPECT_IDENTICAL(mean.values, Dict{{"acc", 1.0}});
    EXPECT_EQ(mean.count("acc"), size() - 1);
    EXPECT_ALL_FAIL(world().all_reduce(dict, {.op = Op::mean, .missing = Missing::error}), Errc::missing_key,
                    Ranks{without}, "acc", "rank " + std::to_string(without));
  }
}

TEST(ReduceMissing, TheErrorNamesEveryRankWithoutTheKey) {
  NEEDS_RANKS(2);
  const Dict dict{{"val", mine({{{"hist", Tensor::from({1, 2})}}})}};
  EXPECT_ALL_FAIL(world().all_reduce(dict, {.missing = Missing::error}), Errc::missing_key, ranks_from(1), "val",
                  "hist");
}

TEST(ReduceMissing, ZeroTakesPartInEveryOperation) {
  NEEDS_RANKS(2);
  const auto with_zero = [](Op op, const Value& value) {
    return reduce({{{"x", value}}}, {.op = op, .missing = Missing::zero}).at("x");
  };
  EXPECT_IDENTICAL(with_zero(Op::min, 3), 0);
  EXPECT_IDENTICAL(with_zero(Op::max, Tensor::from({-3.0F, 2.0F})), Tensor::from({0.0F, 2.0F}));
  EXPECT_IDENTICAL(with_zero(Op::product, -3.0), -0.0);
  EXPECT_IDENTICAL(with_zero(Op::sum, -0.0), 0.0);
  EXPECT_IDENTICAL(with_zero(Op::all, true), false);
  EXPECT_IDENTICAL(with_zero(Op::any, true), true);
}

TEST(ReduceMissing, AKeyThatNobodyFillsIsNull) {
  for (const Missing missing : {Missing::skip, Missing::zero}) {
    const Reduced sum = world().all_reduce({{"null", nullptr}, {"empty", List{}}}, {.missing = missing});
    EXPECT_IDENTICAL(sum.values, Dict{{"null", nullptr}, {"empty", nullptr}});
    EXPECT_EQ(sum.count("null"), 0);
  }
}

TEST(ReduceWeights, AMeanFollowsThem) {
  NEEDS_RANKS(2);
  const Reduced mean =
      world().all_reduce(mine({{{"loss", 2}}, {{"loss", 4}}}), {.op = Op::mean, .weight = rank() == 1 ? 9 : 1});
  EXPECT_IDENTICAL(mean.values, Dict{{"loss", 3.8}});
  EXPECT_EQ(mean.weight("loss"), 10);
}

TEST(ReduceWeights, OtherOperationsIgnoreThem) {
  const Reduced sum = world().all_reduce({{"n", 2}}, {.weight = rank() * 3});
  EXPECT_IDENTICAL(sum.values, Dict{{"n", 2 * size()}});
  EXPECT_EQ(sum.count("n"), size());
}

TEST(ReduceWeights, UnevenBatchesGiveTheStatisticsOfAllSamples) {
  NEEDS_RANKS(3);
  // The batches are {2}, {} and {4, 6, 8}.
  const std::vector<Dict> moments{
      {{"x", 2.0}, {"xx", 4.0}}, {{"x", kNan}, {"xx", kNan}}, {{"x", 6.0}, {"xx", 116 / 3.0}}};
  const Reduced mean = world().all_reduce(mine(moments), {.op = Op::mean, .weight = rank() == 1 ? 0 : rank() + 1});
  EXPECT_IDENTICAL(mean.values, Dict{{"x", 5.0}, {"xx", 30.0}});
  EXPECT_EQ(mean.count("x"), 2);
}

TEST(ReduceWeights, WeightZeroIsNotMissing) {
  NEEDS_RANKS(2);
  const Reduced mean = world().all_reduce({{"x", 3.0}}, {.op = Op::mean, .weight = rank(), .missing = Missing::error});
  EXPECT_IDENTICAL(mean.values, Dict{{"x", 3.0}});
  EXPECT_EQ(mean.count("x"), size() - 1);
}

TEST(ReduceWeights, AllZeroGivesNull) {
  const Reduced mean = world().all_reduce({{"x", 3.0}, {"t", Tensor::from({1.0, 2.0})}}, {.op = Op::mean, .weight = 0});
  EXPECT_IDENTICAL(mean.values, Dict{{"x", nullptr}, {"t", nullptr}});
  EXPECT_EQ(mean.count("x"), 0);
  EXPECT_EQ(mean.weight("t"), 0);
}

TEST(ReduceWeights, NegativeOrNonFiniteOnesAreRefused) {
  for (const double bad : {-1.0, kNan, kInf}) {
    const double weight = is_last() ? bad : 1;
    EXPECT_ALL_FAIL(world().all_reduce({{"x", 1}}, {.op = Op::mean, .weight = weight}), Errc::invalid_argument,
                    Ranks{last_rank()}, "weight");
    EXPECT_ALL_FAIL(world().all_reduce({{"x", 1}}, {.op = Op::mean, .rules = {{.key = "x", .weight = weight}}}),
                    Errc::invalid_argument, Ranks{last_rank()}, "weight");
  }
}

TEST(ReduceRules, AKeyMayHaveItsOwnOperation) {
  NEEDS_RANKS(2);
  EXPECT_IDENTICAL(reduce({{{"len", 4}, {"len_max", 6}}, {{"len", 8}, {"len_max", 20}}},
                          {.op = Op::mean, .rules = {{.key = "len_max", .op = Op::max}}}),
                   Dict{{"len", 6.0}, {"len_max", 20}});
}

TEST(ReduceRules, TheMostSpecificWinsForOperationAndWeightSeparately) {
  NEEDS_RANKS(2);
  const auto all = [](double x) { return Dict{{"top", x}, {"val", Dict{{"a", x}, {"b", x}, {"l", List{x, x}}}}}; };
  const ReduceOptions options{.rules = {{.key = {"val", "b"}, .weight = rank() == 0 ? 3 : 1},
                                        {.key = "val", .op = Op::mean, .weight = rank() == 0 ? 1 : 3},
                                        {.key = {"val", "l", 1}, .op = Op::min},
                                        {.key = "unused", .op = Op::product}}};
  EXPECT_IDENTICAL(reduce({all(4), all(8)}, options),
                   Dict{{"top", 12.0}, {"val", Dict{{"a", 7.0}, {"b", 5.0}, {"l", List{7.0, 4.0}}}}});
}

TEST(ReduceRules, HoldersMustAgreeOnTheOperation) {
  NEEDS_RANKS(2);
  const ReduceOptions options{.rules = {{.key = "peak", .op = is_last() ? Op::min : Op::max}}};
  EXPECT_ALL_FAIL(world().all_reduce({{"peak", 1}}, options), Errc::schema_mismatch, Ranks{last_rank()}, "peak", "min",
                  "max");
}

TEST(ReduceRules, ARankWithoutTheKeyNeedsNoRuleForIt) {
  ReduceOptions options;
  if (rank() == 0) options.rules.push_back({.key = "peak", .op = Op::mean});
  EXPECT_IDENTICAL(reduce({{{"peak", 3}}}, options), Dict{{"peak", 3.0}});
}

}  // namespace
}  // namespace dictcomm::test
