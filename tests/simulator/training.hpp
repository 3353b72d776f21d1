// A training loop that commits each step and recovers from each failure, with faults at any point of it.
#pragma once
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tests/simulator/cluster.hpp"

namespace dictcomm::sim {

inline constexpr std::chrono::milliseconds kHeartbeat{400};

/// One of several faults. Each waits for its moment once the one before has struck.
struct Blow {
  enum class Kind { death, stop, cut, abort, exit, refusal };
  /// As some rank enters one of the first three, sends one of the next two, or at once.
  enum class Moment { step, commit, recover, roll_call, verdict, any };

  Kind kind;
  std::vector<int> ranks;  ///< original ones, ascending; the last three kinds wait for these to be outside a call
  Moment moment;
  int moments_to_skip;
  Duration after;
  Duration lasting;  ///< of a stop or a cut

  bool silences() const { return (kind == Kind::stop || kind == Kind::cut) && lasting > kHeartbeat / 5; }
};

struct Training {
  std::uint64_t seed = 0;
  std::vector<int> hosts;
  detail::SharedSettings settings;
  Weather weather;
  int steps = 0;
  std::int64_t elements = 0;  ///< of the gradient
  std::vector<Blow> blows;

  int size() const { return static_cast<int>(hosts.size()); }
  std::string describe() const;
};

Training training_of(std::uint64_t seed);
/// What an original rank adds to each element in a step. All sums of these are exact.
inline double gradient(int rank, int step) { return (rank + 3) * (rank + 7 * step + 1); }

/// A call of commit() or recover() that has returned.
struct Milestone {
  int step;
  std::vector<int> members;   ///< original ranks
  std::optional<double> sum;  ///< none for recover()

  bool operator==(const Milestone&) const = default;
  std::string describe() const;
};

struct Life {
  std::vector<Milestone> milestones;
  bool is_struck = false;  ///< killed, or made to abort or exit
  bool has_finished = false;
  std::optional<Error> error;  ///< that ended it
  std::vector<std::string> diary;
};

struct History {
  std::vector<Life> lives;  ///< by original rank
  std::size_t blows_struck = 0;
  bool has_ended = false;
  std::vector<std::string> breaches;
  std::map<std::string, std::uint64_t> events;  ///< counted, to see what a sweep reaches
  std::uint64_t fingerprint = 0;
};

History run(const Training& training);
std::vector<std::string> broken_promises(const Training& training, const History& history);
/// Those that a sweep must reach.
std::vector<std::string> training_events();

}  // namespace dictcomm::sim
