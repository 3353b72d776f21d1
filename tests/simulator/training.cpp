#include "tests/simulator/training.hpp"

#include <fmt/format.h>

#include "base/rank_list.hpp"
#include "runtime/state.hpp"

namespace dictcomm::sim {
namespace {

using Kind = Blow::Kind;
using Moment = Blow::Moment;

constexpr const char* kKinds[] = {"death", "stop", "cut", "abort", "exit", "refusal"};
constexpr const char* kMoments[] = {"step", "commit", "recover", "roll call", "verdict", "any time"};

const char* name(Kind kind) { return kKinds[static_cast<int>(kind)]; }
const char* name(Moment moment) { return kMoments[static_cast<int>(moment)]; }

class Job {
 public:
  explicit Job(const Training& training)
      : training_(training), cluster_(training.hosts, training.weather, training.seed), ranks_(training.size()) {}

  History run() {
    history_.lives.resize(training_.size());
    cluster_.control().observe([this](const detail::control::Message& message) {
      if (std::holds_alternative<detail::control::Roll>(message)) reach(Moment::roll_call);
      if (std::holds_alternative<detail::control::Verdict>(message)) reach(Moment::verdict);
    });
    history_.has_ended =
        cluster_.run(training_.settings, [this](Process& process, Communicator& comm) { train(process, comm); });
    history_.breaches = cluster_.breaches();
    history_.fingerprint = network().fingerprint();
    return std::move(history_);
  }

 private:
  struct Rank {
    Moment place = Moment::step;
    std::optional<Kind> order;  // to abort, exit or refuse
  };
  struct Exit {};

  Network& network() { return cluster_.network(); }

  void train(Process& process, Communicator& comm) {
    Life& life = history_.lives[process.id()];
    try {
      for (int step = 0; step < training_.steps;) {
        try {
          make_step(process, comm, step);
          ++step;
        } catch (const Error& error) {
          note(process, error.what());
          if (error.code() == Errc::invalid_argument && was_refused_) continue;
          if (error.code() != Errc::peer_failed && error.code() != Errc::peer_aborted) throw;
          enter(process, comm, Moment::recover);
          comm = comm.recover();
          pass(process, comm, step, std::nullopt);
        }
      }
      life.has_finished = !process.is_dead();
    } catch (const Error& error) {
      note(process, error.what());
      life.error = error;
      for (const char* words : {"been left out", "no quorum"})
        history_.events[words] += std::string_view(error.what()).find(words) != std::string_view::npos ? 1 : 0;
    } catch (const Exit&) {
      note(process, "exits");
    }
  }

  void make_step(Process& process, Communicator& comm, int step) {
    enter(process, comm, Moment::step);
    const std::vector<double> mine(training_.elements, gradient(comm.original_rank(), step));
    const Reduced reduced = comm.all_reduce(Dict{{"w", Tensor::from(mine)}});
    const auto sums = reduced.values.at("w").as<Tensor>().to_vector<double>();
    enter(process, comm, Moment::commit);
    const bool refuses = ranks_[process.id()].order == Kind::refusal;
    if (refuses) ranks_[process.id()].order.reset();
    was_refused_ |= refuses;
    comm.commit({.refusal = refuses ? "the loss is not finite" : ""});
    const detail::FailureDetector* const detector = detail::CommunicatorAccess::group(comm).detector();
    history_.events["commit in spite of a failure"] += detector != nullptr && detector->has_failure() ? 1 : 0;
    pass(process, comm, step, std::ranges::count(sums, sums[0]) == std::ssize(sums) ? sums[0] : -1);
  }

  void enter(Process& process, Communicator& comm, Moment place) {
    if (network().random().one_in(4)) network().scheduler().sleep(4 * network().delay());  // the program's own work
    process.await_end_of_stall();
    Rank& rank = ranks_[process.id()];
    rank.place = place;
    reach(place);
    if (process.is_dead() || rank.order == Kind::exit) throw Exit();
    if (rank.order == Kind::abort) comm.abort("bad batch");
  }

