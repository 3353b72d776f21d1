#pragma once
// What a reduction sends in the opening exchange. A message holds, in this order:
//
//   Partial::Header
//   slot ids            if the plan is a draft
//   who has what        nothing if every rank has every entry; one rank's bitmaps; or a block's firsts and Counts
//   weights             of each field, if they are not all the header's
//   reals, exacts       the plan's columns of single numbers, where an absent one is its operation's identity
//   elements            of the tensors, if they are eager
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/collectives/reduce/plan.hpp"

namespace dictcomm::detail {

/// The ranks that take part in one field.
struct Counts {
  std::uint32_t holders;       ///< on which it is not null
  std::uint32_t contributors;  ///< holders that are neither skipped nor weightless
  std::uint32_t skipped;       ///< by NonFinite::skip
  std::uint32_t weighted;      ///< not 0 if this is a mean in which some contributor's weight is not 1

  friend bool operator==(const Counts&, const Counts&) = default;
};

/// The reduction over one block of neighbouring ranks, in the columns of one plan.
class Partial {
 public:
  // What any rank of the block has said.
  static constexpr std::uint32_t kNewKeys = 1;     ///< some key has no slot yet, so the header is all there is
  static constexpr std::uint32_t kRendezvous = 2;  ///< the tensors' elements are too many for this message
  static constexpr std::uint32_t kTies = 4;        ///< a tensor has several keys
  static constexpr std::uint32_t kNewRules = 8;    ///< see RuleCheck
  static constexpr std::uint32_t kWeighted = 16;   ///< its weight is not 1
  static constexpr std::uint32_t kUnited = 32;     ///< its plan was not that of its neighbours

  struct Header {
    std::uint32_t plan;   ///< its number
    std::uint32_t slots;  ///< of a draft
    std::uint32_t ranks;
    std::uint32_t flags;
    double weight;  ///< of a key that no rule covers, summed over the ranks
  };

  static constexpr Header kAnnouncement{0, 0, 0, kNewKeys, 0};

  /// Writes this rank's message. The leaves have their places in the plan, and their elements on the host.
  static void pack(const Plan& plan, const Leaves& leaves, std::uint32_t flags, bool absent_is_zero, ByteWriter& out);
  /// Keeps pointers into the message.
  void read(ByteView message, PlanCache& plans, bool absent_is_zero);
  void write(ByteWriter& out) const;
  /// Becomes the reduction of two neighbouring blocks with one plan. Only wide elements are combined.
  void merge(Partial& left, Partial& right);
  /// Takes up another plan, which has all the entries that are present, and whose slots are marked.
  void move_to(Plan& other);
  /// Fills `firsts`, `counts` and `weights`, which a regular one can do without.
  void expand() {
    if (!is_expanded_) expand(nullptr, nullptr, nullptr);
  }
  /// The reals, to be changed. They and the exacts then no longer depend on the message.
  double* own_numbers();

  bool is_eager() const { return (flags & kRendezvous) == 0; }
  /// Up to this size, tensors are reduced together. An eager message has them end to end already, and a wide one has
  /// merged them. Otherwise that takes two copies, which only smaller ones repay.
  std::uint16_t packed_bytes() const {
    return !is_eager() ? Plan::kPackedBytes / 2 : plan->is_wide ? 0 : Plan::kPackedBytes;
  }
  bool contributes(std::uint32_t field) const { return is_regular || counts[field].contributors != 0; }
  double weight_of(std::uint32_t field) const { return is_regular ? weight : weights[field]; }

  Plan* plan = nullptr;
  std::uint32_t ranks = 0;
  std::uint32_t flags = 0;
  double weight = 0;
  bool is_regular = false;            ///< every rank contributes to every entry, with its own one weight
  std::vector<std::uint32_t> firsts;  ///< for each entry, the lowest rank of the block that has it, or Plan::kNone
  std::vector<Counts> counts;         ///< for each field
  std::vector<double> weights;        ///< for each field: the contributors' sum, or under Missing::zero that of all
  const double* reals = nullptr;      ///< times their weights
  const Int128* exacts = nullptr;
  const std::byte* elements = nullptr;

 private:
  void expand(const std::uint64_t* present, const std::uint64_t* skipped, const double* given_weights);
  void check_block() const;
  void merge_elements(const Partial& left, const Partial& right);

  bool absent_is_zero_ = false;
  bool is_expanded_ = false;
  std::vector<double> own_reals_;
  std::vector<Int128> own_exacts_;
  std::vector<std::byte> own_elements_;
};

}  // namespace dictcomm::detail
