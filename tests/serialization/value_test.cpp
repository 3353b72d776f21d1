// Key, Value, Dict and Tensor.
#include <algorithm>
#include <cmath>
#include <complex>
#include <sstream>
#include <thread>

#include "tests/support/checks.hpp"
#include "tests/support/elements.hpp"
#include "tests/support/random_values.hpp"

namespace dictcomm::test {
namespace {

using Kind = Value::Kind;

TEST(Key, HoldsTextOfAnyLengthAndBytes) {
  for (std::size_t length = 0; length < 300; ++length) {
    const std::string text(length, '\0');
    Key copy = 0;
    copy = Key(text);
    EXPECT_EQ(copy.text(), text);
    EXPECT_EQ(copy, Key(text));
    EXPECT_NE(copy, Key(text + '\0'));
    EXPECT_NE(Key(text + 'a'), Key(text + 'b'));
  }
}

TEST(Key, IntegersAreNotText) {
  EXPECT_NE(Key(1), Key("1"));
  EXPECT_EQ(Key(std::uint8_t{1}), Key(1LL));
  EXPECT_EQ(Key(INT64_MIN).integer(), INT64_MIN);
  EXPECT_ERROR(Key(1).text(), Errc::invalid_argument, "1");
  EXPECT_ERROR(Key("one").integer(), Errc::invalid_argument, "one");
  EXPECT_ERROR(Key(UINT64_MAX), Errc::invalid_argument);
  EXPECT_ERROR(Key(static_cast<const char*>(nullptr)), Errc::invalid_argument);
}

TEST(Key, APathIsNotSplitAtASlash) {
  EXPECT_EQ(Path("train/loss").keys().size(), 1U);
  EXPECT_EQ((Path{"train", "loss"}).keys().size(), 2U);
}

TEST(Value, TakesItsKindFromTheCppType) {
  const List values{nullptr, true,   std::uint8_t{1},      1.0F, "text", Bytes{}, Tensor::from({1}),
                    List{},  Dict{}, Value::tagged("t", 1)};
  for (std::size_t i = 0; i < values.size(); ++i) EXPECT_EQ(values[i].kind(), static_cast<Kind>(i));
  EXPECT_ERROR(Value(UINT64_MAX), Errc::invalid_argument);
}

TEST(Value, NumbersAreReadOnlyWhereNothingIsLost) {
  EXPECT_EQ(Value(3).as<double>(), 3);
  EXPECT_EQ(Value(-3).as<std::int8_t>(), -3);
  EXPECT_EQ(Value(tensor_of(DType::bf16, {1, 1}, {1.5})).as<double>(), 1.5);
  EXPECT_EQ(Value(Tensor::from({UINT64_MAX})).as<std::uint64_t>(), UINT64_MAX);
  EXPECT_ERROR(Value(300).as<std::uint8_t>(), Errc::invalid_argument, "300", "u8");
  EXPECT_ERROR(Value(-1).as<std::size_t>(), Errc::invalid_argument, "-1");
  EXPECT_ERROR(Value(0.5).as<int>(), Errc::invalid_argument, "real");
  EXPECT_ERROR(Value(Tensor::from({1.0, 2.0})).as<double>(), Errc::invalid_argument, "f64[2]");
  EXPECT_ERROR(Value().as<double>(), Errc::invalid_argument, "null");
  EXPECT_ERROR(Value("7").as<Dict>(), Errc::invalid_argument, "string", "dict");
}

TEST(Value, IndexingNullMakesADict) {
  Value value;
  value["train"]["loss"] = 1;
  EXPECT_IDENTICAL(value, Dict{{"train", Dict{{"loss", 1}}}});
  EXPECT_ERROR(value["train"]["loss"]["inner"], Errc::invalid_argument, "integer");
}

TEST(Value, MayBeAssignedAPartOfItself) {
  Value value = Dict{{"outer", Dict{{"inner", List{"text"}}}}};
  value = value["outer"];
  value = std::move(value["inner"]);
  EXPECT_IDENTICAL(value, List{"text"});
}

TEST(Value, TagsAreKeptAndLookedThrough) {
  const Value pair = Value::tagged("tuple", List{1, 2});
  EXPECT_EQ(pair.tag(), "tuple");
  EXPECT_EQ(pair.untagged().kind(), Kind::list);
  EXPECT_EQ(pair.as<List>().size(), 2U);
}

TEST(Value, EqualityTellsKindsTypesAndBitsApart) {
  const auto distinct = [] {
    return List{nullptr,
                false,
                0,
                0.0,
                -0.0,
                kNan,
                "",
                Bytes{},
                List{},
                Dict{},
                Tensor::from({0}),
                Tensor::from({0U}),
                Tensor::from({1}),
                Tensor::from({0}, {}),
                Value::tagged("a", 0),
                Value::tagged("b", 0),
                List{0},
                Dict{{0, 0}},
                Dict{{0, 1}}};
  };
  const List a = distinct(), b = distinct();
  for (std::size_t i = 0; i < a.size(); ++i) {
    for (std::size_t j = 0; j < b.size(); ++j) {
      EXPECT_EQ(a[i] == b[j], i == j) << a[i] << " and " << b[j];
      EXPECT_EQ(static_cast<bool>(identical(a[i], b[j])), i == j) << a[i] << " and " << b[j];
    }
  }
}

TEST(Value, PrintsForPeople) {
  std::ostringstream out;
  out << Dict{{"é\n", List{1, 2.0, nullptr, true}}, {3, Tensor::from({1.5F, 2.0F})}};
  EXPECT_EQ(out.str(), R"({"é\x0a": [1, 2.0, null, true], 3: f32[2] {1.5, 2}})");
}

TEST(Dict, KeepsInsertionOrderWhichEqualityIgnores) {
  const Dict forward{{"a", 1}, {"b", 2}}, backward{{"b", 2}, {"a", 1}};
  EXPECT_EQ(backward.begin()->key, Key("b"));
  EXPECT_EQ(forward, backward);
  EXPECT_FALSE(identical(forward, backward));
}

TEST(Dict, NamesAKeyThatIsMissingOrRepeated) {
  EXPECT_ERROR(Dict().at("loss"), Errc::missing_key, "loss");
  EXPECT_ERROR((Dict{{"loss", 1}, {"loss", 2}}), Errc::invalid_argument, "loss");
}

TEST(Dict, CopiesShareOnlyTensorStorage) {
  Dict original{{"nested", Dict{{"n", 1}}}, {"t", Tensor::from({1})}};
  const Dict copy = original;
  original["nested"]["n"] = 2;
  original["t"].as<Tensor>().data<int>()[0] = 2;
  EXPECT_IDENTICAL(copy, Dict{{"nested", Dict{{"n", 1}}}, {"t", Tensor::from({2})}});
}

TEST(Dict, BehavesLikeAPlainListOfPairsWhoseReferencesLast) {
  struct Pair {
    Key key;
    int value;
    const Value* address;
  };
  for (const int keys : {3, 20, 700}) {
    Random random(keys);
    Dict dict;
    std::vector<Pair> model;
    for (int step = 0; step < 5000; ++step) {
      const int number = random.below(keys);
      const Key key = number % 3 == 0 ? Key(number) : Key(std::string(number % 60, 'k') + std::to_string(number));
      const auto found = std::find_if(model.begin(), model.end(), [&](const Pair& pair) { return pair.key == key; });
      ASSERT_EQ(dict.contains(key), found != model.end());
      if (random.one_in(3)) {
        ASSERT_EQ(dict.erase(key), found != model.end());
        if (found != model.end()) model.erase(found);
      } else if (found == model.end()) {
        model.push_back({key, step, &(dict[key] = step)});
      } else {
        ASSERT_EQ(&dict.at(key), found->address);
      }
      ASSERT_EQ(dict.size(), model.size());
    }
    for (const Dict& walked : {Dict(dict), std::move(dict)}) {
      EXPECT_TRUE(std::equal(
          model.begin(), model.end(), walked.begin(), walked.end(), [&](const Pair& pair, const Dict::Entry& entry) {
            return pair.key == entry.key && entry.value == pair.value && walked.at(pair.key) == pair.value;
          }));
    }
  }
}

TEST(Tensor, TakesItsDtypeFromTheElements) {
  const Tensor tensor = Tensor::from<std::int16_t>({1, 2, 3, 4, 5, 6}, {2, 3});
  EXPECT_IDENTICAL(tensor, tensor_of(DType::i16, {2, 3}, {1, 2, 3, 4, 5, 6}));
  EXPECT_EQ(tensor.strides(), Strides(3, 1));
  EXPECT_IDENTICAL(Tensor::from({true, false}), tensor_of(DType::boolean, {2}, {1, 0}));
  EXPECT_IDENTICAL(Tensor::from({std::complex(1.0F, 2.0F)}), tensor_of(DType::c64, {1}, {1, 2}));
}

TEST(Tensor, ViewsFollowTheirStrides) {
  const int data[] = {1, 2, 3, 4, 5, 6};
  EXPECT_EQ(Tensor::view(data, DType::i32, {3, 2}, {1, 3}).to_vector<int>(), (std::vector{1, 4, 2, 5, 3, 6}));
  EXPECT_EQ(Tensor::view(data + 5, DType::i32, {3}, {-2}).to_vector<int>(), (std::vector{6, 4, 2}));
  EXPECT_EQ(Tensor::view(data, DType::i32, {2, 2}, {0, 1}).to_vector<int>(), (std::vector{1, 2, 1, 2}));
}

TEST(Tensor, AnOwnerLivesAsLongAsAnyCopy) {
  auto owner = std::make_shared<float>(1);
  const std::weak_ptr<float> watcher = owner;
  Value value = Tensor::view(owner.get(), DType::f32, {}, {}, {}, owner);
  owner.reset();
  EXPECT_FALSE(watcher.expired());
  value = nullptr;
  EXPECT_TRUE(watcher.expired());
}

TEST(Tensor, EveryNarrowFloatReadsAsItsValue) {
  for (const DType dtype : {DType::f16, DType::bf16, DType::f8_e4m3, DType::f8_e5m2}) {
    const int codes = 1 << (8 * item_size(dtype));
    const Tensor tensor = Tensor::empty(dtype, {codes});
    for (int code = 0; code < codes; ++code) std::memcpy(component_address(tensor, code), &code, item_size(dtype));
    const std::vector<float> read = tensor.to_vector<float>();
    for (int code = 0; code < codes; ++code) {
      const Exact value = component(tensor, code);
      ASSERT_TRUE(std::isnan(value) ? std::isnan(read[code]) : read[code] == value) << name(dtype) << " " << code;
    }
  }
}

TEST(Tensor, WhatDoesNotFitIsRefused) {
  float data[4] = {};
  const Errc bad = Errc::invalid_argument;
  EXPECT_ERROR(Tensor::from({1, 2, 3}, {2, 2}), bad, "3", "[2,2]");
  EXPECT_ERROR(Tensor::empty(DType::f32, {-1}), bad, "[-1]");
  EXPECT_ERROR(Tensor::empty(DType::f32, {1LL << 40, 1LL << 40}), bad, "too many");
  EXPECT_ERROR(Tensor::view(data, DType::f32, {2, 2}, {1}), bad, "strides");
  EXPECT_ERROR(Tensor::view(static_cast<void*>(nullptr), DType::f32, {2}), bad, "null");
  EXPECT_ERROR(Tensor::view(data, DType::f32, {4}).data<double>(), bad, "f32[4]", "f64");
  EXPECT_ERROR(Tensor::view(data, DType::f32, {2}, {2}).data<float>(), bad, "contiguous");
}

TEST(Value, NoDepthOfNestingOverflowsTheStack) {
  const std::vector<std::function<Value(Value)>> wrappers{
      [](Value inner) { return Value::tagged("t", std::move(inner)); },
      [](Value inner) {
        List outer(2);
        outer[1] = std::move(inner);
        return outer;
      },
      [](Value inner) {
        Dict outer;
        outer[0] = std::move(inner);
        return outer;
      }};
  const auto test = [&wrappers](std::size_t way) {
    const auto owner = std::make_shared<float>();
    Value deep = Tensor::view(owner.get(), DType::f32, {}, {}, {}, owner);
    for (std::size_t level = 0; level < 300'000; ++level) deep = wrappers[way < 3 ? way : level % 3](std::move(deep));
    const Value& same = deep;
    EXPECT_ERROR(Value(deep), Errc::limit_exceeded, "nested");
    if (way != 0) {  // the compiler makes a loop of comparing tags
      EXPECT_ERROR(deep == same, Errc::limit_exceeded, "nested");
    }
    EXPECT_ERROR(std::ostringstream() << deep, Errc::limit_exceeded, "nested");
    deep = nullptr;
    EXPECT_EQ(owner.use_count(), 1);
  };
  for (std::size_t way = 0; way < wrappers.size(); ++way) test(way);
  std::thread(test, 3).join();
}

}  // namespace
}  // namespace dictcomm::test
