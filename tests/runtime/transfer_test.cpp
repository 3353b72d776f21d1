// send and recv, where they leave the communicator sound.
#include "tests/runtime/world.hpp"
#include "tests/support/random_values.hpp"

namespace dictcomm::test {
namespace {

Dict message(int from, int number) {
  Random random(from * 100 + number);
  Dict dict = random.dict();
  if (number % 3 == 1) dict["text"] = std::string(150'000, 'x');
  if (number % 3 == 2) dict["large"] = random.tensor(DType::f32, {300, 101});
  return dict;
}

/// The first rank and the last make one call each, and get one error.
void expect_both_fail(const std::function<void()>& first, const std::function<void()>& last, Errc code,
                      const Ranks& at_fault, const std::vector<std::string>& words) {
  std::optional<Error> error;
  if (rank() == 0 || is_last()) {
    error = error_from(rank() == 0 ? first : last);
    EXPECT_TRUE(is_error(error, code, words));
    EXPECT_EQ(error ? error->ranks() : Ranks(), at_fault);
  }
  const std::vector<Dict> texts = world().all_gather({{"text", error ? error->what() : ""}});
  EXPECT_IDENTICAL(texts.front(), texts.back());
  if (rank() == 0) world().send({{"n", 1}}, last_rank());
  if (is_last()) {
    EXPECT_IDENTICAL(world().recv(0), Dict{{"n", 1}});
  }
}

TEST(Transfer, MessagesOfOnePairArriveInOrderBetweenCollectives) {
  NEEDS_RANKS(2);
  const int next = (rank() + 1) % size();
  const int previous = (rank() + last_rank()) % size();
  for (int number = 0; number < 6; ++number) {
    if (rank() == 0) world().send(message(0, number), next);
    EXPECT_IDENTICAL(world().recv(previous), message(previous, number));
    if (rank() != 0) world().send(message(rank(), number), next);
    if (number % 2 == 0) {
      EXPECT_IDENTICAL(world().all_reduce(1), size());
    }
  }
}

TEST(Transfer, LeavesTheNumbersOfCollectivesAlone) {
  NEEDS_RANKS(2);
  const auto number = [] {
    const std::string text = error_from([] { world().barrier({.refusal = "no"}); }).value().what();
    return std::stoi(text.substr(text.find('#') + 1));
  };
  const int before = number();
  if (rank() == 0) world().send({}, 1);
  if (rank() == 1) (void)world().recv(0);
  EXPECT_EQ(number(), before + 1);
}

TEST(Transfer, UnequalLabelsAreAMismatch) {
  NEEDS_RANKS(2);
  expect_both_fail([] { world().send({}, last_rank(), {.label = "step/5"}); },
                   [] { (void)world().recv(0, {.label = "step/6"}); }, Errc::call_mismatch, {last_rank()},
                   {R"("step/5")", R"(recv from rank 0 "step/6")"});
}

TEST(Transfer, TwoSendsOrTwoReceivesThatFaceEachOtherAreAMismatch) {
  NEEDS_RANKS(2);
  const std::string last = std::to_string(last_rank());
  expect_both_fail([] { world().send(message(0, 2), last_rank()); }, [] { world().send(message(1, 1), 0); },
                   Errc::call_mismatch, {last_rank()},
                   {"send to rank " + last + " (transfer_test.cpp:", "send to rank 0 ("});
  expect_both_fail([] { (void)world().recv(last_rank()); }, [] { (void)world().recv(0); }, Errc::call_mismatch,
                   {last_rank()}, {"recv from rank " + last, "recv from rank 0"});
}

TEST(Transfer, AFaultOnEitherSideIsAnErrorOnBoth) {
  NEEDS_RANKS(2);
  const std::string last = std::to_string(last_rank());
  expect_both_fail([] { (void)world().recv(last_rank()); }, [] { world().send({}, 0, {.refusal = "no weights"}); },
                   Errc::invalid_argument, {last_rank()},
                   {"from rank " + last + " to rank 0", "on rank " + last + ", no weights"});
  expect_both_fail([] { (void)world().recv(last_rank(), {.refusal = "no room"}); }, [] { world().send({}, 0); },
                   Errc::invalid_argument, {0}, {"on rank 0, no room"});
}

TEST(Transfer, APeerThatIsNoOtherRankIsAnErrorOfThatRankAlone) {
  for (const int peer : {-1, rank(), size()}) {
    EXPECT_ERROR(world().send({}, peer), Errc::invalid_argument, "send (transfer_test.cpp:", "not another rank");
    EXPECT_ERROR(world().recv(peer), Errc::invalid_argument, "recv (");
  }
  world().barrier();
}

TEST(Transfer, GoesOnWhileAThirdRankHasJoined) {
  NEEDS_RANKS(3);
  if (rank() == 1) world().send(message(1, 2), 2);
  if (rank() == 2) {
    EXPECT_IDENTICAL(world().recv(1), message(1, 2));
  }
  world().join();
}

}  // namespace
}  // namespace dictcomm::test
