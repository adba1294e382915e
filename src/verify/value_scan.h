#pragma once

#include "verify/verify.h"

namespace tpload {

/// Collective. Reads all that a load would, and adds what it finds to `verdict`: digests that are
/// not the recorded ones, values that are not finite, and runs of zeros.
void scan_values(Source& source, Verdict& verdict);

}  // namespace tpload
