#pragma once

#include "doctor/checkup.h"

namespace tpload {

/// Collective. Examines every rank, and the checkpoint at `path` unless that is empty. A check that
/// fails or hangs on some rank is noted, and the others go on. It throws only if the job itself
/// breaks; `checkup` then holds what was found until then.
void examine(Job& job, const std::string& path, const Options& options, Checkup& checkup);

}  // namespace tpload
