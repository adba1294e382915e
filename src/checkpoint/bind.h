#pragma once

#include "checkpoint/checkpoint.h"

namespace tpload {

/// Matches the stored tensors with the checkpoint's model, if it has one, and fills in its layout,
/// tensors, ties, and the lists of what is skipped and missing.
void bind_tensors(Catalog catalog, Checkpoint& checkpoint);

}  // namespace tpload
