#include "tests/simulator/promises.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace dictcomm::sim {
namespace {

using namespace std::chrono_literals;
using Kind = Fault::Kind;

// Beyond its timeout, a call gives silent ranks time to answer, twice, and then hands the news on.
constexpr auto kLongestCall = kTimeout + 3s;
// A death is no matter of timeouts. The roll call takes a second at most.
constexpr auto kLongestToHearOfDeath = 1500ms;
constexpr auto kLongestToFindDeadlock = 1s;
constexpr std::uint64_t kLargestBulkFrame = 192;

bool is_same(const Error& a, const Error& b) {
  return a.code() == b.code() && a.ranks() == b.ranks() && std::string_view(a.what()) == b.what();
}

std::string quote(const Error& error) { return fmt::format("{} ({})", name(error.code()), error.what()); }

/// Each check looks at one rank's outcome of one step, and says what is wrong with it.
class Checks {
 public:
  Checks(const Scenario& scenario, const Record& record, int rank, std::size_t step)
      : scenario_(scenario),
        fault_(scenario.fault),
        record_(record),
        step_(step),
        stalled_for_(fault_.kind == Kind::stall && rank == fault_.ranks[0] ? fault_.lasting : Duration()),
        outcome_(record.outcomes[rank][step]),
        previous_(step > 0 ? &record.outcomes[rank][step - 1] : nullptr) {}

  std::string no_hang() const {
    if (outcome_.ended == kNever) return "never ends";
    if (outcome_.ended - outcome_.began > kLongestCall + stalled_for_) return "ends long after its deadline";
    if (!is_first_fatal_error()) return "";
    if (is_due_deadlock()) {
      const bool is_slow = fault_.kind == Kind::none && outcome_.ended - outcome_.began > kLongestToFindDeadlock;
      return is_slow ? "is slow to find a deadlock" : "";
    }
    // Ranks that wait for each other would end by a timeout too.
    const bool is_before_fault = record_.struck != kNever ? outcome_.ended < record_.struck : step_ < fault_.step;
    if (fault_.is_harmless() || is_before_fault) return "fails for no reason with " + quote(*outcome_.error);
    if (fault_.kind == Kind::death && outcome_.ended > std::max(outcome_.began, record_.struck) + kLongestToHearOfDeath)
      return "is slow to hear of a death, and then fails with " + quote(*outcome_.error);
    return "";
  }

  /// The serial loop adds in the order of the tree over ranks, so this checks for the same bits too.
  std::string right_answer() const {
    const std::vector<Errc>& errors = scenario_.steps[step_].errors;
    if (outcome_.has_result())
      return errors.empty() ? outcome_.wrong : fmt::format("returns where {} is due", name(errors[0]));
    if (!outcome_.error || outcome_.is_fatal() || std::ranges::count(errors, outcome_.error->code()) != 0) return "";
    return "throws " + quote(*outcome_.error);
  }

  std::string one_outcome(const Outcome* first_refusal, std::size_t first_fatal_step) const {
    if (previous_ != nullptr && previous_->is_fatal() && outcome_.ended != kNever &&
        !(outcome_.error && is_same(*outcome_.error, *previous_->error)))
      return "does not throw its fatal error again";
    if (outcome_.ended == kNever || outcome_.is_fatal()) return "";
    if (step_ > first_fatal_step) return fmt::format("goes on, though step {} was fatal elsewhere", first_fatal_step);
    if (first_refusal == nullptr || (outcome_.error && is_same(*outcome_.error, *first_refusal->error))) return "";
    return fmt::format("{}, but another rank throws {}",
                       outcome_.error ? "throws " + quote(*outcome_.error) : "returns", quote(*first_refusal->error));
  }

  std::string right_blame() const {
    if (!is_first_fatal_error() || fault_.is_harmless() || is_due_deadlock() || is_fair(*outcome_.error)) return "";
    return "throws " + quote(*outcome_.error);
  }

 private:
  bool is_first_fatal_error() const { return outcome_.is_fatal() && (previous_ == nullptr || !previous_->is_fatal()); }

  bool is_due_deadlock() const {
    return scenario_.steps[step_].is_deadlock && outcome_.error->code() == Errc::timeout &&
           std::string_view(outcome_.error->what()).find("wait for each other") != std::string_view::npos;
  }

