#include "transports/bootstrap/contact.hpp"

#include <fmt/format.h>
#include <sys/un.h>

#include <algorithm>
#include <random>

#include "transports/bootstrap/host.hpp"

namespace dictcomm::detail {
namespace {

std::uint64_t random_word() {
  std::random_device source;
  return std::uint64_t{source()} << 32 | source();
}

bool is_whole(const SocketAddress& address) {
  if (address.family() == AF_INET) return address.length == sizeof(sockaddr_in);
  if (address.family() == AF_INET6) return address.length == sizeof(sockaddr_in6);
  return address.family() == AF_UNIX && address.length <= sizeof(sockaddr_un);
}

Socket listen_everywhere() {
  try {
    return Socket::listen(numeric_address("::"));  // dual-stack, as Linux has it by default
  } catch (const std::runtime_error&) {
    return Socket::listen(numeric_address("0.0.0.0"));
  }
}

}  // namespace

std::vector<SocketAddress> Contact::addresses_for(bool same_host) const {
  std::vector<SocketAddress> usable = addresses;
  std::erase_if(usable, [same_host](const SocketAddress& each) { return (each.family() == AF_UNIX) != same_host; });
  return usable;
}

Listener::Listener(bool single_host) : secret_{random_word(), random_word()} {
  sockets_.push_back(Socket::listen(resolve({fmt::format("dictcomm-rank-{:x}", random_word())})[0]));
  if (!single_host) sockets_.push_back(listen_everywhere());
}

Contact Listener::contact(const std::optional<SocketAddress>& likely) const {
  std::vector<SocketAddress> addresses{sockets_[0].local_address()};
  if (sockets_.size() > 1) {
    std::vector<SocketAddress> others = host_addresses();
    if (likely && likely->family() != AF_UNIX) others.insert(others.begin(), *likely);
    for (const SocketAddress& other : others) {
      const SocketAddress address = other.at_port(sockets_[1].local_address().port());
      if (std::ranges::count(addresses, address) == 0) addresses.push_back(address);
    }
  }
  return {secret_, addresses};
}

Bytes write_contact(const Contact& contact) {
  ByteWriter out;
  out.put(contact.secret);
  for (const SocketAddress& address : contact.addresses)
    out.put_block({reinterpret_cast<const std::byte*>(address.get()), address.length});
  return {out.view().begin(), out.view().end()};
}

Contact read_contact(ByteView bytes) {
  ByteReader reader(bytes);
  Contact contact{reader.get<Secret>(), {}};
  while (reader.left() != 0) {
    const ByteView raw = reader.get_block();
    if (raw.size() <= sizeof(sa_family_t) ||
        !is_whole(contact.addresses.emplace_back(SocketAddress::from(raw.data(), raw.size()))))
      throw_corrupt("a rank's address is of no known kind");
  }
  return contact;
}

}  // namespace dictcomm::detail
