#pragma once

#include "pipeline/hardware/caller.h"

namespace tpload {

/// Torch's allocator and current GPU, as `tpload._gpu` gives them, and the process's communicator.
/// Neither function needs the GIL.
Caller python_caller();

/// Ends the communicator that is kept between calls, if there is one.
void drop_kept_nccl();

}  // namespace tpload
