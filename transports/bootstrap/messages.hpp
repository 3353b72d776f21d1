// The envelope of every message on a socket, and what ranks say at the rendezvous, as pure functions over bytes.
//
// An envelope is "DCRV", a 16-bit version, a 16-bit kind and the 64-bit length of the body that follows, all
// little-endian. The first six bytes mean the same in every version, so that any two can tell that they differ.
#pragma once
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include <dictcomm/bytes.hpp>
#include <dictcomm/detail/byte_stream.hpp>

namespace dictcomm::detail::rendezvous {

/// Of all that travels between ranks, and not of these messages alone.
constexpr std::uint16_t kVersion = 7;
constexpr std::size_t kLongestToken = 1024;
/// In the contact of a Hello.
constexpr std::size_t kMostAddresses = 16;

/// A rank's first words to rank 0, and to its parent.
struct Hello {
  int rank = 0;
  int size = 0;
  std::uint64_t patience_ms = 0;  // until the sender's deadline
  std::string token{};
  std::uint16_t spare_for = 0;  // when calling a spare port: the port that it stands in for
  std::uint64_t host = 0;       // a hash of its network_identity()
  Bytes contact{};              // where it takes children, if it does
};
/// The sender of a Hello has been taken into the job. One that is given another parent says this to rank 0 in turn,
/// once it has been admitted there.
struct Admitted {
  int parent = 0;
  Bytes contact{};  // the parent's
  int depth = 1;    // from that parent: the links between the receiver and rank 0
};
/// One rank's part on the way to rank 0. On the way back it is rank 0's, and holds the packed table of all.
struct Part {
  int rank = 0;
  Bytes bytes{};
};
/// Last words: why the receiver is refused, or why the job cannot start.
struct Failure {
  std::vector<int> ranks{};
  std::string text{};
};
/// To a parent: the sender's time is up and rank 0 has not said so. The parent is to find who is silent, if it is not.
struct TimeUp {};
/// The position in this list is the kind on the wire.
using Message = std::variant<Hello, Admitted, Part, Failure, TimeUp>;

/// Those first six bytes. Ranks that meet in another way send them alone, before anything else.
Bytes version_mark();
/// The version that `bytes` begin with, if they begin with one.
std::optional<std::uint16_t> version_of(ByteView bytes);
/// Whether no version could begin with these bytes.
bool is_foreign(ByteView bytes);

struct Envelope {
  std::uint16_t kind;
  ByteView body;
};

void write_envelope(const Envelope& envelope, ByteWriter& out);
Bytes encode_message(const Message& message);

// These take one off the front of `bytes`, or nothing if more must arrive first. They allocate only in proportion to
// the bytes given, and throw an Error for another protocol or version, or a body that is malformed or too long.
std::optional<Envelope> take_envelope(ByteView& bytes, std::uint64_t longest_body);
std::optional<Message> take_message(ByteView& bytes);
/// For a caller who has not been admitted, and so may say no more than a Hello can hold.
std::optional<Message> take_greeting(ByteView& bytes);

}  // namespace dictcomm::detail::rendezvous
