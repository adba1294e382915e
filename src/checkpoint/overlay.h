#pragma once

#include "checkpoint/checkpoint.h"

namespace tpload {

/// Puts `top` on `base`. It must have been bound to a copy of the base's model, and be in the same
/// layout. Its tensors replace the base's, or are added to them if it is a diff. Those that the
/// base lacks are taken as they are.
void apply_overlay(Checkpoint& base, Checkpoint top, bool is_diff);

/// Restores a checkpoint's order of tensors, after some were added.
void sort_by_rule(std::vector<LogicalTensor>& tensors);

}  // namespace tpload
