// The simulator's commands. docs/simulator.md describes them.
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <csignal>
#include <map>

#include "tests/simulator/promises.hpp"
#include "tests/simulator/training.hpp"

namespace dictcomm::sim {
namespace {

constexpr std::size_t kMostLines = 4;  // for each seed
constexpr int kMostFailures = 5;
constexpr std::uint64_t kRepeatOneIn = 16;
constexpr std::uint64_t kSeedsToSeeAll = 300;
constexpr unsigned kSecondsForASeed = 120;

std::string last_words;

/// A crash, or a loop that never blocks, must name its seed too.
void name_seed_if_stopped(std::uint64_t seed) {
  last_words = fmt::format("seed {} crashed, or spins\n", seed);
  for (const int number : {SIGSEGV, SIGABRT, SIGALRM}) {
    std::signal(number, [](int received) {
      [[maybe_unused]] const ssize_t ignored = write(STDERR_FILENO, last_words.data(), last_words.size());
      std::signal(received, SIG_DFL);
      std::raise(received);
    });
  }
  alarm(kSecondsForASeed);
}

bool report(const auto& scenario, const std::vector<std::string>& broken) {
  if (broken.empty()) return true;
  fmt::print("FAILED {}\n", scenario.describe());
  for (std::size_t i = 0; i < std::min(broken.size(), kMostLines); ++i) fmt::print("  {}\n", broken[i]);
  std::fflush(stdout);
  return false;
}

using Counts = std::map<std::string, std::uint64_t>;

void count_events(const Record& record, Counts& seen) {
  for (const std::vector<Outcome>& outcomes : record.outcomes) {
    for (const Outcome& outcome : outcomes)
      ++seen[std::string(outcome.error ? name(outcome.error->code()) : "results")];
  }
}

void count_events(const History& history, Counts& seen) {
  for (const auto& [event, times] : history.events) seen[event] += times;
}

/// `scenario_for` gives what a seed means. Enough seeds must reach each of the `events`.
bool sweep(std::uint64_t first, std::uint64_t count, auto scenario_for, const std::vector<std::string>& events) {
  Counts seen;
  for (const std::string& event : events) seen[event] = 0;
  int failures = 0;
  std::uint64_t seed = first;
  for (; seed < first + count && failures < kMostFailures; ++seed) {
    name_seed_if_stopped(seed);
    const auto scenario = scenario_for(seed);
    const auto record = run(scenario);
    std::vector<std::string> broken = broken_promises(scenario, record);
    if (seed % kRepeatOneIn == 0 && run(scenario_for(seed)).fingerprint != record.fingerprint)
      broken.emplace_back("a second run of this seed goes differently");
    failures += report(scenario, broken) ? 0 : 1;
    count_events(record, seen);
  }
  fmt::print("seeds {} to {}: {} failed. The ranks saw:", first, seed - 1, failures);
  for (const auto& [what, times] : seen) fmt::print(" {} {};", times, what);
  const bool is_narrow =
      seed - first >= kSeedsToSeeAll && std::ranges::any_of(seen, [](const auto& each) { return each.second == 0; });
  fmt::print("\n{}", is_narrow ? "FAILED: so many seeds should reach each of these\n" : "");
  return failures == 0 && !is_narrow;
}

std::vector<std::string> call_events() {
  std::vector<std::string> events{"results"};
  for (const Errc code : {Errc::invalid_argument, Errc::call_mismatch, Errc::schema_mismatch, Errc::missing_key,
                          Errc::peer_failed, Errc::peer_aborted, Errc::timeout})
    events.emplace_back(name(code));
  return events;
}

bool replay_training(std::uint64_t seed) {
  const Training training = training_of(seed);
  fmt::print("{}\n", training.describe());
  std::fflush(stdout);
  const History history = run(training);
  for (int rank = 0; rank < training.size(); ++rank) {
    fmt::print("rank {}\n", rank);
    for (const std::string& line : history.lives[rank].diary) fmt::print("  {}\n", line);
  }
  return report(training, broken_promises(training, history));
}

bool replay(std::uint64_t seed) {
  const Scenario scenario = scenario_of(seed);
  fmt::print("{}\n", scenario.describe());
  std::fflush(stdout);
  const Record record = run(scenario);
  const auto milliseconds = [](Time time) { return std::chrono::duration<double, std::milli>(time - kStart).count(); };
  if (record.struck != kNever) fmt::print("the fault strikes at {:.3f} ms\n", milliseconds(record.struck));
  for (std::size_t step = 0; step < scenario.steps.size(); ++step) {
    fmt::print("step {}: {}\n", step, scenario.steps[step].name);
    for (int rank = 0; rank < scenario.size(); ++rank) {
      if (step >= record.outcomes[rank].size()) continue;
      const Outcome& outcome = record.outcomes[rank][step];
      fmt::print("  rank {}, from {:.3f} ms", rank, milliseconds(outcome.began));
      if (outcome.ended != kNever) fmt::print(" to {:.3f}, in {} rounds", milliseconds(outcome.ended), outcome.rounds);
      fmt::print(": {}\n", outcome.error ? outcome.error->what() : outcome.has_result() ? "returns" : "hangs");
    }
  }
  fmt::print("fingerprint {:016x}\n", record.fingerprint);
  return report(scenario, broken_promises(scenario, record));
}

bool scale(int size) {
  const Scenario scenario = large_scenario(size);
  const Record record = run(scenario);
  if (!report(scenario, broken_promises(scenario, record))) return false;
  constexpr auto kColumns = "{:<50} {:>6} {:>6} {:>11} {:>13}\n";
  fmt::print("{} ranks on {} hosts; the most of any rank, and the mean over the hosts\n", size, scenario.host_count());
  fmt::print(kColumns, "call", "rounds", "peers", "bytes sent", "leave a host");
  for (std::size_t step = 0; step < scenario.steps.size(); ++step) {
    std::uint64_t rounds = 0;
    std::size_t peers = 0;
    std::uint64_t bytes = 0;
    std::uint64_t across = 0;
    for (const std::vector<Outcome>& outcomes : record.outcomes) {
      rounds = std::max(rounds, outcomes[step].rounds);
      peers = std::max(peers, outcomes[step].traffic.peers.size());
      bytes = std::max(bytes, outcomes[step].bytes_sent);
      across += outcomes[step].traffic.bytes_across;
    }
    fmt::print(kColumns, scenario.steps[step].name, rounds, peers, bytes, across / scenario.host_count());
  }
  return true;
}

int run_command(std::span<char*> words) {
  std::vector<std::uint32_t> numbers;
  for (const std::string_view word : words.subspan(words.empty() ? 0 : 1)) {
    const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), numbers.emplace_back());
    if (error != std::errc() || end != word.data() + word.size()) words = {};
  }
  const std::string_view command = words.empty() ? "" : words[0];
  if (numbers.size() == 2 && numbers[1] != 0) {
    if (command == "seeds") return sweep(numbers[0], numbers[1], scenario_of, call_events()) ? 0 : 1;
    if (command == "placements") return sweep(numbers[0], numbers[1], placement_scenario, {}) ? 0 : 1;
    if (command == "training") return sweep(numbers[0], numbers[1], training_of, training_events()) ? 0 : 1;
  }
  if (command == "replay-training" && numbers.size() == 1) return replay_training(numbers[0]) ? 0 : 1;
  if (command == "replay" && numbers.size() == 1) return replay(numbers[0]) ? 0 : 1;
  if (command == "scale" && numbers.size() == 1 && numbers[0] != 0 && numbers[0] <= 16'384)
    return scale(static_cast<int>(numbers[0])) ? 0 : 1;
  fmt::print(stderr,
             "Usage: dictcomm_simulator seeds|training|placements FIRST COUNT | replay|replay-training SEED | "
             "scale RANKS (up to 16384)\n");
  return 2;
}

}  // namespace
}  // namespace dictcomm::sim

int main(int argc, char** argv) { return dictcomm::sim::run_command({argv + 1, argv + argc}); }
