// `dictcomm run` with shell scripts for ranks. Child::output() returns only when no process of the job holds stdout
// any more, so a process left behind fails whichever test left it.
#include <gtest/gtest.h>

#include <algorithm>
#include <set>
#include <sstream>

#include "tests/bootstrap/child.hpp"
#include "tests/support/stopwatch.hpp"

namespace dictcomm::test_process {
namespace {

// Idles for longer than any test waits, and runs traps between naps. (A shell's `wait` can lose one of two signals.)
constexpr const char* kIdle = "echo ready$RANK; i=0; while [ $((i += 1)) -lt 6000 ]; do sleep 0.02; done";

std::function<std::string()> run(int ranks, const std::string& script, Words flags = {}) {
  flags.insert(flags.begin(), {CLI_PATH, "run", "-n", std::to_string(ranks)});
  flags.insert(flags.end(), {"sh", "-c", script});
  return program(flags);
}

void await_ranks(Child& job, int ranks, const std::string& word = "ready") {
  for (int rank = 0; rank < ranks; ++rank) job.await(word + std::to_string(rank) + "\n");
}

std::multiset<std::string> lines(const std::string& text, std::string_view prefix = "") {
  std::multiset<std::string> found;
  std::istringstream in(text);
  for (std::string line; std::getline(in, line);) {
    if (line.starts_with(prefix)) found.insert(line.substr(prefix.size()));
  }
  return found;
}

pid_t pid_after(Child& job, const std::string& label) { return std::stoi(*lines(job.await(label), label).begin()); }

// A pseudo-terminal, as the controlling terminal and stdin of a job.
class Terminal {
 public:
  Terminal() : keyboard_(posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC)) {
    if (!keyboard_ || unlockpt(keyboard_.get()) != 0) throw std::runtime_error("no pseudo-terminal");
  }
  std::function<std::string()> attach(const std::function<std::string()>& body) const {
    return [=, this] { return dup2(open(ptsname(keyboard_.get()), O_RDWR), STDIN_FILENO) < 0 ? "no stdin" : body(); };
  }
  void type(std::string_view keys) const {
    ASSERT_EQ(write(keyboard_.get(), keys.data(), keys.size()), std::ssize(keys));
  }

