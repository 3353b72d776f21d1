#pragma once
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <dictcomm/export.hpp>

namespace dictcomm {

/// The codes up to `overflow` are recoverable: every rank gets the same one, and the next call works.
/// After any other, each later call on that communicator throws the first error again. After `peer_failed` or
/// `peer_aborted`, Communicator::recover() gives a new one.
enum class Errc {
  invalid_argument,
  limit_exceeded,
  call_mismatch,
  schema_mismatch,
  missing_key,
  non_finite,
  overflow,
  corrupt_data,
  peer_failed,
  peer_aborted,
  timeout,
  device,
  bootstrap
};

/// The enumerator's name, such as "call_mismatch".
constexpr std::string_view name(Errc code) {
  constexpr std::string_view kNames[] = {
      "invalid_argument", "limit_exceeded", "call_mismatch", "schema_mismatch", "missing_key", "non_finite", "overflow",
      "corrupt_data",     "peer_failed",    "peer_aborted",  "timeout",         "device",      "bootstrap"};
  return kNames[static_cast<int>(code)];
}

/// What every function of the library throws.
class DICTCOMM_API Error : public std::runtime_error {
 public:
  Error(Errc code, const std::string& message, std::vector<int> ranks = {})
      : std::runtime_error(message), code_(code), ranks_(std::make_shared<const std::vector<int>>(std::move(ranks))) {}
  Error(const Error&) = default;
  Error& operator=(const Error&) = default;

  Errc code() const noexcept { return code_; }
  /// The ranks at fault, ascending. Empty where the error is not about ranks.
  const std::vector<int>& ranks() const noexcept { return *ranks_; }
  /// Whether the next call works. Communicator::recover() is for errors where it does not.
  bool recoverable() const noexcept { return code_ <= Errc::overflow; }

 private:
  Errc code_;
  std::shared_ptr<const std::vector<int>> ranks_;  // shared, so that copying an exception cannot throw
};

}  // namespace dictcomm
