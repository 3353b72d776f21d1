// Python objects to and from the library's packed form, which keeps their types and what they share. The common types
// are handled here, and all others by a Codec that dictcomm._values chooses.
#pragma once
#include <vector>

#include "python/native/values.hpp"

namespace dictcomm::python {

/// A Codec, which is a named tuple. dictcomm._codec has the meanings.
struct Codec {
  explicit Codec(nb::object given) : tuple(std::move(given)) {}

  nb::handle tag() const { return field(0); }
  nb::handle to_state() const { return field(1); }
  nb::handle from_state() const { return field(2); }
  nb::handle shell() const { return field(3); }
  bool is_by_type() const { return field(4).is(Py_True); }
  nb::handle state_type() const { return field(5); }
  nb::handle field(Py_ssize_t index) const { return PyTuple_GET_ITEM(tuple.ptr(), index); }

  nb::object tuple;
};

/// The steps of a stream lie no deeper. The library's own max_depth comes later; this keeps the stack whole.
inline constexpr int kDeepestStep = 1000;

/// The packed dicts of a call. It must be destroyed with the GIL.
class Streams {
 public:
  Streams() = default;
  Streams(const Streams&) = delete;
  Streams& operator=(const Streams&) = delete;
  ~Streams();

  /// Throws Unfit.
  void add(nb::handle object, const Conversion& conversion);

  Loan loan;
  std::vector<Dict> dicts;
  bool needs_user_code = false;  ///< to be unpacked, which may then fail on some ranks only

 private:
  std::vector<detail::ByteWriter> buffers_;
};

/// The object in what detail::packed::kTag wraps. Throws Unfit, and `corrupt_data`.
nb::object read_stream(const Value& packed, const Conversion& conversion);

}  // namespace dictcomm::python
