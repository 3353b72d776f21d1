// Small steps on Python objects that all of the binding takes. They need the GIL.
#pragma once
#include <nanobind/nanobind.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include <dictcomm/error.hpp>
#include <dictcomm/key.hpp>

namespace dictcomm::python {

namespace nb = nanobind;

/// Owns the new reference that a function of Python's C API has returned, or throws its error.
inline nb::object take(PyObject* object) {
  if (object == nullptr) throw nb::python_error();
  return nb::steal(object);
}

/// A name from one of the package's own modules. It is never released, so that it may be kept in a static.
nb::handle from_package(const char* module, const char* name);

/// A str in UTF-8, lone surrogates included. It lasts as long as `text` and `spare`.
std::string_view view_of(nb::handle text, nb::object& spare);
std::string string_of(nb::handle text);
/// The reverse. Bytes that are no UTF-8, which only C++ can send, are escaped as in file names.
nb::object str_of(std::string_view text);
nb::object object_of(const Key& key);

/// Of an int or one of NumPy's integers. None if it does not fit.
inline std::optional<std::int64_t> as_int64(nb::handle integer) {
#if PY_VERSION_HEX >= 0x030c0000
  const auto* number = reinterpret_cast<PyLongObject*>(integer.ptr());
  if (PyLong_CheckExact(integer.ptr()) && PyUnstable_Long_IsCompact(number) != 0)
    return PyUnstable_Long_CompactValue(number);
#endif
  int overflow = 0;
  const std::int64_t value = PyLong_AsLongLongAndOverflow(integer.ptr(), &overflow);
  return overflow == 0 ? std::optional(value) : std::nullopt;
}

/// The error's message. Throws it again unless it is an Exception, so that Ctrl-C is never swallowed.
std::string message_of(nb::python_error& error);
/// Such as "ValueError: bad batch".
std::string reason_of(nb::handle exception);
/// Sets Python's error to the exception that stands for one of the library's.
void set_error(const Error& error, nb::handle cause = {});

/// A large result would set off many collections, none of which could free anything.
class CollectorPause {
 public:
  CollectorPause() = default;
  CollectorPause(const CollectorPause&) = delete;
  CollectorPause& operator=(const CollectorPause&) = delete;
  ~CollectorPause() {
    if (was_enabled_) PyGC_Enable();
  }

 private:
  const bool was_enabled_ = PyGC_Disable() != 0;
};

}  // namespace dictcomm::python
