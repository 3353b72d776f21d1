#pragma once
// What ranks tell each other beside the data, and its encoding. Nothing here does I/O.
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

/// Opens a link. The secret is the listener's.
struct Hello {
  Secret secret;
  int from;
};
/// Answers a Hello, and is then sent back: only from there on does the end of the link mean a death.
struct Welcome {};
/// The sender is leaving, and has said why.
struct Farewell {};

/// A point in a rank's sequence of calls: twice a collective's number, and one more for the sends and receives that
/// follow it.
using Position = std::uint64_t;

/// Every call after `completed` must fail with this error. A clean goodbye is one too, as no later collective could
/// finish.
struct Notice {
  Position completed;
  Errc code;
  std::vector<int> ranks;
  std::string reason;
};

/// Asks all ranks for a Status.
struct Query {};
struct Status {
  int rank;
  std::uint64_t serial;   ///< counts that rank's statuses, so that each is passed on once
  std::uint64_t entered;  ///< its latest collective
  bool is_waiting;        ///< in a call, for other ranks
};

/// Some rank has given up in the middle of this call, so the memory that it was sending from is its program's again.
struct Withdrawal {
  Position call;
};

/// A rank has gone without a word, so every call must fail.
struct Death {
  int rank;
  std::string fate;  ///< see PeerProcess
};
/// After a death: this many ranks, from the sender on, have answered or are known to be dead. See RollCall.
struct Roll {
  int count;
};

/// A rank has been in a send or a recv for a while. That may have ended since.
struct Wait {
  int rank;
  std::uint64_t serial;  ///< counts that rank's waits, so that each is passed on once
  int peer;
  std::uint64_t collectives;               ///< that it has made
  std::string title;                       ///< of the call
  std::map<int, std::uint64_t> transfers;  ///< its sends and receives with each rank, this one included
};

using Message = std::variant<Hello, Welcome, Farewell, Notice, Query, Status, Withdrawal, Death, Roll, Wait>;

void write_message(const Message& message, ByteWriter& out);
/// Takes one message off the front, or nothing if it is not all there yet. Throws an Error for anything else.
std::optional<Message> take_message(ByteView& bytes, int world_size);

}  // namespace dictcomm::detail::control
