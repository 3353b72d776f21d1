#pragma once
#include <functional>
#include <optional>
#include <string>

#include "runtime/core/group.hpp"

namespace dictcomm::detail {

/// What a rank does with the other survivors of a Group that it has abandoned. All of it shares one timeout. If it
/// throws, the rank has left for good, and the error's ranks count as in that Group.
class Regrouping {
 public:
  /// `title` names the call in warnings.
  Regrouping(const Group& abandoned, std::string title, const Timeout& timeout);

  /// Whether the commit in which the Group has failed stands.
  bool await_commit();
  /// Makes a Group from a Group: gives `start` the parts for the survivors. It builds the Group and commits to it, and
  /// is called again, with fewer, if more ranks are lost before that stands. Their connect_timeout is the time left.
  void run(int min_size, const std::function<void(GroupParts)>& start);

 private:
  template <class Work>
  auto leave_if_it_throws(Work work);
  template <class Poll>
  auto await_agreement(Poll poll);
  void find_members();
  GroupParts meet();
  std::chrono::milliseconds time_left() const;

  const GroupParts& old_;
  const std::string title_;
  const std::chrono::milliseconds timeout_;
  Time deadline_;
  World world_;  // of the latest members
};

}  // namespace dictcomm::detail
