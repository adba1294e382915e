#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "core/errors.h"

namespace tpload {

namespace nb = nanobind;

/// For paths and letters, which need not be UTF-8. It needs the GIL.
inline std::string from_bytes(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

/// The Python exception that stands for an Error, and the reverse.
void set_python_error(const Error& error);
Error error_from_python(const nb::python_error& raised);

/// Runs `work` with the GIL. What Python raises becomes an Error, which the job tells every rank.
template <class Work>
auto in_python(const Work& work) {
  const nb::gil_scoped_acquire gil;
  try {
    return work();
  } catch (const nb::python_error& raised) {
    throw error_from_python(raised);
  }
}

template <class Work>
auto without_gil(const Work& work) {
  const nb::gil_scoped_release released;
  return work();
}

/// A reference that may be copied and dropped without the GIL.
using SharedObject = std::shared_ptr<nb::object>;
SharedObject share(nb::object object);

}  // namespace tpload
