// Random nested dicts against the serial reference, bit for bit.
#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "tests/runtime/reference.hpp"
#include "tests/runtime/world.hpp"
#include "tests/support/random_values.hpp"

namespace dictcomm::test {
namespace {

// Makes one rank's input. Whatever the ranks must agree on is drawn from `shared_`, by steps that do not depend on
// `own_`. Two seeds in a row have one schema, so that the second call meets keys that are known.
class InputMaker {
 public:
  InputMaker(int seed, int rank, bool in_place)
      : shared_(seed / 2), own_(seed * 1000 + rank + 500), rank_(rank), in_place_(in_place) {}

  RankInput make() {
    options_.op = operation();
    options_.weight = weight(shared_.one_in(2));
    options_.missing =
        shared_.one_of<std::optional<Missing>>({{}, Missing::skip, Missing::zero, Missing::zero, Missing::error});
    options_.non_finite =
        shared_.one_of({NonFinite::propagate, NonFinite::propagate, NonFinite::skip, NonFinite::error});
    // Inputs that the policies refuse are kept rare, so that most calls have a result to compare.
    const bool strict = options_.missing == Missing::error, reckless = shared_.one_in(4);
    gaps_ = !in_place_ && (!strict || reckless);
    spoiled_ =
        reckless || options_.non_finite == NonFinite::propagate || (options_.non_finite == NonFinite::skip && !strict);
    Dict dict = make_dict(options_.op, 2);
    return {std::move(dict), options_};
  }

 private:
  Op operation() {
    return shared_.one_of({Op::sum, Op::sum, Op::mean, Op::mean, Op::mean, Op::min, Op::max, Op::product, Op::any,
                           Op::all, Op::bit_and, Op::bit_or, Op::bit_xor});
  }

  // In place, rank 0 always contributes, so that no value is left as it was.
  bool must_contribute() const { return in_place_ && rank_ == 0; }
  double weight(bool varied) { return varied ? own_.one_of({must_contribute() ? 2 : 0.0, 1.0, 0.1, 3.0, 17.0}) : 1; }

  Dict make_dict(Op op, int depth) {
    std::vector<std::pair<Key, Value>> entries;
    for (int i = shared_.below(4) + 3 * depth; i > 0; --i) {
      const Key key =
          shared_.one_in(5) ? Key(i) : Key(std::string(shared_.one_of({1, 1, 50}), 'k') + std::to_string(i));
      Value value = make_child(key, op, depth);
      if (gaps_ && own_.one_in(6)) continue;
      const bool shuffled = !in_place_ && own_.one_in(3);
      entries.emplace(shuffled ? entries.begin() : entries.end(), key, std::move(value));
    }
    Dict dict;
    for (auto& [key, value] : entries) dict[key] = std::move(value);
    return dict;
  }

  Value make_child(const Key& key, Op op, int depth) {
    path_.push_back(key);
    if (shared_.one_in(3)) options_.rules.push_back({.key = Path(path_), .op = op = operation()});
    if (shared_.one_in(6)) options_.rules.push_back({.key = Path(path_), .weight = weight(shared_.one_in(2))});
    Value value;
    if (depth > 0 && shared_.one_in(6)) {
      value = make_dict(op, depth - 1);
    } else if (depth > 0 && shared_.one_in(8)) {
      List list(1 + shared_.below(3));
      for (std::size_t i = 0; i < list.size(); ++i) list[i] = make_child(i, op, depth - 1);
      value = std::move(list);
    } else {
      value = shared_.one_in(2) ? make_single(op) : make_larger(op);
    }
    path_.pop_back();
    if (shared_.one_in(8)) value = Value::tagged(in_place_ || own_.one_in(2) ? "tuple" : "other", std::move(value));
    if (gaps_ && own_.one_in(12)) return own_.one_in(2) ? Value() : Value(List{});
    return value;
  }

  DType pick_dtype(Random& random, Op op, bool complex) const {
    const DType dtype = random.dtype();
    const Format& format = format_of(dtype);
    if (op >= Op::bit_and) return format.floating() ? DType::i32 : dtype;
    if (format.family == Family::complex) return complex && (op <= Op::mean || op == Op::product) ? dtype : DType::f32;
    if (in_place_ && !format.floating() && op == Op::mean) return DType::bf16;
    return in_place_ && dtype == DType::boolean && op == Op::sum ? DType::u8 : dtype;
  }

  Value make_single(Op op) {
    Random alike(shared_.bits());
    Random& type = !in_place_ && shared_.one_in(2) ? own_ : alike;
    const DType dtype = pick_dtype(type, op, false);
    const int dimensions = type.below(6) - 3;  // a scalar if negative
    const bool spoiled = shared_.one_in(5);
    if (dimensions >= 0) return fill(dtype, std::vector<std::int64_t>(dimensions, 1), op, spoiled);
    if (dimensions == -1) return own_.one_in(2);
    if (!format_of(dtype).floating()) return fill(DType::i64, {}, op, false).data<std::int64_t>()[0];
    return fill(DType::f64, {}, op, spoiled).data<double>()[0];
  }

