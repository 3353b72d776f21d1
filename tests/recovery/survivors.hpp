// What the tests of recovery share.
#pragma once
#include "tests/failures/scene.hpp"

namespace dictcomm::test {

using Ranks = std::vector<int>;

/// The communicator works, and has these original ranks in this order.
inline void expect_members(Communicator& comm, const Ranks& members) {
  ASSERT_EQ(comm.size(), std::ssize(members));
  EXPECT_EQ(comm.original_rank(), members[comm.rank()]);
  EXPECT_EQ(comm.all_gather_object(comm.original_rank()), members);
}

/// Those ranks were killed, and all others returned with their expectations met.
inline void expect_killed(const std::vector<Outcome>& outcomes, const Ranks& victims) {
  for (int rank = 0; rank < std::ssize(outcomes); ++rank) {
    const Outcome& outcome = outcomes[rank];
    if (outcome.error) ADD_FAILURE() << "rank " << rank << " threw: " << outcome.error->what();
    EXPECT_EQ(outcome.signal, std::ranges::count(victims, rank) != 0 ? SIGKILL : 0) << "rank " << rank;
    EXPECT_EQ(outcome.exit_code, 0) << "rank " << rank;
  }
}

/// Kills that original rank, and has the others fail.
inline void lose(Communicator& comm, int victim) {
  if (comm.original_rank() == victim) raise(SIGKILL);
  EXPECT_ERROR(comm.barrier(), Errc::peer_failed, "");
}

}  // namespace dictcomm::test
