#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <dictcomm/options.hpp>

#include "runtime/core/group.hpp"
#include "runtime/core/journal.hpp"

namespace dictcomm::detail {

enum class CallKind : std::uint8_t {
  all_reduce,
  all_reduce_in_place,
  all_gather,
  all_gather_object,
  gather,
  broadcast,
  agree,
  barrier,
  broadcast_in_place,
  scatter,
  all_to_all,
  gather_each,
  commit,
  recover,
  split,
  join,
  send,
  recv
};

inline bool is_broadcast(CallKind kind) { return kind == CallKind::broadcast || kind == CallKind::broadcast_in_place; }
inline bool is_gather(CallKind kind) { return kind == CallKind::gather || kind == CallKind::gather_each; }
inline bool is_commit(CallKind kind) { return kind == CallKind::commit || kind == CallKind::recover; }
inline bool has_root(CallKind kind) { return is_gather(kind) || is_broadcast(kind) || kind == CallKind::scatter; }
using dictcomm::name;  // which the next would hide
std::string_view name(CallKind kind);

/// What must be equal on all ranks. A send and a recv count as one kind, whose root is the sender.
struct CallIdentity {
  CallKind kind;
  std::string_view label;
  int root = 0;
  std::optional<Missing> missing{};
  NonFinite non_finite = NonFinite::propagate;
};

/// Ranks that gave the same answer to Call::poll, as their communicator counts them.
struct Answer {
  std::string text;
  std::vector<int> ranks;
};

/// "A on ranks 0-2 but B on rank 3".
std::string contrast(const std::vector<Answer>& answers);
/// The ranks of all groups but `except`, ascending.
std::vector<int> members(const std::vector<Answer>& answers, const Answer* except = nullptr);
/// The ranks outside the largest group; of equally large ones, the first.
std::vector<int> dissenters(const std::vector<Answer>& answers);

/// One call, of all the ranks of a group. Whatever its kind, it opens with the same exchange, which is how a barrier
/// can meet an all-reduce and say so. All that follows must branch only on what all ranks know.
class Call {
 public:
  Call(Group& group, ByteWriter& message, const CallIdentity& identity, const Timeout& timeout,
       std::string_view refusal, CallSite site);

  Group& group() const { return group_; }
  const CallIdentity& identity() const { return identity_; }

  /// Runs `describe(message)`, which appends this rank's payload, and exchanges the messages as Group::combine does.
  /// Gives the payloads, aligned to 16 bytes. Throws on all ranks if their calls differ or `describe` threw on any.
  /// In a direct exchange, `meanwhile()` runs while the messages travel.
  template <class Describe, class MergeMessages, class Meanwhile = void (*)()>
  std::span<const ByteView> open(
      Describe&& describe, const MergeMessages& merge, Meanwhile&& meanwhile = [] {}) {
    try {
      begin_message();
      describe(message_);
    } catch (...) {
      record_fault();
    }
    std::span<const ByteView> messages;
    if (group_.is_direct()) {
      group_.post_eager(message_.view());
      if (fault_.empty()) meanwhile();
      messages = group_.await_eager();
    } else {
      messages = merge_eager(merge);
    }
    if (read_headers(messages) != 0) [[unlikely]]
      messages = resolve_trouble(messages, merge);
    return std::span(payloads_).first(messages.size());
  }

  /// All of a call that moves nothing: a barrier or a commit.
  void meet() {
    open([this](ByteWriter& /*message*/) { is_commit(identity_.kind) ? count_as_commit(true) : void(); }, concatenate);
  }

  /// A further round, after which all ranks throw if `attempt()` has thrown on any. It ends the life of earlier
  /// messages.
  template <class Attempt>
  void vote(Attempt&& attempt) {
    open([&attempt](ByteWriter& /*message*/) { attempt(); }, concatenate);
  }

  /// Before open(): has all ranks end this call with confirm(). The header carries the request.
  void ask_to_confirm() { must_confirm_ = true; }
  /// If any rank has asked, a last vote, on `load()`. finish() holds it for a rank that has nothing to load.
  template <class Load>
  void confirm(Load&& load) {
    if (std::exchange(must_confirm_, false)) vote(load);
  }

