#pragma once

#include "checkpoint/checkpoint.h"

namespace tpload {

/// Makes the PEFT LoRA at `path` a part of the checkpoint's pieces, in whatever layout they are. It
/// reads no values: the sums are computed as the pieces are read.
void merge_adapter(Storage& storage, const std::string& path, Checkpoint& checkpoint);

}  // namespace tpload
