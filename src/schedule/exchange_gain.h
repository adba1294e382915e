#pragma once

#include "schedule/request.h"

namespace tpload {

/// Whether a job on GPUs should end sooner by starting NCCL and exchanging than if each rank read
/// all that it holds. It depends on the request alone, so all ranks answer alike.
bool exchange_repays_nccl_start(const PlanRequest& request);

}  // namespace tpload
