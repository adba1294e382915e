#include "python/calls.h"

#include <cstring>

namespace tpload {
namespace {

nb::object exception_class(ErrorKind kind) {
  return nb::module_::import_("tpload._errors")
      .attr(kind == ErrorKind::bad_request ? "RequestError" : "Error");
}

}  // namespace

void set_python_error(const Error& error) {
  const auto length = static_cast<Py_ssize_t>(std::strlen(error.what()));
  const auto message = nb::steal(PyUnicode_DecodeUTF8(error.what(), length, "replace"));
  PyErr_SetObject(exception_class(error.kind()).ptr(), message.ptr());
}

Error error_from_python(const nb::python_error& raised) {
  std::string text =
      from_bytes(nb::bytes(nb::str(raised.value()).attr("encode")("utf-8", "replace")));
  if (!raised.matches(exception_class(ErrorKind::failed))) {
    const auto type = nb::cast<std::string>(raised.type().attr("__name__"));
    text = text.empty() ? type : cat(type, ": ", text);
  }
  const bool asked_wrongly = raised.matches(PyExc_ValueError) || raised.matches(PyExc_TypeError);
  return {asked_wrongly ? ErrorKind::bad_request : ErrorKind::failed, text};
}

SharedObject share(nb::object object) {
  return {new nb::object(std::move(object)), [](nb::object* held) {
            const nb::gil_scoped_acquire gil;
            delete held;
          }};
}

}  // namespace tpload
