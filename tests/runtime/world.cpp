#include "tests/runtime/world.hpp"

#include <cstdio>
#include <cstdlib>
#include <numeric>

namespace dictcomm::test {
namespace {

Communicator* communicator = nullptr;

class FailurePrinter : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo& test) override { test_ = &test; }
  void OnTestPartResult(const testing::TestPartResult& part) override {
    if (!part.failed()) return;
    std::printf("[ rank %d ] %s.%s, %s:%d\n%s\n", rank(), test_->test_suite_name(), test_->name(),
                part.file_name() != nullptr ? part.file_name() : "", part.line_number(), part.message());
    std::fflush(stdout);
  }

  const testing::TestInfo* test_ = nullptr;
};

// A rank that leaves a test early meets the others' calls with this barrier. They get call_mismatch and leave too, so
// that one failure does not spread to the tests that follow.
class Regroup : public testing::EmptyTestEventListener {
  void OnTestEnd(const testing::TestInfo& test) override {
    constexpr int kAttempts = 1000;
    std::optional<Error> error;
    for (int attempt = 0; attempt < kAttempts; ++attempt) {
      error = error_from([] { world().barrier({.label = "end of test"}); });
      if (!error) return;
      if (!error->recoverable()) break;
      if (attempt == 0) ADD_FAILURE() << "the ranks did not finish together: " << error->what();
    }
    std::printf("[ rank %d ] cannot go on after %s: %s\n", rank(), test.name(), error->what());
    std::fflush(stdout);
    std::_Exit(1);
  }
};

int run_tests() {
  Communicator connected = Communicator::connect();
  communicator = &connected;

  testing::TestEventListeners& listeners = testing::UnitTest::GetInstance()->listeners();
  if (rank() != 0) {
    delete listeners.Release(listeners.default_result_printer());
    listeners.Append(new FailurePrinter);
  }
  listeners.Append(new Regroup);
  const int status = RUN_ALL_TESTS();

  // The launcher ends the job at the first failing exit, so let every rank print its report first.
  std::fflush(stdout);
  world().barrier();
  communicator = nullptr;
  return status;
}

}  // namespace

Communicator& world() { return *communicator; }

Ranks ranks_from(int first) {
  Ranks ranks(size() - first);
  std::iota(ranks.begin(), ranks.end(), first);
  return ranks;
}

Dict mine(const std::vector<Dict>& dicts) { return rank() < std::ssize(dicts) ? dicts[rank()] : Dict{}; }

testing::AssertionResult all_fail(const std::function<void()>& call, Errc code, const Ranks& at_fault,
                                  const std::vector<std::string>& words) {
  const std::optional<Error> error = error_from(call);
  const std::string message = error ? error->what() : "";
  const std::vector<Dict> heard = world().all_gather({{"message", message}});

  if (testing::AssertionResult matches = is_error(error, code, words); !matches || !error) return matches;
  if (error->ranks() != at_fault) {
    return testing::AssertionFailure() << "ranks() is " << testing::PrintToString(error->ranks()) << ", not "
                                       << testing::PrintToString(at_fault) << ", in: " << message;
  }
  const auto first = heard.front().at("message").as<std::string>();
  if (message != first) return testing::AssertionFailure() << "rank 0 got: " << first << "\nbut this got: " << message;
  return testing::AssertionSuccess();
}

}  // namespace dictcomm::test

int main(int argc, char** argv) try {
  testing::InitGoogleTest(&argc, argv);
  return dictcomm::test::run_tests();
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
