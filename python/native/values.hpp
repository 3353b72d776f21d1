// Python objects to and from Values. The common types are handled here, and all others by dictcomm._values.
#pragma once
#include <string>

#include <dictcomm/value.hpp>

#include "python/native/arrays.hpp"

namespace dictcomm::python {

/// Anything but a dict travels as a dict with this one key. So does a dict that has this key.
inline constexpr std::string_view kWholeKey = "<value>";
inline constexpr std::string_view kTupleTag = "tuple";
/// A dict with keys that are no plain str or int64, as a list of keys and values in turn.
inline constexpr std::string_view kPairsTag = "dict.pairs";
/// What a registered class's name follows.
inline constexpr std::string_view kClassTag = "class:";

/// Only `send` keeps every type. The others match values by key, so any dict is a plain one and any integer an int.
/// dictcomm._values has the same numbers.
enum class Purpose {
  send,
  reduce,
  in_place,
  model,    ///< the root's side of broadcast_in_place
  outline,  ///< agree
  join,     ///< concat
  keep      ///< an item of a list in concat, which is passed along unopened
};

struct Conversion {
  Purpose purpose = Purpose::send;
  bool allow_pickle = false;
  nb::handle aside = Py_None;  ///< for `join`: a list of the objects that are kept
};

/// Why a value cannot be converted. It gathers its path as it unwinds.
struct Unfit {
  std::string why;  ///< a predicate, such as "is a lambda, which ..."
  std::string path{};

  void within(nb::handle key);
  std::string text(const std::string& subject) const { return subject + path + ' ' + why; }
};

/// A call's input. It must be destroyed with the GIL.
struct Packed {
  Loan loan;
  Dict dict;
  bool needs_user_code = false;  ///< to be unpacked, which may then fail on some ranks only
  std::size_t bytes = 0;         ///< about what the dict takes, without the elements that it borrows
};

/// These four throw Unfit.
Key key_of(nb::handle key);
/// Writes over whatever `packed.dict` holds, and keeps the keys and tags that are still right.
void pack(nb::handle object, const Conversion& conversion, Packed& packed);
/// `into` is the dict to fill, if the result is one.
nb::object unpack(const Dict& dict, const Conversion& conversion, nb::object into = {});
/// Brings the object that `dict` was packed from up to date after a call in place.
void refresh(nb::handle object, const Dict& dict);

/// How many keys pack() has had to make, in this process.
std::uint64_t keys_made();

/// A reduction looks through tags. This throws Unfit where it has so mixed one registered class with another.
void check_classes(const Dict& mine, const Dict& reduced);

/// Runs `convert`, and turns whatever it throws because of one value into an Unfit.
template <class Convert>
auto or_unfit(Convert convert) {
  try {
    return convert();
  } catch (nb::python_error& error) {
    const bool is_predicate = error.matches(nb::module_::import_("dictcomm._values").attr("Unfit"));
    throw Unfit{(is_predicate ? "" : "cannot be converted: ") + message_of(error)};
  } catch (const Error& error) {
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
