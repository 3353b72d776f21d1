#include <cstdint>

#include "tests/runtime/world.hpp"

namespace dictcomm::test {
namespace {

TEST(InPlace, TensorsKeepTheirStorageAndScalarsAreReplaced) {
  std::vector<float> gradient(3000, static_cast<float>(rank()));
  const Tensor hits = tensor_of(DType::i32, {3}, {2}), step = tensor_of(DType::bf16, {}, {1});
  Dict dict{{"net", Dict{{"w", Tensor::view(gradient.data(), DType::f32, {30, 100})}}},
            {"hits", hits},
            {"step", step},
            {"seen", rank()}};
  const Contributions who =
      world().all_reduce_in_place(dict, {.op = Op::mean, .rules = {{"hits", Op::sum}, {"step", Op::sum}}});
  EXPECT_EQ(gradient, std::vector<float>(3000, static_cast<float>(last_rank()) / 2));
  EXPECT_EQ(dict["net"]["w"].as<Tensor>().raw_data(), gradient.data());
  EXPECT_IDENTICAL(hits, tensor_of(DType::i32, {3}, {2.0L * size()}));
  EXPECT_IDENTICAL(step, tensor_of(DType::bf16, {}, {static_cast<Exact>(size())}));
  EXPECT_IDENTICAL(dict["seen"], last_rank() / 2.0);
  EXPECT_EQ(who.count({"net", "w"}), size());
}

TEST(InPlace, TheDefaultPolicyMeetsItsExplicitFormAndNoOther) {
  NEEDS_RANKS(2);
  Dict dict{{"a", 1}};
  const auto call = [&](Missing missing) {
    world().all_reduce_in_place(dict, {.missing = is_last() ? std::optional(missing) : std::nullopt});
  };
  EXPECT_ALL_FAIL(call(Missing::skip), Errc::call_mismatch, Ranks{last_rank()}, "Missing::skip");
  call(Missing::error);
  EXPECT_IDENTICAL(dict["a"], size());
}

TEST(InPlace, AWeightThatWouldLeaveTheRangeIsRefused) {
  Dict numbers{{"a", 0.25}};
  EXPECT_ALL_FAIL(world().all_reduce_in_place(numbers, {.op = Op::mean, .weight = 1e308}), Errc::invalid_argument,
                  ranks_from(0), "1e+308");
  Dict tensors{{"t", Tensor::from({1e9F, 1.0F})}};
  EXPECT_ALL_FAIL(world().all_reduce_in_place(tensors, {.op = Op::mean, .weight = 1e30}), Errc::invalid_argument,
                  ranks_from(0), "f32");
}

TEST(InPlace, InterleavedViewsDoNotOverlap) {
  std::vector<double> memory{1, 10, -1, 2, 20, -1};
  Dict dict{{"first", Tensor::view(memory.data(), DType::f64, {2}, {3})},
            {"second", Tensor::view(memory.data() + 1, DType::f64, {2}, {3})}};
  world().all_reduce_in_place(dict);
  const double n = size();
  EXPECT_EQ(memory, (std::vector<double>{n, 10 * n, -1, 2 * n, 20 * n, -1}));
}

TEST(InPlace, AKeyThatARankLacksIsAnErrorUnlessMissingIsSet) {
  NEEDS_RANKS(2);
  const auto make = [](bool with_head) {
    Dict dict{{"body", Tensor::from({1.0F, 1.0F})}};
    if (with_head) dict["head"]["w"] = Tensor::from({3.0F, 6.0F});
    return dict;
  };
  Dict dict = make(!is_last());
  EXPECT_ALL_FAIL(world().all_reduce_in_place(dict), Errc::missing_key, Ranks{last_rank()}, "head");
  EXPECT_IDENTICAL(dict, make(!is_last()));

  const Contributions who = world().all_reduce_in_place(dict, {.op = Op::mean, .missing = Missing::skip});
  EXPECT_IDENTICAL(dict, make(true));
  EXPECT_EQ(who.count({"head", "w"}), size() - 1);
}

TEST(InPlace, TiedWeightsAreReducedOnce) {
  for (const int count : {1, 4, 3000}) {
    const Tensor tied = tensor_of(DType::f32, {count}, {1});
    Dict dict{{"embed", tied}, {"other", 1}, {"unembed", Tensor::view(tied.raw_data(), DType::f32, {count})}};
    const Contributions who = world().all_reduce_in_place(dict);
    EXPECT_IDENTICAL(tied, tensor_of(DType::f32, {count}, {static_cast<Exact>(size())}));
    EXPECT_EQ(who.count("unembed"), size());
  }
}

TEST(InPlace, ARankMayHoldTiedWeightsUnderAnyOneOfTheirKeys) {
  NEEDS_RANKS(2);
  for (const char* only : {"embed", "unembed", "head"}) {
    for (const int count : {1, 4, 3000}) {
      const Tensor tied = tensor_of(DType::f32, {count}, {1});
      Dict dict = is_last() ? Dict{{only, tied}} : Dict{{"embed", tied}, {"unembed", tied}, {"head", tied}};
      EXPECT_ALL_FAIL(world().all_reduce_in_place(dict), Errc::missing_key, Ranks{last_rank()}, "is missing");
      const Contributions who = world().all_reduce_in_place(dict, {.missing = Missing::skip});
      EXPECT_IDENTICAL(tied, tensor_of(DType::f32, {count}, {static_cast<Exact>(size())}));
      for (const char* key : {"embed", "unembed", "head"}) {
        EXPECT_EQ(dict.at(key).as<Tensor>().raw_data(), tied.raw_data());
        EXPECT_EQ(who.count(key), size());
      }
    }
  }
}

TEST(InPlace, WeightsTiedOnOneRankAloneAreAMismatch) {
  NEEDS_RANKS(2);
  const Tensor embed = tensor_of(DType::f32, {4}, {1});
  Dict dict{{"embed", embed}, {"unembed", is_last() ? embed : tensor_of(DType::f32, {4}, {1})}};
  EXPECT_ALL_FAIL(world().all_reduce_in_place(dict), Errc::schema_mismatch, Ranks{last_rank()}, "unembed",
                  "same tensor");
}

TEST(InPlace, OverlapsAndReadOnlyMemoryAreRefusedBeforeAnyWrite) {
  std::vector<float> memory(8, 1);
  const Tensor front = Tensor::view(memory.data(), DType::f32, {4});
  const float* read_only = memory.data() + 4;
  for (const Tensor& bad : {Tensor::view(memory.data() + 3, DType::f32, {4}), Tensor::view(read_only, DType::f32, {4}),
                            Tensor::view(memory.data() + 4, DType::f32, {4}, {0})}) {
    Dict dict{{"front", front}, {"back", is_last() ? bad : Tensor::view(memory.data() + 4, DType::f32, {4})}};
    EXPECT_ALL_FAIL(world().all_reduce_in_place(dict), Errc::invalid_argument, Ranks{last_rank()}, "back");
    EXPECT_EQ(memory, std::vector<float>(8, 1));
  }
}

TEST(InPlace, AnIntegerTensorCannotHoldAMean) {
  for (const int count : {1, 3}) {
    Dict dict{{"hits", tensor_of(DType::i64, {count}, {1})}};
    EXPECT_ALL_FAIL(world().all_reduce_in_place(dict, {.op = Op::mean}), Errc::invalid_argument, ranks_from(0), "hits",
                    "mean");
  }
}

TEST(InPlace, AResultMustFitTheTensorsDtype) {
  NEEDS_RANKS(2);
  for (const int count : {1, 3, 10000}) {
    Dict dict{{"hits", tensor_of(DType::u8, {count}, {1})}};
    dict["hits"].as<Tensor>().data<std::uint8_t>().back() = 200;
    EXPECT_ALL_FAIL(world().all_reduce_in_place(dict), Errc::overflow, ranks_from(0), "hits");
  }
}

TEST(InPlace, OverflowInOneRanksNarrowTensorIsAnErrorOnAll) {
  NEEDS_RANKS(2);
  Dict dict{{"hits", tensor_of(is_last() ? DType::i8 : DType::i64, {}, {100})}};
  EXPECT_ALL_FAIL(world().all_reduce_in_place(dict), Errc::overflow, ranks_from(0), "hits");
}

TEST(InPlace, AnyAndAllWriteZeroOrOne) {
  Dict dict{{"any", tensor_of(DType::f32, {2}, {is_last() ? 5.0L : 0, 0})},
            {"all", tensor_of(DType::i16, {2}, {7, 0})}};
  world().all_reduce_in_place(dict, {.op = Op::any, .rules = {{"all", Op::all}}});
  EXPECT_IDENTICAL(dict,
                   Dict{{"any", tensor_of(DType::f32, {2}, {1, 0})}, {"all", tensor_of(DType::i16, {2}, {1, 0})}});
}

TEST(InPlace, ARankWhoseValueIsSkippedStillGetsTheResult) {
  NEEDS_RANKS(2);
  Dict dict{{"w", tensor_of(DType::f32, {3000}, {is_last() ? kNan : 2})}};
  const Contributions who = world().all_reduce_in_place(dict, {.op = Op::mean, .non_finite = NonFinite::skip});
  EXPECT_IDENTICAL(dict["w"], tensor_of(DType::f32, {3000}, {2}));
  EXPECT_EQ(who.count("w"), size() - 1);
}

TEST(InPlace, TheSourceOfANanIsNamedThoughItIsOverwritten) {
  Dict dict{{"w", tensor_of(DType::f32, {3000}, {1, is_last() ? kInf : 2})}};
  EXPECT_EQ(world().all_reduce_in_place(dict).non_finite_ranks("w"), Ranks{last_rank()});
}

TEST(InPlace, AValueThatNobodyContributedToIsLeftAlone) {
  const auto make = [] { return Dict{{"w", Tensor::from({rank() + 0.5, 1.0})}, {"x", rank()}}; };
  Dict dict = make();
  EXPECT_EQ(world().all_reduce_in_place(dict, {.op = Op::mean, .weight = 0}).count("w"), 0);
  EXPECT_IDENTICAL(dict, make());
}

TEST(InPlace, ARecoverableErrorWritesNothing) {
  NEEDS_RANKS(2);
  const auto make = [](int rows, double tail) {
    return Dict{{"x", 1}, {"w", tensor_of(DType::f32, {3000}, {1})}, {"tail", tensor_of(DType::f32, {rows}, {tail})}};
  };
  Dict ragged = make(is_last() ? 3 : 2, 1), spoiled = make(2, is_last() ? kInf : 1);
  EXPECT_ALL_FAIL(world().all_reduce_in_place(ragged), Errc::schema_mismatch, Ranks{last_rank()}, "tail");
  EXPECT_IDENTICAL(ragged, make(is_last() ? 3 : 2, 1));
  EXPECT_ALL_FAIL(world().all_reduce_in_place(spoiled, {.non_finite = NonFinite::error}), Errc::non_finite,
                  Ranks{last_rank()}, "tail");
  EXPECT_IDENTICAL(spoiled, make(2, is_last() ? kInf : 1));
}

}  // namespace
}  // namespace dictcomm::test
