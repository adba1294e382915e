#pragma once

#include <pybind11/pybind11.h>

#include "core/errors.h"

namespace tpload {

namespace py = pybind11;

/// The Python exception that stands for an Error, and the reverse.
void set_python_error(const Error& error);
Error error_from_python(const py::error_already_set& raised);

/// Runs `work` with the GIL. What Python raises becomes an Error, which the job tells every rank.
template <class Work>
auto in_python(const Work& work) {
  const py::gil_scoped_acquire gil;
  try {
    return work();
  } catch (const py::error_already_set& raised) {
    throw error_from_python(raised);
  }
}

template <class Work>
auto without_gil(const Work& work) {
  const py::gil_scoped_release released;
  return work();
}

/// A reference that may be copied and dropped without the GIL.
using SharedObject = std::shared_ptr<py::object>;
SharedObject share(py::object object);

}  // namespace tpload
