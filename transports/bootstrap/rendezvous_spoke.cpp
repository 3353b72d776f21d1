#include <fmt/format.h>

#include <algorithm>
#include <system_error>

#include <dictcomm/error.hpp>

#include "transports/bootstrap/redial.hpp"
#include "transports/bootstrap/rendezvous.hpp"

namespace dictcomm::detail::rendezvous {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

// The hub speaks at the deadline, to say who is missing. Its message needs time to get here.
constexpr milliseconds kVerdictDelay{500};

class Spoke final : public Bootstrap {
 public:
  explicit Spoke(Meeting meeting) : meeting_(std::move(meeting)) {
    while (!try_to_join()) {
      if (!redial_.pause(meeting_.deadline)) fail("could not be reached within the connect timeout" + redial_.tried());
      warn_if_due(meeting_,
                  [this] { return fmt::format("rank {} has not reached rank 0 yet{}", rank(), redial_.tried()); });
    }
    receive_parts(0);
  }

  int rank() const override { return meeting_.rank; }
  int size() const override { return meeting_.size; }
  std::optional<SocketAddress> local_address() const override { return link_.socket.local_address(); }

  std::vector<Bytes> all_gather(std::span<const std::byte> mine) override {
    // If this fails, the hub's last message says why.
    link_.socket.send(encode_message(Parts{{Bytes(mine.begin(), mine.end())}}), meeting_.deadline);
    return receive_parts(static_cast<std::size_t>(size()));
  }

 private:
  bool try_to_join() {
    try {
      if (addresses_.empty()) addresses_ = resolve(meeting_.point);
    } catch (const Error& error) {  // a scheduler may publish the name only once rank 0 runs
      redial_.failed(meeting_.point.text(), error.what());
    }
    return std::any_of(addresses_.begin(), addresses_.end(),
                       [&](const SocketAddress& each) { return try_address(each); });
  }

  bool try_address(const SocketAddress& address) {
    try {
      link_ = Link{Socket::connect(address, std::min(Clock::now() + Redial::kLongestDial, meeting_.deadline))};
    } catch (const std::system_error& error) {
      redial_.failed(address.text(), error.code().message());
      return false;
    }
    if (link_.socket.peer_is_another_user()) {
      fail("is a process of another user; set DICTCOMM_RENDEZVOUS to another name");
    }
    const auto left = std::chrono::ceil<milliseconds>(meeting_.deadline - Clock::now());
    const auto patience = static_cast<std::uint64_t>(std::max(left, milliseconds(0)).count());
    link_.socket.send(encode_message(Hello{rank(), size(), patience, meeting_.token}), meeting_.deadline);
    const std::optional<Message> answer = receive();
    if (!answer) {
      redial_.failed(address.text(), "connected, but got no answer");
      return false;
    }
    if (const auto* refusal = std::get_if<Failure>(&*answer)) {
      throw Error(Errc::bootstrap,
                  fmt::format("rank 0 at {} refused this process (rank {} of {}) because {}", meeting_.point.text(),
                              rank(), size(), refusal->text),
                  {rank()});
    }
    if (!std::holds_alternative<Admitted>(*answer)) fail("sent a message out of turn");
    return true;
  }

  // Nothing if the connection ended or time ran out.
  std::optional<Message> receive() {
    const auto deadline = std::max(meeting_.deadline, Clock::now()) + kVerdictDelay;
    do {
      try {
        if (std::optional<Message> message = link_.take()) return message;
      } catch (const Error& error) {
        fail(fmt::format("cannot be understood: {}", error.what()));
      }
    } while (Clock::now() < deadline && link_.socket.wait(POLLIN, deadline) && link_.socket.receive(link_.inbox));
    return std::nullopt;
  }

  std::vector<Bytes> receive_parts(std::size_t count) {
    std::optional<Message> message = receive();
    if (!message) {
      fail(Clock::now() < meeting_.deadline ? "left during start-up" : "fell silent until the connect timeout");
    }
    if (const auto* failure = std::get_if<Failure>(&*message)) {
      throw Error(Errc::bootstrap, failure->text, failure->ranks);
    }
    Parts* sent = std::get_if<Parts>(&*message);
    if (sent == nullptr || sent->parts.size() != count) fail("sent a message out of turn");
    return std::move(sent->parts);
  }

  [[noreturn]] void fail(const std::string& what_it_did) const {
    throw Error(Errc::bootstrap, fmt::format("rank 0 at {} {}", meeting_.point.text(), what_it_did), {0});
  }

  Meeting meeting_;
  std::vector<SocketAddress> addresses_;
  Redial redial_;
  Link link_;
};

}  // namespace

std::unique_ptr<Bootstrap> attend(const Meeting& meeting) { return std::make_unique<Spoke>(meeting); }

}  // namespace dictcomm::detail::rendezvous
