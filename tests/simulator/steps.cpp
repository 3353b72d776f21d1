#include "tests/simulator/steps.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <stdexcept>

namespace dictcomm::sim {
namespace {

using test::RankInput;

/// In place, keys that a rank lacked come after its own, so only their set is the same on all ranks.
Value with_sorted_keys(const Value& value) {
  if (value.kind() == Value::Kind::list) {
    List list;
    for (const Value& item : value.as<List>()) list.push_back(with_sorted_keys(item));
    return list;
  }
  if (value.kind() != Value::Kind::dict) return value;
  std::map<std::string, const Dict::Entry*> entries;
  for (const Dict::Entry& entry : value.as<Dict>())
    entries[entry.key.is_integer() ? std::to_string(entry.key.integer()) : std::string(entry.key.text())] = &entry;
  Dict dict;
  for (const auto& [text, entry] : entries) dict[entry->key] = with_sorted_keys(entry->value);
  return dict;
}

/// What `who` says of each of the serial loop's leaves, in the same form.
List describe(const Contributions& who, const List& leaves) {
  List described;
  for (const Value& leaf : leaves) {
    std::vector<Key> keys;
    for (const Value& key : leaf.at("path").as<List>())
      keys.push_back(key.kind() == Value::Kind::integer ? Key(key.as<int>()) : Key(key.as<std::string>()));
    const Path path(keys);
    const std::vector<int> sources = who.non_finite_ranks(path);
    described.emplace_back(Dict{{"path", leaf.at("path")},
                                {"count", who.count(path)},
                                {"weight", who.weight(path)},
                                {"non_finite_ranks", List(sources.begin(), sources.end())}});
  }
  return described;
}

std::vector<Errc> codes_named(const List& names) {
  std::vector<Errc> codes;
  for (const Errc code : {Errc::missing_key, Errc::non_finite, Errc::overflow}) {
    if (std::ranges::count(names, Value(name(code))) != 0) codes.push_back(code);
  }
  return codes;
}

std::vector<Dict> as_dicts(const List& values) {
  std::vector<Dict> dicts;
  for (const Value& value : values) dicts.push_back(value.as<Dict>());
  return dicts;
}

List as_list(std::vector<Dict> dicts) { return {std::move_iterator(dicts.begin()), std::move_iterator(dicts.end())}; }

}  // namespace

StepMaker::StepMaker(test::Random& random, int size) : random_(random), size_(size) {
  for (int count = 1 + random.below(3); count > 0; --count)
    reductions_.push_back(reduction(Layout::any_traits(random)));
}

Step StepMaker::any() {
  const int choice = random_.below(32);
  if (choice < 2 && size_ > 1) return different_calls();
  if (choice == 2 && size_ > 1) return bad_value();
  if (choice == 3 && size_ > 1) return join();
  if (choice == 4) return split();
  if (choice < 8 && size_ > 1) return transfers();
  if (choice == 8 && size_ > 1) return random_.one_in(2) ? crossed_transfers() : deadlock();
  return any_call(choice < 20 ? random_.below(kCalls) : 0);
}

Step StepMaker::any_call(int choice) {
  // clang-format off
  switch (choice) {
    case 0: return all_reduce(any_reduction());
    case 1: return all_gather();
    case 2: return gather();
    case 3: return broadcast();
    case 4: return broadcast_in_place();
    case 5: return all_gather_object();
    case 6: return scatter();
    case 7: return all_to_all();
    case 8: return gather_each();
    default: return barrier();
  }
  // clang-format on
}

StepMaker::Reduction StepMaker::reduction(const Layout::Traits& traits) {
  return {Layout(random_, traits), std::make_shared<std::vector<Dict>>(size_)};
}

std::vector<RankInput> StepMaker::fill(const Layout& layout, int ranks) {
  std::vector<RankInput> inputs(ranks);
  for (RankInput& input : inputs) input = layout.fill(random_);
  return inputs;
}

Step StepMaker::all_reduce(const Reduction& reduction) { return all_reduce(reduction, fill(reduction.layout, size_)); }

Step StepMaker::all_reduce(const Reduction& reduction, std::vector<RankInput> inputs) {
  const bool in_place = reduction.layout.traits().in_place;
  const bool adds_keys = in_place && reduction.layout.traits().is_ragged;
  const Dict serial = test::reference_reduce(inputs, in_place);
  const Value values = adds_keys ? with_sorted_keys(serial.at("values")) : serial.at("values");
  auto run = [=, kept = reduction.kept, inputs = std::move(inputs), leaves = serial.at("leaves")](Communicator& comm) {
    const RankInput& input = inputs[comm.rank()];
    Dict& dict = (*kept)[comm.rank()];
    refill(dict, input.dict);
    if (in_place) {
      const Contributions who = comm.all_reduce_in_place(dict, input.options);
      return Value(List{adds_keys ? with_sorted_keys(dict) : dict, describe(who, leaves.as<List>())});
    }
    const Bytes before = encode(dict);
    const Reduced reduced = comm.all_reduce(dict, input.options);
    if (encode(dict) != before) throw std::logic_error("the call has changed its input");
    return Value(List{reduced.values, describe(reduced, leaves.as<List>())});
  };
  return {fmt::format("all_reduce{}, {}", in_place ? "_in_place" : "", reduction.layout.name()), std::move(run),
          std::vector<Value>(size_, List{values, serial.at("leaves")}), codes_named(serial.at("errors").as<List>())};
}

/// Every kind of value, and now and then a list of records that have one structure.
List StepMaker::any_dicts() {
  const Layout record(random_, {.is_ragged = random_.one_in(3), .largest_tensor = 8});
  List dicts;
  for (int rank = 0; rank < size_; ++rank) {
    Dict dict = random_.one_in(2) ? random_.dict(1) : Dict();
    List records(random_.one_in(2) ? random_.below(5) : 0);
    for (Value& each : records) each = record.fill(random_).dict;
    if (!records.empty()) dict["records"] = std::move(records);
    dicts.emplace_back(std::move(dict));
  }
  return dicts;
}

Step StepMaker::all_gather() {
  const List dicts = any_dicts();
  return {"all_gather", [dicts](Communicator& comm) { return as_list(comm.all_gather(dicts[comm.rank()].as<Dict>())); },
          std::vector<Value>(size_, dicts)};
}

Step StepMaker::gather() {
  const List dicts = any_dicts();
  const int root = random_.below(size_);
  Step step{fmt::format("gather to {}", root),
            [=](Communicator& comm) { return as_list(comm.gather(dicts[comm.rank()].as<Dict>(), root)); },
            std::vector<Value>(size_, List())};
  step.results[root] = dicts;
  return step;
}

Step StepMaker::broadcast() {
  const List dicts = any_dicts();
  const int root = random_.below(size_);
  return {fmt::format("broadcast from {}", root),
          [=](Communicator& comm) { return comm.broadcast(dicts[comm.rank()].as<Dict>(), root); },
          std::vector<Value>(size_, dicts[root])};
}

Step StepMaker::broadcast_in_place() {
  std::vector<RankInput> inputs = fill(Layout(random_, {.is_nested = true, .largest_tensor = 60}), size_);
  const int root = random_.below(size_);
  const auto run = [=](Communicator& comm) {
    Dict dict = decode(encode(inputs[comm.rank()].dict));  // the root's input is also the result to expect
    comm.broadcast_in_place(dict, root);
    return dict;
  };
  return {fmt::format("broadcast_in_place from {}", root), run, std::vector<Value>(size_, inputs[root].dict)};
}

Step StepMaker::all_gather_object() {
  List numbers(size_);
  for (Value& number : numbers) number = random_.below(1000);
  const auto run = [numbers](Communicator& comm) {
    const std::vector<int> all = comm.all_gather_object(numbers[comm.rank()].as<int>());
    return List(all.begin(), all.end());
  };
  return {"all_gather_object", run, std::vector<Value>(size_, numbers)};
}

Step StepMaker::scatter() {
  const List dicts = any_dicts();
  const int root = random_.below(size_);
  return {fmt::format("scatter from {}", root), [=](Communicator& comm) { return comm.scatter(as_dicts(dicts), root); },
          dicts};
}

Step StepMaker::all_to_all() {
  std::vector<std::vector<Dict>> parts;
  std::vector<Value> results(size_, List());
  for (int from = 0; from < size_; ++from) {
    parts.push_back(as_dicts(any_dicts()));
    for (int to = 0; to < size_; ++to) results[to].as<List>().emplace_back(parts[from][to]);
  }
  return {"all_to_all", [parts](Communicator& comm) { return as_list(comm.all_to_all(parts[comm.rank()])); }, results};
}

Step StepMaker::gather_each() {
  const List dicts = any_dicts();
  const int root = random_.below(size_);
  const auto has_taken_garbage = std::make_shared<bool>();
  const auto run = [=](Communicator& comm) {
    List taken;
    comm.gather_each(dicts[comm.rank()].as<Dict>(), root, [&](int from, Dict dict) {
      // A part that has been taken is used, even if the call then fails.
      if (!(dict == dicts[from].as<Dict>())) *has_taken_garbage = true;
      taken.emplace_back(std::move(dict));
    });
    return taken;
  };
  Step step{fmt::format("gather_each to {}", root), run, std::vector<Value>(size_, List())};
  step.has_used_a_wrong_value = has_taken_garbage;
  step.results[root] = dicts;
  return step;
}

Step StepMaker::barrier() {
  const auto arrived = std::make_shared<int>();
  const auto run = [arrived](Communicator& comm) {
    ++*arrived;
    comm.barrier();
    return *arrived;
  };
  return {"barrier", run, std::vector<Value>(size_, size_)};
}

Step StepMaker::different_calls() {
  const int choice = random_.below(kCalls);
  const Step usual = any_call(choice);
  Step odd{"a labelled barrier", [](Communicator& comm) { return comm.barrier({.label = "odd"}), Value(); }};
  if (const int other = random_.below(kCalls); other != choice) odd = any_call(other);
  const int odd_rank = random_.below(size_);
  return {fmt::format("{}, but {} on rank {}", usual.name, odd.name, odd_rank),
          [=](Communicator& comm) { return (comm.rank() == odd_rank ? odd : usual).run(comm); },
          {},
          {Errc::call_mismatch}};
}

/// One rank has a tensor of another shape, or text, among keys that are known.
Step StepMaker::bad_value() {
  std::vector<RankInput> inputs = fill(any_reduction().layout, size_);
  const int odd_rank = random_.below(size_);
  const bool is_text = random_.one_in(2);
  for (RankInput& input : inputs) input.dict["extra"] = Tensor::from({1.0F, 2.0F});
  inputs[odd_rank].dict["extra"] = is_text ? Value("text") : Value(Tensor::from({1.0F, 2.0F, 3.0F}));
  return {fmt::format("all_reduce, with {} on rank {}", is_text ? "text" : "another shape", odd_rank),
          [inputs](Communicator& comm) { return comm.all_reduce(inputs[comm.rank()].dict).values; },
          {},
          {is_text ? Errc::invalid_argument : Errc::schema_mismatch}};
}

/// Some ranks have run out of data, and follow the others' last reduction.
Step StepMaker::join() {
  const Reduction last = reduction({.is_nested = true, .is_ragged = true, .is_weighted = true, .largest_tensor = 60});
  std::vector<RankInput> inputs = fill(last.layout, size_);
  std::vector<bool> has_joined(size_);
  const int busy_rank = random_.below(size_);
  for (int rank = 0; rank < size_; ++rank) {
    inputs[rank].options.missing = Missing::skip;  // under which a rank that has joined is one with no keys
    has_joined[rank] = rank != busy_rank && random_.one_in(2);
    if (has_joined[rank]) inputs[rank].dict = {};
  }
  Step step = all_reduce(last, std::move(inputs));
  step.name = "join, after " + step.name;
  step.run = [has_joined, reduce = step.run](Communicator& comm) {
    Value result = has_joined[comm.rank()] ? Value() : reduce(comm);
    comm.join();
    return result;
  };
  for (int rank = 0; rank < size_; ++rank) {
    if (has_joined[rank]) step.results[rank] = Value();
  }
  return step;
}

/// Each group reduces by itself.
Step StepMaker::split() {
  const Layout layout(random_, {.largest_tensor = 60});
  std::vector<int> colors(size_);
  std::map<int, std::vector<RankInput>> inputs;
  for (int& color : colors) inputs[color = random_.below(3)].push_back({layout.fill(random_).dict, {}});
  const auto run = [=](Communicator& comm) {
    const int color = colors[comm.rank()];
    Communicator group = comm.split(color);
    try {
      return Value(group.all_reduce(inputs.at(color)[group.rank()].dict).values);
    } catch (const Error&) {
      comm.abort(kGroupFailed);
    }
    comm.barrier();  // throws
    return Value();
  };
  Step step{"split, and all_reduce in each group", run};
  std::map<int, Value> sums;
  for (const auto& [color, its] : inputs) sums[color] = test::reference_reduce(its, false).at("values");
  for (const int color : colors) step.results.push_back(sums[color]);
  return step;
}

}  // namespace dictcomm::sim
