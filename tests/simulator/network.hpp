// The processes of a simulated job, and what lies between them: delays, cuts and deaths.
#pragma once
#include <algorithm>
#include <deque>
#include <set>
#include <stdexcept>
#include <string>
#include <utility>

#include "tests/simulator/scheduler.hpp"
#include "tests/support/random_values.hpp"

namespace dictcomm::sim {

using test::Random;

/// How the network behaves when nothing has failed.
struct Weather {
  Duration latency = std::chrono::microseconds(10);  ///< a message takes up to twice this
  int hiccup_one_in = 0;                             ///< messages, of which one takes up to 5 ms; 0 for none
  int unbuffered_one_in = 0;                         ///< sends, of which one is done only once it has been received
  bool is_shm = false;                               ///< within each host; see Transport::is_shm
  /// Whether bytes that are still on their way may be lost with a socket: a dead rank's, or one that is closed on a
  /// rank that is stopped or cut off.
  bool loses_last_words = false;
};

/// What a process has sent as data.
struct Traffic {
  std::set<int> peers;
  std::uint64_t bytes_across = 0;    ///< to other hosts
  std::uint64_t payload_across = 0;  ///< of those, in messages that are not eager
};

/// One rank's process, and its clock.
class Process final : public detail::TimeSource {
 public:
  /// The fiber of a dead process is unwound by this, and nothing that it does meanwhile reaches the others.
  struct Killed : std::exception {};

  Process(Scheduler& scheduler, int id, int host) : scheduler_(scheduler), id_(id), host_(host) {}

  int id() const { return id_; }
  int host() const { return host_; }
  Time now() const override { return scheduler_.now(); }
  void yield() override { await_data(std::chrono::milliseconds(1)); }
  void await_data(Duration limit) { scheduler_.wait(awaiting_data_, now() + limit); }
  void notify_of_data() { scheduler_.notify(awaiting_data_); }

  /// Its calls make no progress until then. Its failure detector goes on.
  void stall(Time until) { stalled_until_ = std::max(stalled_until_, until); }
  void await_end_of_stall() {
    while (now() < stalled_until_) scheduler_.sleep(stalled_until_ - now());
  }
  /// Nothing of it runs until then, as after SIGSTOP.
  void stop(Time until) { stall(stopped_until_ = std::max(stopped_until_, until)); }
  Time stopped_until() const { return stopped_until_; }
  bool is_stopped() const { return now() < stopped_until_; }

  void count_message(const Process& to, std::size_t bytes, bool is_eager) {
    traffic_.peers.insert(to.id());
    if (to.host() == host()) return;
    traffic_.bytes_across += bytes;
    traffic_.payload_across += is_eager ? 0 : bytes;
  }
  /// Since the last call of this.
  Traffic take_traffic() { return std::exchange(traffic_, {}); }

  bool is_dead() const { return is_dead_; }
  /// For what the kernel does when a process dies.
  void at_death(std::function<void()> action) { at_death_.push_back(std::move(action)); }
  void kill();

 private:
  Scheduler& scheduler_;
  int id_;
  int host_;
  Traffic traffic_;
  Scheduler::Waiters awaiting_data_;
  Time stalled_until_{};
  Time stopped_until_{};
  bool is_dead_ = false;
  std::vector<std::function<void()>> at_death_;
};

/// One direction of a connection. What it carries arrives in order; different wires overtake each other freely.
struct Wire {
  const Process* from;
  const Process* to;
  Time last_arrival{};
};

class Network {
 public:
  /// `hosts` has that of each process.
  Network(const std::vector<int>& hosts, const Weather& weather, std::uint64_t seed);

  Scheduler& scheduler() { return scheduler_; }
  Random& random() { return random_; }
  const Weather& weather() const { return weather_; }
  Process& process(int id) { return processes_[id]; }

  /// Runs `arrive` at the other end, after a delay.
  void carry(Wire& wire, std::size_t bytes, std::function<void()> arrive);
  Duration delay();
  /// Parts these processes, ascending, from the rest. As with TCP, nothing breaks, and what is sent meanwhile arrives
  /// at `until`.
  void cut(std::vector<int> side, Time until);
  bool is_cut(const Process& one, const Process& other) const { return end_of_cuts(one, other) > scheduler_.now(); }
  /// Whether all that is still on its way there is lost, if the sender's socket closes now.
  bool drops_last_words(const Wire& wire) const;

  /// The library has broken the contract of Transport. Keeps the reason for the report, and throws.
  [[noreturn]] void breach(const std::string& why);
  const std::vector<std::string>& breaches() const { return breaches_; }
  /// A hash of all that has been carried, and when. Two runs of one seed have the same.
  std::uint64_t fingerprint() const { return fingerprint_; }

 private:
  struct Cut {
    std::vector<int> side;
    Time until;
  };

  Time end_of_cuts(const Process& one, const Process& other) const;

  std::uint64_t seed_;
  Scheduler scheduler_;
  Weather weather_;
  Random random_;
  std::deque<Process> processes_;
  std::vector<Cut> cuts_;
  std::vector<std::string> breaches_;
  std::uint64_t fingerprint_ = 0;
};

}  // namespace dictcomm::sim
