#pragma once

#include "checkpoint/checkpoint.h"

namespace tpload {

/// Puts `top` on `base`; both are in the same layout of the same architecture. Its tensors replace
/// the base's, or are added to them if it is a diff. Those that the base lacks are taken as they
/// are.
void apply_overlay(Checkpoint& base, Checkpoint top, bool is_diff);

}  // namespace tpload
