#include "tests/simulator/run.hpp"

#include <fmt/format.h>

#include "runtime/state.hpp"
#include "tests/simulator/control_links.hpp"
#include "tests/simulator/data_links.hpp"
#include "tests/support/checks.hpp"

namespace dictcomm::sim {
namespace {

using namespace std::chrono_literals;
using Kind = Fault::Kind;

constexpr auto kLongestJob = 60s;

class Job {
 public:
  explicit Job(const Scenario& scenario)
      : scenario_(scenario), fault_(scenario.fault), network_(scenario.hosts, scenario.weather, scenario.seed) {}

  Record run() {
    const int size = scenario_.size();
    record_.outcomes.resize(size);
    std::vector<detail::GroupParts> parts = connect();
    for (int rank = 0; rank < size; ++rank)
      scheduler().spawn([this, rank, &parts] { be_rank(network_.process(rank), std::move(parts[rank])); });
    record_.has_ended = scheduler().run(kStart + kLongestJob);
    record_.has_given_garbage = data_.has_given_garbage();
    record_.breaches.insert(record_.breaches.begin(), network_.breaches().begin(), network_.breaches().end());
    record_.fingerprint = network_.fingerprint();
    return std::move(record_);
  }

 private:
  Scheduler& scheduler() { return network_.scheduler(); }

  /// In place of the bootstrap.
  std::vector<detail::GroupParts> connect() {
    detail::World world;
    world.size = scenario_.size();
    world.is_crowded = true;  // nothing changes while a fiber spins
    world.hosts = scenario_.hosts;
    std::vector<std::string> processes;
    processes.reserve(world.size);
    for (const int host : world.hosts) processes.push_back(fmt::format("host{}", host));
    world.name = detail::RankNames(std::move(processes));
    world.settings.timeout = world.settings.connect_timeout = kTimeout;
    world.settings.pool_bytes = 0;
    world.settings.shared = scenario_.settings;
    world.settings.own_max_bytes = scenario_.settings.max_bytes;
    world.settings.own_max_entries = scenario_.settings.max_entries;
    world.warn = [](std::string_view /*warning*/) {};

    std::vector<detail::GroupParts> parts;
    for (; world.rank < world.size; ++world.rank)
      parts.push_back({.world = world, .clock = &network_.process(world.rank)});
    if (world.size == 1) return parts;
    auto transports = data_.connect(world.size);
    auto detectors = control_.connect(world.name);
    for (int rank = 0; rank < world.size; ++rank) {
      parts[rank].transport = std::move(transports[rank]);
      parts[rank].detector = std::move(detectors[rank]);
    }
    return parts;
  }

  /// It goes on after errors of any kind, so that the checks see what later calls do.
  void be_rank(Process& process, detail::GroupParts parts) {
    try {
      Communicator comm = detail::CommunicatorAccess::make(std::move(parts));
      await_all_ranks();
      for (std::size_t step = 0; step < scenario_.steps.size(); ++step) {
        if (network_.random().one_in(4)) scheduler().sleep(4 * network_.delay());  // the program's own work
        if (step == fault_.step && fault_.kind != Kind::none && process.id() == fault_.ranks[0]) {
          if (fault_.kind == Kind::exit) return;
          start_fault(comm);
        }
        if (process.is_dead()) return;
        make_step(process, comm, scenario_.steps[step]);
      }
    } catch (const std::exception& error) {
      record_.breaches.push_back(fmt::format("rank {}: {}", process.id(), error.what()));
    }
  }

  /// Faults strike calls, and not connect().
  void await_all_ranks() {
    ++connected_ < scenario_.size() ? scheduler().wait(awaiting_all_, kNever) : scheduler().notify(awaiting_all_);
  }

  void start_fault(Communicator& comm) {
    if (fault_.kind == Kind::abort) return comm.abort("bad batch");
    if (fault_.kind == Kind::delay || fault_.kind == Kind::absence) return scheduler().sleep(fault_.lasting);
    scheduler().at(scheduler().now() + fault_.after, [this] {
      record_.struck = scheduler().now();
      if (fault_.kind == Kind::stall) return stall();
      if (fault_.kind != Kind::death)
        return network_.cut(fault_.ranks, fault_.kind == Kind::cut ? kNever : record_.struck + fault_.lasting);
      for (const int rank : fault_.ranks) network_.process(rank).kill();
    });
  }

  /// The cut comes once the others' messages have arrived, so the rank reads them with no news of their senders.
  void stall() {
    network_.process(fault_.ranks[0]).stall(record_.struck + fault_.lasting);
    if (network_.random().one_in(2))
      scheduler().at(record_.struck + 1s, [this] { network_.cut(fault_.ranks, kNever); });
  }

  void make_step(Process& process, Communicator& comm, const Step& step) {
    std::vector<Outcome>& outcomes = record_.outcomes[process.id()];
    Outcome& outcome = outcomes.emplace_back(Outcome{process.now()});
    const Stats& totals = detail::CommunicatorAccess::group(comm).totals();
    const Stats before = totals;
    process.take_traffic();
    try {
      const Value result = step.run(comm);
      if (step.errors.empty()) outcome.wrong = test::identical(result, step.results[process.id()]).message();
    } catch (const Error& error) {
      outcome.error = error;
    }
    outcome.ended = process.now();
    outcome.rounds = totals.rounds - before.rounds;
    outcome.bytes_sent = totals.bytes_sent - before.bytes_sent;
    outcome.traffic = process.take_traffic();
    if (process.is_dead()) outcomes.pop_back();
  }

  const Scenario& scenario_;
  const Fault& fault_;
  Network network_;
  DataLinks data_{network_};
  ControlLinks control_{network_};
  int connected_ = 0;
  Scheduler::Waiters awaiting_all_;
  Record record_;
};

}  // namespace

Record run(const Scenario& scenario) { return Job(scenario).run(); }

}  // namespace dictcomm::sim
