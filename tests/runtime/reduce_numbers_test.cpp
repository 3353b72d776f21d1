// all_reduce: types, rounding, overflow and values that are not finite.
#include <bit>
#include <cstdint>
#include <limits>

#include "tests/runtime/world.hpp"

namespace dictcomm::test {
namespace {

constexpr std::int64_t kMax = std::numeric_limits<std::int64_t>::max();
constexpr std::int64_t kMin = std::numeric_limits<std::int64_t>::min();

// Reduces one key, which the ranks past the end of `values` lack.
Value reduce(Op op, const List& values) {
  const Dict dict = rank() < std::ssize(values) ? Dict{{"hits", values[rank()]}} : Dict{};
  return world().all_reduce(dict, {.op = op}).values.at("hits");
}

Tensor single(DType dtype, Exact value) { return tensor_of(dtype, {}, {value}); }
Tensor several(DType dtype, Exact value) { return tensor_of(dtype, {37}, {value}); }

TEST(ReduceSingles, ScalarsAndOneElementTensorsMix) {
  NEEDS_RANKS(3);
  EXPECT_IDENTICAL(reduce(Op::sum, {single(DType::f32, 0), 5.0, tensor_of(DType::i64, {1}, {2})}),
                   tensor_of(DType::f64, {1}, {7}));
  EXPECT_IDENTICAL(reduce(Op::sum, {true, 2, 0.5}), 3.5);
  EXPECT_IDENTICAL(reduce(Op::sum, {true, true, false}), 2);
  EXPECT_IDENTICAL(reduce(Op::max, {true, false, 0}), 1);
}

TEST(ReduceSingles, TypesPromote) {
  NEEDS_RANKS(2);
  using enum DType;
  const DType table[][3] = {{boolean, u8, u8}, {u8, i8, i16},    {u16, i32, i32},         {u32, i8, i64},
                            {u64, i8, i64},    {u8, u64, u64},   {i64, f16, f16},         {f16, bf16, f32},
                            {f32, f64, f64},   {bf16, f32, f32}, {f8_e4m3, f8_e5m2, f16}, {f8_e5m2, bf16, bf16}};
  for (const auto& [a, b, promoted] : table) {
    EXPECT_IDENTICAL(reduce(Op::max, {single(a, 1), single(b, 3)}), single(promoted, 3));
    EXPECT_IDENTICAL(reduce(Op::max, {single(b, 3), single(a, 1)}), single(promoted, 3));
  }
}

TEST(ReduceSingles, TheyAccumulateWideAndRoundOnce) {
  NEEDS_RANKS(3);
  using enum DType;
  EXPECT_IDENTICAL(reduce(Op::sum, {single(f32, 1 << 24), single(f32, 1), single(f32, 1)}), single(f32, (1 << 24) + 2));
  // By way of f32, the smallest term would vanish and the tie would round down to 256.
  EXPECT_IDENTICAL(reduce(Op::sum, {single(bf16, 256), single(bf16, 1), single(bf16, 0x1p-30)}), single(bf16, 258));
}

TEST(ReduceTensors, EveryDtypeIsSummed) {
  Dict dict, expected;
  for (const Format& format : formats()) {
    dict[name(format.dtype)] = tensor_of(format.dtype, {3, 5}, {1, 0, rank() == 0 ? 1.0L : 0});
    expected[name(format.dtype)] =
        tensor_of(format.floating() ? format.dtype : DType::i64, {3, 5}, {static_cast<Exact>(size()), 0, 1});
  }
  EXPECT_IDENTICAL(world().all_reduce(dict).values, expected);
}

TEST(ReduceTensors, ShapesAndDtypesMustMatch) {
  NEEDS_RANKS(2);
  const auto odd_one_out = [](const Value& odd) {
    return Dict{{"loss", 1.0}, {"h", is_last() ? odd : tensor_of(DType::f32, {30, 8}, {1})}};
  };
  const Ranks odd{last_rank()};
  const std::string side = "rank " + std::to_string(last_rank());
  EXPECT_ALL_FAIL(world().all_reduce(odd_one_out(tensor_of(DType::f32, {60, 8}, {1}))), Errc::schema_mismatch, odd,
                  "\"h\"", "f32[30,8]", "f32[60,8]", side);
  EXPECT_ALL_FAIL(world().all_reduce(odd_one_out(tensor_of(DType::bf16, {30, 8}, {1}))), Errc::schema_mismatch, odd,
                  "\"h\"", "f32[30,8]", "bf16[30,8]", side);
  EXPECT_ALL_FAIL(world().all_reduce(odd_one_out(tensor_of(DType::f32, {8, 30}, {1}))), Errc::schema_mismatch, odd,
                  "f32[8,30]");
  EXPECT_ALL_FAIL(world().all_reduce(odd_one_out(1.0)), Errc::schema_mismatch, odd, "f32[30,8]");
}

TEST(ReduceTensors, AMismatchIsFoundAmongShapesSeenBefore) {
  NEEDS_RANKS(3);
  const auto rows = [](int count) { return Dict{{"h", tensor_of(DType::f32, {count, 2}, {1})}}; };
  for (const int count : {3, 4, 3}) {
    EXPECT_IDENTICAL(world().all_reduce(rows(count), {.op = Op::mean}).values, rows(count));
  }
  EXPECT_ALL_FAIL(world().all_reduce(rows(rank() == 0 ? 4 : 3), {.op = Op::mean}), Errc::schema_mismatch, Ranks{0},
                  "f32[4,2]", "f32[3,2]");
}

TEST(ReduceTensors, StridesMayDiffer) {
  const float rows[] = {1, 2, 3, 4, 5, 6}, columns[] = {1, 4, 2, 5, 3, 6}, one = 1;
  const Dict dict{{"m", rank() % 2 == 0 ? Tensor::view(columns, DType::f32, {2, 3}, {1, 2})
                                        : Tensor::view(rows, DType::f32, {2, 3})},
                  {"repeated", Tensor::view(&one, DType::f32, {4}, {0})}};
  EXPECT_IDENTICAL(
      world().all_reduce(dict, {.op = Op::mean}).values,
      Dict{{"m", tensor_of(DType::f32, {2, 3}, {1, 2, 3, 4, 5, 6})}, {"repeated", tensor_of(DType::f32, {4}, {1})}});
}

TEST(ReduceTensors, ATensorWithoutElementsKeepsItsShape) {
  const Dict dict{{"none", Tensor::empty(DType::f32, {0, 4})}};
  EXPECT_IDENTICAL(world().all_reduce(dict).values, dict);
}

TEST(ReduceTensors, InputsAreNeitherChangedNorShared) {
  for (const int count : {1, 5, 3000}) {
    const Tensor input = tensor_of(DType::f32, {count}, {2});
    const Tensor output = reduce(Op::sum, {input}).as<Tensor>();
    EXPECT_IDENTICAL(output, input);
    for (float& element : output.data<float>()) element = -1;
    EXPECT_IDENTICAL(world().all_reduce({{"t", input}}).values.at("t"),
                     tensor_of(DType::f32, {count}, {2.0L * size()}));
    EXPECT_IDENTICAL(input, tensor_of(DType::f32, {count}, {2}));
  }
}

TEST(ReduceTensors, ComplexNumbersMultiplyButHaveNoOrder) {
  NEEDS_RANKS(2);
  EXPECT_IDENTICAL(reduce(Op::product, {tensor_of(DType::c64, {2}, {1, 2}), tensor_of(DType::c64, {2}, {3, 4})}),
                   tensor_of(DType::c64, {2}, {-5, 10}));
  EXPECT_ALL_FAIL(reduce(Op::max, {tensor_of(DType::c128, {1}, {1, 2})}), Errc::invalid_argument, Ranks{0}, "hits",
                  "max");
}

TEST(ReduceIntegers, AMeanIsADouble) {
  NEEDS_RANKS(2);
  EXPECT_IDENTICAL(reduce(Op::mean, {2, 1}), 1.5);
  EXPECT_IDENTICAL(reduce(Op::mean, {several(DType::u8, 255), several(DType::u8, 254)}), several(DType::f64, 254.5));
  EXPECT_IDENTICAL(reduce(Op::mean, {kMax, kMax}), 0x1p63);
  EXPECT_IDENTICAL(reduce(Op::mean, {kMax, kMin}), -0.5);
}

TEST(ReduceIntegers, TheyAreExactAndWiden) {
  NEEDS_RANKS(2);
  using enum DType;
  EXPECT_IDENTICAL(reduce(Op::sum, {kMax - 2, 1}), kMax - 1);
  EXPECT_IDENTICAL(reduce(Op::sum, {several(u8, 200), several(u8, 200)}), several(i64, 400));
  EXPECT_IDENTICAL(reduce(Op::product, {several(i8, -128), several(i8, 127)}), several(i64, -16256));
  EXPECT_IDENTICAL(reduce(Op::product, {kMin / 2, 2}), kMin);
  EXPECT_IDENTICAL(reduce(Op::max, {several(u64, UINT64_MAX), several(u64, 1)}), several(u64, UINT64_MAX));
  EXPECT_IDENTICAL(reduce(Op::min, {single(u64, UINT64_MAX), -1}), single(i64, -1));
}

TEST(ReduceIntegers, OnlyTheFinalValueMustFit) {
  NEEDS_RANKS(3);
  using enum DType;
  EXPECT_IDENTICAL(reduce(Op::sum, {kMax, kMax, kMin}), kMax - 1);
  EXPECT_IDENTICAL(reduce(Op::sum, {several(i64, kMax), several(i64, 5), several(i64, -6)}), several(i64, kMax - 1));
  EXPECT_IDENTICAL(reduce(Op::product, {kMax, kMax, 0}), 0);
  EXPECT_IDENTICAL(reduce(Op::product, {kMin, -1, -1}), kMin);
  EXPECT_IDENTICAL(reduce(Op::product, {several(u64, UINT64_MAX), several(u64, UINT64_MAX), several(u64, 0)}),
                   several(i64, 0));
}

TEST(ReduceIntegers, OverflowIsAnErrorOnEveryRank) {
  NEEDS_RANKS(2);
  const Ranks holders{0, 1};
  EXPECT_ALL_FAIL(reduce(Op::sum, {kMax, 1}), Errc::overflow, holders, "hits");
  EXPECT_ALL_FAIL(reduce(Op::product, {kMin, -1}), Errc::overflow, holders, "hits");
  EXPECT_ALL_FAIL(reduce(Op::sum, {several(DType::u64, UINT64_MAX)}), Errc::overflow, Ranks{0}, "hits");
  EXPECT_ALL_FAIL(reduce(Op::max, {single(DType::u64, UINT64_MAX), -1}), Errc::overflow, holders, "hits");

  // Large enough to be shared out, so that one rank alone sees the element at fault.
  const Tensor counts = tensor_of(DType::i64, {2000}, {1});
  counts.data<std::int64_t>().back() = kMax;
  EXPECT_ALL_FAIL(reduce(Op::sum, {counts, counts}), Errc::overflow, holders, "hits");
}

TEST(ReduceIntegers, AnyAndAllGiveBooleans) {
  NEEDS_RANKS(2);
  const List flags{tensor_of(DType::f32, {3}, {0.5, -0.0, 0}), tensor_of(DType::f32, {3}, {-2, 0, 1})};
  EXPECT_IDENTICAL(reduce(Op::any, flags), tensor_of(DType::boolean, {3}, {1, 0, 1}));
  EXPECT_IDENTICAL(reduce(Op::all, flags), tensor_of(DType::boolean, {3}, {1, 0, 0}));
  EXPECT_IDENTICAL(reduce(Op::all, {256, 0.5}), true);
}

TEST(ReduceFloats, NarrowTypesAccumulateInF32) {
  NEEDS_RANKS(3);
  using enum DType;
  EXPECT_IDENTICAL(reduce(Op::sum, {several(bf16, 256), several(bf16, 1), several(bf16, 1)}), several(bf16, 258));
  EXPECT_IDENTICAL(reduce(Op::mean, List(3, several(f16, 60000))), several(f16, 60000));
}

TEST(ReduceFloats, RanksAreAddedInPairs) {
  NEEDS_RANKS(4);
  // Adding from left to right would lose both ones.
  EXPECT_IDENTICAL(reduce(Op::sum, {0x1p53, 0.0, 1.0, 1.0}), 0x1p53 + 2);
  EXPECT_IDENTICAL(reduce(Op::sum, {nullptr, 0x1p53, 1.0, 1.0}), 0x1p53 + 2);
}

TEST(ReduceFloats, SubnormalsAndSignedZerosSurvive) {
  NEEDS_RANKS(2);
  using enum DType;
  EXPECT_IDENTICAL(reduce(Op::sum, List(2, several(f32, 0x1p-149))), several(f32, 0x1p-148));
  EXPECT_IDENTICAL(reduce(Op::sum, List(2, several(bf16, 0x1p-133))), several(bf16, 0x1p-132));
  EXPECT_IDENTICAL(reduce(Op::sum, {-0.0, -0.0}), -0.0);
  for (const double zero : {0.0, -0.0}) {
    EXPECT_IDENTICAL(reduce(Op::min, {zero, -zero}), -0.0);
    EXPECT_IDENTICAL(reduce(Op::max, {several(f32, zero), several(f32, -zero)}), several(f32, 0.0));
  }
}

TEST(ReduceFloats, EveryNanComesOutTheSame) {
  const auto odd = std::bit_cast<float>(0xffc01234U);
  EXPECT_IDENTICAL(reduce(Op::sum, {Tensor::from({odd, 1.0F})}), tensor_of(DType::f32, {2}, {kNan, 1}));
  EXPECT_IDENTICAL(reduce(Op::max, {static_cast<double>(odd)}), kNan);
}

TEST(ReduceNonFinite, MinAndMaxPropagateANanFromAnyRank) {
  for (int source = 0; source < size(); ++source) {
    const double x = rank() == source ? kNan : rank() + 2;
    const Reduced result = world().all_reduce({{"min", x}, {"max", several(DType::f32, x)}},
                                              {.op = Op::min, .rules = {{.key = "max", .op = Op::max}}});
    EXPECT_IDENTICAL(result.values, Dict{{"min", kNan}, {"max", several(DType::f32, kNan)}});
    EXPECT_EQ(result.non_finite_ranks("min"), Ranks{source});
    EXPECT_EQ(result.non_finite_ranks("max"), Ranks{source});
  }
}

TEST(ReduceNonFinite, TheSourceIsNamedOrLeftOut) {
  NEEDS_RANKS(2);
  const int source = size() * 5 / 8;
  for (const int count : {1, 3000}) {
    const Tensor good = tensor_of(DType::f32, {count}, {2}), bad = tensor_of(DType::f32, {count}, {2});
    bad.data<float>().back() = static_cast<float>(kNan);
    const Dict dict{{"loss", rank() == source ? bad : good}, {"acc", 1.0}};

    const Reduced spoiled = world().all_reduce(dict, {.op = Op::mean});
    EXPECT_IDENTICAL(spoiled.values.at("loss"), bad);
    EXPECT_EQ(spoiled.non_finite_ranks("loss"), Ranks{source});
    EXPECT_EQ(spoiled.non_finite_ranks("acc"), Ranks{});

    for (const ReduceOptions& options : {ReduceOptions{.op = Op::mean, .non_finite = NonFinite::skip},
                                         ReduceOptions{.op = Op::mean, .weight = rank() == source ? 0 : 1}}) {
      const Reduced mended = world().all_reduce(dict, options);
      EXPECT_IDENTICAL(mended.values.at("loss"), good);
      EXPECT_EQ(mended.count("loss"), size() - 1);
      EXPECT_EQ(mended.non_finite_ranks("loss"), Ranks{});
    }
    EXPECT_ALL_FAIL(world().all_reduce(dict, {.non_finite = NonFinite::error}), Errc::non_finite, Ranks{source}, "loss",
                    "rank " + std::to_string(source));
    EXPECT_ALL_FAIL(world().all_reduce(dict, {.missing = Missing::error, .non_finite = NonFinite::skip}),
                    Errc::missing_key, Ranks{source}, "loss");
  }
}

TEST(ReduceNonFinite, OnlySourcesOfTheResultAreNamed) {
  NEEDS_RANKS(2);
  const Reduced result = world().all_reduce(
      mine({{{"low", kInf}, {"huge", 1e308}, {"both", kInf}}, {{"low", 1.0}, {"huge", 1e308}, {"both", -kInf}}}),
      {.rules = {{.key = "low", .op = Op::min}}});
  EXPECT_IDENTICAL(result.values, Dict{{"low", 1.0}, {"huge", kInf}, {"both", kNan}});
  EXPECT_EQ(result.non_finite_ranks("low"), Ranks{});
  EXPECT_EQ(result.non_finite_ranks("huge"), Ranks{});
  EXPECT_EQ(result.non_finite_ranks("both"), (Ranks{0, 1}));
}

TEST(ReduceBits, IntegersAndBoolsKeepTheirType) {
  NEEDS_RANKS(2);
  EXPECT_IDENTICAL(reduce(Op::bit_and, {0b1100, 0b1010}), 0b1000);
  EXPECT_IDENTICAL(reduce(Op::bit_or, {0b1100, kMin}), kMin + 0b1100);
  EXPECT_IDENTICAL(reduce(Op::bit_xor, {-1, 5}), -6);
  EXPECT_IDENTICAL(reduce(Op::bit_xor, {true, true}), false);
  EXPECT_IDENTICAL(reduce(Op::bit_and, {single(DType::u8, 0xf0), single(DType::i8, -1)}), single(DType::i16, 0xf0));
  EXPECT_IDENTICAL(reduce(Op::bit_or, {several(DType::u64, 0x1p63L), several(DType::u64, 1)}),
                   several(DType::u64, 0x1p63L + 1));
  EXPECT_IDENTICAL(reduce(Op::bit_and, {several(DType::i8, -2), several(DType::i8, -3)}), several(DType::i8, -4));
}

TEST(ReduceBits, FloatsAreRefused) {
  for (const Value& value : List{0.5, single(DType::f32, 1), several(DType::bf16, 1)}) {
    EXPECT_ALL_FAIL(world().all_reduce({{"mask", is_last() ? value : Value()}}, {.op = Op::bit_or}),
                    Errc::invalid_argument, Ranks{last_rank()}, R"("mask")", "bit_or takes only integers and bools");
  }
}

}  // namespace
}  // namespace dictcomm::test
