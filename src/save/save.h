#pragma once

#include "load/loader.h"
#include "save/output_folder.h"

namespace tpload {

/// Collective. Every rank writes all that it holds; the folder is then a checkpoint itself.
/// `job` may be a later one than that which loaded the tensors, over the same ranks. It begins and
/// finishes `folder`, and refuses a placement with modules on disk.
void save_ranks(Job& job, const Checkpoint& checkpoint, const Placement& placement,
                std::span<const HeldTensor> held, const Options& options, OutputFolder& folder);

}  // namespace tpload
