#include "python/calls.h"

#include <cstring>

namespace tpload {
namespace {

py::object exception_class(ErrorKind kind) {
  return py::module_::import("tpload._errors")
      .attr(kind == ErrorKind::bad_request ? "RequestError" : "Error");
}

}  // namespace

void set_python_error(const Error& error) {
  const auto length = static_cast<Py_ssize_t>(std::strlen(error.what()));
  const auto message =
      py::reinterpret_steal<py::object>(PyUnicode_DecodeUTF8(error.what(), length, "replace"));
  PyErr_SetObject(exception_class(error.kind()).ptr(), message.ptr());
}

Error error_from_python(const py::error_already_set& raised) {
  std::string text = py::bytes(py::str(raised.value()).attr("encode")("utf-8", "replace"));
  if (!raised.matches(exception_class(ErrorKind::failed))) {
    const std::string type = py::str(raised.type().attr("__name__"));
    text = text.empty() ? type : cat(type, ": ", text);
  }
  const bool asked_wrongly = raised.matches(PyExc_ValueError) || raised.matches(PyExc_TypeError);
  return {asked_wrongly ? ErrorKind::bad_request : ErrorKind::failed, text};
}

SharedObject share(py::object object) {
  return {new py::object(std::move(object)), [](py::object* held) {
            const py::gil_scoped_acquire gil;
            delete held;
          }};
}

}  // namespace tpload
