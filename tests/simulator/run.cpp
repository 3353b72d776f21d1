#include "tests/simulator/run.hpp"

#include "runtime/state.hpp"
#include "tests/support/checks.hpp"

namespace dictcomm::sim {
namespace {

using namespace std::chrono_literals;
using Kind = Fault::Kind;

class Job {
 public:
  explicit Job(const Scenario& scenario)
      : scenario_(scenario), fault_(scenario.fault), cluster_(scenario.hosts, scenario.weather, scenario.seed) {}

  Record run() {
    record_.outcomes.resize(scenario_.size());
    record_.has_ended =
        cluster_.run(scenario_.settings, [this](Process& process, Communicator& comm) { be_rank(process, comm); });
    record_.has_given_garbage = cluster_.data().has_given_garbage();
    record_.breaches = cluster_.breaches();
    record_.fingerprint = network_.fingerprint();
    return std::move(record_);
  }

 private:
  Scheduler& scheduler() { return network_.scheduler(); }

  /// It goes on after errors of any kind, so that the checks see what later calls do.
  void be_rank(Process& process, Communicator& comm) {
    for (std::size_t step = 0; step < scenario_.steps.size(); ++step) {
      if (network_.random().one_in(4)) scheduler().sleep(4 * network_.delay());  // the program's own work
      if (step == fault_.step && fault_.kind != Kind::none && process.id() == fault_.ranks[0]) {
        if (fault_.kind == Kind::exit) return;
        start_fault(comm);
      }
      if (process.is_dead()) return;
      make_step(process, comm, scenario_.steps[step]);
    }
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
  Cluster cluster_;
  Network& network_ = cluster_.network();
  Record record_;
};

}  // namespace

Record run(const Scenario& scenario) { return Job(scenario).run(); }

}  // namespace dictcomm::sim