  Value make_larger(Op op) {
    const DType dtype = pick_dtype(shared_, op, true);
    std::vector<std::int64_t> shape(1 + shared_.below(3));
    for (std::int64_t& extent : shape) extent = shared_.one_in(20) ? 0 : 1 + shared_.below(5);
    if (shared_.one_in(12)) shape = {shared_.below(1200) + 2};
    return fill(dtype, shape, op, shared_.one_in(5));
  }

  Tensor fill(DType dtype, const Shape& shape, Op op, bool spoiled) {
    Tensor tensor = own_.tensor(dtype, shape);
    const Format& format = format_of(dtype);
    const std::size_t count = component_count(tensor);
    for (std::size_t i = 0; i < count; ++i) {
      if (format.floating()) {
        const Exact fraction = std::ldexp(static_cast<Exact>(static_cast<std::int64_t>(own_.bits())), -63);
        set_component(tensor, i, own_.one_in(12) ? fraction * 0 : std::ldexp(fraction, own_.below(16) - 9));
      } else if (format.family != Family::boolean) {
        set_component(tensor, i, integer(component(tensor, i), format, op));
      }
    }
    if (spoiled && spoiled_ && format.floating() && count > 0 && !must_contribute() && own_.one_in(3)) {
      set_component(tensor, own_.below(count), own_.one_of({kNan, kInf, -kInf}));
    }
    return tensor;
  }

  // Narrows `any`, which may be any value of its type, until overflow is rare.
  Exact integer(Exact any, const Format& format, Op op) {
    if (op == Op::product) return std::fmod(any, in_place_ && format.bytes < 4 ? 2 : 30);
    if (op == Op::sum) return in_place_ || format.bytes == 8 ? std::trunc(any / 13 / (in_place_ ? 1 : 2)) : any;
    if (op == Op::any || op == Op::all) return own_.one_in(size()) == (op == Op::any) ? any : 0;
    return format.dtype == DType::u64 && own_.one_in(2) ? std::trunc(any / 2) : any;
  }

  Random shared_, own_;
  int rank_;
  bool in_place_, gaps_ = false, spoiled_ = false;
  ReduceOptions options_;
  std::vector<Key> path_;
};

void expect_contributions(const Contributions& who, const List& leaves) {
  for (const Value& leaf : leaves) {
    std::vector<Key> keys;
    for (const Value& key : leaf.at("path").as<List>()) {
      keys.push_back(key.kind() == Value::Kind::integer ? Key(key.as<int>()) : Key(key.as<std::string>()));
    }
    const Path path(keys);
    const Ranks sources = who.non_finite_ranks(path);
    EXPECT_IDENTICAL(Dict{{"path", leaf.at("path")},
                          {"count", who.count(path)},
                          {"weight", who.weight(path)},
                          {"non_finite_ranks", List(sources.begin(), sources.end())}},
                     leaf)
        << "at " << path;
  }
}

// Returns whether the call had a result.
bool check_call(int seed, bool in_place, const Dict& expected) {
  SCOPED_TRACE("seed " + std::to_string(seed));
  RankInput input = InputMaker(seed, rank(), in_place).make();
  Reduced result;
  const std::optional<Error> error = error_from([&] {
    result = in_place ? Reduced{world().all_reduce_in_place(input.dict, input.options), input.dict}
                      : world().all_reduce(input.dict, input.options);
  });
  if (!in_place || (error && error->code() != Errc::overflow)) {
    EXPECT_IDENTICAL(input.dict, InputMaker(seed, rank(), in_place).make().dict) << "the input has changed";
  }
  const auto& errors = expected.at("errors").as<List>();
  if (error) {
    EXPECT_NE(std::count(errors.begin(), errors.end(), Value(name(error->code()))), 0) << error->what();
    return false;
  }
  EXPECT_TRUE(errors.empty()) << "expected one of " << Value(errors);
  EXPECT_IDENTICAL(result.values, expected.at("values"));
  expect_contributions(result, expected.at("leaves").as<List>());
  return true;
}

void check_seeds(bool in_place) {
  const char* asked = std::getenv("DICTCOMM_TEST_SEEDS");
  const int seeds = asked != nullptr ? std::stoi(asked) : 48;
  // The ranks share out the reference's work. Each world size has seeds of its own.
  const int first = size() * 10'000;
  int results = 0;
  for (int batch = first; batch < first + seeds; batch += size()) {
    std::vector<RankInput> inputs;
    for (const int other : ranks_from(0)) inputs.push_back(InputMaker(batch + rank(), other, in_place).make());
    const std::vector<Dict> expected = world().all_gather(reference_reduce(inputs, in_place));
    for (const int i : ranks_from(0)) results += check_call(batch + i, in_place, expected.at(i)) ? 1 : 0;
  }
  EXPECT_GT(results, seeds / 2);
}

TEST(ReduceProperty, MatchesTheSerialReference) { check_seeds(false); }

TEST(ReduceProperty, MatchesTheSerialReferenceInPlace) { check_seeds(true); }

}  // namespace
}  // namespace dictcomm::test
