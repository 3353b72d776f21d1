// What the bootstrap works out before it opens a socket: settings, this process's place, and messages.
#include "base/settings.hpp"

#include <gtest/gtest.h>

#include <random>

#include <dictcomm/error.hpp>

#include "base/limits.hpp"
#include "tests/bootstrap/child.hpp"
#include "transports/bootstrap/launchers.hpp"
#include "transports/bootstrap/messages.hpp"

namespace dictcomm::detail {
namespace {

using namespace std::chrono_literals;
using test_process::Variables;

// Leaves none of its variables to the next test.
template <class Read>
auto with(const Variables& variables, Read read) {
  const std::shared_ptr<void> restore(nullptr, [](void* /*unused*/) { test_process::use_variables({}); });
  test_process::use_variables(variables);
  return read();
}

Settings settings(const Variables& variables, const Config& config = {}) {
  return with(variables, [&] { return read_settings(config); });
}

// "RANK/SIZE POINT"
std::string place(const Variables& variables, const Config& config = {}) {
  const Placement found = with(variables, [&] { return find_placement(config); });
  return std::to_string(found.rank) + "/" + std::to_string(found.size) + (found.point ? " " + found.point->text() : "");
}

std::string error_of(Errc code, const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.code() == code ? error.what() : "another code";
  }
  return "no error";
}

std::string place_error(const Variables& variables, const Config& config = {}) {
  return error_of(Errc::bootstrap, [&] { place(variables, config); });
}

Variables operator+(Variables base, Variables changes) {
  changes.merge(base);
  return changes;
}

TEST(Settings, ComeFromConfigThenVariablesThenDefaults) {
  const Settings plain = settings({{"DICTCOMM_TIMEOUT", "  "}});
  EXPECT_EQ(plain.timeout, 30min);
  EXPECT_EQ(plain.connect_timeout, 30min);
  EXPECT_EQ(plain.shared.max_depth, 128U);
  EXPECT_EQ(plain.shared.max_entries, 100'000'000U);
  EXPECT_EQ(plain.shared.max_bytes, memory_limit());

  const Variables all{
      {"DICTCOMM_TIMEOUT", "7"},       {"DICTCOMM_CONNECT_TIMEOUT", "8"}, {"DICTCOMM_MAX_DEPTH", "9"},
      {"DICTCOMM_MAX_ENTRIES", "1e3"}, {"DICTCOMM_MAX_BYTES", "11"},      {"DICTCOMM_DIRECT_RANKS", "2"},
      {"DICTCOMM_EAGER_BYTES", "0"},   {"DICTCOMM_CHUNK_BYTES", "64"},    {"DICTCOMM_KEY_TABLE_SLOTS", "3"}};
  const auto numbers = [](const Settings& read) {
    const SharedSettings& s = read.shared;
    return std::vector<std::uint64_t>{static_cast<std::uint64_t>(read.timeout.count()),
                                      static_cast<std::uint64_t>(read.connect_timeout.count()),
                                      s.max_depth,
                                      s.max_entries,
                                      s.max_bytes,
                                      s.direct_ranks,
                                      s.eager_bytes,
                                      s.chunk_bytes,
                                      s.key_table_slots};
  };
  EXPECT_EQ(numbers(settings(all)), (std::vector<std::uint64_t>{7000, 8000, 9, 1000, 11, 2, 0, 64, 3}));
  const Config config{.timeout = 1ms, .connect_timeout = 2ms, .max_depth = 3, .max_entries = 4, .max_bytes = 5};
  EXPECT_EQ(numbers(settings(all, config)), (std::vector<std::uint64_t>{1, 2, 3, 4, 5, 2, 0, 64, 3}));
  EXPECT_EQ(settings({}, {.timeout = 3s}).connect_timeout, 3s);
}

TEST(Settings, RideAndPieceAreOtherNamesForEagerAndChunk) {
  Variables variables{{"DICTCOMM_RIDE_BYTES", "5"}, {"DICTCOMM_PIECE_BYTES", "100"}};
  EXPECT_EQ(settings(variables).shared.eager_bytes, 5U);
  EXPECT_EQ(settings(variables).shared.chunk_bytes, 100U);
  variables.insert({{"DICTCOMM_EAGER_BYTES", "0"}, {"DICTCOMM_CHUNK_BYTES", "200"}});
  EXPECT_EQ(settings(variables).shared.eager_bytes, 0U);
  EXPECT_EQ(settings(variables).shared.chunk_bytes, 200U);
  EXPECT_CONTAINS(error_of(Errc::invalid_argument,
                           [] {
                             settings({{"DICTCOMM_PIECE_BYTES", "1"}});
                           }),
                  "DICTCOMM_PIECE_BYTES");
}

TEST(Settings, AreReadAsPeopleTypeThem) {
  const std::pair<const char*, std::chrono::milliseconds> times[] = {
      {"30s", 30s},     {"30secs", 30s}, {"2mins", 2min}, {"5m", 5min},   {" 5 MIN\n", 5min},
      {"250ms", 250ms}, {"1.5H", 90min}, {"0.1", 100ms},  {"2 days", 48h}};
  for (const auto& [text, time] : times) EXPECT_EQ(settings({{"DICTCOMM_TIMEOUT", text}}).timeout, time) << text;
  const std::pair<const char*, std::uint64_t> sizes[] = {{"1GiB", 1 << 30},
                                                         {"512Mi", 512 << 20},
                                                         {" 1 gib ", 1 << 30},
                                                         {"1.5k", 1536},
                                                         {"2MB", 2'000'000},
                                                         {"7B", 7},
                                                         {"18446744073709551615", UINT64_MAX}};
  for (const auto& [text, size] : sizes) {
    EXPECT_EQ(settings({{"DICTCOMM_MAX_BYTES", text}}).shared.max_bytes, size) << text;
  }
}

TEST(Settings, ThereIsAHeartbeatOnlyIfAskedFor) {
  const Variables variables{{"DICTCOMM_HEARTBEAT_TIMEOUT", " 1.5 S"}};
  EXPECT_EQ(settings({}).shared.heartbeat_timeout(), std::nullopt);
  EXPECT_EQ(settings(variables).shared.heartbeat_timeout(), 1500ms);
  EXPECT_EQ(settings(variables, {.heartbeat_timeout = 100ms}).shared.heartbeat_timeout(), 100ms);
  EXPECT_EQ(settings({}, {.heartbeat_timeout = std::chrono::milliseconds::max()}).shared.heartbeat_timeout(),
            std::nullopt);
}

TEST(Settings, AHugeTimeoutStillLiesInTheFuture) {
  const auto now = std::chrono::steady_clock::now();
  EXPECT_GT(now + settings({}, {.timeout = std::chrono::milliseconds::max()}).timeout, now + 24h * 365);
  EXPECT_GT(now + settings({{"DICTCOMM_TIMEOUT", "1e14"}}).timeout, now + 24h * 365);
}

TEST(Settings, ABadOneIsNamed) {
  const std::map<std::string, std::vector<std::string>> bad{
      {"DICTCOMM_TIMEOUT", {"soon", "0", "-5s", "5 fortnights", "nan", "inf", "1e30", "1m30s", "1GiB"}},
      {"DICTCOMM_CONNECT_TIMEOUT", {"s"}},
      {"DICTCOMM_HEARTBEAT_TIMEOUT", {"never", "0", "99ms"}},
      {"DICTCOMM_MIN_RANKS", {"0", "half"}},
      {"DICTCOMM_MAX_BYTES", {"0", "-1", "1,5G", "18446744073709551616", "99999999TiB", "30s"}},
      {"DICTCOMM_MAX_DEPTH", {"0", "1.5", "4k"}},
      {"DICTCOMM_DIRECT_RANKS", {"0", "9"}},
      {"DICTCOMM_CHUNK_BYTES", {"63", "513MiB"}},
      {"DICTCOMM_KEY_TABLE_SLOTS", {"0"}}};
  for (const auto& entry : bad) {
    for (const std::string& text : entry.second) {
      EXPECT_CONTAINS(error_of(Errc::invalid_argument,
                               [&] {
                                 settings({{entry.first, text}});
                               }),
                      entry.first + " is \"" + text + "\"");
    }
  }
  EXPECT_CONTAINS(error_of(Errc::invalid_argument, [] { settings({}, {.timeout = -1s}); }), "Config::timeout");
  EXPECT_CONTAINS(error_of(Errc::invalid_argument, [] { settings({}, {.max_bytes = 0}); }), "Config::max_bytes");
}

Variables own() { return {{"DICTCOMM_RANK", "1"}, {"DICTCOMM_SIZE", "2"}, {"DICTCOMM_RENDEZVOUS", "@own"}}; }
Variables master() { return {{"MASTER_ADDR", "node-a"}, {"MASTER_PORT", "29500"}}; }
Variables plain() { return master() + Variables{{"RANK", "2"}, {"WORLD_SIZE", "3"}}; }
Variables open_mpi() {
  return {{"OMPI_COMM_WORLD_RANK", "3"},       {"OMPI_COMM_WORLD_SIZE", "4"},
          {"OMPI_COMM_WORLD_LOCAL_SIZE", "4"}, {"PMIX_RANK", "3"},
          {"PMIX_NAMESPACE", "job@1"},         {"PMIX_SERVER_URI2", "job@0.0;tcp4://127.0.0.1:4711"}};
}
Variables srun() { return {{"SLURM_PROCID", "4"}, {"SLURM_STEP_NUM_TASKS", "5"}}; }

TEST(Placement, WithNoLauncherIsAWorldOfOne) {
  EXPECT_EQ(place({}), "0/1");
  EXPECT_EQ(place(master()), "0/1");
  EXPECT_EQ(place({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}}), "0/1");  // a batch script
  EXPECT_EQ(place({{"PMI_RANK", "0"}, {"PMI_SIZE", "1"}}), "0/1");
  EXPECT_EQ(place({}, {.size = 1}), "0/1");
  EXPECT_EQ(place(open_mpi(), {.rank = 0, .size = 1}), "0/1");
}

