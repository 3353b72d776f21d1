#include "transports/bootstrap/bootstrap.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <system_error>
#include <utility>

#include <dictcomm/error.hpp>

#include "base/rank_list.hpp"
#include "transports/bootstrap/invitation.hpp"
#include "transports/bootstrap/launchers.hpp"
#include "transports/bootstrap/rendezvous.hpp"

namespace dictcomm::detail {
namespace {

using AllGatherBytes = decltype(Config::all_gather_bytes);

std::vector<Bytes> gather_alone(std::span<const std::byte> mine) { return {Bytes(mine.begin(), mine.end())}; }

// Versions 1 and 2 sent no mark here. They take this one for their settings, find it too short, and stop as well.
void check_versions(const std::vector<Bytes>& marks) {
  std::vector<std::pair<std::optional<std::uint16_t>, std::vector<int>>> groups;
  std::vector<int> strays;
  for (int rank = 0; rank < std::ssize(marks); ++rank) {
    const auto version = rendezvous::version_of(marks[rank]);
    const auto group = std::ranges::find_if(groups, [&](const auto& each) { return each.first == version; });
    (group != groups.end() ? *group : groups.emplace_back(version, std::vector<int>())).second.push_back(rank);
    if (version != rendezvous::kVersion) strays.push_back(rank);
  }
  if (strays.empty()) return;
  std::string text;
  for (const auto& [version, ranks] : groups) {
    text += fmt::format("{} {} on {}", text.empty() ? "the protocol is" : ", but",
                        version ? fmt::format("version {}", *version) : "older or not dictcomm's", rank_list(ranks));
  }
  throw Error(Errc::bootstrap, text + "; run the same dictcomm on all ranks", strays);
}

// It cannot interrupt the function, so the deadline is that function's to keep.
class FunctionBootstrap final : public Bootstrap {
 public:
  FunctionBootstrap(int rank, int size, AllGatherBytes gather) : rank_(rank), size_(size), gather_(std::move(gather)) {
    check_versions(all_gather(rendezvous::version_mark()));
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  std::vector<Bytes> all_gather(std::span<const std::byte> mine) override {
    std::vector<Bytes> parts;
    try {
      parts = gather_(mine);
    } catch (const std::exception& error) {
      const auto* ours = dynamic_cast<const Error*>(&error);
      if (ours != nullptr && ours->code() == Errc::bootstrap) throw;  // connect(MPI_Comm) says it all
      fail(fmt::format("threw: {}", error.what()));
    }
    if (parts.size() != static_cast<std::size_t>(size_)) {
      fail(fmt::format("returned {} parts in a world of {}; it must return one for each rank", parts.size(), size_));
    }
    if (!std::ranges::equal(parts[rank_], mine)) {
      fail("did not return this rank's bytes at its position; the parts must be unpadded and in rank order");
    }
    return parts;
  }

 private:
  [[noreturn]] void fail(const std::string& what_it_did) const {
    throw Error(Errc::bootstrap, fmt::format("Config::all_gather_bytes on rank {} {}", rank_, what_it_did), {rank_});
  }

  int rank_;
  int size_;
  AllGatherBytes gather_;
};

}  // namespace

std::unique_ptr<Bootstrap> meet_peers(const Config& config, const Settings& settings,
                                      const std::function<void(std::string_view)>& warn) {
  const auto deadline = deadline_in(settings.connect_timeout);
  const auto warn_at = deadline_in(settings.warn_after);
  Placement placement = find_placement(config);
  if (!placement.warning.empty()) warn(placement.warning);
  if (placement.carrier != Carrier::none) place_by_invitation(placement, deadline);
  if (!placement.point) {
    return std::make_unique<FunctionBootstrap>(placement.rank, placement.size,
                                               config.all_gather_bytes ? config.all_gather_bytes : gather_alone);
  }
  const rendezvous::Meeting meeting{placement.rank, placement.size, *placement.point, placement.token, deadline,
                                    warn_at,        warn,           placement.leeway};
  try {
    return meeting.rank == 0 ? rendezvous::host(meeting) : rendezvous::attend(meeting);
  } catch (const std::system_error& error) {
    throw Error(Errc::bootstrap,
                fmt::format("rank {} cannot meet at {}: {}", meeting.rank, meeting.point.text(), error.what()),
                {meeting.rank});
  }
}

}  // namespace dictcomm::detail
