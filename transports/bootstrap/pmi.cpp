// The program's MPI may use the same launcher before, between and after these requests. So they leave out PMI's
// barrier, which would pair up with MPI's, and no reply is ever left unread.
#include "transports/bootstrap/pmi.hpp"

#include <dlfcn.h>
#include <fmt/format.h>
#include <link.h>

#include <algorithm>
#include <climits>
#include <stdexcept>
#include <vector>

#include "base/variables.hpp"
#include "base/waiting.hpp"
#include "transports/bootstrap/nesting.hpp"
#include "transports/bootstrap/socket.hpp"

namespace dictcomm::detail::pmi {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds kPatience{30};  // for one reply, which waits for no rank
constexpr std::size_t kLongestValue = 768;     // a whole message may have 1,024 bytes
constexpr std::size_t kLongestReply = 4096;

// One mpiexec may run inside another, whose variables it passes on.
bool uses_port() {
  if (variable("PMI_FD").empty() || variable("PMI_PORT").empty()) return variable("PMI_FD").empty();
  const Ancestry ancestry;
  return ancestry.age({"PMI_PORT"}) < ancestry.age({"PMI_FD"});
}

// Python loads its MPI so that only a search of each library finds it.
bool mpi_has_started() {
  std::vector<std::string> libraries;
  const auto list = [](dl_phdr_info* library, std::size_t /*size*/, void* names) {
    static_cast<std::vector<std::string>*>(names)->emplace_back(library->dlpi_name);
    return 0;
  };
  dl_iterate_phdr(list, &libraries);
  return std::ranges::any_of(libraries, [](const std::string& name) {
    // The program itself has no name, and finds all that it is linked with.
    if (!name.empty() && name.find("/libmpi") == std::string::npos) return false;
    void* library = dlopen(name.empty() ? nullptr : name.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    if (library == nullptr) return false;
    int has_started = 0;
    if (void* ask = dlsym(library, "MPI_Initialized")) reinterpret_cast<int (*)(int*)>(ask)(&has_started);
    dlclose(library);
    return has_started != 0;
  });
}

// Once the descriptor has been closed, its number may have gone to anything. The launcher's is one of a pair of
// sockets that another process made.
Socket inherited_socket() {
  const int fd = static_cast<int>(std::min<std::uint64_t>(parse_count(variable("PMI_FD")).value_or(INT_MAX), INT_MAX));
  SocketAddress peer;
  ucred maker{};
  socklen_t length = sizeof maker;
  if (getpeername(fd, peer.get(), &peer.length) != 0 || peer.family() != AF_UNIX ||
      peer.length != sizeof(sa_family_t) || getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &maker, &length) != 0 ||
      maker.pid == getpid()) {
    throw std::runtime_error("PMI_FD has been closed, by MPI_Finalize or by the program that started this one");
  }
  return Socket::duplicate(fd);
}

Socket dial_port() {
  const std::string text = variable("PMI_PORT");
  const std::optional<MeetingPoint> point = parse_meeting_point(text);
  if (!point || point->is_local()) throw std::runtime_error(fmt::format("PMI_PORT is \"{}\", not host:port", text));
  Dialler dialler;
  for (const SocketAddress& address : resolve(*point)) {
    if (Socket socket = dialler.dial(address)) return socket;
  }
  throw std::runtime_error("PMI_PORT cannot be reached" + dialler.tried());
}

class Client {
 public:
  Client() : socket_(uses_port() ? dial_port() : inherited_socket()) {
    if (uses_port()) welcome_ = ask("cmd=initack pmiid=" + variable("PMI_ID"), "debug=");
  }

  /// What the launcher said about the job, on a connection to its port.
  const std::string& welcome() const { return welcome_; }
  bool is_of_this_process() const { return owner_ == getpid(); }

