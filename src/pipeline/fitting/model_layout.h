#pragma once

#include "checkpoint/checkpoint.h"
#include "job/job.h"
#include "pipeline/fitting/slot.h"

namespace tpload {

/// Chooses that of transformers' layouts which has more of the model's names than the checkpoint's
/// own does, if any. The choice is collective. The arguments outlive it.
LayoutChoice layout_of_model(Job& job, const Recipient& recipient);

}  // namespace tpload