TEST(Placement, TakesEachFieldFromTheFirstSourceThatHasIt) {
  const Variables all = own() + open_mpi() + srun() + plain();
  EXPECT_EQ(place(all, {.rank = 5, .size = 6, .rendezvous = "b:1"}), "5/6 b:1");
  EXPECT_EQ(place(all, {.rank = 0}), "0/2 @own");
  EXPECT_EQ(place(all), "1/2 @own");
  EXPECT_EQ(place(open_mpi() + srun()), "3/4 @dictcomm-" + std::to_string(geteuid()) + "-job@1-4711");
  EXPECT_EQ(place(open_mpi(), {.rendezvous = "b:1"}), "3/4 b:1");
  EXPECT_EQ(place(srun() + master()), "4/5 node-a:29500");
  EXPECT_EQ(place(plain() + Variables{{"SLURM_PROCID", "0"}, {"SLURM_STEP_NUM_TASKS", "1"}}), "2/3 node-a:29500");
  EXPECT_EQ(place(master(), {.rank = 1, .size = 2}), "1/2 node-a:29500");
}

// No ancestor of this process has these variables, so only their values can tell which launcher is the inner one.
TEST(Placement, ALauncherOfOneTaskForEachHostCarriesALargerOne) {
  const Variables one_mpi_task{
      {"OMPI_COMM_WORLD_RANK", "0"}, {"OMPI_COMM_WORLD_SIZE", "1"}, {"OMPI_COMM_WORLD_LOCAL_SIZE", "1"}};
  const Variables two_hosts{
      {"SLURM_PROCID", "1"}, {"SLURM_STEP_NUM_TASKS", "2"}, {"SLURM_STEP_TASKS_PER_NODE", "1(x2)"}};
  const Variables pmi2{{"PMI_RANK", "1"}, {"PMI_SIZE", "2"}};
  for (const Variables& outer :
       {one_mpi_task, two_hosts, two_hosts + pmi2, Variables{{"PMI_RANK", "0"}, {"PMI_SIZE", "1"}}}) {
    EXPECT_EQ(place(outer + plain()), "2/3 node-a:29500");
  }
}