 private:
  detail::FileDescriptor keyboard_;
};

TEST(Cli, PrintsItsVersion) {
  Child cli(program({CLI_PATH, "--version"}));
  EXPECT_EQ(cli.output(), "dictcomm " PROJECT_VERSION "\n");
  EXPECT_EQ(cli.exit_code(), 0);
}

TEST(Cli, NamesWhatIsWrongWithItsFlags) {
  const std::pair<Words, const char*> cases[] = {
      {{CLI_PATH}, "subcommand"},
      {{CLI_PATH, "run", "true"}, "--ranks"},
      {{CLI_PATH, "run", "-n"}, "--ranks"},
      {{CLI_PATH, "run", "-n", "0", "true"}, "--ranks"},
      {{CLI_PATH, "run", "-n", "2", "--"}, "program"},
      {{CLI_PATH, "run", "-n", "2", "--gracee", "true"}, "--gracee"},
      {{CLI_PATH, "run", "-n", "2", "--grace", "soon", "true"}, "\"soon\""},
      {{CLI_PATH, "run", "-n2", "--nodes=2", "true"}, "needs --node-rank"},
      {{CLI_PATH, "run", "-n2", "--nodes=2", "--node-rank=2", "true"}, "below --nodes (2)"},
      {{CLI_PATH, "run", "-n2", "--nodes=2", "--node-rank=1", "true"}, "needs --rendezvous"},
      {{CLI_PATH, "run", "-n2", "--nodes=2", "--node-rank=1", "--rendezvous=@here", "true"}, "needs --rendezvous"},
      {{CLI_PATH, "run", "-n2", "--nodes=2", "--node-rank=1", "--rendezvous=localhost:1", "true"}, "DICTCOMM_TOKEN"},
      {{CLI_PATH, "run", "-n2", "--rendezvous", "localhost", "true"}, "\"localhost\" is not host:port"},
      {{CLI_PATH, "run", "-n2", "--token-file", "/no/such/file", "true"}, "/no/such/file"},
      {{CLI_PATH, "run", "-n2", "--log-dir", "", "true"}, "needs the name of a folder"},
      {{CLI_PATH, "run", "-n2", "--min-ranks", "3", "true"}, "the job has only 2 ranks"},
      {{CLI_PATH, "run", "-n2", "--min-ranks", "0", "true"}, "--min-ranks"},
      {{CLI_PATH, "run", "-n2", "--min-ranks", "1", "--keep-going", "true"}, "excludes"},
      {{CLI_PATH, "run", "-n2000", "--nodes=2000", "true"}, "at most 1048576 ranks"}};
  for (const auto& [command, complaint] : cases) {
    Child cli(program(command));
    EXPECT_CONTAINS(cli.output(), complaint);
    EXPECT_EQ(cli.exit_code(), 2) << cli.output();
  }
}

TEST(Run, PassesTheProgramsArgumentsUntouched) {
  for (Words command : {Words{"-n", "1"}, {"-n1", "--"}, {"--ranks=1", "--grace", "1s"}}) {
    command.insert(command.begin(), {CLI_PATH, "run"});
    command.insert(command.end(), {"printf", "<%s>", "-n", "3", "--help", "--", "", "a b", "[a,b]", "run"});
    EXPECT_EQ(Child(program(command)).output(), "<-n><3><--help><--><><a b><[a,b]><run>");
  }
}

TEST(Run, TellsEachRankItsPlaceAndEachJobItsOwnSecrets) {
  const std::string script =
      "echo place $DICTCOMM_RANK $RANK $LOCAL_RANK $DICTCOMM_SIZE $WORLD_SIZE $LOCAL_WORLD_SIZE;"
      "echo secret $DICTCOMM_RENDEZVOUS; echo secret $DICTCOMM_TOKEN";
  std::multiset<std::string> secrets;
  for (int round = 0; round < 2; ++round) {
    Child job(program({CLI_PATH, "run", "-n", "2", "sh", "-c", script}, {{"RANK", "9"}, {"DICTCOMM_TOKEN", "old"}}));
    EXPECT_EQ(lines(job.output(), "place "), (std::multiset<std::string>{"0 0 0 2 2 2", "1 1 1 2 2 2"}));
    EXPECT_EQ(job.exit_code(), 0);
    secrets.merge(lines(job.output(), "secret "));
  }
  EXPECT_EQ(secrets.size(), 8U);
  for (const std::string& secret : secrets) EXPECT_EQ(secrets.count(secret), 2U);
}

TEST(Run, NumbersRanksAcrossNodesAndSharesTheToken) {
  const std::string script =
      "echo $DICTCOMM_RANK $RANK $LOCAL_RANK $DICTCOMM_SIZE $WORLD_SIZE $LOCAL_WORLD_SIZE $DICTCOMM_RENDEZVOUS "
      "$DICTCOMM_TOKEN";
  const std::string command =
      R"(echo ' from-file' | "$0" run -n 2 --nodes 3 --node-rank 2 --rendezvous [::1]:1 --keep-going $2 sh -c "$1")";
  for (const auto& [flag, token] :
       {std::pair<std::string, std::string>{"", "from-variable"}, {"--token-file /dev/stdin", "from-file"}}) {
    Child job(program({"sh", "-fc", command, CLI_PATH, script, flag}, {{"DICTCOMM_TOKEN", "from-variable"}}));
    EXPECT_EQ(lines(job.output()), (std::multiset{"4 4 0 6 6 2 [::1]:1 " + token, "5 5 1 6 6 2 [::1]:1 " + token}));
    EXPECT_EQ(job.exit_code(), 0);
  }
}

TEST(Run, LeavesRanksTheSignalsAndDescriptorsThatTheyWouldHaveWithoutIt) {
  for (const Words& look :
       {Words{"grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"},
        {"ls", "/proc/self/fd"},
        {"sh", "-c", "echo $PYTHONUNBUFFERED; stat -Lc %i /dev/stdout /dev/stderr | uniq | wc -l"}}) {
    Words command{CLI_PATH, "run", "-n", "1"};
    command.insert(command.end(), look.begin(), look.end());
    EXPECT_EQ(Child(program(command)).output(), Child(program(look)).output());
  }
}

TEST(Run, SaysOnceThatAProgramCannotStart) {
  Child missing(program({CLI_PATH, "run", "-n", "3", "/no/such/program"}));
  EXPECT_EQ(missing.output(), "dictcomm run: cannot start \"/no/such/program\": No such file or directory\n");
  EXPECT_EQ(missing.exit_code(), 127);
  EXPECT_EQ(Child(program({CLI_PATH, "run", "-n", "3", "/dev/null"})).exit_code(), 126);
}

TEST(Run, PassesOnTheFirstFailureAndLetsSurvivorsReportTheirs) {
  Child job(run(3, std::string("trap 'echo my own error; exit 1' USR1; trap 'exit 7' USR2; echo pid$RANK $$;") + kIdle,
                {"--grace", "1h"}));
  await_ranks(job, 3);
  const pid_t victim = pid_after(job, "pid2 ");
  kill(victim, SIGUSR2);
  job.await("rank 2 (pid " + std::to_string(victim) + ") exited with code 7\n");
  kill(job.pid(), SIGUSR1);
  EXPECT_EQ(lines(job.output(), "my own error").size(), 2U);
  EXPECT_EQ(job.exit_code(), 7);
}

TEST(Run, KnowsWhichOfTwoRanksEndedFirstEvenIfItLooksLate) {
  Child job(run(2, "echo pid$RANK $$; echo parent $PPID; exec sleep 120"));
  const pid_t ranks[] = {pid_after(job, "pid0 "), pid_after(job, "pid1 ")};
  const pid_t supervisor = pid_after(job, "parent ");
  const auto signal_and_await = [](pid_t pid, int signal, const std::string& state) {
    kill(pid, signal);
    const std::string check = "grep -q '^State:." + state + "' /proc/" + std::to_string(pid) + "/status";
    Child(program({"sh", "-c", "until " + check + "; do sleep 0.01; done"})).output();
  };
  signal_and_await(supervisor, SIGSTOP, "T");
  signal_and_await(ranks[1], SIGKILL, "Z");
  signal_and_await(ranks[0], SIGTERM, "Z");
  kill(supervisor, SIGCONT);
  EXPECT_EQ(job.exit_code(), 128 + SIGKILL) << job.output();
}

TEST(Run, TerminatesSurvivorsAfterTheGraceAndKillsThoseThatStay) {
  Child job(run(
      4,
      std::string("echo pid$RANK $$; case $RANK in 0) trap '' TERM;; 2) trap 'echo saved; exit' TERM;; esac;") + kIdle,
      {"--grace", "50ms", "--kill-after", "1s"}));
  await_ranks(job, 4);
  kill(pid_after(job, "pid2 "), SIGSTOP);
  const pid_t victim = pid_after(job, "pid1 ");
  kill(victim, SIGKILL);
  EXPECT_CONTAINS(job.output(), "rank 1 (pid " + std::to_string(victim) + ") was killed by SIGKILL\n");
  EXPECT_CONTAINS(job.output(), "sending SIGTERM to ranks 0, 2-3\n");
  EXPECT_CONTAINS(job.output(), "saved\n");
  EXPECT_CONTAINS(job.output(), "sending SIGKILL to rank 0\n");
  EXPECT_LACKS(job.output(), "rank 3 (");
  EXPECT_EQ(job.exit_code(), 128 + SIGKILL);
}

TEST(Run, TheGraceAndTheTimeToKillAreThoseOfTheFlags) {
  using namespace std::chrono_literals;
  Child job(
      run(2, std::string("echo pid$RANK $$; trap '' TERM;") + kIdle, {"--grace", "200ms", "--kill-after", "300ms"}));
  await_ranks(job, 2);
  const pid_t victim = pid_after(job, "pid1 ");
  const test::Stopwatch stopwatch;
  kill(victim, SIGKILL);
  job.await("sending SIGTERM");
  EXPECT_TRUE(stopwatch.is_between(200ms, 1999ms));  // the defaults are 2 s and 5 s
  job.await("sending SIGKILL");
  EXPECT_TRUE(stopwatch.is_between(500ms, 5s));
}

TEST(Run, ARankThatFinishesEarlyDoesNotEndTheOthers) {
  Child job(run(2, "[ $RANK = 0 ] || { sleep 0.4; echo finished; }", {"--grace", "0", "--kill-after", "0"}));
  EXPECT_EQ(job.output(), "finished\n");
  EXPECT_EQ(job.exit_code(), 0);
}

TEST(Run, KeepGoingLeavesSurvivorsRunningAndStillReportsTheFailure) {
  Child job(run(3, "[ $RANK != 1 ] || exit 7; sleep 0.4; echo finished",
                {"--keep-going", "--grace", "0", "--kill-after", "0"}));
  EXPECT_CONTAINS(job.output(), "exited with code 7\n");
  EXPECT_EQ(lines(job.output(), "finished").size(), 2U);
  EXPECT_EQ(job.exit_code(), 7);
}

TEST(Run, MinRanksSucceedsIfThatManyDo) {
  Child job(run(4, "[ $RANK != 0 ] || kill -9 $$; [ $RANK != 2 ] || exit 7; sleep 0.4; echo least $DICTCOMM_MIN_RANKS",
                {"--min-ranks", "2", "--grace", "0", "--kill-after", "0"}));
  EXPECT_CONTAINS(job.output(), "finished without ranks 0, 2\n");
  EXPECT_EQ(lines(job.output(), "least "), (std::multiset<std::string>{"2", "2"}));
  EXPECT_EQ(job.exit_code(), 0);
}

TEST(Run, MinRanksEndsAJobWithFewer) {
  Child job(run(3, std::string("[ $RANK = 1 ] || exit 7; ") + kIdle, {"--min-ranks", "2", "--grace", "0"}));
  EXPECT_CONTAINS(job.output(), "fewer ranks are left than --min-ranks 2\n");
  EXPECT_EQ(job.exit_code(), 7);
}

TEST(Run, MinRanksDoesNotWaitForAStoppedRank) {
  for (const int code : {0, 7}) {
    Child job(run(2, "[ $RANK != 1 ] || kill -STOP $$; sleep 0.5; exit " + std::to_string(code),
                  {"--min-ranks", "1", "--grace", "0"}));
    EXPECT_CONTAINS(job.output(), "SIGKILL to stopped rank 1\n");
    EXPECT_EQ(job.exit_code(), code == 0 ? 0 : 128 + SIGKILL);
  }
}

TEST(Run, MinRanksWaitsForRanksThatAreSuspendedAfterOneHasEnded) {
  Child job(run(2, "[ $RANK = 1 ] || exit 0; sleep 0.5; (sleep 0.6; kill -CONT $$) & kill -STOP $$; echo woken",
                {"--min-ranks", "1", "--grace", "0"}));
  EXPECT_EQ(job.output(), "woken\n");
  EXPECT_EQ(job.exit_code(), 0);
}

TEST(Run, MinRanksCountsTheRanksOfOtherHostsButNeedsASurvivorHere) {
  for (const auto& [script, code] : {std::pair{"[ $RANK = 3 ] || exit 7", 0}, {"exit 7", 7}}) {
    Child job(program({CLI_PATH, "run", "-n2", "--nodes=2", "--node-rank=1", "--rendezvous=[::1]:1", "--min-ranks=2",
                       "sh", "-c", script},
                      {{"DICTCOMM_TOKEN", "secret"}}));
    EXPECT_LACKS(job.output(), "fewer ranks");
    EXPECT_EQ(job.exit_code(), code);
  }
}

TEST(Run, NobodyWaitsForARankThatEndedWithoutConnecting) {
  for (const auto& [absent, complaint] : {std::pair{"0", "rank 0 exited with code 0 before the ranks could meet"},
                                          {"1", "rank 1 left during start-up"}}) {
    Child job(run(2, std::string("[ $RANK = ") + absent + " ] || exec '" JOB_PATH "' 1 default"));
    EXPECT_CONTAINS(job.output(), complaint);
    EXPECT_EQ(job.exit_code(), 1);
  }
}

TEST(Run, PassesOnStopSignals) {
  for (const int signal : {SIGHUP, SIGINT, SIGQUIT, SIGTERM}) {
    const std::string trap = "trap 'echo got$RANK; exit 0' " + std::to_string(signal) + ";";
    Child handling(run(2, trap + kIdle));
    await_ranks(handling, 2);
    kill(handling.pid(), signal);
    await_ranks(handling, 2, "got");
    EXPECT_EQ(handling.exit_code(), 0);
  }
  for (const char* prelude : {"", "trap '' TERM;"}) {
    Child job(run(2, std::string(prelude) + "echo ready$RANK; exec sleep 120", {"--kill-after", "100ms"}));
    await_ranks(job, 2);
    kill(job.pid(), SIGTERM);
    EXPECT_CONTAINS(job.output(), "stopping on SIGTERM\n");
    EXPECT_EQ(job.exit_code(), 128 + SIGTERM);
  }
}

TEST(Run, UnderNohupAHangUpStopsNothing) {
  Child job([] {
    std::signal(SIGHUP, SIG_IGN);
    std::signal(SIGCHLD, SIG_IGN);
    return run(1, std::string("trap 'exit 5' USR1;") + kIdle, {"--kill-after", "0"})();
  });
  await_ranks(job, 1);
  kill(job.pid(), SIGHUP);
  kill(job.pid(), SIGUSR1);
  EXPECT_LACKS(job.output(), "stopping");
  EXPECT_EQ(job.exit_code(), 5);
}

TEST(Run, CtrlCReachesEachRankOnceAndASecondKillsThem) {
  const Terminal terminal;
  const std::string script = std::string("trap 'echo interrupted$RANK' INT; trap 'echo alive$RANK' USR1;") + kIdle;
  // Rank 2 leaves the process group, so the terminal does not reach it.
  Child job(terminal.attach(program({CLI_PATH, "run", "-n", "3", "--kill-after", "1h", "sh", "-c",
                                     R"(exec $([ $RANK = 2 ] && echo setsid) sh -c "$0")", script})));
  await_ranks(job, 3);
  // With the launcher held back, a copy from it could not merge with the terminal's own.
  kill(job.pid(), SIGSTOP);
  terminal.type("\x03");
  await_ranks(job, 2, "interrupted");
  kill(job.pid(), SIGCONT);
  job.await("stopping on SIGINT");
  kill(job.pid(), SIGUSR1);
  await_ranks(job, 3, "alive");
  EXPECT_EQ(lines(job.await("interrupted2"), "interrupted"), (std::multiset<std::string>{"0", "1", "2"}));
  terminal.type("\x03");
  EXPECT_CONTAINS(job.output(), "sending SIGKILL to ranks 0-2");
  EXPECT_EQ(job.exit_code(), -SIGINT);  // so that a shell ends its loop too
}

TEST(Run, OnlyRankZeroReadsStdin) {
  const std::string script = "read line; echo \"read$RANK<$line>\"";
  const std::multiset<std::string> expected{"0<hello>", "1<>", "2<>"};
  Child piped(program({"sh", "-c", R"(printf 'hello\nmore\nmore\n' | "$0" run -n 3 sh -c "$1")", CLI_PATH, script}));
  EXPECT_EQ(lines(piped.output(), "read"), expected);
  const Terminal terminal;
  Child typed(terminal.attach(run(3, script)));
  typed.await("read2");
  terminal.type("hello\n");
  EXPECT_EQ(lines(typed.output(), "read"), expected);
}

// Each rank starts a grandchild in a session of its own, which ignores SIGTERM and has a child itself.
constexpr const char* kStartsDaemon =
    "echo parent $PPID; (trap '' TERM; setsid sh -c 'sleep 120 >&2 & echo daemon $! >&2; echo; wait' &) | read line;";

TEST(Run, LeavesNoProcessBehindAfterSuccess) {
  Child job(run(2, kStartsDaemon, {"--kill-after", "50ms"}));
  EXPECT_EQ(job.exit_code(), 0);
  const auto daemons = lines(job.await("daemon "), "daemon ");
  EXPECT_EQ(daemons.size(), 2U);
  for (const std::string& pid : daemons) EXPECT_NE(kill(std::stoi(pid), 0), 0);
  job.output();
}

TEST(Run, LeavesNoProcessBehindWhenItIsKilledItself) {
  for (const std::string_view victim : {"launcher", "group", "supervisor"}) {
    Child job(run(2, std::string(kStartsDaemon) + "trap 'echo relayed$RANK' USR1;" + kIdle));
    await_ranks(job, 2);
    kill(job.pid(), SIGUSR1);  // relayed only once the supervisor has finished starting up
    await_ranks(job, 2, "relayed");
    kill(victim == "launcher" ? job.pid() : victim == "group" ? -job.pid() : pid_after(job, "parent "), SIGKILL);
    EXPECT_EQ(lines(job.output(), "daemon ").size(), 2U) << victim;
    EXPECT_EQ(job.exit_code(), victim == "supervisor" ? 128 + SIGKILL : -SIGKILL);
  }
}

}  // namespace
}  // namespace dictcomm::test_process
