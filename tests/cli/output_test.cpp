// `dictcomm run` with --tag-output and --log-dir.
#include <gtest/gtest.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <random>
#include <set>
#include <sstream>
#include <thread>

#include "tests/bootstrap/child.hpp"

namespace dictcomm::test_process {
namespace {

using Lines = std::multiset<std::string>;

Lines lines(const std::string& text) {
  Lines found;
  std::istringstream in(text);
  for (std::string line; std::getline(in, line);) found.insert(line);
  return found;
}

class Output : public testing::Test {
 protected:
  void SetUp() override { std::filesystem::create_directories(folder); }
  void TearDown() override { std::filesystem::remove_all(folder); }

  /// Runs `dictcomm run FLAGS sh -c SCRIPT REST` in the test's folder, where REST may redirect it.
  std::function<std::string()> run(const std::string& flags, const std::string& script,
                                   const std::string& rest = "") const {
    const std::string command = R"(cd "$2" && ulimit -Sn 64 && exec "$0" run )" + flags + R"( sh -c "$1" )" + rest;
    return program({"sh", "-c", command, CLI_PATH, script, folder}, {{"DICTCOMM_TOKEN", "secret"}});
  }

  std::string file(const std::string& name) const {
    std::ostringstream all;
    all << std::ifstream(folder + '/' + name).rdbuf();
    return all.str();
  }

  void await_file(const std::string& name, const std::string& text) const {
    for (int turn = 0; turn < 6000 && file(name).find(text) == std::string::npos; ++turn)
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    ASSERT_NE(file(name).find(text), std::string::npos) << name;
  }

