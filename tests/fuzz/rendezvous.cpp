// What arrives at a rank's listening sockets, and the settings that people type. Nothing here opens a socket.
#include <cstdlib>
#include <string>

#include "base/settings.hpp"
#include "tests/fuzz/targets.hpp"
#include "transports/bootstrap/address.hpp"
#include "transports/bootstrap/messages.hpp"
#include "transports/bootstrap/table.hpp"
#include "transports/membership/messages.hpp"

namespace dictcomm::fuzz {
namespace {

namespace control = detail::control;
namespace meeting = detail::rendezvous;

enum class Mode : std::uint8_t { meeting, control, meeting_point, setting, table };

constexpr int kWorldSize = 300;
constexpr int kTableRows = 3;
constexpr const char* kVariables[] = {"DICTCOMM_TIMEOUT", "DICTCOMM_MAX_BYTES",   "DICTCOMM_MAX_DEPTH",
                                      "DICTCOMM_DEVICE",  "DICTCOMM_DEVICE_PATH", "DICTCOMM_CHUNK_BYTES"};

void read_meeting(ByteView bytes) {
  for (ByteView rest = bytes; const auto message = meeting::take_message(rest); bytes = rest) {
    require(rest.size() < bytes.size(), "a message took no bytes");
    const ByteView whole = bytes.first(bytes.size() - rest.size());
    require(encode_message(*message) == copy_of(whole), "a round trip changed a message");
    ByteView part = whole.first(whole.size() - 1);
    require(!meeting::take_message(part), "part of a message passed for one");
  }
}

Bytes encoded(const control::Message& message) {
  ByteWriter out;
  write_message(message, out);
  return copy_of(out.view());
}

void read_control(ByteView bytes) {
  while (const auto message = control::take_message(bytes, kWorldSize)) {
    const Bytes written = encoded(*message);
    ByteView rest = written;
    const auto again = control::take_message(rest, kWorldSize);
    require(again && rest.empty() && encoded(*again) == written, "a round trip changed a message");
  }
}

void read_table(ByteView bytes) {
  const std::vector<Bytes> rows = meeting::unpack_table(bytes, kTableRows);
  require(meeting::unpack_table(meeting::pack_table(rows), kTableRows) == rows, "a round trip changed a table");
}

void read_meeting_point(std::string_view text) {
  const auto point = detail::parse_meeting_point(text);
  if (!point) return;
  const auto again = detail::parse_meeting_point(point->text());
  require(again && again->name == point->name && again->port == point->port, "a round trip changed a meeting point");
}

void read_setting(ByteReader reader) {
  const char* name = kVariables[reader.get<std::uint8_t>() % std::size(kVariables)];
  std::string entry = name + ('=' + std::string(detail::text_of(reader.rest())));
  putenv(entry.data());  // setenv() would keep every value for ever
  const std::unique_ptr<const char, int (*)(const char*)> unset(name, unsetenv);
  Config config;
  if (name != std::string_view("DICTCOMM_MAX_BYTES")) config.max_bytes = 1;  // the default takes files to find
  const detail::Settings settings = detail::read_settings(config);
  require(settings.timeout.count() > 0 && settings.device.value_or(0) >= 0 && settings.shared.max_bytes > 0 &&
              settings.shared.max_depth > 0 && settings.shared.chunk_bytes >= 64,
          "a setting is out of its range");
}

void run(ByteView input) {
  ByteReader reader(input);
  switch (reader.get_enum(Mode::table)) {
    case Mode::meeting:
      return read_meeting(reader.rest());
    case Mode::control:
      return read_control(reader.rest());
    case Mode::meeting_point:
      return read_meeting_point(detail::text_of(reader.rest()));
    case Mode::setting:
      return read_setting(reader);
    case Mode::table:
      return read_table(reader.rest());
  }
}

std::vector<Bytes> seeds() {
  std::vector<Bytes> all;
  const auto add = [&all](Mode mode, ByteView bytes) { all.push_back(seed(static_cast<unsigned>(mode), bytes)); };
  for (const meeting::Message& message :
       std::vector<meeting::Message>{meeting::Hello{1, 4, 5000, "token"}, meeting::Admitted{},
                                     meeting::Part{2, Bytes(3)}, meeting::Failure{{1, 2}, "never came"}}) {
    add(Mode::meeting, encode_message(message));
  }
  for (const control::Message& message : std::vector<control::Message>{
           control::Hello{{1, 2}, 3}, control::Welcome{}, control::Farewell{}, control::Unlink{},
           control::Retirement{1}, control::Loss{7, control::Loss::Kind::died, true, "exited"},
           control::Roll{1, 2, kWorldSize, 6}, control::Verdict{1, 6, {0, 2, 200}},
           control::Beats{std::vector<std::uint64_t>(kWorldSize, 3)},
           control::Notice{1, 9, Errc::peer_failed, {2, 200}, "killed"}, control::Query{1}, control::Withdrawal{1, 4},
           control::Status{1, 1, 2, 3, true}, control::Address{1, 2, Bytes(3)},
           control::Wait{1, 1, 2, 3, 4, "send #5", {{3, 5}, {200, 1}}}}) {
    add(Mode::control, encoded(message));
  }
  for (const char* text : {"host:29500", " [::1]:29500 ", "@name"}) add(Mode::meeting_point, detail::bytes_of(text));
  add(Mode::table, meeting::pack_table(std::array{Bytes(9), Bytes(12), Bytes(2, std::byte{1})}));
  unsigned variable = 0;
  for (const char* text : {"1.5 Hours", "1GiB", "1e3", "0", "Staged", " 64 kb "})
    add(Mode::setting, seed(variable++, detail::bytes_of(text)));
  return all;
}

}  // namespace

const Target rendezvous{run, seeds};

}  // namespace dictcomm::fuzz
