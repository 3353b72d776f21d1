#pragma once
#include <functional>
#include <optional>
#include <vector>

#include <dictcomm/options.hpp>

#include "runtime/collectives/parts.hpp"
#include "runtime/collectives/pattern.hpp"
#include "runtime/collectives/spread.hpp"

namespace dictcomm::detail {

/// What a rank's dicts are.
enum class Content : std::uint8_t {
  values,
  packed,  ///< a language binding's. A rank with values gets them expanded
  none,    ///< it has joined, so gives empty dicts and drops what it gets
  chunk    ///< values that the library has cut to size, to which no limit applies
};

/// What a rank tells all others as a call opens.
struct Offer {
  Content content = Content::values;
  Place place = Place::as_sent;  ///< for what it receives
  std::uint64_t max_bytes = 0;   ///< its own limits
  std::uint64_t max_entries = 0;
  PartSizes total;  ///< of its parts
};

/// The calls that move whole dicts, from all_to_all down to send and recv. Its call's Pattern says which it is.
///
/// The ranks open with their offers. A part's header, and its frame if that is small, comes with them if all other
/// ranks are to receive it, and in a round of its own otherwise. Large frames, host tensors and device tensors follow
/// in turn.
class Exchange {
 public:
  /// This rank's parts, if it gives any. It is called before the ranks agree, so what it throws is thrown on all. The
  /// dicts must last until the call ends.
  using Input = std::function<std::span<const Dict>()>;

  explicit Exchange(Devices& devices) : devices_(devices) {}

  /// Gives the dicts that this rank receives, in the order of their senders.
  std::vector<Dict> run(Call& call, const Input& input, const GatherOptions& options,
                        Content content = Content::values);
  std::vector<Dict> run(Call& call, std::span<const Dict> parts, const GatherOptions& options,
                        Content content = Content::values) {
    return run(
        call, [&parts] { return parts; }, options, content);
  }
  /// gather_each. What `take` throws is thrown on all ranks.
  void run_in_turns(Call& call, const Dict& dict, const std::function<void(int, Dict)>& take,
                    const GatherOptions& options, Content content);

 private:
  /// What the steps of one call share.
  struct Job {
    Call& call;
    Group& group;
    Pattern pattern;
    const GatherOptions& options;
    Content content;
    std::optional<Dict> own{};  // read while the opening travels

    /// Whether the parts' headers go with the offers.
    bool is_opening_enough() const { return pattern.is_common() || group.size() <= 2; }
  };

  template <class Body>
  auto guarded(Call& call, Body body);
  void clear_parts();
  void open(Job& job, const Input& input);
  ByteView describe(const Job& job, const Input& input, ByteWriter& message);
  void plan(const Job& job, const Dict& dict, OutgoingPart& part);
  void read_offers(const Job& job, std::span<const ByteView> payloads);
  std::vector<Dict> move(Job& job);
  void deliver_headers(const Job& job);
  void make_room_for_frames(const Job& job);
  Dict read(Job& job, int sender);
  void move_blocks(const Job& job, bool are_frames);
  void copy_own_tensors(const Job& job, std::span<const Block> copies);
  void finish(const Job& job, std::span<Dict> dicts);
  OutgoingPart& part_for(const Job& job, int rank) { return outgoing_[job.pattern.part_for(rank)]; }

  // In exchange_limits.cpp.
  void check_offers(const Job& job) const;
  void check_room(const Job& job, const PartSizes& total);

  // In exchange_devices.cpp.
  void make_room_on_device(const Job& job);
  void move_device_tensors(const Job& job);
  void place(const Job& job, std::span<Value* const> misplaced);

  Devices& devices_;
  Spread spread_;
  std::vector<Offer> offers_;
  std::vector<OutgoingPart> outgoing_;
  std::vector<IncomingPart> incoming_;  // by sender
};

}  // namespace dictcomm::detail
