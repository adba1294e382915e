#pragma once

#include <string>

#include "core/errors.h"
#include "device/copy_loops.h"

namespace tpload {

/// Copies elements of this width along one axis of host memory.
void copy_line(const std::byte* source, std::byte* target, const CopyAxis& axis, int64_t element);

/// Copies between two views of host memory, of equal shape, casting if their dtypes differ. False
/// if a finite value became infinite.
bool copy_elements(const Memory& from, const Memory& to);

Error overflow_error(const std::string& tensor, DType to);

}  // namespace tpload
