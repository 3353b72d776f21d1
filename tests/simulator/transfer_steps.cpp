// The steps of send and recv. Each ends with a barrier, so that all ranks have one outcome of it.
#include <fmt/format.h>

#include <numeric>

#include "tests/simulator/steps.hpp"

namespace dictcomm::sim {
namespace {

/// Distinct ranks, in any order.
std::vector<int> some_ranks(test::Random& random, int size, int count) {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  for (int i = 0; i < count; ++i) std::swap(ranks[i], ranks[i + random.below(size - i)]);
  ranks.resize(count);
  return ranks;
}

void transfer(Communicator& comm, bool sends, int peer) { sends ? comm.send({{"n", 1}}, peer) : (void)comm.recv(peer); }

}  // namespace

/// Messages between any pairs, in one order on all ranks, so that none waits for ever.
Step StepMaker::transfers() {
  const List dicts = any_dicts();
  std::vector<std::vector<int>> pairs(1 + random_.below(2 * size_));
  for (std::vector<int>& pair : pairs) pair = some_ranks(random_, size_, 2);
  Step step{fmt::format("{} sends", pairs.size()), {}, std::vector<Value>(size_, pairs.size())};
  step.run = [=, is_wrong = step.has_used_a_wrong_value](Communicator& comm) {
    for (std::size_t number = 0; number < pairs.size(); ++number) {
      const auto& dict = dicts[number % dicts.size()].as<Dict>();
      const GatherOptions options{.label = std::to_string(number)};
      if (comm.rank() == pairs[number][0]) comm.send(dict, pairs[number][1], options);
      if (comm.rank() == pairs[number][1] && !(comm.recv(pairs[number][0], options) == dict)) *is_wrong = true;
    }
    comm.barrier();
    return pairs.size();
  };
  return step;
}

/// Two ranks both send, or both receive. Each must get a mismatch, and go on.
Step StepMaker::crossed_transfers() {
  const std::vector<int> pair = some_ranks(random_, size_, 2);
  const bool sends = random_.one_in(2);
  const auto run = [=](Communicator& comm) {
    bool is_mismatch = false;
    try {
      if (comm.rank() == pair[0] || comm.rank() == pair[1]) transfer(comm, sends, pair[0] + pair[1] - comm.rank());
    } catch (const Error& error) {
      if (error.code() != Errc::call_mismatch) throw;
      is_mismatch = true;
    }
    comm.barrier();
    return is_mismatch;
  };
  Step step{fmt::format("ranks {} and {} both {}", pair[0], pair[1], sends ? "send" : "receive"), run,
            std::vector<Value>(size_, false)};
  step.results[pair[0]] = step.results[pair[1]] = true;
  return step;
}

/// A chain of ranks, each of which waits for the next. The last waits for the first, or in a collective like the rest.
Step StepMaker::deadlock() {
  const std::vector<int> chain = some_ranks(random_, size_, 2 + random_.below(size_ - 1));
  const bool is_ring = chain.size() > 2 && random_.one_in(2);
  const std::uint64_t ways = random_.bits();
  const Step collective = any_call(random_.below(kCalls));
  const auto run = [=](Communicator& comm) {
    const std::size_t place = std::ranges::find(chain, comm.rank()) - chain.begin();
    if (place + (is_ring ? 0 : 1) < chain.size())
      transfer(comm, (ways >> place & 1) != 0, chain[(place + 1) % chain.size()]);
    return collective.run(comm);
  };
  return {
      .name = fmt::format("a {} of {} transfers, and {}", is_ring ? "ring" : "chain", chain.size(), collective.name),
      .run = run,
      .errors = {Errc::timeout},
      .is_deadlock = true};
}

}  // namespace dictcomm::sim
