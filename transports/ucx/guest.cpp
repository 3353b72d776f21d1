#include "transports/ucx/guest.hpp"

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <ucs/debug/debug.h>
#include <ucs/debug/log_def.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <memory>
#include <utility>

#include "transports/ucx/choices.hpp"

namespace dictcomm::detail {
namespace {

thread_local HeldLog* held_log = nullptr;
bool is_log_level_chosen = false;

// By the time that this library is loaded, the handler may be the program's, or that of another copy of UCX.
void give_back(int signal) {
  struct sigaction action {};
  Dl_info owner{};
  Dl_info ours{};
  if (sigaction(signal, nullptr, &action) == 0 && dladdr(reinterpret_cast<void*>(action.sa_handler), &owner) != 0 &&
      dladdr(reinterpret_cast<void*>(ucs_debug_disable_signal), &ours) != 0 && owner.dli_fbase == ours.dli_fbase) {
    ucs_debug_disable_signal(signal);
  }
}

bool is_noise(std::string_view line) {
  const auto has = [line](std::string_view words) { return line.find(words) != std::string_view::npos; };
  // UCX 1.13 calls it an error when a pool gets no huge pages from System V, and then takes ordinary ones. And a peer
  // that dies as a connection is made is reported by the call, under its name.
  return (has("shmget(") && has(" for ucp_")) || has("connection establishment for socket");
}

// UCX logs from its own destructor too, so this uses nothing that exit() destroys.
__attribute__((format(printf, 6, 0))) ucs_log_func_rc_t log_to_stderr(const char* file, unsigned line, const char*,
                                                                      ucs_log_level_t level,
                                                                      const ucs_log_component_config_t* component,
                                                                      const char* format, va_list arguments) {
  if (level == UCS_LOG_LEVEL_FATAL || level == UCS_LOG_LEVEL_PRINT || level > component->log_level) {
    return UCS_LOG_FUNC_RC_CONTINUE;
  }
  std::array<char, 1024> message{};
  std::vsnprintf(message.data(), message.size(), format, arguments);
  const char* slash = std::strrchr(file, '/');
  const std::string text = fmt::format("UCX {} ({}:{}): {}\n", ucs_log_level_names[level],
                                       slash != nullptr ? slash + 1 : file, line, message.data());
  const bool may_hide = component->log_level <= UCS_LOG_LEVEL_WARN && !is_log_level_chosen;
  if (may_hide && is_noise(text)) return UCS_LOG_FUNC_RC_STOP;
  if (may_hide && held_log != nullptr) {
    held_log->lines.push_back(text);
  } else {
    std::fputs(text.c_str(), stderr);
  }
  return UCS_LOG_FUNC_RC_STOP;
}

// The loader runs this after UCX's own constructor, and before main().
__attribute__((constructor)) void tame_ucx() {
  is_log_level_chosen = is_chosen("LOG_LEVEL");
  if (!is_chosen("DEBUG_SIGNO")) give_back(SIGHUP);
  if (!is_chosen("HANDLE_ERRORS") && !is_chosen("ERROR_SIGNALS")) {
    for (const int signal : {SIGILL, SIGSEGV, SIGBUS, SIGFPE}) give_back(signal);
  }
  // The last two are the work of UCX's own handler. A second handler is that of another user of UCX in this program.
  if (!is_chosen("LOG_FILE") && !is_chosen("LOG_FILE_FILTER") && !is_chosen("LOG_LEVEL_TRIGGER") &&
      ucs_log_num_handlers() == 1) {
    ucs_log_push_handler(log_to_stderr);
  }
}

void close_on_exec(int descriptor) { fcntl(descriptor, F_SETFD, FD_CLOEXEC); }

}  // namespace

HeldLog::HeldLog() : outer_(std::exchange(held_log, this)) {}
HeldLog::~HeldLog() { held_log = outer_; }
void HeldLog::print() const {
  for (const std::string& line : lines) std::fputs(line.c_str(), stderr);
}

std::set<int> open_descriptors() {
  std::set<int> found;
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(opendir("/proc/self/fd"), closedir);
  if (!folder) return found;
  while (const dirent* entry = readdir(folder.get())) {
    if (entry->d_name[0] != '.') found.insert(static_cast<int>(std::strtol(entry->d_name, nullptr, 10)));
  }
  found.erase(dirfd(folder.get()));
  return found;
}

std::set<int> close_new_on_exec(const std::set<int>& before) {
  std::set<int> opened = open_descriptors();
  std::erase_if(opened, [&before](int descriptor) { return before.contains(descriptor); });
  for (const int descriptor : opened) close_on_exec(descriptor);
  return opened;
}

std::set<int> watched_by(const std::set<int>& epolls) {
  std::set<int> watched;
  for (std::vector next(epolls.begin(), epolls.end()); !next.empty();) {
    std::ifstream info(fmt::format("/proc/self/fdinfo/{}", next.back()));
    next.pop_back();
    for (std::string line; std::getline(info, line);) {
      if (!line.starts_with("tfd:")) continue;
      const auto descriptor = static_cast<int>(std::strtol(line.c_str() + 4, nullptr, 10));
      if (watched.insert(descriptor).second) next.push_back(descriptor);
    }
  }
  return watched;
}

void close_watched_on_exec(const std::set<int>& epolls) {
  for (const int descriptor : watched_by(epolls)) close_on_exec(descriptor);
}

}  // namespace dictcomm::detail
