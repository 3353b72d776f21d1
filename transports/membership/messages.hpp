#pragma once
// What ranks tell each other beside the data, and its encoding. Nothing here does I/O.
//
// An id is a process's rank in the first view. Messages about calls count ranks as the view of their epoch does.
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include <dictcomm/detail/byte_stream.hpp>
#include <dictcomm/error.hpp>

#include "transports/bootstrap/contact.hpp"

namespace dictcomm::detail::control {

inline constexpr std::size_t kLongestMessage = 1 << 20;
inline constexpr std::size_t kLongestReason = 8 << 10;

/// Counts the views, from 0. A view is a list of members that all of them have agreed on.
using Epoch = std::uint64_t;
/// A point in a rank's sequence of calls: twice a collective's number, and one more for the sends and receives that
/// follow it.
using Position = std::uint64_t;

// About one link.

/// Opens a link. The secret is the listener's.
struct Hello {
  Secret secret;
  int from;
};
/// Answers a Hello, and is then sent back: only from there on does the end of the link mean a death.
struct Welcome {};
/// The sender is leaving, and has said why.
struct Farewell {};
/// The sender stays, but needs this link no more.
struct Unlink {};
/// A call of the sender's has failed in this view. If its process ends now, that is a consequence and no cause.
struct Retirement {
  Epoch epoch;
};

// About the members.

struct Loss {
  /// Where ranks know different things, the later of these stands.
  enum class Kind : std::uint8_t {
    missing,  ///< it does not listen, so it has left or died
    left,     ///< it has said why
    silent,   ///< for the heartbeat's timeout
    died      ///< a link has ended without a word
  };

  int id;
  Kind kind;
  bool is_proved;      ///< it is gone for good, and was in no group that has left its witness out
  std::string fate{};  ///< such as "was killed by signal 9"

  bool fails_all_calls() const { return kind >= Kind::silent; }
};
/// This many members, from the sender on, have answered a roll call or are lost. See RollCall.
struct Roll {
  Epoch epoch;
  std::uint64_t weight;  ///< of the losses that they have answered to
  int count;
  Position committed;  ///< the latest commit that all of those who answered have entered
};
/// Ends the view of that epoch. The ids are those of the next.
struct Verdict {
  Epoch epoch;
  Position committed;
  std::vector<int> members;
};
/// The latest heartbeat that the sender has heard of, by id.
struct Beats {
  std::vector<std::uint64_t> counts;
};

// About the calls of one view.

/// Every call after `completed` must fail with this error. A clean goodbye is one too, as no later collective could
/// finish.
struct Notice {
  Epoch epoch;
  Position completed;
  Errc code;
  std::vector<int> ranks;
  std::string reason;
};
/// Asks all ranks for a Status.
struct Query {
  Epoch epoch;
};
struct Status {
  Epoch epoch;
  int rank;
  std::uint64_t serial;   ///< counts that rank's statuses, so that each is passed on once
  std::uint64_t entered;  ///< its latest collective
  bool is_waiting;        ///< in a call, for other ranks
};
/// Some rank has given up in the middle of this call, so the memory that it was sending from is its program's again.
struct Withdrawal {
  Epoch epoch;
  Position call;
};
/// A rank has been in a send or a recv for a while. That may have ended since.
struct Wait {
  Epoch epoch;
  int rank;
  std::uint64_t serial;  ///< counts that rank's waits, so that each is passed on once
  int peer;
  std::uint64_t collectives;               ///< that it has made
  std::string title;                       ///< of the call
  std::map<int, std::uint64_t> transfers;  ///< its sends and receives with each rank, this one included
};
/// Where a rank takes data in this view.
struct Address {
  Epoch epoch;
  int rank;
  Bytes bytes;
};

using Message = std::variant<Hello, Welcome, Farewell, Unlink, Retirement, Loss, Roll, Verdict, Beats, Notice, Query,
                             Status, Withdrawal, Wait, Address>;

void write_message(const Message& message, ByteWriter& out);
/// Takes one message off the front, or nothing if it is not all there yet. Throws an Error for anything else.
/// `world_size` is that of the first view.
std::optional<Message> take_message(ByteView& bytes, int world_size);

}  // namespace dictcomm::detail::control