  /// What the launcher says, up to the end of the line that has `last`.
  std::string ask(const std::string& request, std::string_view last) {
    const std::function<bool()> never;
    const Interruption uninterrupted(never);
    const auto deadline = Clock::now() + kPatience;
    const auto take_reply = [last](ByteView& bytes) -> std::optional<std::string> {
      const std::string_view text = text_of(bytes);
      if (text.find('\n', text.find(last)) == std::string_view::npos && text.size() < kLongestReply)
        return std::nullopt;
      bytes = {};
      return std::string(text);
    };
    if (socket_.send(bytes_of(request + '\n'), deadline)) {
      if (auto reply = socket_.await(take_reply, deadline); reply && reply->size() < kLongestReply) return *reply;
    }
    throw std::runtime_error(fmt::format("the launcher did not answer {}", request.substr(0, request.find(' '))));
  }

 private:
  Socket socket_;
  std::string welcome_;
  pid_t owner_ = getpid();
};

// The launcher ends the whole job if a rank's connection has been used and closes without a goodbye. But after that
// goodbye MPI_Init would fail, so the client stays until exit.
Client* kept_client = nullptr;

Client& client() {
  // At its port the launcher answers a rank on its latest connection only, so a second would cut MPI off.
  if (uses_port() && mpi_has_started()) throw std::runtime_error("this program's MPI has taken PMI_PORT");
  if (kept_client == nullptr) kept_client = new Client;
  return *kept_client;
}

// It runs after the program's own atexit handlers and destructors. An MPI says its own goodbye; where it has not, the
// launcher should end the job, or the other ranks would wait in that MPI for ever.
[[gnu::destructor]] void say_goodbye() {
  try {
    if (kept_client == nullptr || !kept_client->is_of_this_process() || mpi_has_started()) return;
    kept_client->ask("cmd=finalize", "cmd=finalize_ack");
  } catch (const std::exception&) {
    return;  // the launcher has gone
  }
}

std::string_view needed(std::string_view reply, std::string_view key) {
  if (const auto value = field(reply, key); value && !value->empty()) return *value;
  throw std::runtime_error(fmt::format("the launcher gave no {} in \"{}\"", key, trim(reply)));
}

}  // namespace

bool is_offered() { return !variable("PMI_FD").empty() || !variable("PMI_PORT").empty(); }

int world_size() {
  static const int size = [] {
    const std::string& reply = client().welcome();
    const auto count = parse_count(needed(reply, "size"));
    if (count && *count >= 1 && *count <= kMostRanks) return static_cast<int>(*count);
    throw std::runtime_error(fmt::format("the launcher gave a size of {}", needed(reply, "size")));
  }();
  return size;
}

// Through the name service, in which a look-up does not block.
std::string broadcast(int rank, std::string text, Clock::time_point deadline) {
  if (const std::string known = variable(uses_port() ? "PMI_ID" : "PMI_RANK"); known != std::to_string(rank)) {
    throw std::runtime_error(fmt::format("the launcher knows this process as rank {}", known));
  }
  Client& launcher = client();
  launcher.ask("cmd=init pmi_version=1 pmi_subversion=1", "cmd=");
  const std::string service = fmt::format("dictcomm-{}", needed(launcher.ask("cmd=get_my_kvsname", "cmd="), "kvsname"));
  if (rank == 0) {
    if (text.size() > kLongestValue) text.resize(text.rfind(' ', kLongestValue));
    std::string value = text;
    std::ranges::replace(value, ' ', ',');
    const std::string reply = launcher.ask(fmt::format("cmd=publish_name service={} port={}", service, value), "cmd=");
    if (field(reply, "rc").value_or("0") == "0") return text;
    throw std::runtime_error(fmt::format("the launcher refused the invitation with \"{}\"", trim(reply)));
  }
  Dialler dialler;
  do {
    text = field(launcher.ask("cmd=lookup_name service=" + service, "cmd="), "port").value_or("");
    std::ranges::replace(text, ',', ' ');
    if (!text.empty()) return text;
  } while (dialler.pause(deadline));
  throw Error(Errc::bootstrap, "rank 0 did not call connect() within the connect timeout", {0});
}

std::optional<std::string_view> field(std::string_view reply, std::string_view key) {
  while (!reply.empty()) {
    const std::string_view word = reply.substr(0, reply.find_first_of(" \n"));
    if (word.starts_with(key) && word.substr(key.size()).starts_with('=')) return word.substr(key.size() + 1);
    reply.remove_prefix(std::min(word.size() + 1, reply.size()));
  }
  return std::nullopt;
}

}  // namespace dictcomm::detail::pmi
