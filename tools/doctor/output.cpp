#include "tools/doctor/output.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <string_view>

namespace dictcomm::detail::doctor {
namespace {

int report_fd = -1;
std::atomic_flag has_printed;
std::string last_words;

void set_stdout_aside(int /*argc*/, char** /*argv*/, char** /*environment*/) {
  report_fd = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  dup2(STDERR_FILENO, STDOUT_FILENO);
}

// main() would be too late: UCX already logs while it is being loaded.
__attribute__((section(".preinit_array"), used)) constexpr auto kBeforeLibraries = &set_stdout_aside;

bool write_all(std::string_view text) {
  while (!text.empty()) {
    const ssize_t count = write(report_fd, text.data(), text.size());
    if (count > 0) {
      text.remove_prefix(static_cast<std::size_t>(count));
    } else if (count == 0 || errno != EINTR) {
      return false;
    }
  }
  return true;
}

void on_stop(int number) {
  if (has_printed.test_and_set()) return;
  write_all(last_words);
  _exit(128 + number);
}

void handle_stops(void (*handler)(int)) {
  for (const int number : {SIGINT, SIGTERM}) std::signal(number, handler);
}

}  // namespace

void print_if_stopped(std::string text) {
  last_words = std::move(text);
  handle_stops(on_stop);
}

bool print_report(const std::string& text) {
  const bool printed = !has_printed.test_and_set() && write_all(text);
  handle_stops(SIG_DFL);
  return printed;
}

}  // namespace dictcomm::detail::doctor
