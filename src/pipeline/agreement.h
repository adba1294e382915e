#pragma once

#include "job/job.h"
#include "placement/placement.h"

// Ranks plan apart from each other, so they must know that they start from the same inputs.

namespace tpload {

/// Collective, and the first step of every call: the later ones could not read each other's
/// messages.
void require_same_call(Job& job, const std::string& call);

/// Collective. Refuses, naming the option, unless all ranks share those that shape the plan.
void require_same_options(Job& job, const Options& options);

/// Collective. Compares a hash of what is stored and of what is wanted.
void require_same_inputs(Job& job, const Checkpoint& checkpoint, const Placement& placement);

/// Collective. The same for weights that are already loaded, which must be from the same files too.
void require_same_origin(Job& job, const Checkpoint& checkpoint, const Placement& placement);

}  // namespace tpload
