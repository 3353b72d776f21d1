// Launchers nest, and each leaves its variables to all that it starts. The process tree tells who set which.
#pragma once
#include <sys/types.h>

#include <cstddef>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

namespace dictcomm::detail {

/// This process, its parent, and so on, as far as /proc shows them.
class Ancestry {
 public:
  Ancestry();

  /// How many of them, from this one up, were started with these variables as they are now. It is 0 for variables that
  /// this process has set itself, and the smaller the later they were set. Null names are passed over.
  std::size_t age(std::initializer_list<const char*> variables) const;
  /// The name of the program that handed this variable down without having been given it. Empty if unknown.
  std::string_view setter(const char* variable) const;
  /// The nearest that runs the program of this name, or 0.
  pid_t find(std::string_view name) const;

 private:
  struct Process {
    pid_t id;
    std::string name;
    std::string environment;  // as at its start, with a zero byte before each entry; empty if it is another user's
  };
  std::vector<Process> processes_;
};

}  // namespace dictcomm::detail