  /// Runs `allocate()`. If that may take much memory, which all ranks must judge alike by `bytes`, a vote follows, so
  /// that running out is recoverable. Tells whether it did.
  template <class Allocate>
  bool find_room(std::uint64_t bytes, Allocate&& allocate) {
    bool has_room = true;
    try {
      allocate();
    } catch (const std::bad_alloc&) {
      if (!is_much(bytes)) throw;
      has_room = false;
    }
    if (is_much(bytes)) vote([has_room] { has_room ? void() : throw std::bad_alloc(); });
    return is_much(bytes);
  }
  /// Whether a round costs little beside moving this many bytes.
  bool is_much(std::uint64_t bytes) const { return bytes >= group_.settings().chunk_bytes; }

  /// For a call of join(), before open(): takes on the identity of the others' call, unless all have joined.
  const CallIdentity& follow();
  bool has_joined() const { return has_joined_; }
  /// The ranks that are not following. Known after open().
  int active_ranks() const { return group_.size() - joined_ranks_; }

  /// Ends a call that has left the ranks in step.
  void finish() {
    if (!rejected_) confirm([] {});
    group_.deadline().finish();
  }
  /// What the journal says of this call.
  Journal::Entry entry(std::string_view error) const;

  /// Collects each rank's answer, leaving out empty ones. Groups are in the order of their lowest ranks.
  std::vector<Answer> poll(std::string_view text);
  /// Ends the call with a recoverable error. All ranks call this, with the same arguments, in which ranks count as in
  /// their communicator.
  [[noreturn]] void reject(Errc code, const std::string& why, std::vector<int> ranks);
  /// Whether the exception in flight comes from reject(), and so has left the ranks in step.
  bool was_rejected() const { return rejected_; }
  /// Makes that exception a fatal one after all.
  void take_back_rejection() { rejected_ = false; }
  /// Gives the waits from here on the whole timeout again.
  void renew_timeout() const { group_.start(timeout()); }
  /// Such as `all_reduce #17 "train" (train.cpp:88)`.
  std::string title() const { return group_.deadline().title_and_site(); }

 private:
  /// The first 16 bytes of each message that opens a call.
  struct Header {
    static constexpr std::uint32_t kFault = 1;
    static constexpr std::uint32_t kMismatch = 2;
    static constexpr std::uint32_t kJoined = 4;  // from a rank that does not know the call yet
    static constexpr std::uint32_t kStray = 8;   // a transfer has met a collective

    std::uint64_t signature;  // of the call's number and identity
    std::uint32_t trouble;
    std::uint16_t asks_to_confirm = 0;
    std::uint16_t is_transfer = 0;

    static Header of(ByteView message) { return ByteReader(message).get<Header>(); }
    void meet(const Header& other) {
      trouble |= other.trouble | (signature != other.signature ? kMismatch : 0) |
                 (is_transfer != other.is_transfer ? kStray : 0);
      asks_to_confirm |= other.asks_to_confirm;
    }
  };

  std::chrono::milliseconds timeout() const {
    return timeout_ && timeout_->count() > 0 ? *timeout_ : group_.world().settings.timeout;
  }
  int peer() const { return group_.is_pair() ? group_.world().outer(1 - group_.rank()) : kAllRanks; }
  void begin_message();
  void record_fault();
  std::span<const ByteView> merge_eager(const Merge& merge);
  std::uint64_t read_headers(std::span<const ByteView> messages);
  std::span<const ByteView> resolve_trouble(std::span<const ByteView> messages, const Merge& merge);
  void meet_joined_ranks();
  void count_as_commit(bool counts);
  [[noreturn]] void reject_mismatch(std::string_view remedy);
  [[noreturn]] void reject_fault();
  std::string identity_text() const;
  std::string shared_title() const;

  Group& group_;
  ByteWriter& message_;
  CallIdentity identity_;
  std::string followed_label_;
  bool has_joined_ = false;
  int joined_ranks_ = 0;
  const Timeout timeout_;
  const std::string_view refusal_;
  const CallSite site_;
  const std::uint64_t number_;
  std::string fault_;                     // its Errc in one byte, then its message
  std::map<int, std::string> sites_;      // of all ranks, from the last poll
  union {                                 // so that no call pays for clearing it
    ByteView payloads_[kMaxDirectRanks];  // NOLINT(readability-identifier-naming)
  };
  bool rejected_ = false;
  bool must_confirm_ = false;
};

}  // namespace dictcomm::detail
