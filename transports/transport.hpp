#pragma once
#include <chrono>
#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <dictcomm/bytes.hpp>
#include <dictcomm/detail/byte_stream.hpp>

namespace dictcomm::detail {

/// Moves bytes between ranks. The caller posts sends and receives, then calls progress() until all are done.
/// By then the peers need nothing more of this rank to get their messages, so it may block on anything else.
/// Between two ranks, messages are matched in the order posted. No message is empty, and none goes to oneself.
class Transport {
 public:
  enum class Progress { done, moving, idle };

  virtual ~Transport() = default;

  /// A transport for a group of some of these ranks, over the same links. Their messages never meet. Each may be used
  /// by a thread of its own, be abandoned alone, and outlive the other.
  virtual std::unique_ptr<Transport> branch() = 0;
  /// Each rank's address goes to all, by other means, before anything is posted.
  virtual Bytes address() const = 0;
  virtual void set_peers(int rank, std::vector<Bytes> addresses) = 0;

  /// Sends the parts as one message whose size the peer knows. Their bytes must stay as they are until it is done.
  virtual void send(int peer, std::span<const ByteView> parts) = 0;
  /// Receives such a message. `owner` keeps `into` alive for as long as the peer could reach it, even after abandon().
  virtual void receive(int peer, std::span<std::byte> into, std::shared_ptr<const void> owner) = 0;
  /// Receives one into the transport's own memory, aligned to 16 bytes. `view` is set by the time that it is done.
  virtual void fetch(int peer, std::size_t size, ByteView& view) = 0;

  /// The same for an eager message: a message whose size the peer does not know.
  virtual void send_eager(int peer, ByteView message) = 0;
  virtual void fetch_eager(int peer, ByteView& view) = 0;
  /// Sends an eager message to all peers, and fetches each one's into its place in `messages`. All ranks do so
  /// together.
  virtual void swap_eager(int rank, ByteView message, std::span<ByteView> messages) {
    for (int peer = 0; peer < std::ssize(messages); ++peer) {
      if (peer != rank) send_eager(peer, message);
    }
    for (int peer = 0; peer < std::ssize(messages); ++peer) {
      if (peer != rank) fetch_eager(peer, messages[peer]);
    }
  }

  /// Whether messages between this rank and the peer are copies in shared memory, so that neither reads where the
  /// other's program keeps its data.
  virtual bool is_shm(int /*peer*/) const { return false; }
  /// The largest message that fetch() is at its best with.
  virtual std::size_t best_fetch_bytes() const = 0;
  /// Ends the life of all fetched views. Nothing may be pending. After a fetch(), it must come before the next post.
  virtual void release() = 0;

  virtual Progress progress() = 0;
  /// Does what peers may still need of a rank whose own messages are done, and tells whether there was anything.
  virtual bool serve() { return false; }
  /// Blocks until progress() may have work, until the descriptor `also` can be read, or for `limit`.
  virtual void sleep(std::chrono::milliseconds limit, int also) = 0;
  void sleep(std::chrono::milliseconds limit) { sleep(limit, -1); }

  /// The peers of unfinished messages, ascending; and those of them to which the link has broken.
  virtual std::vector<int> awaited() const = 0;
  virtual std::vector<int> lost() const = 0;
  /// Gives up all messages for good, and the links too unless a branch has them.
  virtual void abandon() noexcept = 0;
  /// After that, once every peer has abandoned its own or is dead: frees the buffers that one might have reached.
  virtual void reclaim() noexcept {}

  /// What carries messages to the peer; empty if none has gone yet.
  virtual std::string path(int peer) const = 0;

  struct Mapping {
    std::byte* data = nullptr;  ///< null if there was no room
    Bytes key{};
  };
  /// Memory that peers on this host may be able to attach. It lasts until the transport is abandoned or destroyed.
  virtual Mapping map(std::size_t size) = 0;
  /// The peer's memory, for as long; null if it is out of reach.
  virtual std::byte* attach(int peer, ByteView key) = 0;
};

}  // namespace dictcomm::detail
