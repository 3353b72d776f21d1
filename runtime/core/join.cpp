// The protocol of join(). A rank that has joined opens each call with a flag in place of a signature. The ranks then
// tell it what they are calling, and all open that call again. A collective sees it as a rank with an empty dict.
#include <algorithm>

#include "runtime/core/call.hpp"

namespace dictcomm::detail {

const CallIdentity& Call::follow() {
  group_.deadline().check_interruption();  // the calls followed may all be too quick for any wait to ask
  message_.clear();
  message_.put(Header{0, Header::kJoined});
  read_headers(merge_eager(concatenate));
  meet_joined_ranks();
  return identity_;
}

/// Tells the ranks that have joined what the lowest of the others is calling.
void Call::meet_joined_ranks() {
  ByteWriter mine;
  if (identity_.kind != CallKind::join) {
    mine.put(identity_.kind);
    mine.put(identity_.root);
    mine.put(static_cast<std::uint8_t>(identity_.missing ? static_cast<int>(*identity_.missing) + 1 : 0));
    mine.put(static_cast<std::uint8_t>(identity_.non_finite));
    mine.put_text(identity_.label);
  }
  const std::vector<ByteView> calls = group_.share(mine.view());
  const auto leader = std::ranges::find_if_not(calls, &ByteView::empty);
  if (leader == calls.end()) return;
  joined_ranks_ = static_cast<int>(std::ranges::count_if(calls, &ByteView::empty));

  ByteReader reader(*leader);
  CallIdentity theirs{reader.get_enum(CallKind::split), {}, reader.get<int>()};
  if (const auto missing = reader.get<std::uint8_t>(); missing != 0) theirs.missing = static_cast<Missing>(missing - 1);
  theirs.non_finite = static_cast<NonFinite>(reader.get<std::uint8_t>());
  theirs.label = followed_label_ = reader.get_text();
  const bool root_has_joined =
      has_root(theirs.kind) && theirs.root >= 0 && theirs.root < group_.size() && calls[theirs.root].empty();
  if (root_has_joined || theirs.kind == CallKind::split || theirs.kind == CallKind::all_gather_object)
    reject_mismatch(
        "a rank that has joined cannot be the root, be split or give an object, so make this call after all have "
        "joined");
  if (identity_.kind != CallKind::join) return;
  identity_ = theirs;
  has_joined_ = true;
  group_.deadline().rename(name(theirs.kind), theirs.label);
}

}  // namespace dictcomm::detail
