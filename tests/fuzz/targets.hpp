// The parsers under test. libFuzzer and the replay of its findings both enter here.
#pragma once
#include <stdexcept>
#include <vector>

#include <dictcomm/bytes.hpp>
#include <dictcomm/detail/byte_stream.hpp>

namespace dictcomm::fuzz {

using detail::ByteReader;
using detail::ByteView;
using detail::ByteWriter;

struct Target {
  /// Returns, or throws Error. Anything else is a finding.
  void (*run)(ByteView input);
  /// Inputs that run() accepts.
  std::vector<Bytes> (*seeds)();
};

extern const Target frames;
extern const Target agreement;
extern const Target rendezvous;
extern const Target start_up;
extern const Target roll_call;
extern const Target calls;

inline void require(bool holds, const char* claim) {
  if (!holds) throw std::logic_error(claim);
}

/// In an allocation of just that size, so that AddressSanitizer sees a read past the end.
inline Bytes copy_of(ByteView bytes) { return {bytes.begin(), bytes.end()}; }

/// An input whose first byte says how to use the rest.
inline Bytes seed(unsigned mode, ByteView rest) {
  ByteWriter out;
  out.put(static_cast<std::uint8_t>(mode));
  out.append(rest);
  return copy_of(out.view());
}

}  // namespace dictcomm::fuzz
