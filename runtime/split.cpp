#include "runtime/split.hpp"

#include <algorithm>

namespace dictcomm::detail {
namespace {

/// Lets a group meet through the parent's exchange. Every step takes all the parent's ranks, whatever their group.
class GroupBootstrap final : public Bootstrap {
 public:
  GroupBootstrap(Group& parent, const std::vector<int>& members) : parent_(parent), members_(members) {}

  int rank() const override { return static_cast<int>(std::ranges::find(members_, parent_.rank()) - members_.begin()); }
  int size() const override { return static_cast<int>(members_.size()); }
  std::optional<SocketAddress> local_address() const override { return parent_.world().local_address; }

  std::vector<Bytes> all_gather(ByteView mine) override {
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

void split(Call& call, int color, const Timeout& timeout, std::optional<int> device,
           const std::function<void(World)>& start) {
  const World& parent = call.group().world();
  const std::vector<int> members = ranks_with(call, color);
  GroupBootstrap bootstrap(call.group(), members);
  World world;
  world.settings = parent.settings;
  world.settings.connect_timeout = timeout.value_or(parent.settings.timeout);
  if (device) world.settings.device = device;
  world.settings.pool_bytes.reset();  // a later connect() may have set another
  world.warn = parent.warn;
  world.interrupted = parent.interrupted;
  world.journal = parent.journal ? parent.journal->for_group(color) : nullptr;
  try {
    link_world(world, bootstrap, deadline_in(world.settings.connect_timeout));
    world.seat = parent.seat;
    world.is_crowded = parent.is_crowded;
    bootstrap.await_other_groups();
    start(std::move(world));
  } catch (const Error& error) {
    if (bootstrap.parent_failure()) throw Error(*bootstrap.parent_failure());
    if (parent.detector && parent.detector->has_failure()) throw parent.detector->failure();
    std::vector<int> ranks;
    for (const int rank : error.ranks()) ranks.push_back(members.at(rank));
    throw Error(error.code(), "in the group of color " + std::to_string(color) + ", " + error.what(), ranks);
  }
}

}  // namespace dictcomm::detail
