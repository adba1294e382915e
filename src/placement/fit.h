#pragma once

#include "placement/placement.h"

namespace tpload {

/// Refuses a placement that passes a budget, or needs the disk and has no folder there. The message
/// gives the shortfall, and the smallest mesh that would fit.
void require_fit(const Checkpoint& checkpoint, const Placement& placement,
                 const PlaceRequest& request);

}  // namespace tpload
