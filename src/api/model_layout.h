#pragma once

#include "api/slot.h"
#include "checkpoint/checkpoint.h"
#include "job/job.h"

namespace tpload {

/// If the options name no layout, it chooses that of transformers' which has more of the model's
/// names than the checkpoint's own does, if any. The choice is collective. The arguments outlive
/// it.
LayoutChoice layout_of_model(Job& job, const Options& options, const Recipient& recipient);

}  // namespace tpload
