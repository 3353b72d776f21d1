// What the simulated ranks do, through the public API alone, and what a serial loop says should come of it.
#pragma once
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "tests/simulator/layout.hpp"

namespace dictcomm::sim {

/// One collective call, or a few that belong together. It can be run once.
struct Step {
  std::string name;
  /// What each rank does. It gives all that the rank has got from the call.
  std::function<Value(Communicator&)> run;
  std::vector<Value> results{};  ///< by rank
  std::vector<Errc> errors{};    ///< if there are any, all ranks must throw the same one of them instead
  bool is_deadlock = false;      ///< all ranks must throw a fatal error that says so, long before the timeout
  /// If not 0: what must cross between the hosts, summed over all ranks. Only eager messages and frames may
  /// come on top.
  std::uint64_t payload_across = 0;
  /// Set by a rank that gets a wrong value in a step which may yet throw.
  std::shared_ptr<bool> has_used_a_wrong_value = std::make_shared<bool>();
};

/// Makes the steps of one job. To test another call, add a method here and a line to any_call() or any().
class StepMaker {
 public:
  /// A layout, and the dict that each rank keeps for it.
  struct Reduction {
    Layout layout;
    std::shared_ptr<std::vector<Dict>> kept;
  };

  StepMaker(test::Random& random, int size);

  Step any();

  Reduction reduction(const Layout::Traits& traits);
  Step all_reduce(const Reduction& reduction);
  Step barrier();
  Step all_gather();
  Step broadcast();
  // These are told the number of hosts.
  Step bulk_all_reduce(int hosts) const;
  Step bulk_broadcast(int hosts);
  Step bulk_all_gather(int hosts);

 private:
  static constexpr int kCalls = 10;

  Step any_call(int choice);
  Step gather();
  Step broadcast_in_place();
  Step all_gather_object();
  Step scatter();
  Step all_to_all();
  Step gather_each();
  Step transfers();
  Step crossed_transfers();
  Step deadlock();
  Step different_calls();
  Step bad_value();
  Step join();
  Step split();

  const Reduction& any_reduction() { return reductions_[random_.below(reductions_.size())]; }
  std::vector<test::RankInput> fill(const Layout& layout, int ranks);
  Step all_reduce(const Reduction& reduction, std::vector<test::RankInput> inputs);
  List any_dicts();

  test::Random& random_;
  int size_;
  std::vector<Reduction> reductions_;  // few, so that they repeat and alternate
};

/// The reason with which a rank aborts its communicator when a group that it has split off has failed.
inline constexpr std::string_view kGroupFailed = "its group has failed";

}  // namespace dictcomm::sim