  bool is_fair(const Error& error) const {
    const Errc code = error.code();
    if (code == Errc::corrupt_data) return record_.has_given_garbage;
    if (std::string_view(error.what()).find(kGroupFailed) != std::string_view::npos) return true;
    // Each side blames those that it cannot hear, and the news of its own ranks may have come by way of the other.
    if (fault_.kind == Kind::cut || fault_.kind == Kind::stall) return code == Errc::timeout;
    if (fault_.kind == Kind::absence) return code == Errc::timeout && error.ranks() == fault_.ranks;
    if (fault_.kind == Kind::abort) return code == Errc::peer_aborted && error.ranks() == fault_.ranks;
    if (code != Errc::peer_failed || error.ranks().empty()) return false;
    return error.ranks() == fault_.ranks || (may_have_left() && std::ranges::includes(fault_.ranks, error.ranks()));
  }

  /// Once a rank has, there is no roll call, and an error names only the deaths heard of so far.
  bool may_have_left() const {
    return std::ranges::any_of(record_.outcomes, [this](const std::vector<Outcome>& outcomes) {
      return (outcomes.size() == scenario_.steps.size() && !outcomes.back().is_fatal()) ||
             std::ranges::any_of(
                 outcomes, [](const Outcome& each) { return each.error && each.error->code() == Errc::peer_aborted; });
    });
  }

  const Scenario& scenario_;
  const Fault& fault_;
  const Record& record_;
  std::size_t step_;
  Duration stalled_for_;
  const Outcome& outcome_;
  const Outcome* previous_;
};

}  // namespace

std::vector<std::string> broken_promises(const Scenario& scenario, const Record& record) {
  std::vector<std::string> broken = record.breaches;
  std::size_t first_fatal_step = SIZE_MAX;
  for (std::size_t step = 0; step < scenario.steps.size(); ++step) {
    if (*scenario.steps[step].has_used_a_wrong_value)
      broken.push_back(fmt::format("the right answer, to the bit: step {} ({}) gave out a wrong value", step,
                                   scenario.steps[step].name));
    const Outcome* first_refusal = nullptr;
    for (const std::vector<Outcome>& outcomes : record.outcomes) {
      if (step >= outcomes.size() || !outcomes[step].error) continue;
      if (outcomes[step].is_fatal()) first_fatal_step = std::min(first_fatal_step, step);
      if (!outcomes[step].is_fatal() && first_refusal == nullptr) first_refusal = &outcomes[step];
    }
    for (int rank = 0; rank < scenario.size(); ++rank) {
      if (step >= record.outcomes[rank].size()) continue;
      const auto note = [&](const char* promise, const std::string& how) {
        if (how.empty()) return;
        broken.push_back(
            fmt::format("{}: step {} ({}) on rank {}: {}", promise, step, scenario.steps[step].name, rank, how));
      };
      const Checks checks(scenario, record, rank, step);
      note("no hang", checks.no_hang());
      note("the right answer, to the bit", checks.right_answer());
      note("one outcome", checks.one_outcome(first_refusal, first_fatal_step));
      note("the right blame", checks.right_blame());
    }
  }
  for (std::size_t step = 0; step < std::min(scenario.steps.size(), first_fatal_step); ++step) {
    const std::uint64_t due = scenario.steps[step].payload_across;
    std::uint64_t crossed = 0;
    for (const std::vector<Outcome>& outcomes : record.outcomes)
      crossed += step < outcomes.size() ? outcomes[step].traffic.payload_across : 0;
    const std::uint64_t frames = scenario.settings.eager_bytes < kLargestBulkFrame
                                     ? kLargestBulkFrame * scenario.size() * scenario.host_count()
                                     : 0;
    if (due != 0 && (crossed < due || crossed > due + frames)) {
      broken.push_back(fmt::format("one crossing: step {} ({}) sent {} bytes between the hosts, where {} are due", step,
                                   scenario.steps[step].name, crossed, due));
    }
  }
  if (!record.has_ended && broken.empty()) broken.emplace_back("no hang: a rank hangs outside any call");
  return broken;
}

}  // namespace dictcomm::sim
