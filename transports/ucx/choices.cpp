#include "transports/ucx/choices.hpp"

#include <ucp/api/ucp.h>

#include <array>

extern "C" {
#include <ucs/config/parser.h>
}

namespace dictcomm::detail {
namespace {

int keep_text(const char* text, void* choice, const void* /*argument*/) {
  *static_cast<std::optional<std::string>*>(choice) = text;
  return 1;
}

/// ucs_config_global_list_entry_t, with room for what later versions have added.
struct Table {
  ucs_config_global_list_entry_t entry;
  std::array<void*, 4> room;
};

}  // namespace

// UCX's own parser is asked, with a table of one field: it knows where the files are, and which sections apply here.
std::optional<std::string> users_choice(const std::string& name) {
  std::array<ucs_config_field_t, 2> fields{};
  fields[0].name = name.c_str();
  fields[0].dfl_value = "\n";  // which no setting is
  fields[0].parser.read = keep_text;
  fields[0].parser.release = [](void* /*choice*/, const void* /*argument*/) {};
  Table table{};
  table.entry.table = fields.data();

  std::optional<std::string> choice;
  const auto fill = reinterpret_cast<void (*)()>(ucs_config_parser_fill_opts);  // its arguments changed in 1.15
  if (is_ucx_at_least(15)) {
    reinterpret_cast<ucs_status_t (*)(void*, void*, const char*, int)>(fill)(&choice, &table, "UCX_", 1);
  } else {
    reinterpret_cast<ucs_status_t (*)(void*, void*, const char*, const char*, int)>(fill)(&choice, fields.data(),
                                                                                          "UCX_", nullptr, 1);
  }
  return choice != fields[0].dfl_value ? choice : std::nullopt;
}

bool is_ucx_at_least(unsigned minor) {
  std::array<unsigned, 3> version{};
  ucp_get_version(version.data(), &version[1], &version[2]);
  return version >= std::array{1U, minor, 0U};
}

}  // namespace dictcomm::detail
