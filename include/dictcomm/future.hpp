#pragma once
#include <chrono>
#include <memory>

#include <dictcomm/export.hpp>

namespace dictcomm {
namespace detail {
template <class T>
struct Pending;
}

/// The result of an async call. It may outlive the communicator, and be used on any one thread at a time.
template <class T>
class DICTCOMM_API Future {
 public:
  explicit Future(std::unique_ptr<detail::Pending<T>> pending);
  Future(Future&& other) noexcept;
  /// These two wait for a call whose result was never taken. If it failed, that is a warning.
  Future& operator=(Future&& other) noexcept;
  ~Future();

  /// Waits, then returns or throws what the blocking call would have. A second get() is `invalid_argument`.
  T get();
  /// Whether get() would return or throw at once.
  bool ready() const { return wait_for({}); }
  /// Waits until it is ready or `time` has passed, and tells whether it is ready.
  bool wait_for(std::chrono::milliseconds time) const;

 private:
  std::unique_ptr<detail::Pending<T>> pending_;
};

}  // namespace dictcomm
