#include "runtime/core/split.hpp"

#include <algorithm>

namespace dictcomm::detail {
namespace {

/// Lets a group meet through its parent. Every step takes all the parent's ranks, whatever their group.
class Meeting {
 public:
  Meeting(Group& parent, const std::vector<int>& members) : parent_(parent), members_(members) {}

  std::vector<Bytes> all_gather(ByteView mine) {
    ByteWriter block;  // never empty, which would say that this rank has finished
    block.put_block(mine);
    const std::vector<ByteView> all = step(block.view());
    std::vector<Bytes> group;
    for (const int member : members_) {
      const ByteView theirs = ByteReader(all[member]).get_block();
      group.emplace_back(theirs.begin(), theirs.end());
    }
    return group;
  }

  /// A group of one needs fewer steps than the others.
  void await_other_groups() {
    while (!std::ranges::all_of(step({}), &ByteView::empty)) continue;
  }

  /// Such an error counts ranks as the parent does.
  const std::optional<Error>& parent_failure() const { return parent_failure_; }

 private:
  std::vector<ByteView> step(ByteView mine) {
    try {
      return parent_.share(mine);
    } catch (const Error& error) {
      parent_failure_ = error;
      throw Error(error.code(), error.what());
    }
  }

  Group& parent_;
  const std::vector<int>& members_;
  std::optional<Error> parent_failure_;
};

std::vector<int> ranks_with(Call& call, int color) {
  std::vector<int> members;
  int rank = 0;
  for (const ByteView payload : call.open([color](ByteWriter& message) { message.put(color); }, concatenate)) {
    for (ByteReader reader(payload); reader.left() != 0; ++rank) {
      if (reader.get<int>() == color) members.push_back(rank);
    }
  }
  if (rank != call.group().size()) throw_corrupt("a message does not speak for all ranks");
  return members;
}

}  // namespace

void split(Call& call, int color, const Timeout& timeout, const std::function<void(GroupParts)>& start) {
  Group& parent = call.group();
  const std::vector<int> members = ranks_with(call, color);
  Meeting meeting(parent, members);
  GroupParts parts{
      .world = parent.world().of(members), .clock = &parent.clock(), .open_transport = parent.parts().open_transport};
  World& world = parts.world;
  world.settings.connect_timeout = std::min(timeout.value_or(world.settings.timeout), kLongestTimeout);
  world.settings.min_ranks = 1;  // that is for the whole job
  try {
    if (world.size > 1) {
      parts.transport = parent.transport()->branch();
      parts.transport->set_peers(world.rank, meeting.all_gather(parts.transport->address()));
      const auto all_gather = [&meeting](ByteView mine) { return meeting.all_gather(mine); };
      const Time deadline = parent.clock().now() + world.settings.connect_timeout;
      parts.detector = parent.detector()->branch(world.roster(all_gather, deadline));
    }
    meeting.await_other_groups();
    start(std::move(parts));
  } catch (const Error& error) {
    // A plain goodbye would have the rest of the group blame this rank.
    if (parts.detector) parts.detector->leave(Error(error.code(), error.what()));
    if (meeting.parent_failure()) throw Error(*meeting.parent_failure());
    if (parent.detector() != nullptr && parent.detector()->has_failure()) throw parent.detector()->failure();
    std::vector<int> ranks;
    for (const int rank : error.ranks()) ranks.push_back(members.at(rank));
    throw Error(error.code(), "in the group of color " + std::to_string(color) + ", " + error.what(), ranks);
  }
}

}  // namespace dictcomm::detail
