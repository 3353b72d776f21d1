// What the tests of the rendezvous share. Ranks are real processes, and meet on loopback or on a local socket.
#pragma once
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <deque>
#include <system_error>
#include <thread>

#include <dictcomm/error.hpp>

#include "tests/bootstrap/child.hpp"
#include "tests/support/stopwatch.hpp"
#include "transports/bootstrap/rendezvous.hpp"

namespace dictcomm::detail::rendezvous {

using namespace std::chrono_literals;
using test::Stopwatch;
using test_process::Child;
using test_process::Variables;
using Body = std::function<std::string()>;

inline Socket::TimePoint soon() { return std::chrono::steady_clock::now() + 30s; }

inline std::unique_ptr<Bootstrap> meet(const Config& config) { return meet_peers(config, read_settings(config)); }

// Its length and its bytes depend on all three; rank 0's is empty for salt 0.
inline Bytes part_of(int rank, int salt, int unit) {
  Bytes part(static_cast<std::size_t>((rank + salt % 3) * unit));
  for (std::size_t i = 0; i < part.size(); ++i) part[i] = static_cast<std::byte>(i * 7 + rank * 31U + salt);
  return part;
}

inline void check_gather(Bootstrap& peers, int salt, int unit = 5) {
  std::vector<Bytes> expected(static_cast<std::size_t>(peers.size()));
  for (int rank = 0; rank < peers.size(); ++rank) expected[rank] = part_of(rank, salt, unit);
  if (peers.all_gather(expected[peers.rank()]) != expected) throw std::runtime_error("wrong parts");
}

// "RANK/SIZE" after two checked gathers.
inline Body gathers(const Config& config, int salt = 0, int unit = 5) {
  return [=] {
    const auto peers = meet(config);
    check_gather(*peers, salt, unit);
    check_gather(*peers, salt + 1, unit);
    return fmt::format("{}/{}", peers->rank(), peers->size());
  };
}

// An Error becomes "CODE [RANKS] MESSAGE".
inline Body rank_process(const Body& body, const Variables& variables = {}) {
  return [=]() -> std::string {
    test_process::use_variables(variables);
    try {
      return body();
    } catch (const Error& error) {
      std::string ranks;
      for (const int rank : error.ranks()) ranks += fmt::format("{}{}", ranks.empty() ? "" : " ", rank);
      return fmt::format("{} [{}] {}", name(error.code()), ranks, error.what());
    }
  };
}

// Rank 0 starts last.
inline void expect_job(int size, const std::function<Body(int)>& make) {
  std::deque<Child> ranks;
  for (int rank = size - 1; rank >= 0; --rank) ranks.emplace_front(make(rank));
  for (int rank = 0; rank < size; ++rank) EXPECT_EQ(ranks[rank].output(), fmt::format("{}/{}", rank, size));
}

// A meeting point that is this test's alone.
class Site {
 public:
  explicit Site(const std::string& host) {
    static int count = 0;
    text_ = fmt::format("@dictcomm-test-{}-{}", getpid(), ++count);
    if (host == "local") return;
    // A bound socket that does not listen keeps the port from others, and lets rank 0 bind it too.
    SocketAddress address = numeric_address(host);
    holder_.reset(socket(address.family(), SOCK_STREAM, 0));
    const int on = 1;
    if (setsockopt(holder_.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
        bind(holder_.get(), address.get(), address.length) != 0 ||
        getsockname(holder_.get(), address.get(), &address.length) != 0) {
      throw std::system_error(errno, std::generic_category(), host);
    }
    text_ = address.text();
  }

  const std::string& text() const { return text_; }
  std::string port() const { return text_.substr(text_.rfind(':') + 1); }
  SocketAddress address() const { return resolve(parse_meeting_point(text_).value()).front(); }
  Config config(int rank, int size, std::chrono::milliseconds timeout = 30s, const std::string& token = "ours") const {
    return {.rank = rank, .size = size, .rendezvous = text_, .connect_timeout = timeout, .token = token};
  }

  // Connects once rank 0 listens.
  Socket call() const {
    for (const auto deadline = soon();; std::this_thread::sleep_for(1ms)) {
      try {
        return Socket::connect(address(), deadline);
      } catch (const std::system_error&) {
        if (std::chrono::steady_clock::now() > deadline) throw;
      }
    }
  }

 private:
  FileDescriptor holder_;
  std::string text_;
};

inline Message next_message(Socket& link) {
  if (auto message = link.await(take_message, soon())) return *message;
  throw std::runtime_error("no message came");
}

inline Socket answer_call(const Socket& listener) {
  if (!listener.wait(soon())) throw std::runtime_error("nobody called");
  Socket link = listener.accept();
  next_message(link);
  return link;
}

// The test itself takes the place of a rank, so that it knows when rank 0 has admitted it.
inline Socket join_as(const Site& site, int rank, int size) {
  Socket link = site.call();
  link.send(encode_message(Hello{rank, size, 30'000, "ours"}), soon());
  std::get<Admitted>(next_message(link));
  return link;
}

inline Bytes of_version_99(const Message& message) {
  Bytes bytes = encode_message(message);
  bytes[4] = std::byte{99};
  return bytes;
}

class Rendezvous : public ::testing::TestWithParam<std::string> {
 protected:
  Body rank(int number, int size, std::chrono::milliseconds timeout = 30s, const std::string& token = "ours") const {
    return rank_process(gathers(site_.config(number, size, timeout, token)));
  }
  const Site& site() const { return site_; }

 private:
  Site site_{GetParam() == "tcp" ? "127.0.0.1" : "local"};
};

}  // namespace dictcomm::detail::rendezvous
