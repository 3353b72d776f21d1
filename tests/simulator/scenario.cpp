#include "tests/simulator/scenario.hpp"

#include <fmt/format.h>

#include <map>
#include <set>

#include "base/hash.hpp"
#include "base/rank_list.hpp"
#include "tests/simulator/training.hpp"

namespace dictcomm::sim {
namespace {

using namespace std::chrono_literals;
using Kind = Fault::Kind;

constexpr std::uint64_t kMaxBytes = std::uint64_t{1} << 30;

Duration up_to(Random& random, Duration longest) { return Duration(random.bits() % longest.count()); }

std::vector<int> hosts_in_blocks(int size, int ranks_per_host) {
  std::vector<int> hosts(size);
  for (int rank = 0; rank < size; ++rank) hosts[rank] = rank / ranks_per_host;
  return hosts;
}

/// In uneven blocks, dealt out in turn, or shuffled.
std::vector<int> any_placement(Random& random, int size, int count) {
  std::vector<int> hosts(size);
  const int way = random.below(3);
  for (int rank = 0; rank < size; ++rank) hosts[rank] = rank < count || way == 0 ? rank % count : random.below(count);
  if (way == 1) std::ranges::sort(hosts);
  for (int rank = size - 1; way == 2 && rank > 0; --rank) std::swap(hosts[rank], hosts[random.below(rank + 1)]);
  std::map<int, int> numbers;
  for (int& host : hosts) host = numbers.emplace(host, numbers.size()).first->second;
  return hosts;
}

/// Low thresholds, so that small inputs reach every algorithm.
detail::SharedSettings any_settings(Random& random) {
  detail::SharedSettings settings;
  settings.max_bytes = kMaxBytes;
  if (random.one_in(2)) settings.direct_ranks = random.one_of({1, 1, 3});
  if (random.one_in(2)) settings.eager_bytes = random.one_of({0, 16, 200});
  if (random.one_in(2)) settings.chunk_bytes = random.one_of({64, 256, 1024});
  if (random.one_in(4)) settings.key_table_slots = random.one_of({1, 4, 16});
  return settings;
}

Fault any_fault(Random& random, const Scenario& scenario) {
  if (scenario.size() == 1 || random.one_in(4)) return {};
  Fault fault{random.one_of({Kind::delay, Kind::outage, Kind::death, Kind::death, Kind::death, Kind::cut, Kind::cut,
                             Kind::stall, Kind::stall, Kind::absence, Kind::abort, Kind::exit})};
  const bool strikes = fault.kind == Kind::death || fault.kind == Kind::cut || fault.kind == Kind::outage;
  std::set<int> ranks{random.below(scenario.size())};
  for (int more = strikes && random.one_in(2) ? random.below(scenario.size() - 1) : 0; more > 0; --more)
    ranks.insert(random.below(scenario.size()));
  fault.ranks.assign(ranks.begin(), ranks.end());
  fault.step = random.below(scenario.steps.size());
  fault.after = up_to(random, random.one_of({2, 8, 32}) * scenario.weather.latency);
  fault.lasting =
      fault.kind == Kind::absence || fault.kind == Kind::stall ? 3 * kTimeout : up_to(random, kTimeout - 1s);
  return fault;
}

Weather any_weather(Random& random) {
  return {random.one_of({1us, 20us, 500us}), random.one_of({0, 0, 30}), random.one_of({0, 1, 3}), random.one_in(2)};
}

Blow any_blow(Random& random, const Training& training, bool is_first) {
  using enum Blow::Kind;
  using enum Blow::Moment;
  Blow blow{};
  blow.kind = random.one_of({death, death, death, death, stop, stop, cut, cut, cut, abort, exit, refusal});
  std::set<int> ranks{random.one_in(4) ? 0 : random.below(training.size())};
  for (int more = blow.kind <= cut && random.one_in(2) ? random.below(training.size()) : 0; more > 0; --more)
    ranks.insert(random.below(training.size()));
  blow.ranks.assign(ranks.begin(), ranks.end());
  blow.moment = is_first ? random.one_of({step, commit})
                         : random.one_of({step, commit, recover, recover, roll_call, verdict, any});
  blow.moments_to_skip = random.below(training.size() * (blow.moment <= commit ? 2 : 1));
  blow.after = up_to(random, blow.moment == any ? random.one_of<Duration>({100ms, 3 * kHeartbeat})
                                                : random.one_of({1, 4, 32}) * training.weather.latency);
  if (blow.kind != stop && blow.kind != cut) return blow;
  // Harmless; ending just as the others give up, or have gone on; or past the timeout of a call.
  const Duration longest = blow.kind == cut ? Duration::max() : 2 * kTimeout;
  blow.lasting =
      random.one_of<Duration>({1ns + up_to(random, kHeartbeat / 5), kHeartbeat / 2 + up_to(random, kHeartbeat),
                               2 * kHeartbeat + up_to(random, 2 * kHeartbeat), longest});
  return blow;
}

}  // namespace

Training training_of(std::uint64_t seed) {
  Random random(detail::mix_hash(3, seed));
  Training training;
  training.seed = seed;
  const int size = 2 + random.below(random.one_in(40) ? 63 : random.one_in(8) ? 19 : 7);
  training.hosts = any_placement(random, size, 1 + random.below(size));
  training.settings = any_settings(random);
  if (!random.one_in(4)) training.settings.heartbeat_ms = kHeartbeat.count();
  training.weather = any_weather(random);
  training.weather.loses_last_words = true;
  training.steps = 2 + random.below(4);
  training.elements = random.one_of({1, 1, 100});
  for (int count = random.one_of({1, 1, 2, 2, 3, 4, 6}); count > 0; --count)
    training.blows.push_back(any_blow(random, training, training.blows.empty()));
  return training;
}

Scenario scenario_of(std::uint64_t seed) {
  Random random(detail::mix_hash(1, seed));
  Scenario scenario;
  scenario.seed = seed;
  const int size = random.one_in(12) ? 1 + random.below(20) : random.one_of({2, 2, 2, 3, 3, 3, 4, 4, 5, 6, 7});
  scenario.hosts = random.one_in(3) ? any_placement(random, size, 1 + random.below(size))
                                    : hosts_in_blocks(size, random.one_of({1, 2, 4, size, size}));
  scenario.settings = any_settings(random);
  scenario.weather = any_weather(random);
  StepMaker maker(random, size);
  for (int count = 2 + random.below(8); count > 0; --count) scenario.steps.push_back(maker.any());
  scenario.fault = any_fault(random, scenario);
  return scenario;
}

Scenario placement_scenario(std::uint64_t seed) {
  Random random(detail::mix_hash(2, seed));
  Scenario scenario;
  scenario.seed = seed;
  const int hosts = 1 + static_cast<int>(seed % 64);
  scenario.hosts = any_placement(random, hosts + random.below(hosts + 24), hosts);
  scenario.settings = any_settings(random);
  scenario.weather = {.unbuffered_one_in = random.one_of({0, 1, 3}), .is_shm = true};
  StepMaker maker(random, scenario.size());
  for (const bool in_place : {false, true}) {
    Layout::Traits traits = Layout::any_traits(random);
    traits.in_place = in_place;
    traits.largest_tensor = 300;
    scenario.steps.push_back(maker.all_reduce(maker.reduction(traits)));
  }
  scenario.steps.push_back(scenario.size() <= 32 ? maker.all_gather() : maker.broadcast());
  if (scenario.settings.chunk_bytes >= 1024)
    scenario.steps.push_back(random.one_in(2) ? maker.bulk_all_gather(hosts) : maker.bulk_broadcast(hosts));
  return scenario;
}

Scenario large_scenario(int size) {
  Random random(1);
  Scenario scenario;
  scenario.hosts = hosts_in_blocks(size, 8);
  scenario.settings.max_bytes = kMaxBytes;
  StepMaker maker(random, size);
  scenario.steps.push_back(maker.barrier());
  for (const Layout::Traits& traits :
       {Layout::Traits{}, Layout::Traits{.is_nested = true, .is_ragged = true, .is_weighted = true},
        Layout::Traits{.in_place = true, .largest_tensor = 60}}) {
    // Twice, as the first call announces the keys.
    const StepMaker::Reduction reduction = maker.reduction(traits);
    for (int call = 0; call < 2; ++call) scenario.steps.push_back(maker.all_reduce(reduction));
  }
  const int hosts = scenario.host_count();
  for (const Step& step : {maker.bulk_all_reduce(hosts), maker.bulk_broadcast(hosts), maker.bulk_all_gather(hosts)})
    scenario.steps.push_back(step);
  return scenario;
}

std::string Scenario::describe() const {
  std::string text = fmt::format(
      "seed {}: {} ranks on {} hosts{}; direct_ranks {}, eager_bytes {}, chunk_bytes {}, key_table_slots {}", seed,
      size(), host_count(), weather.is_shm ? ", in shared memory" : "", settings.direct_ranks, settings.eager_bytes,
      settings.chunk_bytes, settings.key_table_slots);
  if (fault.kind == Kind::none) return text;
  constexpr const char* kNames[] = {"", "delay", "outage", "death", "cut", "stall", "absence", "abort", "exit"};
  return text + fmt::format("; {} of {} at step {}", kNames[static_cast<int>(fault.kind)],
                            detail::rank_list(fault.ranks), fault.step);
}

}  // namespace dictcomm::sim