TEST(Placement, LaunchersThatDisagreeAreAnErrorThatShowsBoth) {
  const std::string error = place_error(open_mpi() + plain());
  EXPECT_CONTAINS(error, "OMPI_COMM_WORLD_RANK=3, OMPI_COMM_WORLD_SIZE=4");
  EXPECT_CONTAINS(error, "(RANK=2, WORLD_SIZE=3)");
  EXPECT_CONTAINS(place_error(srun() + plain()), "SLURM_PROCID=4");
  EXPECT_CONTAINS(place_error(open_mpi() + Variables{{"PMI_RANK", "0"}, {"PMI_SIZE", "2"}}), "PMI_SIZE=2");

  // The error's advice works.
  EXPECT_EQ(place(open_mpi() + plain(), {.rank = 2, .size = 3}), place(plain()));
  EXPECT_EQ(place(open_mpi() + plain(), {.rank = 3, .size = 4}), place(open_mpi()));
  // A script that copies the launcher's numbers, or sets only one of the two, is no second launcher.
  EXPECT_EQ(place(open_mpi() + master() + Variables{{"RANK", "3"}, {"WORLD_SIZE", "4"}}), place(open_mpi()));
  EXPECT_EQ(place(open_mpi() + Variables{{"WORLD_SIZE", "2"}}), place(open_mpi()));
}

