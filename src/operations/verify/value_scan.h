#pragma once

#include "operations/verify/verify.h"
#include "pipeline/move/mover.h"

namespace tpload {

/// Collective. Reads all that a load would, and adds what it finds to `verdict`: digests that are
/// not the recorded ones, values that are not finite, and runs of zeros.
void scan_values(Mover& mover, const Checkpoint& checkpoint, Verdict& verdict);

}  // namespace tpload
