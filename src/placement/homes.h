#pragma once

#include "placement/module_tree.h"

namespace tpload {

/// Makes the map that the request asks for, and follows it: fills in the placement's device map,
/// usage, and each tensor's stages and homes. It does not check the budgets.
void assign_homes(const ModuleTree& tree, const MapRequest& request, Placement& placement);

}  // namespace tpload
