// Real ranks for a test that needs a world of its own.
#pragma once
#include <chrono>
#include <functional>
#include <optional>
#include <vector>

#include <dictcomm/dictcomm.hpp>

namespace dictcomm::test {

/// How one rank's process ended.
struct Outcome {
  std::optional<Error> error;  ///< what its body threw
  int exit_code = 0;           ///< 1 after a failed expectation or any other exception
  int signal = 0;              ///< what killed it; SIGKILL if it ran past the limit
};

/// Gets a Config with rank, size and rendezvous set, and runs in a process of its own. It may use EXPECT and ASSERT.
using RankBody = std::function<void(Config)>;

/// Forks `size` ranks and waits for them. The caller must have no threads, and so no communicator.
std::vector<Outcome> run_ranks(int size, const RankBody& body, std::chrono::seconds limit = std::chrono::seconds(60));

/// As run_ranks, and fails the test unless every rank returns with all its expectations met.
void expect_ranks_pass(int size, const RankBody& body, std::chrono::seconds limit = std::chrono::seconds(60));

/// std::exit() for a rank that leaves its communicator open on purpose, which LeakSanitizer would hold against it.
[[noreturn]] void exit_while_connected(int code);

}  // namespace dictcomm::test
