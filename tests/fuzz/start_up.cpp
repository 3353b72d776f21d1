// What ranks and launchers tell a rank between the meeting and its first call. Nothing here opens a socket.
#include <algorithm>
#include <string>

#include "tests/fuzz/targets.hpp"
#include "transports/bootstrap/card.hpp"
#include "transports/bootstrap/invitation.hpp"
#include "transports/bootstrap/messages.hpp"
#include "transports/bootstrap/pmi.hpp"
#include "transports/membership/link.hpp"

namespace dictcomm::fuzz {
namespace {

namespace control = detail::control;

enum class Mode : std::uint8_t { cards, contact, invitation, version, pmi_reply, host_list };

void read_cards(ByteReader reader) {
  std::vector<detail::Cores> ranks;
  while (reader.left() != 0) {
    const detail::Card card = detail::read_card(copy_of(reader.get_block()));
    const Bytes written = write_card(card);
    require(write_card(detail::read_card(written)) == written, "a round trip changed a card");
    // All ranks take the smallest of each setting, so one card decides for the job.
    const detail::SharedSettings& settings = card.settings;
    require(settings.chunk_bytes >= 64 && settings.direct_ranks >= 1 && settings.key_table_slots >= 1 &&
                settings.max_depth >= 1 && settings.max_entries >= 1 && settings.max_bytes >= 1 &&
                settings.heartbeat_ms >= 1,
            "a setting is below its range");
    const bool was_crowded = is_crowded(ranks);
    ranks.push_back(card.cores);
    require(is_crowded(ranks) || !was_crowded, "a further rank made a host less crowded");
  }
}

void read_contact(ByteView bytes) {
  const detail::Contact contact = detail::read_contact(bytes);
  const Bytes written = write_contact(contact);
  require(write_contact(detail::read_contact(written)) == written, "a round trip changed a contact");
  for (const detail::SocketAddress& address : contact.addresses) {
    require(!address.text().starts_with("?:?"), "an address cannot be dialled");
  }
}

void read_invitation(const std::string& text) {
  const auto invitation = detail::parse_invitation(text);
  if (!invitation) return;
  const auto again = detail::parse_invitation(invitation->text());
  require(again && again->text() == invitation->text(), "a round trip changed an invitation");
  require(!invitation->hosts.empty(), "an invitation leads nowhere");
  for (const std::string& host : invitation->hosts) {
    const auto point = detail::parse_meeting_point(detail::MeetingPoint{host, invitation->port}.text());
    require(point && point->name == host, "an invitation has something that is no host");
  }
}

void read_version(ByteView bytes) {
  if (detail::rendezvous::version_of(bytes) != detail::rendezvous::kVersion) return;
  const Bytes mark = detail::rendezvous::version_mark();
  require(bytes.size() >= mark.size() && std::ranges::equal(bytes.first(mark.size()), mark), "a stray passed for ours");
}

void read_pmi_reply(std::string_view reply) {
  const auto value = detail::pmi::field(reply, "port");
  if (!value) return;
  require(value->find_first_of(" \n") == std::string_view::npos, "a value runs into the next");
  require(reply.find("port=" + std::string(*value)) != std::string_view::npos, "a value is not in the reply");
}

void read_host_list(std::string_view list) {
  const std::string host = detail::first_host(list);
  require(host.empty() || detail::parse_meeting_point(host + ":1"), "a list gave something that is no host");
}

void run(ByteView input) {
  ByteReader reader(input);
  switch (reader.get_enum(Mode::host_list)) {
    case Mode::cards:
      return read_cards(reader);
    case Mode::contact:
      return read_contact(reader.rest());
    case Mode::invitation:
      return read_invitation(std::string(detail::text_of(reader.rest())));
    case Mode::version:
      return read_version(reader.rest());
    case Mode::pmi_reply:
      return read_pmi_reply(detail::text_of(reader.rest()));
    case Mode::host_list:
      return read_host_list(detail::text_of(reader.rest()));
  }
}

std::vector<Bytes> seeds() {
  std::vector<Bytes> all;
  const auto add = [&all](Mode mode, ByteView bytes) { all.push_back(seed(static_cast<unsigned>(mode), bytes)); };
  detail::Card card{{}, "a 1", "a, pid 7", "1", {"10.0.0.1:0", "[fd00::1]:0"}, {{0b11, 1}, {{5, 2500}}}};
  card.settings.max_bytes = 1 << 30;
  ByteWriter cards;
  for (int rank = 0; rank < 3; ++rank) cards.put_block(write_card(card));
  add(Mode::cards, cards.view());

  detail::Contact contact{{1, 2}, {}};
  for (const detail::MeetingPoint& point : {detail::MeetingPoint{"name"}, {"127.0.0.1", 5}, {"::1", 5}}) {
    contact.addresses.push_back(resolve(point).front());
  }
  add(Mode::contact, write_contact(contact));
  add(Mode::invitation, detail::bytes_of("0f3a 40123 10.0.0.1 fd00::1"));
  add(Mode::version, detail::rendezvous::version_mark());
  add(Mode::pmi_reply, detail::bytes_of("cmd=lookup_result port=0f3a,40123,10.0.0.1 rc=0\n"));
  add(Mode::host_list, detail::bytes_of("gpu[07-09,12]-ib,login"));
  return all;
}

}  // namespace

const Target start_up{run, seeds};

}  // namespace dictcomm::fuzz
