#pragma once
#include <span>
#include <vector>

namespace dictcomm::detail {

/// Which ranks share a host.
class Hosts {
 public:
  /// `hosts` is as in World, and must outlive this.
  explicit Hosts(std::span<const int> hosts);

  int count() const { return static_cast<int>(starts_.size()) - 1; }
  int of(int rank) const { return hosts_[rank]; }
  /// Ascending.
  std::span<const int> ranks_on(int host) const {
    return std::span(ranks_).subspan(starts_[host], starts_[host + 1] - starts_[host]);
  }
  /// A rank's place among those.
  int position(int rank) const;
  /// The most ranks on any.
  int largest() const { return largest_; }
  /// Whether there are two levels: several hosts, and several ranks on some.
  bool are_nested() const { return count() > 1 && count() < std::ssize(hosts_); }

 private:
  std::span<const int> hosts_;
  std::vector<int> ranks_;  // host after host
  std::vector<int> starts_;
  int largest_ = 0;
};

}  // namespace dictcomm::detail