  void pass(Process& process, const Communicator& comm, int step, std::optional<double> sum) {
    if (process.is_dead()) throw Exit();
    Milestone milestone{step, {}, sum};
    const std::vector<int> lost = comm.lost();
    for (int rank = 0; rank < training_.size(); ++rank) {
      if (!std::ranges::binary_search(lost, rank)) milestone.members.push_back(rank);
    }
    if (std::ssize(milestone.members) != comm.size() || milestone.members[comm.rank()] != process.id() ||
        comm.original_rank() != process.id())
      network().breach(fmt::format("rank {} is not where lost() puts it", process.id()));
    note(process, milestone.describe());
    history_.lives[process.id()].milestones.push_back(std::move(milestone));
    ++history_.events[sum ? "commit" : "recover"];
  }

  void note(const Process& process, std::string_view text) {
    const std::chrono::duration<double, std::milli> time = process.now() - kStart;
    history_.lives[process.id()].diary.push_back(fmt::format("{:.3f} ms: {}", time.count(), text));
  }

  void reach(Moment moment) {
    if (is_coming_ || history_.blows_struck == training_.blows.size()) return;
    const Blow& blow = training_.blows[history_.blows_struck];
    if (blow.moment != moment || (moment != Moment::any && skipped_++ < blow.moments_to_skip)) return;
    is_coming_ = true;
    network().scheduler().at(network().scheduler().now() + blow.after, [this, &blow] {
      strike(blow);
      ++history_.blows_struck;
      is_coming_ = false;
      skipped_ = 0;
      reach(Moment::any);
    });
  }

  void strike(const Blow& blow) {
    const Time until = blow.lasting == Duration::max() ? kNever : network().scheduler().now() + blow.lasting;
    if (blow.kind == Kind::cut) network().cut(blow.ranks, until);
    for (const int rank : blow.ranks) {
      Process& process = network().process(rank);
      Life& life = history_.lives[rank];
      note(process, name(blow.kind));
      if (!life.has_finished && !life.error && !life.is_struck && blow.kind <= Kind::cut) {
        const Moment place = blow.moment == Moment::roll_call ? blow.moment : ranks_[rank].place;
        ++history_.events[fmt::format("{} in {}", name(blow.kind), name(place))];
      }
      life.is_struck |= blow.kind == Kind::death || blow.kind == Kind::abort || blow.kind == Kind::exit;
      if (blow.kind == Kind::death) process.kill();
      if (blow.kind == Kind::stop) process.stop(until);
      if (blow.kind >= Kind::abort) ranks_[rank].order = blow.kind;
    }
  }

  const Training& training_;
  Cluster cluster_;
  std::vector<Rank> ranks_;
  int skipped_ = 0;
  bool is_coming_ = false;
  bool was_refused_ = false;
  History history_;
};

}  // namespace

History run(const Training& training) { return Job(training).run(); }

std::vector<std::string> training_events() {
  std::vector<std::string> events{"commit", "commit in spite of a failure", "recover", "been left out", "no quorum"};
  for (const Kind kind : {Kind::death, Kind::stop, Kind::cut}) {
    for (const Moment place : {Moment::step, Moment::commit, Moment::roll_call, Moment::recover})
      events.push_back(fmt::format("{} in {}", name(kind), name(place)));
  }
  return events;
}

std::string Milestone::describe() const {
  return sum ? fmt::format("commits step {} with {}, as {}", step, detail::rank_list(members), *sum)
             : fmt::format("recovers before step {} with {}", step, detail::rank_list(members));
}

std::string Training::describe() const {
  std::string text = fmt::format("seed {}: {} ranks, {} steps, {} heartbeat", seed, size(), steps,
                                 settings.heartbeat_timeout() ? "a" : "no");
  for (const Blow& blow : blows) {
    text += fmt::format("; {} of {} at {}", name(blow.kind), detail::rank_list(blow.ranks), name(blow.moment));
    if (blow.kind == Kind::stop || (blow.kind == Kind::cut && blow.lasting != Duration::max()))
      text += fmt::format(" for {} ms", std::chrono::duration_cast<std::chrono::milliseconds>(blow.lasting).count());
  }
  return text;
}

}  // namespace dictcomm::sim
