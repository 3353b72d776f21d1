#pragma once
#include <memory>
#include <utility>

#include "transports/transport.hpp"

namespace dictcomm::test {

/// Passes on to another transport all but send(), receive() and progress().
class ForwardingTransport : public detail::Transport {
 public:
  using ByteView = detail::ByteView;

  explicit ForwardingTransport(std::unique_ptr<Transport> inner) : inner_(std::move(inner)) {}

  Bytes address() const override { return inner_->address(); }
  void set_peers(int rank, std::vector<Bytes> addresses) override {
    rank_ = rank;
    inner_->set_peers(rank, std::move(addresses));
  }
  void fetch(int peer, std::size_t size, ByteView& view) override { inner_->fetch(peer, size, view); }
  void send_note(int peer, ByteView note) override { inner_->send_note(peer, note); }
  void fetch_note(int peer, ByteView& view) override { inner_->fetch_note(peer, view); }
  std::size_t best_fetch_bytes() const override { return inner_->best_fetch_bytes(); }
  void release() override { inner_->release(); }
  void sleep(std::chrono::milliseconds limit) override { inner_->sleep(limit); }
  std::vector<int> awaited() const override { return inner_->awaited(); }
  std::vector<int> lost() const override { return inner_->lost(); }
  void abandon() noexcept override { inner_->abandon(); }
  std::string path(int peer) const override { return inner_->path(peer); }
  Mapping map(std::size_t size) override { return inner_->map(size); }
  std::byte* attach(int peer, ByteView key) override { return inner_->attach(peer, key); }

 protected:
  std::unique_ptr<Transport> inner_;
  int rank_ = 0;
};

}  // namespace dictcomm::test
