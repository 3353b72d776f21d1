#include <algorithm>
#include <cstdio>

#include "tests/device/device_world.hpp"
#include "tests/runtime/reference.hpp"
#include "tests/support/random_values.hpp"

namespace dictcomm::test {
namespace {

constexpr int kLarge = 5003;  // floats: too many for an eager message, and no multiple of anything
constexpr int kCounts[] = {1, 6, kLarge};

Tensor filled(int count, Exact value, DType dtype = DType::f32) { return tensor_of(dtype, {count}, {value}); }

TEST_P(OnEveryRoute, DataTakesThePathThatItShould) {
  NEEDS_RANKS(2);
  constexpr int kCount = 100'000;
  const bool direct = GetParam().path != DevicePath::staged && can_go_direct();
  const Dict dict{{"x", on_device(ramp(kCount, rank()))}};
  (void)comm().all_gather(dict);  // probes
  const Stats before = comm().stats();
  const std::vector<Dict> all = comm().all_gather(dict);
  for (const int other : ranks_from(0)) EXPECT_ON_DEVICE(all.at(other), Dict{{"x", ramp(kCount, other)}});

  const Stats after = comm().stats();
  // A neighbour reads staged chunks where they lie, and is sent only word of them.
  EXPECT_EQ(after.bytes_sent - before.bytes_sent >= kCount * sizeof(float), direct || GetParam().name == "Tcp");
  ASSERT_EQ(std::ssize(after.device_paths), size());
  for (const int peer : ranks_from(0)) {
    const std::string& path = after.device_paths[peer];
    EXPECT_TRUE(path.starts_with(peer == rank() ? "self" : direct ? "direct (" : "staged: ")) << path;
  }
  if (rank() == 0) std::printf("Route %s: %s\n", GetParam().name.c_str(), after.device_paths[1].c_str());
}

TEST_P(OnEveryRoute, GatheredLossesArriveWholeAtAnySize) {
  const Key key = "train-losses/mean/pos_l2";
  const auto make = [](DType dtype, int count, int of_rank) { return Random(of_rank).tensor(dtype, {count}); };
  for (const auto& [dtype, count] :
       {std::pair{DType::f32, 5}, {DType::u8, 255}, {DType::u8, 256}, {DType::u8, 65536}}) {
    std::vector<Dict> expected;
    for (const int other : ranks_from(0)) expected.push_back({{key, make(dtype, count, other)}});
    EXPECT_ON_DEVICE(concat(comm().all_gather(on_device(expected[rank()]))), concat(expected));
  }
}

TEST_P(OnEveryRoute, TensorsArriveOnTheReceiversDeviceAndNoOtherIsTouched) {
  const Dict dict{{"x", on_device(ramp(kLarge, rank()))}};
  auto before = on_stand_in() ? counts() : stand_in::Counts();
  const std::vector<Dict> all = comm().all_gather(dict);
  for (const int other : ranks_from(0)) EXPECT_ON_DEVICE(all.at(other), Dict{{"x", ramp(kLarge, other)}});
  EXPECT_ON_DEVICE(comm().all_reduce(dict).values, Dict{{"x", ramp_sum(kLarge)}});
  if (!on_stand_in()) return;
  const stand_in::Counts after = counts();
  const int own = own_device().index();
  EXPECT_EQ(after.contexts[own], 1);
  EXPECT_EQ(after.contexts, before.contexts);
  before.calls[own] = after.calls[own];
  EXPECT_EQ(after.calls, before.calls);
}

/// A part that tells its sender and its receiver, and is of no size for some.
Dict part(int from, int to) { return {{"x", ramp((from + to) % 3 * kLarge, from, to)}, {"y", ramp(3, from, to)}}; }

TEST_P(OnEveryRoute, PersonalPartsArriveOnTheirReceiversDevices) {
  std::vector<Dict> parts;
  for (const int to : ranks_from(0)) parts.push_back(on_device(part(rank(), to)));
  EXPECT_ON_DEVICE(comm().scatter(parts, last_rank()), part(last_rank(), rank()));
  const std::vector<Dict> received = comm().all_to_all(parts);
  for (const int from : ranks_from(0)) EXPECT_ON_DEVICE(received.at(from), part(from, rank()));
  int taken = 0;
  comm().gather_each(parts[0], 0, [&taken](int from, const Dict& dict) {
    EXPECT_ON_DEVICE(dict, part(from, 0));
    ++taken;
  });
  EXPECT_EQ(taken, rank() == 0 ? size() : 0);
}

TEST_P(OnEveryRoute, ASendInvolvesTheDevicesOfTwoRanksAlone) {
  NEEDS_RANKS(2);
  Group fresh(GetParam().variables, {.device_path = GetParam().path});
  const int sender = last_rank(), receiver = sender - 1;
  const Dict dict{{"x", ramp(100'000, sender)}};
  if (rank() == sender) {
    for (int message = 0; message < 2; ++message) fresh.comm.send(on_device(dict), receiver);
    const bool direct = GetParam().path != DevicePath::staged && can_go_direct();
    EXPECT_TRUE(fresh.comm.stats().device_paths.at(receiver).starts_with(direct ? "direct (" : "staged: "));
  } else if (rank() == receiver) {
    EXPECT_ON_DEVICE(fresh.comm.recv(sender), dict);
    EXPECT_IDENTICAL(fresh.comm.recv(sender, {.place = Place::host}), dict);
  }
  fresh.comm.barrier();
  EXPECT_EQ(fresh.warnings, std::vector<std::string>());
}

TEST_P(OnEveryRoute, ABroadcastInPlaceWritesWhereverEachRanksTensorLies) {
  const auto make = [](int of_rank) {
    Random random(of_rank);
    Dict dict;
    for (int i = 0; i < 8; ++i) dict[i] = random.tensor(i < 4 ? DType::bf16 : DType::f64, {3, i < 4 ? 5 : 701});
    return dict;
  };
  Dict dict = make(rank());
  for (auto& [key, value] : dict) {
    if ((key.integer() >> (rank() == 0 ? 0 : 1) & 1) != 0) value = on_device(value.as<Tensor>());
  }
  const Dict same_storage = dict;
  comm().broadcast_in_place(dict, 0);
  EXPECT_IDENTICAL(on_host(same_storage), make(0));
}

TEST_P(OnEveryRoute, AJoinedRankFollowsAReductionOnDevices) {
  NEEDS_RANKS(2);
  if (!is_last()) {
    Dict dict{{"x", on_device(filled(kLarge, 2))}};
    comm().all_reduce_in_place(dict);
    EXPECT_ON_DEVICE(dict, Dict{{"x", filled(kLarge, 2 * last_rank())}});
  }
  comm().join();
}

/// Every kind of value, with tensors of every dtype and layout. Those under "device" are to go there.
Dict mixture(int of_rank) {
  Random random(77 + of_rank);
  Dict device = random.dict();
  for (const Format& format : formats()) device[static_cast<int>(format.dtype)] = random.tensor(format.dtype, {3, 5});
  device["empty"] = Tensor::empty(DType::f32, {0, 4});
  device["uneven"] = ramp(1 + (of_rank + 1) % 3 * kLarge, of_rank);
  device["nested"] = Value::tagged("tuple", List{random.tensor(DType::f16, {}), "text"});
  return {{"host", random.dict()}, {"device", device}, {"large", ramp(4 * kLarge, of_rank)}};
}

Dict placed_mixture() {
  Dict dict = mixture(rank());
  dict["device"] = on_device(dict["device"].as<Dict>());
  return dict;
}

void expect_mixture(const Dict& dict, int of_rank, Place place) {
  EXPECT_IDENTICAL(on_host(dict), mixture(of_rank));
  EXPECT_TRUE(lies_on(dict.at("device"), place == Place::host ? Device() : own_device()));
  EXPECT_TRUE(lies_on(List{dict.at("host"), dict.at("large")}, place == Place::device ? own_device() : Device()));
}

TEST_P(OnEveryRoute, AllGatherKeepsEveryValueAndPlacesItAsAsked) {
  const Dict dict = placed_mixture();
  for (const Place place : {Place::as_sent, Place::host, Place::device}) {
    const std::vector<Dict> all = comm().all_gather(dict, {.place = place});
    for (const int other : ranks_from(0)) expect_mixture(all.at(other), other, place);
  }
  expect_mixture(dict, rank(), Place::as_sent);
}

TEST_P(OnEveryRoute, GatherBroadcastAndAgreeTakeDeviceTensors) {
  const Dict dict = placed_mixture();
  const std::vector<Dict> all = comm().gather(dict, last_rank());
  EXPECT_EQ(std::ssize(all), is_last() ? size() : 0);
  for (int other = 0; other < std::ssize(all); ++other) expect_mixture(all[other], other, Place::as_sent);
  expect_mixture(comm().broadcast(dict, last_rank()), last_rank(), Place::as_sent);
  EXPECT_EQ(comm().agree(dict).holders({"device", "empty"}), ranks_from(0));
}

TEST_P(OnEveryRoute, EmptyTensorsAloneStayOnTheDevice) {
  const Dict host{{"boxes", Tensor::empty(DType::f32, {0, 4})}};
  Dict dict = on_device(host);
  EXPECT_ON_DEVICE(comm().all_gather(dict).back(), host);
  EXPECT_ON_DEVICE(comm().all_reduce(dict).values, host);
  comm().all_reduce_in_place(dict);
  EXPECT_ON_DEVICE(dict, host);
}

TEST_P(OnEveryRoute, InPlaceKeepsStorageAndLeavesTheGapsAlone) {
  for (const int count : kCounts) {
    const Tensor storage = on_device(tensor_of(DType::f32, {count, 2}, {-5, static_cast<Exact>(rank())}));
    float* last = static_cast<float*>(storage.raw_data()) + 2 * count - 1;
    const Tensor plain = on_device(ramp(count, rank())), host = ramp(count, rank());
    Dict dict{{"backwards", Tensor::view(last, DType::f32, {count}, {-2}, own_device())},
              {"plain", plain},
              {"host", host},
              {"seen", 1}};
    comm().all_reduce_in_place(dict, {.rules = {{"backwards", Op::max}}});
    EXPECT_ON_DEVICE(storage, tensor_of(DType::f32, {count, 2}, {-5, static_cast<Exact>(last_rank())}));
    EXPECT_ON_DEVICE(plain, ramp_sum(count));
    EXPECT_IDENTICAL(host, ramp_sum(count));
    EXPECT_IDENTICAL(dict["seen"], size());
  }
}

TEST_P(OnEveryRoute, TiedWeightsAreReducedOnce) {
  for (const int count : kCounts) {
    const Tensor tied = on_device(ramp(count, rank()));
    Dict dict{{"embed", tied}, {"unembed", Tensor::view(tied.raw_data(), DType::f32, {count}, {}, own_device())}};
    EXPECT_EQ(comm().all_reduce_in_place(dict).count("unembed"), size());
    EXPECT_ON_DEVICE(dict, Dict{{"embed", ramp_sum(count)}, {"unembed", ramp_sum(count)}});
  }
}

TEST_P(OnEveryRoute, AKeyThatOneRankHoldsReachesEveryDevice) {
  for (const int count : kCounts) {
    const Dict host{{"head", filled(count, 6 * size())}};
    Dict dict = is_last() ? on_device(host) : Dict();
    const Reduced skipped = comm().all_reduce(dict, {.op = Op::mean});
    EXPECT_ON_DEVICE(skipped.values, host);
    EXPECT_EQ(skipped.count("head"), 1);
    comm().all_reduce_in_place(dict, {.op = Op::mean, .missing = Missing::zero});
    EXPECT_ON_DEVICE(dict, Dict{{"head", filled(count, 6)}});
  }
}

TEST_P(OnEveryRoute, ANonFiniteElementIsTracedSkippedOrRefused) {
  for (const int count : kCounts) {
    const Tensor host = filled(count, 2), spoiled = filled(count, 2);
    set_component(spoiled, count - 1, kNan);
    const Dict dict{{"loss", on_device(is_last() ? spoiled : host)}};
    const Reduced traced = comm().all_reduce(dict, {.op = Op::mean});
    EXPECT_ON_DEVICE(traced.values.at("loss"), spoiled);
    EXPECT_EQ(traced.non_finite_ranks("loss"), Ranks{last_rank()});
    EXPECT_ALL_FAIL(comm().all_reduce(dict, {.non_finite = NonFinite::error}), Errc::non_finite, Ranks{last_rank()},
                    "loss");
    if (size() == 1) continue;
    EXPECT_ON_DEVICE(comm().all_reduce(dict, {.op = Op::mean, .non_finite = NonFinite::skip}).values.at("loss"), host);
    EXPECT_ON_DEVICE(comm().all_reduce(dict, {.op = Op::mean, .weight = is_last() ? 0 : 3}).values.at("loss"), host);
  }
}

TEST_P(OnEveryRoute, OverflowInOneElementFailsOnAllRanks) {
  NEEDS_RANKS(2);
  for (const int count : kCounts) {
    const Tensor wide = filled(count, 1, DType::i64), narrow = filled(count, 1, DType::i8);
    set_component(wide, count - 1, INT64_MAX);
    set_component(narrow, 0, 100);
    EXPECT_ALL_FAIL(comm().all_reduce({{"n", on_device(wide)}}), Errc::overflow, ranks_from(0), "n");
    Dict dict{{"n", on_device(narrow)}};
    EXPECT_ALL_FAIL(comm().all_reduce_in_place(dict), Errc::overflow, ranks_from(0), "n");
  }
}

TEST_P(OnEveryRoute, AHostTensorOnOneRankMeetsDeviceTensorsOnTheOthers) {
  for (const int count : kCounts) {
    const Tensor tensor = is_last() ? ramp(count, rank()) : on_device(ramp(count, rank()));
    Dict dict{{"mixed", tensor}, {"device", on_device(ramp(kLarge, rank()))}};
    const Dict expected{{"mixed", ramp_sum(count)}, {"device", ramp_sum(kLarge)}};
    const Dict sum = comm().all_reduce(dict).values;
    EXPECT_IDENTICAL(on_host(sum), expected);
    EXPECT_TRUE(lies_on(sum.at("mixed"), tensor.device()));
    comm().all_reduce_in_place(dict);
    EXPECT_IDENTICAL(on_host(Dict{{"mixed", tensor}, {"device", dict["device"]}}), expected);
  }
}

// Any bits make mostly huge sums, so most floats are redrawn from the ends of their range or from near 1.
Tensor draw(Random& random, const Format& format, const Shape& shape, Op op, bool finite) {
  Tensor tensor = random.tensor(format.dtype, shape);
  for (std::size_t i = 0, count = component_count(tensor); i < count; ++i) {
    std::byte* bytes = component_address(tensor, i);
    if (!format.floating()) {
      if (format.family != Family::boolean && (op == Op::sum || op == Op::product))
        set_component(tensor, i, random.below(4) - (format.family == Family::signed_integer ? 2 : 0));
    } else if (random.one_in(6)) {
      set_component(tensor, i, finite ? -0.0 : random.one_of({0.0, -0.0, -0.0, kNan, kInf, -kInf}));
    } else if (random.one_in(4)) {
      bytes[format.bytes - 1] &= std::byte(format.bytes == 1 ? 0x83 : 0x80);  // tiny, and often subnormal
      if (format.bytes == 8) bytes[6] &= std::byte{0x0f};
    } else if (finite || !random.one_in(8)) {
      set_component(tensor, i, (random.below(2'000'001) - 1'000'000) / 3e5L);
    }
  }
  return tensor;
}

/// One tensor of each dtype. Over ten seeds in a row, each dtype meets each operation.
RankInput draw_input(int seed, int of_rank, bool in_place) {
  Random shared(seed), own(seed * 100 + of_rank + 1);
  RankInput input;
  input.options.weight = shared.one_in(2) ? 1 : own.one_of({of_rank == 0 ? 2 : 0.0, 0.1, 3.0});
  input.options.missing = shared.one_of({Missing::skip, Missing::zero});
  input.options.non_finite = !in_place && shared.one_in(4) ? NonFinite::skip : NonFinite::propagate;
  for (const Format& format : formats()) {
    const int key = static_cast<int>(format.dtype);
    auto op = static_cast<Op>((seed + key) % 10);
    if (format.floating() && op >= Op::bit_and) op = Op::mean;
    if (format.family == Family::complex && op != Op::product) op = op == Op::sum ? Op::sum : Op::mean;
    if (in_place && !format.floating() && (op == Op::mean || format.family == Family::boolean)) op = Op::max;
    const Shape shape = shared.one_of<Shape>({{}, {3}, {7, 9}, {150}, {11, 3, 5}, {2, 2, 2, 2, 2, 2, 2, 2}});
    const Tensor tensor = draw(own, format, shape, op, own.one_in(2));
    if (in_place || !own.one_in(6)) input.dict[key] = tensor;
    input.options.rules.push_back({Key(key), op});
  }
  input.dict["large"] = draw(own, format_of(shared.one_of({DType::f32, DType::f64})), {2100}, Op::sum, own.one_in(2));
  return input;
}

void check_seeds(Communicator& comm, int first, bool in_place) {
  for (int seed = first; seed < first + 10; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    std::vector<RankInput> inputs;
    for (const int other : ranks_from(0)) inputs.push_back(draw_input(seed, other, in_place));
    const Dict serial = reference_reduce(inputs, in_place);
    auto& [host, options] = inputs[rank()];
    std::erase_if(options.rules, [&inputs](const KeyRule& rule) {  // one for a key that no rank has would warn
      return std::ranges::none_of(inputs,
                                  [&rule](const RankInput& in) { return in.dict.contains(rule.key.keys()[0]); });
    });
    Dict device = on_device(host);
    const auto reduce = [&, &given = options](Dict& dict) {
      return in_place ? Reduced{comm.all_reduce_in_place(dict, given), dict} : comm.all_reduce(dict, given);
    };
    const Reduced expected = reduce(host), actual = reduce(device);
    EXPECT_ON_DEVICE(actual.values, expected.values);
    EXPECT_IDENTICAL(expected.values, serial.at("values"));
    EXPECT_IDENTICAL(on_host(device), host);
    for (const auto& [key, value] : expected.values) {
      EXPECT_EQ(actual.count(key), expected.count(key)) << key;
      EXPECT_EQ(actual.weight(key), expected.weight(key)) << key;
      EXPECT_EQ(actual.non_finite_ranks(key), expected.non_finite_ranks(key)) << key;
    }
  }
}

int first_seed(const Route& route) { return 1000 * size() + 7 * (route.name[0] + route.name[1]); }

TEST_P(OnEveryRoute, RandomReductionsGiveTheHostsBits) { check_seeds(comm(), first_seed(GetParam()), false); }

TEST_P(OnEveryRoute, RandomReductionsInPlaceGiveTheHostsBits) { check_seeds(comm(), first_seed(GetParam()), true); }

TEST_P(OnEveryRoute, TensorsOfManyChunksAndStripesAreRight) {
  const int count = GetParam().variables.empty() ? 5'000'003 : 150'001;
  Dict dict{{"before", on_device(ramp(3, rank()))}, {"x", on_device(ramp(count, rank()))}};
  EXPECT_ON_DEVICE(comm().broadcast(dict, last_rank()).at("x"), ramp(count, last_rank()));
  comm().all_reduce_in_place(dict);
  EXPECT_ON_DEVICE(dict, Dict{{"before", ramp_sum(3)}, {"x", ramp_sum(count)}});
}

TEST_P(OnEveryRoute, ManySingleNumbersCostNoMoreLaunchesOrCopiesThanTwo) {
  NEEDS_STAND_IN();
  const auto cost = [](int keys, const std::function<Dict(Dict&)>& call, bool sums) {
    Dict host, expected;
    for (int key = 0; key < keys; ++key) {
      host[key] = ramp(1, rank(), key);
      expected[key] = sums ? ramp_sum(1, key) : ramp(1, last_rank(), key);
    }
    Dict first = on_device(host), dict = on_device(host);
    call(first);  // announces the keys, and probes
    const stand_in::Counts before = counts();
    const Dict result = call(dict);
    const std::pair spent{counts().launches - before.launches, counts().copies - before.copies};
    EXPECT_ON_DEVICE(result, expected);
    EXPECT_GT(spent.first, 0);
    return spent;
  };
  const auto reduce = [](Dict& dict) { return comm().all_reduce(dict).values; };
  const auto in_place = [](Dict& dict) { return Reduced{comm().all_reduce_in_place(dict), dict}.values; };
  const auto gather = [](Dict& dict) { return comm().all_gather(dict).back(); };
  const auto for_two = std::array{cost(2, reduce, true), cost(2, in_place, true), cost(2, gather, false)};
  EXPECT_EQ(cost(32, reduce, true), for_two[0]);
  EXPECT_EQ(cost(32, in_place, true), for_two[1]);
  EXPECT_EQ(cost(32, gather, false), for_two[2]);
}

}  // namespace
}  // namespace dictcomm::test