TEST(Placement, MpichInPortModeIsNeverTakenForAWorldOfOne) {
  const Variables rank{{"PMI_PORT", "nonsense"}, {"PMI_ID", "1"}, {"MPI_LOCALNRANKS", "2"}};
  EXPECT_CONTAINS(place_error(rank), "PMI_PORT is \"nonsense\"");
  EXPECT_EQ(place(rank, {.size = 2, .rendezvous = "a:1"}), "1/2 a:1");
}

TEST(Placement, RanksKnownToShareAHostMeetOnALocalSocketOfTheirJob) {
  const Variables local = plain() + Variables{{"LOCAL_WORLD_SIZE", "3"}};
  EXPECT_CONTAINS(place(local), "2/3 @dictcomm-");
  EXPECT_NE(place(local), place(local + Variables{{"MASTER_PORT", "29501"}}));
  const Variables torchrun = local + Variables{{"TORCHELASTIC_RUN_ID", "none"}, {"TORCHELASTIC_RESTART_COUNT", "0"}};
  EXPECT_NE(place(torchrun), place(torchrun + Variables{{"TORCHELASTIC_RESTART_COUNT", "1"}}));
  const std::string long_host(200, 'h');
  const std::string first = place(open_mpi() + Variables{{"PMIX_NAMESPACE", long_host + "-1"}});
  EXPECT_NE(first, place(open_mpi() + Variables{{"PMIX_NAMESPACE", long_host + "-2"}}));
  EXPECT_TRUE(parse_meeting_point(first.substr(first.find('@'))).has_value());
}

TEST(Placement, ALauncherThatCannotBeUsedSaysWhatToSet) {
  const Variables two_hosts = open_mpi() + Variables{{"OMPI_COMM_WORLD_LOCAL_SIZE", "2"}, {"PMIX_NAMESPACE", ""}};
  const Variables torchrun = plain() + Variables{{"TORCHELASTIC_RUN_ID", "none"}};
  const std::pair<Variables, const char*> cases[] = {{two_hosts, "Open MPI"},
                                                     {open_mpi() + Variables{{"PMIX_NAMESPACE", ""}}, "Open MPI"},
                                                     {{{"PMI_RANK", "0"}, {"PMI_SIZE", "2"}}, "MPICH"},
                                                     {srun(), "srun"},
                                                     {torchrun + Variables{{"MASTER_ADDR", ""}}, "torchrun"},
                                                     {plain() + Variables{{"MASTER_PORT", ""}}, "WORLD_SIZE"}};
  for (const auto& [variables, launcher] : cases) {
    EXPECT_CONTAINS(place_error(variables), launcher);
    EXPECT_CONTAINS(place_error(variables), "set DICTCOMM_RENDEZVOUS");
    EXPECT_CONTAINS(place(variables + Variables{{"DICTCOMM_RENDEZVOUS", "a:1"}}), " a:1");
  }
  EXPECT_CONTAINS(place_error(open_mpi(), {.rank = 1, .size = 2}), "set DICTCOMM_RENDEZVOUS");
  EXPECT_CONTAINS(place_error({{"RANK", "0"}}), "set WORLD_SIZE");
  EXPECT_CONTAINS(place_error({{"WORLD_SIZE", "2"}}), "set RANK");
  EXPECT_CONTAINS(place_error({{"PMIX_RANK", "1"}}), "set DICTCOMM_SIZE");
  EXPECT_CONTAINS(place_error({{"DICTCOMM_RENDEZVOUS", "a:1"}}), "set DICTCOMM_SIZE");
  EXPECT_CONTAINS(place_error({}, {.all_gather_bytes = [](auto) { return std::vector<Bytes>{}; }}), "Config::size");
}

TEST(Placement, ReadsAddressesAsPeopleTypeThemAndNamesABadValue) {
  const auto meeting_at = [](const std::string& text) { return own() + Variables{{"DICTCOMM_RENDEZVOUS", text}}; };
  EXPECT_EQ(place(meeting_at(" [::1]:29500 ")), "1/2 [::1]:29500");
  EXPECT_EQ(place(meeting_at("node-a : 80")), "1/2 node-a:80");
  EXPECT_EQ(place(plain() + Variables{{"MASTER_ADDR", "::1"}, {"RANK", " 1 "}}), "1/3 [::1]:29500");
  for (const std::string text : {"a", "a:", ":1", "a:0", "a:65536", "::1:29500", "[::1]", "[::1:2", "tcp://a:1", "@"}) {
    EXPECT_CONTAINS(place_error(meeting_at(text)), "DICTCOMM_RENDEZVOUS is \"" + text + "\"");
  }
  EXPECT_CONTAINS(place_error(meeting_at("@" + std::string(108, 'a'))), "up to 107 bytes");
  EXPECT_CONTAINS(place_error(own() + Variables{{"DICTCOMM_RANK", "2"}}), "DICTCOMM_RANK is \"2\"");
  EXPECT_CONTAINS(place_error(own() + Variables{{"DICTCOMM_SIZE", "0"}}), "DICTCOMM_SIZE is \"0\"");
  EXPECT_CONTAINS(place_error(plain() + Variables{{"MASTER_PORT", "http"}}), "MASTER_PORT is \"http\"");
  EXPECT_CONTAINS(place_error(own(), {.rank = -1}), "Config::rank is \"-1\"");
  EXPECT_CONTAINS(place_error(own(), {.token = std::string(1025, 't')}), "Config::token has 1025 bytes");
}

