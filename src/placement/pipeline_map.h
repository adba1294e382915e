#pragma once

#include "placement/module_tree.h"

// Maps for the stages of a pipeline. Each takes an unbroken run of the model, and its own copy of
// any tied tensor that the run uses.

namespace tpload {

/// Deals the layers by their number. Any other module goes with the layer before it in its parent,
/// or else with the one after. Refuses more homes than layers.
Assignment deal_layers(const ModuleTree& tree, std::span<const Home> homes);

/// Cuts the model by memory. What no stage can take goes to the host and then to disk, and belongs
/// to the last stage, which keeps room to bring it back if `may_offload`.
Assignment cut_by_memory(const ModuleTree& tree, int stages, const Budgets& budgets,
                         MapRequest::Strategy strategy, bool may_offload);

/// The fewest stages that hold the model, with this budget each; empty if no number does.
std::optional<int> fewest_stages(const ModuleTree& tree, int64_t budget);

}  // namespace tpload
