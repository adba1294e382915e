#pragma once

#include "placement/module_tree.h"

// Maps for devices that one process drives, where tied modules must share one. They are
// accelerate's maps, module for module; docs/planning.md lists the exceptions.

namespace tpload {

/// Fills the homes in order, and sends the rest to disk. The first stage and the host keep room for
/// the largest layer that comes after theirs.
Assignment fill_in_order(const ModuleTree& tree, const Budgets& budgets);

/// Lowers the stages' budgets so that filling them in order spreads the model out. With `low_zero`,
/// the first stage gets only what the others cannot take.
Budgets balanced_budgets(const ModuleTree& tree, Budgets budgets, bool low_zero);

}  // namespace tpload