  const std::string folder = testing::TempDir() + "dictcomm-output-" + std::to_string(getpid());
};

TEST_F(Output, TagsAndLogsKeepEachStreamApartAndCountRanksAcrossNodes) {
  const std::string flags =
      "-n 2 --nodes 2 --rendezvous [::1]:1 --keep-going --tag-output --log-dir logs/new --node-rank ";
  const std::string script = "echo out$RANK; echo err$RANK >&2; echo; printf last";
  for (const std::string node : {"0", "1", "1"}) {
    ASSERT_EQ(Child(run(flags + node, script, ">out 2>err")).exit_code(), 0) << file("err");
  }
  EXPECT_EQ(lines(file("out")), (Lines{"[2] out2", "[2] ", "[2] last", "[3] out3", "[3] ", "[3] last"}));
  EXPECT_TRUE(file("out").ends_with('\n'));
  EXPECT_EQ(lines(file("err")), (Lines{"[2] err2", "[3] err3"}));
  for (const std::string rank : {"0", "1", "2", "3"}) {
    EXPECT_EQ(file("logs/new/rank-" + rank + ".stdout"), "out" + rank + "\n\nlast");
    EXPECT_EQ(file("logs/new/rank-" + rank + ".stderr"), "err" + rank + "\n");
  }
}

TEST_F(Output, LinesStayWholeHoweverTheyAreWritten) {
  // Each rank has half a line out before any ends it. Then come lines that are longer than a pipe.
  const std::string script =
      "printf a$RANK; touch $RANK; until [ -e 0 -a -e 1 -a -e 2 ]; do sleep 0.01; done; echo b$RANK;"
      "for i in 1 2; do head -c 300000 /dev/zero | tr '\\0' $RANK; echo; done >&$((RANK % 2 + 1))";
  Lines expected{"[0] a0b0", "[1] a1b1", "[2] a2b2"};
  for (const std::string tag : {"[0] ", "[1] ", "[2] "}) {
    const std::string long_line = tag + std::string(300'000, tag[1]);
    expected.insert({long_line, long_line});
  }
  EXPECT_TRUE(lines(Child(run("-n 3 --tag-output", script)).output()) == expected);
}

TEST_F(Output, BinaryDataPassesUnchanged) {
  std::string data(3'000'000, '\0');
  std::ranges::generate(data, [random = std::mt19937(1)]() mutable { return static_cast<char>(random()); });
  data.back() = '\0';
  std::ofstream(folder + "/data") << data;
  EXPECT_TRUE(Child(run("-n 1 --log-dir .", "cat data")).output() == data);
  EXPECT_TRUE(file("rank-0.stdout") == data);
  std::string tagged = "[0] ";
  for (const char byte : data) (tagged += byte) += byte == '\n' ? "[0] " : "";
  EXPECT_TRUE(Child(run("-n 1 --tag-output", "cat data")).output() == tagged + '\n');
}

TEST_F(Output, AHugeLineForASlowReaderNeedsLittleMemory) {
  const std::string script = "head -c 200000000 /dev/zero; grep VmHWM /proc/$PPID/status | tr -dc 0-9 >peak";
  EXPECT_EQ(Child(run("-n 1 --tag-output", script, "| { sleep 0.5; wc -c; }")).output(), "200000005\n");
#ifndef __SANITIZE_ADDRESS__  // it keeps freed memory aside
  EXPECT_LT(std::stoi(file("peak")), 50'000) << "KiB";
#endif
}

TEST_F(Output, ALineThatIsTooLongToHoldGoesOnUnderItsOwnTag) {
  const std::string script =
      "if [ $RANK = 0 ]; then head -c 2000000 /dev/zero | tr '\\0' x; touch half;"
      "  until grep -q between out; do sleep 0.01; done; echo x;"
      "else until [ -e half ]; do sleep 0.01; done; echo between; fi";
  ASSERT_EQ(Child(run("-n 2 --tag-output", script, ">out")).exit_code(), 0);
  Lines found = lines(file("out"));
  EXPECT_EQ(found.erase("[1] between"), 1U);
  ASSERT_EQ(found.size(), 2U);
  for (const std::string& line : found) EXPECT_TRUE(line == "[0] " + std::string(line.size() - 4, 'x'));
  EXPECT_EQ(std::ranges::count(file("out"), 'x'), 2'000'001);
}

TEST_F(Output, ARanksLastWordsComeBeforeTheNewsOfItsEnd) {
  Child job(run("-n 1 --tag-output", "printf \"unbuffered $PYTHONUNBUFFERED\" >&2; kill -KILL $$"));
  EXPECT_TRUE(job.output().starts_with("[0] unbuffered 1\ndictcomm run: rank 0 (pid ")) << job.output();
  EXPECT_EQ(job.exit_code(), 128 + SIGKILL);
}

// In these, nobody reads the Child's pipe until the test asks for its output.
constexpr const char* kFillsThePipe = "seq 30000; echo written >&2;";

TEST_F(Output, AStalledReaderHoldsUpNoFailureAndTheLogsAreComplete) {
  const std::string script = std::string("[ $RANK = 0 ] || exec yes;") + "seq 1000; sleep 0.3; echo end; exit 7";
  Child job(run("-n 2 --log-dir . --grace 0 --kill-after 0", script));
  EXPECT_EQ(job.exit_code(), 7);
  EXPECT_TRUE(file("rank-0.stdout").ends_with("\n1000\nend\n"));
}

TEST_F(Output, AStalledReaderHoldsUpNoSignal) {
  for (const char* then : {"exec sleep 120", "exit 0"}) {
    std::filesystem::remove(folder + "/rank-0.stderr");
    Child job(run("-n 1 --log-dir . --kill-after 0", std::string(kFillsThePipe) + then));
    await_file("rank-0.stderr", "written");
    kill(job.pid(), SIGTERM);
    EXPECT_EQ(job.exit_code(), 128 + SIGTERM) << then;
  }
}

TEST_F(Output, AJobThatHasSucceededWaitsForItsReader) {
  Child job(run("-n 1 --log-dir . --kill-after 0", kFillsThePipe));
  await_file("rank-0.stderr", "written");
  std::this_thread::sleep_for(std::chrono::milliseconds(1500));
  EXPECT_EQ(lines(job.output()).size(), 30'001U);
  EXPECT_EQ(job.exit_code(), 0);
}

TEST_F(Output, AReaderThatHasGoneEndsTheRanksAsItWouldWithoutTheFlags) {
  for (const std::string flags : {"", "--tag-output", "--log-dir ."}) {
    Child job(run("-n 2 " + flags, "exec yes", "| head -n 1"));
    EXPECT_CONTAINS(job.output(), "was killed by SIGPIPE") << flags;
  }
}

TEST_F(Output, AFlagIsNotTakenForTheFolder) {
  Child job(run("-n 1 --log-dir --tag-output", "echo started"));
  EXPECT_CONTAINS(job.output(), "needs the name of a folder");
  EXPECT_EQ(job.exit_code(), 2);
}

TEST_F(Output, AFolderThatCannotBeWrittenStopsTheJobBeforeItStarts) {
  std::ofstream(folder + "/file") << "text";
  std::filesystem::create_directory(folder + "/rank-1.stderr");
  for (const auto& [path, complaint] :
       {std::pair<std::string, std::string>{"file/logs", "\"file/logs\": Not a directory"},
        {".", "\"./rank-1.stderr\": Is a directory"}}) {
    Child job(run("-n 2 --log-dir " + path, "echo started"));
    EXPECT_CONTAINS(job.output(), "dictcomm run: --log-dir: cannot ");
    EXPECT_CONTAINS(job.output(), complaint);
    EXPECT_LACKS(job.output(), "started");
    EXPECT_EQ(job.exit_code(), 125);
  }
}

TEST_F(Output, AFullDiskIsReportedOnce) {
  std::filesystem::create_symlink("/dev/full", folder + "/rank-0.stdout");
  Child logged(run("-n 1 --log-dir .", "echo one; sleep 0.1; echo two"));
  EXPECT_EQ(lines(logged.output()),
            (Lines{"one", "two", "dictcomm run: cannot write \"./rank-0.stdout\": No space left on device"}));
  EXPECT_EQ(logged.exit_code(), 125);
  Child tagged(run("-n 1 --tag-output", "echo one", ">/dev/full"));
  EXPECT_EQ(tagged.output(), "dictcomm run: cannot write the ranks' output: No space left on device\n");
  EXPECT_EQ(tagged.exit_code(), 125);
}

TEST_F(Output, ManyRanksFitALowLimitOnOpenFilesWhichTheyInherit) {
  EXPECT_EQ(lines(Child(run("-n 40 --log-dir .", "ulimit -Sn")).output()).count("64"), 40U);
}

TEST_F(Output, ATerminalShowsAPrompt) {
  const detail::FileDescriptor screen(posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC));
  ASSERT_TRUE(screen && unlockpt(screen.get()) == 0);
  const Child job(
      run("-n 1 --tag-output", "printf 'name? '; exec sleep 120", std::string(">") + ptsname(screen.get())));
  pollfd entry{screen.get(), POLLIN, 0};
  ASSERT_EQ(poll(&entry, 1, 30'000), 1);
  std::string shown(64, '\0');
  shown.resize(std::max<ssize_t>(0, read(screen.get(), shown.data(), shown.size())));
  EXPECT_EQ(shown, "[0] name? ");
}

}  // namespace
}  // namespace dictcomm::test_process
