#pragma once

#include "pipeline/hardware/caller.h"

namespace tpload {

/// Torch's allocator and current GPU, as `tpload._gpu` gives them, and the process's communicator.
/// It does not need the GIL.
Caller python_caller();

}  // namespace tpload
