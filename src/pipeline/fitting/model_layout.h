#pragma once

#include "checkpoint/checkpoint.h"
#include "job/job.h"
#include "pipeline/fitting/slot.h"

namespace tpload {

/// Collective. That of transformers' layouts which has more of the model's names than the
/// checkpoint's own does, if any.
std::optional<std::string> better_layout(Job& job, const Checkpoint& checkpoint,
                                         const Recipient& recipient);

}  // namespace tpload
