// The flags of the `dictcomm` program.
#include <fmt/format.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <array>
#include <cerrno>
#include <exception>
#include <filesystem>
#include <fstream>
#include <system_error>

#include "base/variables.hpp"
#include "tools/launcher/run.hpp"
#include "transports/bootstrap/address.hpp"
#include "transports/bootstrap/messages.hpp"

namespace dictcomm::detail {
namespace {

constexpr int kUsageError = 2;

void add_duration(CLI::App& command, const std::string& name, std::chrono::milliseconds& value, const char* help) {
  const auto store = [&value, name](const std::string& text) {
    const auto duration = parse_duration(text);
    if (!duration || *duration > std::chrono::years(1)) {
      throw CLI::ValidationError(name, fmt::format("\"{}\" is not a time such as 500ms, 30s or 5m", text));
    }
    value = *duration;
  };
  command.add_option_function<std::string>(name, store, help)
      ->type_name("TIME")
      ->default_str(fmt::format("{}ms", value.count()));
}

std::string read_token(const std::string& path) {
  std::ifstream file(path);
  std::string text(rendezvous::kLongestToken + 3, '\0');  // room for a line end, and to see that it is too long
  file.read(text.data(), std::ssize(text));
  text.resize(static_cast<std::size_t>(file.gcount()));
  if (trim(text).empty() || text.find('\0') != std::string::npos) {
    throw CLI::ValidationError("--token-file", fmt::format("cannot read a token, as text, from \"{}\"", path));
  }
  return std::string(trim(text));
}

// What no single flag can tell.
void complete(const CLI::App& run, RunOptions& options) {
  const auto require = [](bool holds, const char* flag, const std::string& complaint) {
    if (!holds) throw CLI::ValidationError(flag, complaint);
  };
  if (options.command.empty()) throw CLI::RequiredError("A program to run");
  require(options.nodes <= kMostRanks / options.ranks, "--nodes",
          fmt::format("a job has at most {} ranks", kMostRanks));
  require(options.node_rank < options.nodes, "--node-rank", fmt::format("must be below --nodes ({})", options.nodes));
  require(options.min_ranks <= options.nodes * options.ranks, "--min-ranks",
          fmt::format("the job has only {} ranks", options.nodes * options.ranks));
  require(run.count("--log-dir") == 0 || !(options.log_dir.empty() || options.log_dir.starts_with("--")), "--log-dir",
          "needs the name of a folder");
  const auto point = parse_meeting_point(options.rendezvous);
  require(point || options.rendezvous.empty(), "--rendezvous",
          fmt::format("\"{}\" is not host:port or [IPv6 address]:port", options.rendezvous));
  if (options.nodes > 1) {
    require(run.count("--node-rank") != 0, "--nodes", "needs --node-rank, from 0, which differs on each host");
    require(point && !point->is_local(), "--nodes", "needs --rendezvous HOST:PORT, a free port on node 0");
    if (options.token.empty()) options.token = variable("DICTCOMM_TOKEN");
    require(!options.token.empty(), "--nodes", "needs the same secret on all hosts, in DICTCOMM_TOKEN or --token-file");
  }
  require(options.token.size() <= rendezvous::kLongestToken, "The token",
          fmt::format("may have at most {} bytes", rendezvous::kLongestToken));
}

CLI::App* add_run(CLI::App& app, RunOptions& options) {
  CLI::App* run = app.add_subcommand("run", "Start a program as several ranks on this host");
  run->add_option("-n,--ranks", options.ranks, "How many ranks to start here")
      ->required()
      ->check(CLI::Range(1, kMostRanks));
  run->add_option("--nodes", options.nodes, "How many hosts run this command")->check(CLI::Range(1, kMostRanks));
  run->add_option("--node-rank", options.node_rank, "Which of them this is, from 0")->check(CLI::Range(0, kMostRanks));
  run->add_option("--rendezvous", options.rendezvous, "Where ranks meet: a free port on node 0")
      ->type_name("HOST:PORT");
  run->add_option_function<std::string>(
         "--token-file", [&options](const std::string& path) { options.token = read_token(path); },
         "Holds the secret that the hosts share, in place of DICTCOMM_TOKEN")
      ->type_name("PATH");
  CLI::Option* keep_going =
      run->add_flag("--keep-going", options.keep_going, "Leave the other ranks running when one fails, and then fail");
  run->add_option("--min-ranks", options.min_ranks,
                  "Go on while this many ranks of the job live, and succeed if they do")
      ->check(CLI::Range(1, kMostRanks))
      ->excludes(keep_going);
  run->add_flag("--tag-output", options.tag_output, "Start each line of output with its rank");
  run->add_option("--log-dir", options.log_dir, "Copy each rank's stdout and stderr into files in this folder")
      ->type_name("PATH");
  add_duration(*run, "--grace", options.grace, "Time for the others to report a failed rank, before SIGTERM");
  add_duration(*run, "--kill-after", options.kill_after, "Time from a signal that asks ranks to stop, until SIGKILL");
  run->footer("The program and its arguments come last: dictcomm run -n 4 [--] PROGRAM...");
  return run;
}

// Where the program to run begins. CLI11 never sees those words, as it gives meanings to some, such as "[a,b]".
int program_position(const CLI::App& run, int argc, char** argv) {
  if (argc < 2 || argv[1] != run.get_name()) return argc;
  int at = 2;
  for (; at < argc && argv[at][0] == '-' && argv[at] != std::string_view("--"); ++at) {
    const CLI::Option* option = run.get_option_no_throw(argv[at]);
    if (option != nullptr && option->get_items_expected_min() > 0) ++at;
  }
  return std::min(at, argc);
}

// The doctor is a program of its own, beside this one, because it loads UCX.
[[noreturn]] void become_doctor(bool json) {
  std::string path = std::filesystem::read_symlink("/proc/self/exe").replace_filename("dictcomm-doctor");
  std::string flag = "--json";
  const std::array<char*, 3> words{path.data(), json ? flag.data() : nullptr, nullptr};
  execv(path.c_str(), words.data());
  const int cause = errno;
  throw std::system_error(cause, std::generic_category(), "cannot start " + path);
}

int dispatch(int argc, char** argv) {
  CLI::App app("Dictionary collectives over UCX", "dictcomm");
  app.set_version_flag("--version", "dictcomm " DICTCOMM_VERSION);
  app.require_subcommand(1);
  RunOptions options;
  const CLI::App* run = add_run(app, options);
  bool json = false;
  CLI::App* doctor = app.add_subcommand("doctor", "Test the path between each pair of ranks, under any launcher");
  doctor->add_flag("--json", json, "Print one JSON document");
  try {
    const int position = program_position(*run, argc, argv);
    app.parse(position, argv);
    const bool dashes = position < argc && argv[position] == std::string_view("--");
    options.command.assign(argv + position + (dashes ? 1 : 0), argv + argc);
    if (run->parsed()) complete(*run, options);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageError;
  }
  if (doctor->parsed()) become_doctor(json);
  return run_job(options);
}

}  // namespace
}  // namespace dictcomm::detail

int main(int argc, char** argv) {
  try {
    return dictcomm::detail::dispatch(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "dictcomm: %s\n", error.what());
    return dictcomm::detail::kLauncherFailed;
  }
}
