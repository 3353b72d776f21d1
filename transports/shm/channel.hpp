#pragma once
#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include <dictcomm/detail/byte_stream.hpp>

#include "base/copy.hpp"
#include "base/scratch.hpp"
#include "transports/shm/mailbox.hpp"

namespace dictcomm::detail {

/// First in, first out, over memory that is kept.
template <class T>
class Fifo {
 public:
  bool empty() const { return next_ == items_.size(); }
  T& front() { return items_[next_]; }
  void push(const T& item) { items_.push_back(item); }
  void pop() {
    if (++next_ != items_.size()) return;
    items_.clear();
    next_ = 0;
  }

 private:
  std::vector<T> items_;
  std::size_t next_ = 0;
};

/// One rank's end of the messages to and from one peer.
class Channel {
 public:
  struct Request {
    std::byte* into;   ///< null for the transport's own memory
    std::size_t size;  ///< 0 for an eager message
    ByteView* view;
  };

  Channel(Mailbox* mine, Mailbox* theirs, bool is_lower) : mine_(mine), theirs_(theirs) {
    for (std::size_t i = 0; i < Mailbox::kBuffers; ++i) {
      buffers_[i] = (is_lower ? mine : theirs)->buffers[i];
      buffers_[Mailbox::kBuffers + i] = (is_lower ? theirs : mine)->buffers[i];
      idle_.push_back(static_cast<std::uint8_t>(is_lower ? i : Mailbox::kBuffers + i));
    }
  }

  void send(std::span<const ByteView> parts) {
    std::size_t size = 0;
    for (const ByteView part : parts) {
      if (!part.empty()) parts_.push(part);
      size += part.size();
    }
    sizes_.push(size);
  }
  void expect(const Request& request) {
    expected_bytes_ = (requests_.empty() ? 0 : expected_bytes_) + request.size;
    requests_.push(request);
  }
  bool is_done() const { return sizes_.empty() && requests_.empty(); }

  bool can_write() {
    if (sizes_.empty()) return false;
    if (idle_.empty()) {
      const std::uint64_t given_back = theirs_->given_back.load(std::memory_order_acquire);
      while (taken_back_ < given_back && idle_.size() < kMostIdle)
        idle_.push_back(theirs_->returns[taken_back_++ % kRing] % kRing);
    }
    return !idle_.empty();
  }

  /// Fills one buffer.
  void write() {
    const std::uint8_t buffer = idle_.back();
    idle_.pop_back();
    const std::size_t size = sizes_.front();
    const std::size_t length = std::min(Mailbox::kBufferBytes, size - sent_bytes_);
    for (std::byte *next = buffers_[buffer], *const end = next + length; next != end;) {
      ByteView& part = parts_.front();
      const std::size_t step = std::min<std::size_t>(part.size(), end - next);
      copy_bytes(std::exchange(next, next + step), part.data(), step);
      part = part.subspan(step);
      if (part.empty()) parts_.pop();
    }
    Mailbox::Slot& slot = mine_->slots[written_ % kRing];
    slot.message_bytes = size;
    slot.buffer = buffer;
    slot.number.store(++written_, std::memory_order_release);
    sent_bytes_ += length;
    if (sent_bytes_ != size) return;
    sent_bytes_ = 0;
    sizes_.pop();
  }

  bool can_read() const {
    return !requests_.empty() && theirs_->slots[read_ % kRing].number.load(std::memory_order_acquire) == read_ + 1;
  }

  /// Takes one buffer.
  void read(Scratch& scratch) {
    const Mailbox::Slot& slot = theirs_->slots[read_++ % kRing];
    const std::size_t size = slot.message_bytes;
    const std::uint8_t buffer = slot.buffer % kRing;
    Request& request = requests_.front();
    if (request.size != 0 && request.size != size) throw_corrupt("a message has not the size that was announced");
    if (request.into == nullptr) {
      if (size <= Mailbox::kBufferBytes && lent_.size() < kMostLent) {
        *request.view = {buffers_[buffer], size};
        lent_.push_back(buffer);
        return requests_.pop();
      }
      request = {scratch.take(size), size, request.view};
      *request.view = {request.into, size};
    }
    const std::size_t length = std::min(Mailbox::kBufferBytes, size - received_bytes_);
    copy_bytes(request.into + received_bytes_, buffers_[buffer], length, expected_bytes_);
    dispose_of(buffer);
    received_bytes_ += length;
    if (received_bytes_ != size) return;
    received_bytes_ = 0;
    requests_.pop();
  }

  /// Ends the views into buffers. Returns whether there were any.
  bool release() {
    if (lent_.empty()) return false;
    for (const std::uint8_t buffer : lent_) dispose_of(buffer);
    lent_.clear();
    return true;
  }

 private:
  static constexpr std::size_t kRing = Mailbox::kLinkBuffers;
  // Whatever this rank holds back, and whatever the peer has lent, some buffers are left for the peer to write to.
  static constexpr std::size_t kMostIdle = Mailbox::kBuffers + 1;
  static constexpr std::size_t kMostLent = 2;
  static_assert(kMostIdle + 2 * kMostLent < kRing);

  void dispose_of(std::uint8_t buffer) {
    const std::uint64_t not_yet_taken_back = theirs_->given_back.load(std::memory_order_relaxed) - taken_back_;
    if (idle_.size() + not_yet_taken_back < kMostIdle) return idle_.push_back(buffer);
    mine_->returns[given_back_ % kRing] = buffer;
    mine_->given_back.store(++given_back_, std::memory_order_release);
  }

  Mailbox* mine_;
  const Mailbox* theirs_;
  std::byte* buffers_[kRing];
  std::vector<std::uint8_t> idle_;  // the one read last on top
  std::vector<std::uint8_t> lent_;
  std::uint64_t given_back_ = 0;
  std::uint64_t taken_back_ = 0;

  Fifo<ByteView> parts_;
  Fifo<std::size_t> sizes_;
  std::size_t sent_bytes_ = 0;  // of the first message
  std::uint64_t written_ = 0;

  Fifo<Request> requests_;
  std::size_t received_bytes_ = 0;  // of the first message
  std::size_t expected_bytes_ = 0;  // in this round
  std::uint64_t read_ = 0;
};

}  // namespace dictcomm::detail
