#pragma once

#include "save/output_folder.h"
#include "verify/held_bands.h"

namespace tpload {

/// Refuses what `save_ranks` would, so that a caller can find out before the load: modules on disk,
/// and a folder that holds the source.
void require_saveable(const Checkpoint& checkpoint, const Placement& placement,
                      const OutputFolder& folder);

/// Collective. Every rank writes all that it holds; the folder is then a checkpoint itself.
/// `job` may be a later one than that which loaded the tensors, over the same ranks. It begins and
/// finishes `folder`. Unless the load checked its source, a damaged one is refused here.
void save_ranks(Job& job, const Checkpoint& checkpoint, const Placement& placement,
                std::span<const HeldTensor> held, bool source_checked, int64_t staging,
                OutputFolder& folder);

}  // namespace tpload
