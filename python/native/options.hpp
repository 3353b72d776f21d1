// Keyword arguments, as the library's options.
#pragma once
#include <dictcomm/options.hpp>

#include "python/native/values.hpp"

namespace dictcomm::python {

/// These three throw `invalid_argument`. A path is a key, or a tuple or list of keys.
Path path_of(nb::handle path);
Config config_of(const nb::dict& keywords);
RecoverOptions recover_options_of(nb::handle min_size, nb::handle timeout);

/// What every call takes.
struct CallKeywords {
  nb::handle label, timeout, refusal;
};
struct ReduceKeywords {
  nb::handle op, weight, missing, non_finite, rules, stream_ordered;
};

/// The options of a call that moves whole values.
struct Sending {
  GatherOptions options;
  Conversion conversion;
};

// A bad argument on one rank must not leave the others waiting, so these throw nothing, and set `refusal` instead.
CallOptions options_of(const CallKeywords& call);
Sending options_of(const CallKeywords& call, nb::handle place, nb::handle allow_pickle);
/// A root or a color; 0 if it is no int.
int int_of(std::string_view name, nb::handle given, std::string& refusal);
ReduceOptions options_of(const CallKeywords& call, const ReduceKeywords& reduce);

}  // namespace dictcomm::python
