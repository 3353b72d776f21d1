#pragma once
#include <string>
#include <vector>

#include "transports/bootstrap/rendezvous.hpp"

namespace dictcomm::detail {

/// Goes to the rendezvous for ranks that have ended, so that those who connect later fail at once instead of waiting
/// for them. A job that has connected has no rendezvous, and notices nothing.
class StandIn {
 public:
  StandIn(MeetingPoint point, std::string token, int size)
      : point_(std::move(point)), token_(std::move(token)), size_(size) {}

  /// `how` is such as "exited with code 0".
  void add(int rank, const std::string& how);
  bool has_work() const { return !cause_.ranks.empty(); }
  /// To be called every so often. It waits for moments at most, and looks a host name up once.
  void work();

 private:
  void call_the_hub();
  void be_the_hub();

  MeetingPoint point_;
  std::string token_;
  int size_;
  rendezvous::Failure cause_;  // the first rank to have ended
  bool hub_has_ended_ = false;
  bool has_looked_up_ = false;
  std::vector<SocketAddress> addresses_;
  std::vector<Socket> listeners_;
};

}  // namespace dictcomm::detail
