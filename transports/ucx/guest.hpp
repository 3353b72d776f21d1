// Undoes what UCX does to the program around it. When this library is loaded, the signals that UCX took go back to
// their owners, and its log moves from stdout to stderr, except where the user's settings for UCX say otherwise.
#pragma once
#include <set>
#include <string>
#include <vector>

namespace dictcomm::detail {

/// While this lives, what UCX logs on this thread is kept here instead of printed, unless UCX_LOG_LEVEL asks for it.
class HeldLog {
 public:
  HeldLog();
  HeldLog(const HeldLog&) = delete;
  HeldLog& operator=(const HeldLog&) = delete;
  ~HeldLog();

  void print() const;
  std::vector<std::string> lines;

 private:
  HeldLog* outer_;
};

/// Empty where /proc is not mounted.
std::set<int> open_descriptors();
/// Marks every descriptor that is not among `before` as close-on-exec, and gives them.
std::set<int> close_new_on_exec(const std::set<int>& before);
/// The same for all that an epoll descriptor watches, however deeply.
void close_watched_on_exec(const std::set<int>& epolls);
/// Those descriptors.
std::set<int> watched_by(const std::set<int>& epolls);

}  // namespace dictcomm::detail
