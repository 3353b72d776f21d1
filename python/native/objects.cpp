#include "python/native/objects.hpp"

#include <algorithm>
#include <array>

namespace dictcomm::python {

nb::handle from_package(const char* module, const char* name) {
  return nb::getattr(nb::module_::import_(module), name).release();
}

std::string_view view_of(nb::handle text, nb::object& spare) {
  Py_ssize_t size = 0;
  if (const char* bytes = PyUnicode_AsUTF8AndSize(text.ptr(), &size)) return {bytes, static_cast<std::size_t>(size)};
  PyErr_Clear();
  spare = take(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "surrogatepass"));
  return {PyBytes_AS_STRING(spare.ptr()), static_cast<std::size_t>(PyBytes_GET_SIZE(spare.ptr()))};
}

std::string string_of(nb::handle text) {
  nb::object spare;
  return std::string(view_of(text, spare));
}

nb::object str_of(std::string_view text) {
  const auto decode = [text](const char* errors) {
    return PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), errors);
  };
  if (PyObject* str = decode("surrogatepass")) return nb::steal(str);
  PyErr_Clear();
  return take(decode("surrogateescape"));
}

nb::object object_of(const Key& key) {
  if (key.is_integer()) return take(PyLong_FromLongLong(key.integer()));
  // The same keys come back at every step, and a str that is used again need be neither made nor hashed.
  constexpr std::size_t kLongestKept = 128;
  static std::array<PyObject*, 4096> recent{};
  const std::string_view text = key.text();
  PyObject*& kept = recent[key.hash() % recent.size()];
  if (kept != nullptr &&
      text == std::string_view(static_cast<const char*>(PyUnicode_DATA(kept)), PyUnicode_GET_LENGTH(kept)))
    return nb::borrow(kept);
  nb::object str = str_of(text);
  if (text.size() <= kLongestKept && PyUnicode_IS_ASCII(str.ptr())) Py_XSETREF(kept, Py_NewRef(str.ptr()));
  return str;
}

std::string message_of(nb::python_error& error) {
  if (!error.matches(PyExc_Exception)) throw std::move(error);
  const std::string message = string_of(nb::str(error.value()));
  return message.empty() ? string_of(nb::repr(error.value())) : message;
}

std::string reason_of(nb::handle exception) {
  return string_of(nb::module_::import_("dictcomm._errors").attr("describe")(exception));
}

void set_error(const Error& error, nb::handle cause) {
  static PyObject* make = nullptr;
  if (make == nullptr) make = from_package("dictcomm._errors", "make").ptr();
  nb::list ranks;
  for (const int rank : error.ranks()) ranks.append(rank);
  const nb::object raised = nb::handle(make)(str_of(name(error.code())), str_of(error.what()), ranks);
  if (cause) PyException_SetCause(raised.ptr(), cause.inc_ref().ptr());
  PyErr_SetObject(raised.type().ptr(), raised.ptr());
}

}  // namespace dictcomm::python
