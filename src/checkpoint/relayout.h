#pragma once

#include "checkpoint/checkpoint.h"

namespace tpload {

/// Gives the tensors another layout's names, fusing and row order, by remapping their pieces. It
/// does nothing for "native", and refuses a change that would need the values to be recomputed.
void relayout(Checkpoint& checkpoint, const std::string& layout);

}  // namespace tpload