TEST(Placement, AHostHasOnlyTheCharactersOfANameOrAnAddress) {
  for (const std::string text : {"Node_7.a-b.:5", "10.0.0.1:5", "[fe80::1%eth0.2]:5", "[::ffff:10.0.0.1]:5"}) {
    EXPECT_EQ(place(own(), {.rendezvous = text}), "1/2 " + text);
  }
  for (const std::string text : {"[@a]:5", "user@a:5", "a,b:5", "a\tb:5", "$HOST:5", "a%b:5"}) {
    EXPECT_CONTAINS(place_error(own(), {.rendezvous = text}), "Config::rendezvous is \"" + text + "\"");
  }
  EXPECT_FALSE(parse_meeting_point(std::string("a\0b:5", 5)));  // the resolver would look up "a"
  EXPECT_CONTAINS(place_error(plain() + Variables{{"MASTER_ADDR", "@a"}}), "MASTER_ADDR is \"@a\"");
}

Bytes to_bytes(std::string_view text) {
  const auto view = std::as_bytes(std::span(text));
  return {view.begin(), view.end()};
}

std::vector<rendezvous::Message> samples() {
  return {rendezvous::Hello{3, 70000, 1ULL << 40, "secret"},
          rendezvous::Admitted{7, to_bytes("there")},
          rendezvous::TimeUp{},
          rendezvous::Part{},
          rendezvous::Part{2, to_bytes("ab")},
          rendezvous::Failure{{1, 300}, "why"}};
}

TEST(RendezvousMessages, HaveAFixedLayout) {
  using namespace std::string_view_literals;
  EXPECT_EQ(rendezvous::encode_message(rendezvous::Hello{1, 258, 5, "t", 259, 7, to_bytes("c")}),
            to_bytes("DCRV\7\0\0\0\x2c\0\0\0\0\0\0\0\1\0\0\0\2\1\0\0\5\0\0\0\0\0\0\0\1\0\0\0\0\0\0\0t\3\1"
                     "\7\0\0\0\0\0\0\0\1\0\0\0\0\0\0\0c"sv));
}

TEST(RendezvousMessages, AreParsedOnlyWhenWholeAndLeaveWhatFollows) {
  for (const rendezvous::Message& message : samples()) {
    const Bytes whole = rendezvous::encode_message(message);
    for (std::size_t cut = 0; cut < whole.size(); ++cut) {
      ByteView part = std::span(whole).first(cut);
      EXPECT_FALSE(rendezvous::take_message(part).has_value());
      EXPECT_EQ(part.size(), cut);
    }
    Bytes more = whole;
    more.push_back(std::byte{1});
    ByteView rest = more;
    EXPECT_EQ(rendezvous::encode_message(rendezvous::take_message(rest).value()), whole);
    EXPECT_EQ(rest.size(), 1U);
  }
}

TEST(RendezvousMessages, DamageGivesAnErrorOrAMessageThatMeansThoseBytes) {
  std::mt19937 random(1);
  int refused = 0;
  for (const rendezvous::Message& message : samples()) {
    for (int round = 0; round < 500; ++round) {
      Bytes bytes = rendezvous::encode_message(message);
      bytes[random() % bytes.size()] ^= static_cast<std::byte>(1U << random() % 8);
      try {
        ByteView rest = bytes;
        const auto parsed = rendezvous::take_greeting(rest);
        if (!parsed) continue;
        bytes.resize(bytes.size() - rest.size());
        EXPECT_EQ(rendezvous::encode_message(*parsed), bytes);
      } catch (const Error&) {
        ++refused;
      }
    }
  }
  EXPECT_GT(refused, 0);
  const Bytes header = to_bytes(std::string_view("DCRV\7\0\2\0\0\0\0\0\0\1\0\0", 16));
  ByteView rest = header;
  EXPECT_CONTAINS(error_of(Errc::bootstrap, [&] { rendezvous::take_envelope(rest, 100); }), "over the limit of 100");
}

}  // namespace
}  // namespace dictcomm::detail
