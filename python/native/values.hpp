// Python objects to and from Values. The common types are handled here, and all others by dictcomm._values.
#pragma once
#include <algorithm>
#include <string>
#include <vector>

#include <dictcomm/detail/packed.hpp>
#include <dictcomm/value.hpp>

#include "python/native/arrays.hpp"

namespace dictcomm::python {

using detail::packed::kTupleTag;
using detail::packed::kWholeKey;

/// Whether a tag names a class of the user's: a registered one, or one that both ranks have loaded.
inline bool is_class_tag(std::string_view tag) { return tag.starts_with("class:") || tag.starts_with("object:"); }

/// Only `send` keeps every type, and streams.hpp has its packing. The others match values by key, so any dict is a
/// plain one and any integer an int. dictcomm._values has the same numbers.
enum class Purpose {
  send,
  reduce,
  in_place,
  model,    ///< the root's side of broadcast_in_place
  outline,  ///< agree
  join,     ///< concat
  keep      ///< an item of a list in concat, which is passed along unopened
};

/// The ints, floats, strs, bytes and columns of a stream, in its order. Making such objects is most of what unpacking
/// costs, and as they are immutable, the sender's own copy can have the very ones. A column's list is a new one, which
/// the collector does not track yet.
using Atoms = std::vector<nb::object>;

struct Conversion {
  Purpose purpose = Purpose::send;
  bool allow_pickle = false;
  nb::handle aside = Py_None;  ///< for `join`: a list of the objects that are kept
  bool as_torch = false;       ///< tensors keep their memory format and attributes, and pickling gets a warning
  Atoms* atoms = nullptr;      ///< for a stream's writer to fill, and its reader to empty
};

template <std::size_t Size>
struct Literal {
  constexpr Literal(const char (&given)[Size]) { std::copy_n(given, Size, text); }
  char text[Size]{};
};

/// A function or a class of dictcomm._values.
template <Literal Name>
nb::handle values_function() {
  static PyObject* function = nullptr;  // no lock may be held while an import runs
  if (function == nullptr) function = from_package("dictcomm._values", Name.text).ptr();
  return function;
}

/// Why a value cannot be converted. It gathers its path as it unwinds.
struct Unfit {
  std::string why;  ///< a predicate, such as "is a lambda, which ..."
  std::string path{};

  void within(nb::handle key);
  /// Drops the path's first index, which is a place in a Codec's list and means nothing to the user.
  void leave_state() {
    if (path.starts_with('[')) path.erase(0, path.find(']') + 1);
  }
  std::string text(const std::string& subject) const { return subject + path + ' ' + why; }
};

/// The input of a call that matches by key. It must be destroyed with the GIL.
struct Packed {
  Loan loan;
  Dict dict;
  bool needs_user_code = false;  ///< to be unpacked, which may then fail on some ranks only
  std::size_t bytes = 0;         ///< about what the dict takes, without the elements that it borrows
};

/// These four throw Unfit.
Key key_of(nb::handle key);
/// For any purpose but `send`. It writes over whatever `packed.dict` holds, and keeps the keys and tags that are still
/// right.
void pack(nb::handle object, const Conversion& conversion, Packed& packed);
/// `into` is the dict to fill, if the result is one.
nb::object unpack(const Dict& dict, const Conversion& conversion, nb::object into = {});
/// Brings the object that `dict` was packed from up to date after a call in place.
void refresh(nb::handle object, const Dict& dict);

/// How many keys pack() has had to make, in this process.
std::uint64_t keys_made();

/// A reduction looks through tags. This throws Unfit where it has so mixed one class with another.
void check_classes(const Dict& mine, const Dict& reduced);

/// Runs `convert`, and turns whatever it throws because of one value into an Unfit.
template <class Convert>
auto or_unfit(Convert convert) {
  try {
    return convert();
  } catch (nb::python_error& error) {
    const bool is_predicate = error.matches(nb::module_::import_("dictcomm._codec").attr("Unfit"));
    throw Unfit{(is_predicate ? "" : "cannot be converted: ") + message_of(error)};
  } catch (const Error& error) {
    if (error.code() == Errc::corrupt_data) throw;
    const std::string_view why = error.what();
    throw Unfit{(why.starts_with("is ") ? "" : "cannot be converted: ") + std::string(why)};
  } catch (const std::bad_alloc&) {
    throw Unfit{"cannot be converted: out of memory"};
  }
}

/// Runs `convert`, and turns an Unfit into an Error that names `subject`.
template <class Convert>
auto or_error(std::string_view subject, Convert convert) {
  try {
    return convert();
  } catch (const Unfit& unfit) {
    throw Error(Errc::invalid_argument, unfit.text(std::string(subject)));
  }
}

}  // namespace dictcomm::python
