#pragma once

#include <string>

#include "core/errors.h"
#include "core/view.h"

namespace tpload {

/// Copies between two views of host memory, of equal shape, casting if their dtypes differ. False
/// if a finite value became infinite.
bool copy_elements(const Memory& from, const Memory& to);

Error overflow_error(const std::string& tensor, DType to);

}  // namespace tpload
