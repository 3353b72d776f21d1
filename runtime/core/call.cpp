#include "runtime/core/call.hpp"

#include <cxxabi.h>
#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "base/hash.hpp"
#include "base/rank_list.hpp"
#include "serialization/describe.hpp"

namespace dictcomm::detail {
namespace {

constexpr std::size_t kNamedAnswers = 8;

std::string faults_text(std::span<const Answer> answers) {
  std::string text;
  for (const Answer& answer : answers.first(std::min(answers.size(), kNamedAnswers)))
    text += fmt::format("{}on {}, {}", text.empty() ? "" : "; ", rank_list(answer.ranks), answer.text.substr(1));
  return text;
}

}  // namespace

std::string_view name(CallKind kind) {
  static constexpr std::string_view kNames[] = {"all_reduce",
                                                "all_reduce_in_place",
                                                "all_gather",
                                                "all_gather_object",
                                                "gather",
                                                "broadcast",
                                                "agree",
                                                "barrier",
                                                "broadcast_in_place",
                                                "scatter",
                                                "all_to_all",
                                                "gather_each",
                                                "commit",
                                                "recover",
                                                "split",
                                                "join",
                                                "send",
                                                "recv"};
  return kNames[static_cast<int>(kind)];
}

std::vector<int> members(const std::vector<Answer>& answers, const Answer* except) {
  std::vector<int> ranks;
  for (const Answer& answer : answers) {
    if (&answer != except) ranks.insert(ranks.end(), answer.ranks.begin(), answer.ranks.end());
  }
  std::sort(ranks.begin(), ranks.end());
  return ranks;
}

std::string contrast(const std::vector<Answer>& answers) {
  std::string text;
  for (std::size_t i = 0; i < std::min(answers.size(), kNamedAnswers); ++i) {
    text += fmt::format("{}{} on {}",
                        i == 0   ? ""
                        : i == 1 ? " but "
                                 : " and ",
                        answers[i].text, rank_list(answers[i].ranks));
  }
  return text + (answers.size() > kNamedAnswers ? ", among others" : "");
}

std::vector<int> dissenters(const std::vector<Answer>& answers) {
  const auto smaller = [](const Answer& a, const Answer& b) { return a.ranks.size() < b.ranks.size(); };
  return answers.empty() ? std::vector<int>()
                         : members(answers, &*std::max_element(answers.begin(), answers.end(), smaller));
}

Call::Call(Group& group, ByteWriter& message, const CallIdentity& identity, const Timeout& timeout,
           std::string_view refusal, CallSite site)
    : group_(group),
      message_(message),
      identity_(identity),
      timeout_(timeout),
      refusal_(refusal),
      site_(site),
      number_(group.deadline().start(name(identity.kind), identity.label, peer(), site, this->timeout())) {
  ++group.totals().calls;
}

Journal::Entry Call::entry(std::string_view error) const {
  return {
      name(has_joined_ ? CallKind::join : identity_.kind), identity_.label, number_, describe(site_), title(), error};
}

/// A commit counts as entered from before a rank sends its header, until it sees trouble in another's. An error that
/// all ranks throw takes a further round. So none of them has counted a commit that any has thrown that from.
void Call::count_as_commit(bool counts) {
  FailureDetector* const detector = group_.detector();
  if (!is_commit(identity_.kind) || detector == nullptr || counts == detector->is_in_commit()) return;
  if (!(counts ? detector->enter_commit() : detector->retract_commit())) group_.await_failure();
}

void Call::begin_message() {
  const CallKind kind = std::min(identity_.kind, CallKind::send);
  const std::uint64_t policies = static_cast<std::uint64_t>(static_cast<std::uint32_t>(identity_.root)) << 32 |
                                 static_cast<std::uint64_t>(kind) << 16 |
                                 (identity_.missing ? static_cast<std::uint64_t>(*identity_.missing) + 1 : 0) << 8 |
                                 static_cast<std::uint64_t>(identity_.non_finite);
  const std::uint64_t label = identity_.label.empty() ? 0 : hash_bytes(bytes_of(identity_.label));
  message_.clear();
  message_.put(Header{mix_hash(mix_hash(mix_hash(0, number_), policies), label), 0, must_confirm_, group_.is_pair()});
  if (timeout_ && timeout_->count() <= 0) throw Error(Errc::invalid_argument, "the timeout must be positive");
  if (!refusal_.empty()) throw Error(Errc::invalid_argument, std::string(refusal_));
}

void Call::record_fault() {
  const auto record = [this](Errc code, std::string_view why) { (fault_ = static_cast<char>(code)) += why; };
  try {
    throw;
  } catch (const Error& error) {
    if (error.code() > Errc::corrupt_data) throw;  // from a wait for the device
    record(error.recoverable() ? error.code() : Errc::invalid_argument, error.what());
  } catch (const std::bad_alloc&) {
    record(Errc::limit_exceeded, "out of memory");
  } catch (const std::exception& error) {
    record(Errc::invalid_argument, fmt::format("serializing threw: {}", error.what()));
  } catch (const abi::__forced_unwind&) {
    throw;
  } catch (...) {
    record(Errc::invalid_argument, "serializing threw something that is no std::exception");
  }
  const Header header{Header::of(message_.view()).signature, Header::kFault, 0, group_.is_pair()};
  message_.clear();
  message_.put(header);
}

std::span<const ByteView> Call::merge_eager(const Merge& merge) {
  return group_.combine(message_.view(), [this, &merge](ByteView left, ByteView right, ByteWriter& out) {
    // This rank may merge the messages of two others, which it can only if they are in its own call.
    Header header = Header::of(message_.view());
    header.meet(Header::of(left));
    header.meet(Header::of(right));
    out.put(header);
    if (header.trouble == 0) merge(left.subspan(sizeof header), right.subspan(sizeof header), out);
  });
}

std::uint64_t Call::read_headers(std::span<const ByteView> messages) {
  Header header = Header::of(messages[0]);
  for (std::size_t i = 0; i < messages.size(); ++i) {
    header.meet(Header::of(messages[i]));
    payloads_[i] = messages[i].subspan(sizeof header);
  }
  // The two wait for each other, and the transfer's rank will send nothing that this call could use.
  if ((header.trouble & Header::kStray) != 0) [[unlikely]]
    group_.await_failure();
  group_.deadline().set_met(true);
  must_confirm_ |= header.asks_to_confirm != 0;
  return header.trouble;
}

std::span<const ByteView> Call::resolve_trouble(std::span<const ByteView> messages, const Merge& merge) {
  if ((read_headers(messages) & Header::kJoined) != 0) {
    count_as_commit(false);
    meet_joined_ranks();
    count_as_commit(fault_.empty());
    messages = merge_eager(merge);
  }
  const std::uint64_t trouble = read_headers(messages);
  if (trouble != 0) count_as_commit(false);
  if ((trouble & Header::kMismatch) != 0) {
    // A fault may be the very cause, as when a binding could not read a policy.
    const std::string faults = (trouble & Header::kFault) != 0 ? "; also, " + faults_text(poll(fault_)) : "";
    reject_mismatch(
        (group_.is_pair()
             ? "each send must meet a recv, with an equal label"
             : "all ranks must make the same calls in the same order, with equal labels, roots and policies") +
        faults);
  }
  if (trouble != 0) reject_fault();
  return messages;
}

std::vector<Answer> Call::poll(std::string_view own) {
  ByteWriter mine;
  mine.put_text(describe(site_));
  mine.put_text(own);
  std::vector<Answer> answers;
  std::map<std::string_view, std::size_t> position_of;
  sites_.clear();
  for (const ByteView bytes : group_.share(mine.view())) {
    const int rank = group_.world().outer(static_cast<int>(sites_.size()));
    ByteReader reader(bytes);
    sites_.emplace(rank, reader.get_text());
    const std::string_view text = reader.get_text();
    if (text.empty()) continue;
    const auto [entry, is_new] = position_of.emplace(text, answers.size());
    if (is_new) answers.push_back({std::string(text), {}});
    answers[entry->second].ranks.push_back(rank);
  }
  return answers;
}

void Call::reject(Errc code, const std::string& why, std::vector<int> ranks) {
  // Ranks may call from different lines. All quote that of the first rank at fault, so that their messages are equal.
  if (sites_.empty()) poll("");
  const std::string text =
      fmt::format("{} ({}): {}", shared_title(), sites_.at(ranks.empty() ? group_.world().outer(0) : ranks[0]), why);
  rejected_ = true;
  throw Error(code, text, std::move(ranks));
}

void Call::reject_mismatch(std::string_view remedy) {
  std::vector<Answer> answers = poll(has_joined_ ? "" : identity_text());
  if (answers.size() < 2) throw_corrupt("the ranks' calls are out of step");
  for (Answer& answer : answers) answer.text += " (" + sites_[answer.ranks[0]] + ")";
  rejected_ = true;
  throw Error(
      Errc::call_mismatch,
      fmt::format("{} #{} is {}; {}", group_.is_pair() ? "transfer" : "call", number_, contrast(answers), remedy),
      dissenters(answers));
}

void Call::reject_fault() {
  const std::vector<Answer> answers = poll(fault_);
  if (answers.empty()) throw_corrupt("a rank reported a fault that none has");
  reject(ByteReader(bytes_of(answers[0].text)).get_enum(Errc::overflow), faults_text(answers), members(answers));
}

std::string Call::identity_text() const {
  std::string text(name(identity_.kind));
  if (group_.is_pair()) text += fmt::format(" {} rank {}", identity_.kind == CallKind::send ? "to" : "from", peer());
  if (!identity_.label.empty()) text += ' ' + quote(identity_.label);
  if (has_root(identity_.kind)) {
    text += fmt::format(" with root {}", identity_.root);
  }
  const bool is_usual = identity_.kind == CallKind::all_reduce
                            ? identity_.missing == Missing::skip
                            : identity_.missing == Missing::error && identity_.non_finite != NonFinite::skip;
  if (identity_.missing && !is_usual) {
    text += *identity_.missing == Missing::skip   ? " with Missing::skip"
            : *identity_.missing == Missing::zero ? " with Missing::zero"
                                                  : " with Missing::error";
  }
  if (identity_.non_finite != NonFinite::propagate) {
    text += identity_.non_finite == NonFinite::skip ? " with NonFinite::skip" : " with NonFinite::error";
  }
  return text;
}

/// The same on all ranks, where a send and its recv have a title each.
std::string Call::shared_title() const {
  if (!group_.is_pair()) return group_.deadline().title();
  const World& world = group_.world();
  return fmt::format("send #{} from rank {} to rank {}{}", number_, world.outer(identity_.root),
                     world.outer(1 - identity_.root), identity_.label.empty() ? "" : ' ' + quote(identity_.label));
}

}  // namespace dictcomm::detail
